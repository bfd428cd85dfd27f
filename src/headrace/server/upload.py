"""Takes in the multipart form of a file's upload, within the limits."""

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from headrace.server import limits
from headrace.server.errors import ApiError, overloaded
from headrace.server.request_body import next_chunk

_FORM_BYTES = 64 << 10  # for all of a form but its file


class _Parser(MultiPartParser):
    has_ended = False  # Starlette would take a form without its last boundary, and so a file without its end

    def on_end(self) -> None:
        self.has_ended = True


class Uploads:
    """A file waits in a nameless temporary one until all of its form has come."""

    def __init__(self, max_file_bytes: int, *, max_fields: int, needed: str) -> None:
        """`needed` names the fields that a form must have."""
        self._max_file_bytes, self._max_fields, self._needed = max_file_bytes, max_fields, needed
        self._num_held_bytes = 0

    def check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._max_file_bytes):
            raise ApiError(413, f"The file is larger than {limit} bytes. Split it, or raise --max-file-bytes.")

    @contextlib.asynccontextmanager
    async def form(self, request: Request) -> AsyncIterator[FormData]:
        if not re.match(r"multipart/form-data\b", request.headers.get("content-type", ""), re.I):
            raise ApiError(400, f"An upload must be multipart/form-data, with {self._needed}.")
        declared, num_bytes = request.headers.get("content-length", ""), 0
        self.check_size(int(declared) - _FORM_BYTES if declared.isdecimal() else 0)

        async def chunks() -> AsyncGenerator[bytes, None]:
            nonlocal num_bytes
            stream = request.stream()
            while chunk := await next_chunk(stream):
                num_bytes += len(chunk)
                self._num_held_bytes += len(chunk)
                self.check_size(num_bytes - _FORM_BYTES)
                if self._num_held_bytes > limits.MAX_LARGE_UPLOADS * (self._max_file_bytes + _FORM_BYTES):
                    raise overloaded(f"{self._num_held_bytes} bytes are being uploaded.")
                yield chunk

        parser = _Parser(request.headers, chunks(), max_files=1, max_fields=self._max_fields)
        try:
            form = await parser.parse()
            try:
                if not parser.has_ended:
                    raise MultiPartException("It lacks its last boundary.")
                yield form
            finally:
                await form.close()
        except MultiPartException as error:
            raise ApiError(400, f"The upload's form cannot be read. {error.message}") from None
        finally:
            self._num_held_bytes -= num_bytes


def file_of(form: FormData) -> UploadFile:
    if not isinstance(given := form.get("file"), UploadFile):
        raise ApiError(400, "The form has no file. Send it as the part named file.", param="file")
    return given
