"""Starts the engine's process and passes it requests, from an event loop."""

import asyncio
import dataclasses
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any

from headrace.core.children import LENGTH_BYTES, how_it_ended, reserve_standard_streams, start_child
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.request import Request, Update
from headrace.server import wire
from headrace.server.errors import ApiError
from headrace.server.watchdog import STALLED_TICKS, TICK_SECONDS, Watchdog

Listener = Callable[[Update | ApiError], None]

_STALLED = (
    f"The engine's process has been stopped or stuck for {STALLED_TICKS * TICK_SECONDS:g} seconds or more. "
    "Let it continue, or start Headrace again."
)


class EngineClient:
    """`death` completes, with the reason, if the process ends before `close`."""

    def __init__(self, options: EngineOptions) -> None:
        self.stats: dict[str, Any] = {}
        self.death: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._listeners: dict[int, Listener] = {}
        reserve_standard_streams()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = start_child("headrace.server.worker", str(theirs.fileno()), [theirs.fileno()])
        self._socket.sendall(wire.frame(wire.Load(dataclasses.asdict(options))))
        self._writer: asyncio.StreamWriter | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._owes_report = False  # also for requests whose clients have since left
        waits_for_ranks = options.num_ranks > 1 or options.distributed_executor_backend == "ray"
        self._watchdog = Watchdog(self._process.pid, waits_for_ranks=waits_for_ranks)

    @property
    def num_sequences(self) -> int:
        return len(self._listeners)

    async def wait_until_loaded(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        if reason := await self._receive(reader):
            raise ModelError(reason)
        self._tasks = [asyncio.create_task(self._receive_all(reader)), asyncio.create_task(self._watch())]

    def add(self, requests: Sequence[Request], listener: Listener) -> None:
        self.check_alive()
        self._send(wire.Add(list(requests)))
        self._listeners.update({request.id: listener for request in requests})

    def cancel(self, request_ids: Sequence[int]) -> None:
        if live := [request_id for request_id in request_ids if self._listeners.pop(request_id, None)]:
            self._send(wire.Cancel(live))

    def check_alive(self) -> None:
        if self.death.done():
            raise ApiError(503, self.death.result(), code="engine_stopped")

    def check_health(self) -> None:
        self.check_alive()
        if self._watchdog.is_stalled:
            raise ApiError(503, _STALLED, code="engine_stalled")

    def fail_all(self, error: ApiError) -> None:
        for listener in set(self._listeners.values()):
            listener(error)
        self.cancel(list(self._listeners))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()
        (self._writer or self._socket).close()

    def _send(self, message: wire.Add | wire.Cancel) -> None:
        if self._writer and not self.death.done():
            self._writer.write(wire.frame(message))
            self._owes_report = True

    async def _watch(self) -> None:
        while not self.death.done():
            was_stalled = self._watchdog.is_stalled
            self._watchdog.tick(has_work=self._owes_report)
            if self._watchdog.is_stalled and not was_stalled:
                logger.error("%s", _STALLED)
            await asyncio.sleep(TICK_SECONDS)

    async def _receive_all(self, reader: asyncio.StreamReader) -> None:
        reason = "The server lost track of its engine."
        try:
            while not (ended := await self._receive(reader)):
                pass
            reason = ended
        finally:
            self.death.set_result(reason)
            self.fail_all(ApiError(503, reason, code="engine_stopped"))

    async def _receive(self, reader: asyncio.StreamReader) -> str | None:
        """Handles one message. Returns the reason if the engine has stopped."""
        try:
            length = int.from_bytes(await reader.readexactly(LENGTH_BYTES), "little")
            message = wire.from_engine.decode(await reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await asyncio.to_thread(self._process.wait)
            hint = " If memory ran out, lower --kv-cache-tokens." if status == -signal.SIGKILL else ""
            return f"The engine's process ended {how_it_ended(status)}, so Headrace must be started again.{hint}"
        if isinstance(message, wire.Failure):
            return message.message
        self.stats = message.stats
        for update in message.updates:
            find = self._listeners.pop if update.finish_reason else self._listeners.get
            if listener := find(update.request_id, None):
                listener(update)
        self._owes_report = bool(self._listeners)
        self._watchdog.reset()
        return None
