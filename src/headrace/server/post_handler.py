"""One POST, from its body to its last byte."""

import asyncio
import contextlib
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Coroutine
from functools import partial
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.api.async_submission import AsyncSubmission
from headrace.core.errors import HeadraceError
from headrace.frontend.outputs import Progress
from headrace.server.batch.background import Background
from headrace.server.errors import ApiError, overloaded
from headrace.server.job import check_progress
from headrace.server.json_body import parse_object
from headrace.server.protocols.common import Reply, StreamableReply
from headrace.server.protocols.routes import Route
from headrace.server.request_body import BodyReader
from headrace.server.served_model import HasMedia, ServedModel

_MIN_KEEP_ALIVE_SECONDS = 0.01
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    return json_response(error.body_for(path), error.status, error.headers)


class Handler(Response, ABC):
    """A response that reads its own request, and turns any error into a refusal."""

    @abstractmethod
    async def respond(self, scope: Scope, receive: Receive, send: Send) -> Response | None:
        """None if it has sent the reply itself, or if the client has left."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self.respond(scope, receive, send)
        except ClientDisconnect:
            return
        except Exception as error:
            response = error_response(ApiError.of(error), scope["path"])
        if response:
            await response(scope, receive, send)


class PostHandler(Handler):
    """Everything is checked before the status is sent, and a client that leaves takes its work with it."""

    def __init__(
        self,
        route: Route,
        service: ServedModel,
        bodies: BodyReader,
        background: Background | None,
        *,
        max_sequences: int,
        keep_alive_seconds: float,
    ) -> None:
        super().__init__()
        self._route = route
        self._service = service
        self._bodies = bodies
        self._background = background
        self._max_sequences = max_sequences
        self._keep_alive_seconds = keep_alive_period(keep_alive_seconds)

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> Response | None:
        data = await self._bodies.read(Request(scope, receive))
        try:
            return await unless_disconnected(self._answer(data, scope, send), receive)
        finally:
            self._bodies.release(data)

    async def _answer(self, data: bytearray, scope: Scope, send: Send) -> Response | None:
        self._check_room(1)
        reply = await self._bodies.prepare(data, partial(self._prepare, scope, False))
        if reply is None:
            reply = await self._bodies.prepare(data, partial(self._prepare, scope, True), has_media=True)
            assert reply is not None
        if not isinstance(reply, Reply):
            return reply
        reply.job.request_id = scope["request_id"]
        self._check_room(len(reply.job.requests))
        with self._background.making_way() if self._background else contextlib.nullcontext():
            if isinstance(reply, StreamableReply) and reply.stream:
                await self._stream(reply, self._service.llm.submit(reply.job), send)
                return None
            await self._service.finish(reply.job)
        return await asyncio.to_thread(lambda: json_response(reply.whole()))

    def _prepare(self, scope: Scope, reads_media: bool, data: bytes) -> Reply | Response | None:
        """None if the request has media, and this thread is not to read them."""
        service = self._service.for_tenant(scope.get("tenant", 0))
        service.reads_media = reads_media
        try:
            body = parse_object(data) | header_fields(scope)
            reply = self._route.prepare(service, body)
        except HasMedia:
            return None
        except HeadraceError as error:  # raised through a future, its frames would keep the body until a collection
            return error_response(ApiError.of(error), scope["path"])
        return reply if isinstance(reply, Reply) else json_response(reply)

    def _check_room(self, num_sequences: int) -> None:
        if self._route.uses_engine:
            check_room(self._service, self._background, num_sequences, self._max_sequences)

    async def _stream(self, reply: StreamableReply, submission: AsyncSubmission, send: Send) -> None:
        loop, interval = asyncio.get_running_loop(), self._keep_alive_seconds
        events = bytearray()  # that have not been sent, and must come before any error
        try:
            with submission:
                await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
                if opening := b"".join(reply.opening_events()):
                    await send({"type": "http.response.body", "body": opening, "more_body": True})
                due = loop.time() + interval
                while not submission.finished:
                    timer = loop.call_at(due, submission.nudge)
                    try:
                        async for progress in submission.progress():
                            events += await _events(reply, progress)
                    finally:
                        timer.cancel()
                    if events or loop.time() >= due:
                        body = bytes(events) or reply.keep_alive()
                        events.clear()
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                        due = loop.time() + interval
            ending = b"".join(reply.closing_events())
        except Exception as error:
            ending = b"".join(reply.error_events(ApiError.of(error)))
        await send({"type": "http.response.body", "body": bytes(events) + ending})


async def unless_disconnected(answer: Coroutine[Any, Any, Response | None], receive: Receive) -> Response | None:
    """Once the body has been read. It cancels `answer` if the client leaves."""
    answering, leaving = asyncio.create_task(answer), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else None
    finally:
        answering.cancel()
        leaving.cancel()


def check_room(service: ServedModel, background: Background | None, num_sequences: int, max_sequences: int) -> None:
    """No other request counts for more sequences than this one has, so a large one shuts out no small one."""
    llm = service.llm
    llm.client.check_health()
    sizes = interactive_sizes(service, background) if llm.num_sequences >= max_sequences else []
    if sum(min(size, num_sequences) for size in sizes) >= max_sequences:
        raise overloaded(f"{llm.num_sequences} sequences are running or waiting.")


def keep_alive_period(seconds: float) -> float:
    """Of the option, whose 0 is never."""
    return max(seconds, _MIN_KEEP_ALIVE_SECONDS) if seconds else math.inf


def interactive_sizes(service: ServedModel, background: Background | None) -> list[int]:
    """The unfinished sequences of each request. The rows of batches make way, so they are no load."""
    rows = Counter(background.submission_sizes() if background else ())
    return list((Counter(service.llm.submission_sizes()) - rows).elements())


def header_fields(scope: Scope) -> dict[str, int]:
    """A gateway can set a request's priority without reading its body. As in vLLM, any other text is passed over."""
    priority = Headers(scope=scope).get("x-vllm-priority", "")
    return {"priority": int(priority)} if re.fullmatch(r"[+-]?[0-9]{1,30}", priority) else {}


async def _events(reply: StreamableReply, progress: Progress) -> bytes:
    check_progress(progress)

    def encode() -> bytes:
        return b"".join(reply.events(progress))

    return await asyncio.to_thread(encode) if progress.scores_prompt else encode()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
