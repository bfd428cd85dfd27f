"""Accepts connections, and bounds them: in number, in how long they may idle, and in the output that waits for them.

asyncio would accept until the descriptors run out, and uvicorn waits for ever for a header or for a reader.
"""

import asyncio
import contextlib
import heapq
import itertools
import resource
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.core.log import log_rarely
from headrace.server import limits
from headrace.server.errors import ApiError, overloaded
from headrace.server.guards import is_health_check
from headrace.server.post_handler import error_response

# Given a connection's ASGI state, and what to call when it is lost.
NewProtocol = Callable[[dict[str, Any], Callable[[], None]], asyncio.Protocol]

_ACCEPT_BATCH = 24
_SWEEP_SECONDS = 1.0
_KERNEL_BYTES = 128 << 10  # of unsent output. With the usual megabytes, a slow reader would seem to read nothing
_GRACE_SECONDS = 1.0  # for which a new connection is not taken for an idle one


def max_connections() -> int:
    """The rest of the descriptors are for the engine's socket, adapters' files and imports."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if allowed == resource.RLIM_INFINITY:
        return limits.MAX_CONNECTIONS
    return min(limits.MAX_CONNECTIONS, allowed - min(64, allowed // 3))


@dataclass(eq=False)
class _Connection:
    opening: "asyncio.Task[None]" = field(init=False)  # which does any TLS handshake
    transport: asyncio.Transport | None = None
    num_requests: int = 0  # whose headers have come
    num_unanswered: int = 0
    is_served: bool = False  # from the end of a request's body to the end of its reply
    idle_since: float = field(default_factory=time.monotonic)
    num_unsent_bytes: int = 0  # at the latest sweep
    drained_at: float = field(default_factory=time.monotonic)  # when output last moved, or there was none


class Connections:
    """At the limit, a connection that is not being served makes way for a new one, so a health check always gets in."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._limit = max_connections()
        self._max_served = self._limit - max(2, self._limit // 8)
        self._open: set[_Connection] = set()
        self._num_served = 0
        self._in_use = asyncio.Event()  # from a new connection to the first sweep that finds none

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The ASGI application, which notes what each connection is doing."""
        connection: _Connection = scope["state"]["connection"]
        connection.num_requests += 1
        connection.num_unanswered += 1
        connection.idle_since = time.monotonic()
        is_counted = False

        def begin_serving() -> None:
            nonlocal is_counted
            if not is_counted:
                if self._num_served >= self._max_served and not is_health_check(scope):
                    raise overloaded(f"{self._num_served} requests are being answered, which is the limit.")
                is_counted = connection.is_served = True
                self._num_served += 1

        async def receive_noting() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                begin_serving()
            return message

        async def send_noting(message: Message) -> None:
            await send(message)
            connection.drained_at = time.monotonic()

        try:
            if not _has_body(scope):
                try:
                    begin_serving()
                except ApiError as error:
                    return await error_response(error, scope)(scope, receive, send)
            await self._app(scope, receive_noting, send_noting)
        finally:
            self._num_served -= is_counted
            connection.num_unanswered -= 1
            connection.is_served = connection.is_served and connection.num_unanswered > 0
            connection.idle_since = time.monotonic()

    async def accept(self, listener: socket.socket, new_protocol: NewProtocol, tls: ssl.SSLContext | None) -> None:
        """Until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        # One for each turn of a busy loop would leave a health check seconds behind a flood of idle connections.
        # A dropped connection keeps its descriptor until the next turn, so a batch must fit in the spare ones.
        batch = max(1, min(_ACCEPT_BATCH, self._limit // 16))
        for count in itertools.count(1):
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError as error:
                log_rarely("Cannot accept a connection: %s.", error.strerror)
                await asyncio.sleep(0.05)
                continue
            if len(self._open) >= self._limit:
                log_rarely(
                    "%d connections are open, so idle ones are being closed. `ulimit -n` sets that.", self._limit
                )
                # A search for each new connection took a quarter of the loop's time in a flood.
                for idle in heapq.nsmallest(batch, [one for one in self._open if not one.is_served], key=_worth):
                    self._drop(idle)
            if accepted.family != socket.AF_UNIX:
                with contextlib.suppress(OSError):  # it may have been reset already
                    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_BYTES)
            connection = _Connection()
            self._open.add(connection)
            self._in_use.set()
            connection.opening = asyncio.create_task(self._connect(connection, accepted, new_protocol, tls))
            if count % batch == 0:
                await asyncio.sleep(0)

    async def until_in_use(self) -> None:
        """Chores wait for this, so that an idle server never wakes."""
        await self._in_use.wait()

    async def sweep(self) -> None:
        """Until it is cancelled."""
        while True:
            if not self._open:
                self._in_use.clear()
                await self.until_in_use()
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in list(self._open):
                self._check(connection, now)
            backed_up = sorted((one for one in self._open if one.num_unsent_bytes), key=lambda one: one.drained_at)
            excess = sum(one.num_unsent_bytes for one in backed_up) - limits.MAX_UNSENT_BYTES
            for connection in backed_up:
                if excess > 0 and now - connection.drained_at > _SWEEP_SECONDS:
                    log_rarely("Too much output waits for clients that do not read, so some are being dropped.")
                    excess -= connection.num_unsent_bytes
                    self._drop(connection)

    def drop_all(self) -> None:
        for connection in list(self._open):
            self._drop(connection)

    def _check(self, connection: _Connection, now: float) -> None:
        transport = connection.transport
        unsent = 0
        with contextlib.suppress(AttributeError):  # which Python 3.10 raises for a TLS connection that has just closed
            unsent = transport.get_write_buffer_size() if transport else 0
        if not unsent or unsent < connection.num_unsent_bytes:
            connection.drained_at = now
        connection.num_unsent_bytes = unsent
        if unsent:
            connection.idle_since = now
        # The time for a header counts from the last reply, since nothing tells when its first byte has come.
        patience = limits.MAX_HEADER_SECONDS + (limits.KEEP_ALIVE_SECONDS if connection.num_requests else 0)
        if now - connection.drained_at > limits.MAX_PAUSE_SECONDS:
            log_rarely("A client has read nothing for %d seconds, so its request is ended.", limits.MAX_PAUSE_SECONDS)
            self._drop(connection)
        elif not connection.num_unanswered and now - connection.idle_since > patience:
            self._drop(connection)

    async def _connect(
        self, connection: _Connection, accepted: socket.socket, new_protocol: NewProtocol, tls: ssl.SSLContext | None
    ) -> None:
        def protocol() -> asyncio.Protocol:
            return new_protocol({"connection": connection}, lambda: self._open.discard(connection))

        try:
            with contextlib.suppress(OSError):  # a failed handshake
                loop = asyncio.get_running_loop()
                connection.transport, _ = await loop.connect_accepted_socket(protocol, accepted, ssl=tls)
        finally:
            if connection.transport is None:
                self._open.discard(connection)

    def _drop(self, connection: _Connection) -> None:
        if connection in self._open:
            self._open.remove(connection)
            if connection.transport:
                connection.transport.abort()
            else:
                connection.opening.cancel()


def _worth(connection: _Connection) -> tuple[bool, float]:
    """The lowest is closed first: one that has long failed to send a whole request, or else the one idle longest."""
    is_slow = not connection.num_requests or connection.num_unanswered > 0
    return not (is_slow and time.monotonic() - connection.idle_since > _GRACE_SECONDS), connection.idle_since


def _has_body(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    return "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
