"""OpenAI's /v1/files and /v1/batches. Another key's file or batch is answered as one that does not exist."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Annotated, BinaryIO, Literal

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.responses import StreamingResponse

from headrace.core.checks import Range, show
from headrace.core.errors import HeadraceError, RequestError
from headrace.core.log import logger
from headrace.core.schema import Schema, Sized, Within
from headrace.server import limits
from headrace.server.batch.jobs import BatchJobs
from headrace.server.batch.store import BatchRecord, FileRecord, Record, new_record_id
from headrace.server.errors import ApiError
from headrace.server.hosting.collection import ModelCollection
from headrace.server.json_body import parse_object
from headrace.server.options import ServerOptions
from headrace.server.post_handler import json_response
from headrace.server.protocols.common import Body, Json, check
from headrace.server.protocols.routes import ROUTES
from headrace.server.request_body import BodyReader
from headrace.server.upload import Uploads, file_of

_CHUNK_BYTES = 256 << 10
_TIMED_STATUSES = ("created", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
_Metadata = Annotated[
    dict[Annotated[str, Sized("character", 64)], Annotated[str, Sized("character", 512)]], Sized("entry", 16)
]
_LIFETIMES = Range(int, 1, 10 * 365 * 86400)
_FIELDS = {
    "file": {"type": "string", "format": "binary"},
    "purpose": {"const": "batch"},
    "expires_after[anchor]": {"const": "created_at"},
    "expires_after[seconds]": {"type": "integer", "minimum": 1},
}
_FORM_SCHEMA = {"type": "object", "properties": _FIELDS, "required": ["file", "purpose"]}
_FORM_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}  # for /openapi.json


class Expiry(Schema):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Within(_LIFETIMES)]


class BatchBody(Body):
    input_file_id: str
    endpoint: str
    completion_window: Annotated[str, Sized("character", 16)] = "24h"
    metadata: _Metadata | None = None
    output_expires_after: Expiry | None = None


class BatchRoutes:
    def __init__(self, jobs: BatchJobs, models: ModelCollection, options: ServerOptions, bodies: BodyReader) -> None:
        self._jobs = jobs
        self._store = jobs.store
        self._models = models
        self._bodies = bodies
        self._uploads = Uploads(options.max_file_bytes, max_fields=8, needed="the fields file and purpose")
        self._max_stored_bytes = options.max_stored_file_bytes
        self._num_arriving_bytes = dict.fromkeys(jobs.owners, 0)  # by owner, of the files that are being written

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/files", openapi_extra={"requestBody": _FORM_BODY})(self.upload_file)
        app.get("/v1/files")(self.list_files)
        app.get("/v1/files/{file_id}")(self.get_file)
        app.delete("/v1/files/{file_id}")(self.delete_file)
        app.get("/v1/files/{file_id}/content", response_class=Response)(self.download_file)
        app.post("/v1/batches")(self.create_batch)
        app.get("/v1/batches")(self.list_batches)
        app.get("/v1/batches/{batch_id}")(self.get_batch)
        app.post("/v1/batches/{batch_id}/cancel")(self.cancel_batch)

    async def upload_file(self, request: Request) -> Response:
        owner, file_id = self._owner(request), new_record_id("file-")
        self._check_room(owner, 1)
        with _writing():
            async with self._uploads.form(request) as form:
                given = file_of(form)
                check.choice("purpose", form.get("purpose"), ["batch"])
                check.choice("expires_after[anchor]", form.get("expires_after[anchor]", "created_at"), ["created_at"])
                seconds = _integer(form, "expires_after[seconds]", _LIFETIMES, default=0)
                name, size = re.split(r"[/\\]", given.filename or "")[-1], given.size or 0
                limits.at_most("characters in its file's name", len(name), limits.MAX_NAME_CHARACTERS)
                self._uploads.check_size(size)
                self._check_room(owner, size)
                self._num_arriving_bytes[owner] += size
                try:
                    await asyncio.to_thread(self._store.write_content, file_id, _chunks(given.file))
                finally:
                    self._num_arriving_bytes[owner] -= size
            now = int(time.time())
            file = FileRecord(id=file_id, owner=owner, filename=name, purpose="batch", bytes=size, created_at=now)
            file.expires_at = now + seconds if seconds else None
            self._store.save(file)
        return json_response(_file_object(file))

    async def list_files(self, request: Request) -> Response:
        self._store.delete_expired()
        purpose = request.query_params.get("purpose")
        files = (file for file in self._store.files.values() if purpose in (None, file.purpose))
        page, has_more = self._page(request, files, default=10_000, most=10_000)
        return _listing(list(map(_file_object, page)), has_more=has_more)

    async def get_file(self, file_id: str, request: Request) -> Response:
        return json_response(_file_object(self._file(request, file_id)))

    async def delete_file(self, file_id: str, request: Request) -> Response:
        file = self._file(request, file_id)
        with _writing():
            self._store.delete(file)
        return json_response({"id": file.id, "object": "file", "deleted": True})

    async def download_file(self, file_id: str, request: Request) -> Response:
        file = self._file(request, file_id)
        try:
            content = self._store.content_path(file.id).open("rb")  # now, since it may be deleted while it is sent
        except OSError as error:
            raise ApiError(500, f"The content of {file.id} cannot be read: {error.strerror}.") from None
        headers = {"Content-Length": str(file.bytes), "X-Content-Type-Options": "nosniff"}
        return StreamingResponse(_chunks(content), headers=headers, media_type="application/octet-stream")

    async def create_batch(self, request: Request) -> Response:
        data = await self._bodies.read(request)
        try:
            body = await self._bodies.prepare(data, lambda given: BatchBody.read(parse_object(given)))
        finally:
            self._bodies.release(data)
        check.choice("endpoint", body.endpoint, ROUTES)
        if body.model:
            await self._models.card(body.model)
        names = await self._models.names()
        file = self._file(request, body.input_file_id)
        if file.purpose != "batch":
            raise ApiError(400, f"{file.id} is a batch's output. Name an uploaded file.", param="input_file_id")
        self._check_room(file.owner, 0)
        own = sorted((batch for batch in self._store.batches.values() if batch.owner == file.owner), key=_id_of)
        ended = [batch for batch in own if batch.has_ended]
        if len(own) - len(ended) >= limits.MAX_UNFINISHED_BATCHES:
            message = f"{len(own) - len(ended)} batches have not ended, which is the limit. Wait, or cancel some."
            raise ApiError(429, message, code="too_many_batches")
        batch = BatchRecord(
            id=new_record_id("batch_"),
            owner=file.owner,
            endpoint=body.endpoint,
            input_file_id=file.id,
            input_bytes=file.bytes,
            completion_window=body.completion_window,
            metadata=body.metadata,
            output_seconds=body.output_expires_after.seconds if body.output_expires_after else None,
            model=body.model or next(iter(names), ""),
            default_model=body.model,
            served_names=names,
            times={"created": int(time.time())},
        )
        with _writing():
            for old in ended[: -limits.MAX_ENDED_BATCHES]:
                self._store.delete(old)
            self._store.save(batch)
        self._jobs.start(batch)
        return json_response(self._batch_object(batch))

    async def list_batches(self, request: Request) -> Response:
        page, has_more = self._page(request, self._store.batches.values(), default=20, most=100)
        return _listing(list(map(self._batch_object, page)), has_more=has_more)

    async def get_batch(self, batch_id: str, request: Request) -> Response:
        return json_response(self._batch_object(self._find(request, self._store.batches, batch_id, "batch")))

    async def cancel_batch(self, batch_id: str, request: Request) -> Response:
        batch = self._find(request, self._store.batches, batch_id, "batch")
        if batch.status in ("validating", "in_progress"):
            with _writing():
                self._jobs.cancel(batch)
        elif batch.status not in ("cancelling", "cancelled"):
            message = f"{batch.id} has the status {batch.status}, so nothing is left to cancel."
            # OpenAI's client would otherwise send a request that gets a 409 again.
            error = ApiError(409, message, code="batch_ended")
            return json_response(error.openai(), error.status, {"X-Should-Retry": "false"})
        return json_response(self._batch_object(batch))

    def _owner(self, request: Request) -> str:
        tenant: int = request.scope.get("tenant", 0)
        return self._jobs.owners[tenant]

    def _find(self, request: Request, records: Mapping[str, Record], name: str, kind: str) -> Record:
        """An id from a request is only ever looked up, and never becomes part of a path."""
        record = records.get(name)
        if record is None or record.owner != self._owner(request):
            raise ApiError(404, f"There is no {kind} {show(name)}. Check the id and the API key.", param=f"{kind}_id")
        return record

    def _file(self, request: Request, file_id: str) -> FileRecord:
        self._store.delete_expired()
        return self._find(request, self._store.files, file_id, "file")

    def _page(
        self, request: Request, records: Iterable[Record], *, default: int, most: int
    ) -> tuple[list[Record], bool]:
        """It also returns whether more follow."""
        query, owner = request.query_params, self._owner(request)
        limit, after = _integer(query, "limit", Range(int, 1, most), default=default), query.get("after")
        is_newest_first = check.choice("order", query.get("order", "desc"), ("asc", "desc")) == "desc"
        own = sorted((one for one in records if one.owner == owner), key=_id_of, reverse=is_newest_first)
        rest = [one for one in own if not after or (one.id < after if is_newest_first else one.id > after)]
        return rest[:limit], len(rest) > limit

    def _check_room(self, owner: str, num_new_bytes: int) -> None:
        """An output is never refused, so a key may be over its limit. It then starts no further batch."""
        num_bytes = self._store.num_bytes_of(owner) + self._num_arriving_bytes[owner]
        if num_bytes + num_new_bytes > self._max_stored_bytes:
            message = (
                f"This key's files have {num_bytes} bytes, and may have {self._max_stored_bytes}. "
                "Delete some, or raise --max-stored-file-bytes."
            )
            raise ApiError(413, message, code="storage_full")
        if (count := sum(file.owner == owner for file in self._store.files.values())) >= limits.MAX_FILES:
            message = f"This key has {count} files, and the limit is {limits.MAX_FILES}. Delete some."
            raise ApiError(413, message, code="storage_full")

    def _batch_object(self, record: BatchRecord) -> Json:
        batch = self._jobs.current(record)
        shown = ("id", "endpoint", "model", "input_file_id", "completion_window", "status", "metadata", "usage")
        error = {"code": "invalid_file", "message": batch.error, "line": None, "param": "input_file_id"}
        return {
            "object": "batch",
            **{name: getattr(batch, name) for name in (*shown, "output_file_id", "error_file_id")},
            **{f"{status}_at": batch.times.get(status) for status in _TIMED_STATUSES},
            "expires_at": None,
            "errors": {"object": "list", "data": [error]} if batch.error else None,
            "request_counts": {
                "total": batch.num_requests,
                "completed": batch.num_completed,
                "failed": batch.num_failed,
            },
        }


def _id_of(record: FileRecord | BatchRecord) -> str:
    return record.id


def _file_object(file: FileRecord) -> Json:
    fields = msgspec.structs.asdict(file)
    del fields["owner"]
    return {"object": "file", **fields, "status": "processed", "status_details": None}


def _listing(data: list[Json], *, has_more: bool) -> Response:
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_response({"object": "list", "data": data, **ends, "has_more": has_more})


def _integer(fields: Mapping[str, object], name: str, allowed: Range, *, default: int) -> int:
    if (text := fields.get(name)) is None:
        return default
    return int(check.within(name, int(str(text)) if re.fullmatch("[0-9]{1,18}", str(text)) else text, allowed))


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    """The server's paths go to its log, and not to the client."""
    try:
        yield
    except (ApiError, RequestError):
        raise
    except (HeadraceError, OSError) as error:
        logger.error("%s", error)
        raise ApiError(507, "The server cannot write to its disk. Its log has the cause.", code="no_room") from None
