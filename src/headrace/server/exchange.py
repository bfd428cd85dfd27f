"""One POST, from its body to its last byte."""

import asyncio
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.options import ServerOptions
from headrace.server.protocols.common import Reply, StreamableReply
from headrace.server.protocols.routes import Route
from headrace.server.service import Run, Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    return json_response(error.body_for(path), error.status, error.headers)


class Exchange(Response):
    """Everything is checked before the status is sent, and a client that leaves takes its work with it."""

    def __init__(self, route: Route, service: Service, options: ServerOptions, max_sequences: int) -> None:
        super().__init__()
        self._route = route
        self._service = service
        self._options = options
        self._max_sequences = max_sequences

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await self._read_body(Request(scope, receive))
            answering, leaving = (
                asyncio.create_task(self._answer(data, send)),
                asyncio.create_task(_disconnect(receive)),
            )
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                response = answering.result() if answering.done() else None
            finally:
                answering.cancel()
                leaving.cancel()
        except ClientDisconnect:
            return
        except Exception as error:
            response = error_response(ApiError.of(error), scope["path"])
        if response:
            await response(scope, receive, send)

    async def _read_body(self, request: Request) -> bytes:
        limit, declared = self._options.max_body_bytes, request.headers.get("content-length", "")
        too_large = ApiError(413, f"The request is larger than {limit} bytes. Send less, or raise --max-body-bytes.")
        if declared.isdecimal() and int(declared) > limit:
            raise too_large
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
        return bytes(data)

    async def _answer(self, data: bytes, send: Send) -> Response | None:
        self._check_room()
        reply = await asyncio.to_thread(lambda: self._route.prepare(self._service, limits.parse_object(data)))
        if not isinstance(reply, Reply):
            return json_response(reply)
        self._check_room()
        run = self._service.start(reply.job)
        if isinstance(reply, StreamableReply) and reply.stream:
            await self._stream(reply, run, send)
            return None
        with run:
            await run.finish()
        return await asyncio.to_thread(lambda: json_response(reply.whole()))

    def _check_room(self) -> None:
        engine = self._service.engine
        if self._route.uses_engine:
            engine.check_alive()
            if engine.num_sequences >= self._max_sequences:
                raise ApiError(429, f"{engine.num_sequences} sequences are running or waiting. Try again shortly.")

    async def _stream(self, reply: StreamableReply, run: Run, send: Send) -> None:
        loop, interval = asyncio.get_running_loop(), self._options.keep_alive_seconds
        try:
            with run:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                due = loop.time() + interval
                while not run.finished:
                    timer = loop.call_at(due, run.nudge)
                    events = [event async for progress in run.progress() for event in reply.events(progress)]
                    timer.cancel()
                    if events or loop.time() >= due:
                        await send(
                            {"type": "http.response.body", "body": b"".join(events) or b": ping\n\n", "more_body": True}
                        )
                        due = loop.time() + interval
            ending = b"".join(reply.closing_events())
        except Exception as error:
            ending = b"".join(reply.error_events(ApiError.of(error)))
        await send({"type": "http.response.body", "body": ending})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
