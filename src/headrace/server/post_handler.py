"""One POST, from its body to its last byte."""

import asyncio
import contextlib
import math
import re
import time
from abc import ABC, abstractmethod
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
from headrace.server.admission import Admission
from headrace.server.errors import ApiError, OllamaRefusal, refusal_type
from headrace.server.hosting.capabilities import needed_by
from headrace.server.hosting.collection import ModelCollection
from headrace.server.job import check_progress
from headrace.server.json_body import parse_object
from headrace.server.outlet import Outlet, keep_alive_period
from headrace.server.protocols.common import Lending, Reply, StreamableReply
from headrace.server.protocols.routes import Route
from headrace.server.request_body import BodyReader
from headrace.server.served_model import HasMedia, ServedModel


def json_response(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    return json_response(error.body_for(path_of(scope)), error.status, error.headers)


def path_of(scope: Scope) -> str:
    """Without the prefix under which a proxy shows the server."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


class Handler(Response, ABC):
    """A response that reads its own request, and turns any error into a refusal."""

    @abstractmethod
    async def respond(self, scope: Scope, receive: Receive, outlet: Outlet) -> Response | None:
        """None if it has sent the reply itself, or if the client has left."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outlet = Outlet(send)
        try:
            response = await self.respond(scope, receive, outlet)
        except ClientDisconnect:
            return
        except Exception as error:
            response = error_response(ApiError.of(error), scope)
        if response:
            await response(scope, receive, outlet)


class PostHandler(Handler):
    """Everything is checked before the status is sent, and a client that leaves takes its work with it."""

    def __init__(
        self,
        route: Route,
        models: ModelCollection,
        bodies: BodyReader,
        admission: Admission,
        *,
        keep_alive_seconds: float,
    ) -> None:
        super().__init__()
        self._route = route
        self._models = models
        self._bodies = bodies
        self._admission = admission
        self._keep_alive_seconds = keep_alive_period(keep_alive_seconds)
        self._received_at = time.monotonic()
        self._load_seconds = 0.0

    async def respond(self, scope: Scope, receive: Receive, outlet: Outlet) -> Response | None:
        data = await self._bodies.read(Request(scope, receive))
        only = self._models.only
        try:
            answer = self._answer(only, data, scope, outlet) if only else self._borrow_and_answer(data, scope, outlet)
            return await unless_disconnected(answer, receive)
        finally:
            self._bodies.release(data)

    async def _borrow_and_answer(self, data: bytearray, scope: Scope, outlet: Outlet) -> Response | None:
        lending, takes_pings, reply = await self._bodies.peek(data, partial(self._peek, scope))
        if lending.only_unloads:
            await self._models.unload(lending.name or "")
        if reply:
            return reply
        loan = self._models.lend(lending.name, needed_by(path_of(scope)), keep_alive=lending.keep_alive_seconds)
        async with contextlib.AsyncExitStack() as stack:
            asked_at = time.monotonic()
            with outlet.pinging(self._keep_alive_seconds if takes_pings else math.inf):
                served = await stack.enter_async_context(loan)
            self._load_seconds = time.monotonic() - asked_at
            return await self._answer(served, data, scope, outlet)

    def _peek(self, scope: Scope, data: bytes) -> tuple[Lending, bool, Response | None]:
        """Also whether the reply is a stream of server-sent events, and any answer that needs no model.

        The body is read again once the model is there. Kept until then, its objects would be many times its size.
        """
        try:
            given = parse_object(data)
            if (lending := self._route.lending(given)).only_unloads:
                return lending, False, json_response(self._route.unloaded(given))
            body = self._route.body_type.read(given | header_fields(scope))  # so that a bad one loads nothing
        except HeadraceError as error:  # as in `_prepare`
            return Lending(None), False, error_response(ApiError.of(error), scope)
        streams = self._route.uses_engine and getattr(body, "stream", False)
        return lending, streams and refusal_type(path_of(scope)) is not OllamaRefusal, None

    async def _answer(self, served: ServedModel, data: bytearray, scope: Scope, outlet: Outlet) -> Response | None:
        self._check_room(served, 1)
        reply = await self._bodies.prepare(data, partial(self._prepare, served, scope, False))
        if reply is None:
            reply = await self._bodies.prepare(data, partial(self._prepare, served, scope, True), has_media=True)
            assert reply is not None
        if not isinstance(reply, Reply):
            return reply
        job = reply.job
        job.request_id, job.received_at, job.load_seconds = scope["request_id"], self._received_at, self._load_seconds
        self._check_room(served, len(job.requests))
        with self._admission.interactive():
            if isinstance(reply, StreamableReply) and reply.stream:
                await self._stream(reply, served.llm.submit(job), outlet)
                return None
            await served.finish(job)
        return await asyncio.to_thread(lambda: json_response(reply.whole()))

    def _prepare(self, served: ServedModel, scope: Scope, reads_media: bool, data: bytes) -> Reply | Response | None:
        """None if the request has media, and this thread is not to read them."""
        served = served.for_tenant(scope.get("tenant", 0))
        served.reads_media = reads_media
        try:
            body = parse_object(data) | header_fields(scope)
            if (lending := self._route.lending(body)).only_unloads:  # a server's only model stays
                served.for_model(lending.name)
                return json_response(self._route.unloaded(body))
            reply = self._route.prepare(served, body)
        except HasMedia:
            return None
        except HeadraceError as error:  # raised through a future, its frames would keep the body until a collection
            return error_response(ApiError.of(error), scope)
        return reply if isinstance(reply, Reply) else json_response(reply)

    def _check_room(self, served: ServedModel, num_sequences: int) -> None:
        if self._route.uses_engine:
            self._admission.check(served, num_sequences)

    async def _stream(self, reply: StreamableReply, submission: AsyncSubmission, outlet: Outlet) -> None:
        loop, interval = asyncio.get_running_loop(), self._keep_alive_seconds
        events = bytearray()  # that have not been sent, and must come before any error
        try:
            with submission:
                await outlet.open_stream(reply.media_type)
                if opening := b"".join(reply.opening_events()):
                    await outlet.write(opening)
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
                        if body:
                            await outlet.write(body)
                        due = loop.time() + interval
            ending = b"".join(reply.closing_events())
        except Exception as error:
            ending = b"".join(reply.error_events(ApiError.of(error)))
        await outlet.write(bytes(events) + ending, more=False)


async def unless_disconnected(answer: Coroutine[Any, Any, Response | None], receive: Receive) -> Response | None:
    """Once the body has been read. It cancels `answer` if the client leaves."""
    answering, leaving = asyncio.create_task(answer), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else None
    finally:
        answering.cancel()
        leaving.cancel()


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
