"""Runs a file of requests in OpenAI's batch format, or of plain prompts."""

import asyncio
import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator
from pathlib import Path

from headrace.core.checks import show
from headrace.core.errors import OptionError, RequestError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.progress import progress_bar
from headrace.server import limits
from headrace.server.batch_files import Journal, Line, holds_requests, read_lines
from headrace.server.errors import ApiError
from headrace.server.job import new_id
from headrace.server.options import ServiceOptions
from headrace.server.protocols.common import Json, Reply, check
from headrace.server.protocols.routes import ROUTES
from headrace.server.service import Service


class BatchFile:
    """`defaults` are body fields for requests that lack them; with `chat`, a plain prompt is a user's message."""

    def __init__(self, path: Path, defaults: Json, *, chat: bool) -> None:
        self.path = path
        self.lines = read_lines(path)
        if not self.lines:
            raise OptionError(f"{path} has no requests. Put one on each line.")
        if self.lines[0].data.strip() in (b"[", b"{") or self.lines[0].data.lstrip().startswith(b'[{"'):
            raise OptionError(f"{path} is one JSON document. Save it as JSON Lines, with one request on each line.")
        self._is_json = holds_requests(self.lines)
        self._defaults = defaults
        self._chat = chat
        self._first_uses: dict[str, int] = {}
        self.named_model: str | None = None
        for line in self.lines if self._is_json else ():
            with contextlib.suppress(RequestError):
                request = limits.parse_object(line.data)
                self._first_uses.setdefault(repr(request.get("custom_id")), line.number)
                if isinstance(body := request.get("body"), dict) and isinstance(body.get("model"), str):
                    self.named_model = self.named_model or body["model"]

    def key(self, line: Line, setting: object) -> bytes:
        """Names a line's row. Whatever could change the row is part of it, so a stale one is never reused."""
        context = repr((line.number, setting, self._defaults, self._chat, self._is_json)).encode()
        return hashlib.blake2b(context + line.data, digest_size=16).hexdigest().encode()

    def request(self, line: Line) -> Json:
        if self._is_json:
            return limits.parse_object(line.data)
        try:
            text = line.data.decode()
        except UnicodeDecodeError as error:
            raise RequestError(f"Byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
        if self._chat:
            return {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": text}]}}
        return {"url": "/v1/completions", "body": {"prompt": text, "max_tokens": self._defaults.get("max_tokens", 256)}}

    def prepare(self, service: Service, line: Line, request: Json) -> Reply | Json:
        custom_id = request.get("custom_id")
        if custom_id is not None and (first := self._first_uses[repr(custom_id)]) != line.number:
            raise RequestError(f"custom_id {show(custom_id)} is already used on line {first}. Make it unique.")
        check.choice("method", request.get("method", "POST"), ["POST"])
        route = ROUTES[check.choice("url", request.get("url"), ROUTES)]
        if not isinstance(body := request.get("body"), dict):
            check.refuse("body", body, "an object")
        given = {name: value for name, value in body.items() if value is not None}
        defaults = dict(self._defaults)
        if "seed" in defaults:  # its own for each line, and the same again after a resume
            defaults["seed"] = random.Random(f"{defaults['seed']} {line.number}").getrandbits(63)
        return route.prepare(service, defaults | given | {"stream": False})


def run_batch(batch: BatchFile, output: Path, engine_options: EngineOptions, options: ServiceOptions) -> None:
    if output.exists() and output.samefile(batch.path):
        raise OptionError(f"{output} is the input file. Name another --output-file.")
    with Journal(output) as journal:
        try:
            keys = asyncio.run(_fill(batch, journal, engine_options, options))
        except KeyboardInterrupt:
            logger.info("Stopped. The same command goes on from %s.", journal.path)
            raise
        num_errors = journal.publish(keys)
    logger.info("Wrote %d rows to %s, of which %d are errors.", len(keys), output, num_errors)


async def _fill(
    batch: BatchFile, journal: Journal, engine_options: EngineOptions, options: ServiceOptions
) -> list[bytes]:
    async with Service.open(engine_options, options) as service:
        text_side = service.frontend.text_side
        template = text_side.tokenizer.chat_template if text_side.tokenizer is not None else None
        described = (service.fingerprint, service.model_names, service.frontend.max_length, options, template)
        adapters = {name: adapter.ref.digest for name, adapter in service.adapters.by_name.items()}
        setting = hashlib.blake2b(
            repr((described, adapters, text_side.sampling_defaults, engine_options.seed)).encode()
        ).digest()
        keys = [batch.key(line, setting) for line in batch.lines]
        remaining = [(line, key) for line, key in zip(batch.lines, keys, strict=True) if key not in journal]
        if len(remaining) < len(keys):
            logger.info("Going on from %d finished rows of %d.", len(keys) - len(remaining), len(keys))

        async def work(queue: Iterator[tuple[Line, bytes]], advance: Callable[..., None]) -> None:
            for line, key in queue:
                journal.append(key, await _row(service, batch, line))
                advance(1)

        with progress_bar("Running", len(keys)) as advance:
            advance(len(keys) - len(remaining))
            shared = iter(remaining)
            await asyncio.gather(
                *(work(shared, advance) for _ in range(min(len(remaining), engine_options.max_num_seqs + 4)))
            )
    return keys


async def _row(service: Service, batch: BatchFile, line: Line) -> Json:
    row: Json = {"id": new_id("batch_req_"), "custom_id": f"line-{line.number}"}
    try:
        request = batch.request(line)
        if request.get("custom_id") is not None:
            row["custom_id"] = request["custom_id"]
        reply = batch.prepare(service, line, request)
        if isinstance(reply, Reply):
            with service.start(reply.job) as run:
                await run.finish()
            reply = reply.whole()
    except Exception as failure:
        service.engine.check_alive()  # its death is not this line's fault, so the line is left to do
        error = ApiError.of(failure)
        return row | {
            "response": None,
            "error": {"code": error.code, "message": f"Line {line.number}: {error}", "line": line.number},
        }
    return row | {"response": {"status_code": 200, "request_id": new_id("req_"), "body": reply}, "error": None}
