"""Runs an engine in a process of its own, where its steps never wait for this one's Python."""

import contextlib
import os
import pickle
import signal
import subprocess
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from threading import Lock
from typing import TYPE_CHECKING, Any

from headrace.core.children import Outbox, how_it_ended, reserve_standard_streams, start_child
from headrace.core.errors import EngineDeadError, HeadraceError, ModelError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.request import Request, Update
from headrace.engine import messages
from headrace.engine.watchdog import STALLED_TICKS, TICK_SECONDS, Watchdog

if TYPE_CHECKING:
    from headrace.loading.tokenization import Tokenization

_SHUT_DOWN = "This engine has been shut down. Make a new one."
_STOP_SECONDS = 60.0  # for a step to end, and for the prefix cache on disk to be written
_STALLED = (
    f"The engine's process has been stopped or stuck for {STALLED_TICKS * TICK_SECONDS:g} seconds or more. "
    "Let it continue, or start Headrace again."
)


class ProcessClient:
    """A `RemoteClient`."""

    def __init__(self, options: EngineOptions) -> None:
        self.stats: dict[str, Any] = {}  # as of the latest step
        self.ended: Future[str] = Future()  # with the reason
        self.ended.set_running_or_notify_cancel()  # so that nobody who waits for it can cancel it
        reserve_standard_streams()
        ours, theirs = Pipe()
        with theirs:
            self._process = start_child(
                "headrace.engine.process", f"{theirs.fileno()} {os.getpid()}", [theirs.fileno()]
            )
        self._connection: Connection = ours
        self._outbox = Outbox(ours)
        self._calls: deque[Future[Any]] = deque()
        self._call_lock = Lock()  # keeps them in the order of their messages
        self._is_closed = False
        self._writes_to_disk = bool(options.prefix_cache_dir)
        self._owner = os.getpid()
        self._owes_report = False
        waits_for_ranks = options.num_ranks > 1 or options.distributed_executor_backend == "ray"
        self._watchdog = Watchdog(
            self._process.pid, waits_for_ranks=waits_for_ranks, has_heartbeat=options.backend == "cpu"
        )
        self._send(messages.Load(options))

    @property
    def process_ids(self) -> list[int]:
        return [self._process.pid]

    def wait_until_loaded(self) -> "Tokenization":
        try:
            tokenization: Tokenization = pickle.loads(self._receive().tokenization)
            self.stats, self._owes_report = self._receive().stats, False
        except BaseException as error:
            self.close()
            self._connection.close()
            if isinstance(error, EngineDeadError):
                raise ModelError(str(error)) from None
            raise
        return tokenization

    def add(self, requests: Sequence[Request]) -> None:
        self.check_alive()
        self._send(messages.Add(list(requests)))

    def set_paused(self, request_ids: Sequence[int], is_paused: bool) -> None:
        self._send(messages.SetPaused(list(request_ids), is_paused))

    def abort(self, request_ids: Sequence[int]) -> None:
        self._send(messages.Abort(list(request_ids)))

    def call(self, name: str, *arguments: Any) -> Any:
        result: Future[Any] = Future()
        self.check_alive()  # also before the lock, which may have been held at a fork
        with self._call_lock:
            self.check_alive()
            self._calls.append(result)
            self._send(messages.Call(name, arguments))
        return result.result()

    def updates(self) -> list[Update]:
        try:
            while not self._connection.poll(TICK_SECONDS):
                self._watch()
            report: messages.Report | messages.Heartbeat = self._read()
        except Exception as error:
            raise self._end(error) from None
        self._watchdog.reset()
        if isinstance(report, messages.Heartbeat):
            return []
        self.stats = report.stats
        self._owes_report = bool(report.stats["num_running"] or report.stats["num_waiting"])
        for result in report.results:
            call = self._calls.popleft()
            if isinstance(result, HeadraceError):
                call.set_exception(result)
            else:
                call.set_result(result)
        return report.updates

    def check_alive(self) -> None:
        if os.getpid() != self._owner:
            raise EngineDeadError("An AsyncLLM cannot be used from a forked process. Make one in that process.")
        if self._is_closed or self.ended.done():
            raise EngineDeadError(self.ended.result() if self.ended.done() else _SHUT_DOWN)

    def check_health(self) -> None:
        self.check_alive()
        if self._watchdog.is_stalled:
            raise HeadraceError(_STALLED, code="engine_stalled")

    def close(self) -> None:
        self._is_closed = True
        if os.getpid() != self._owner:
            return
        try:
            if self._writes_to_disk and self.stats and not self._watchdog.is_stalled:
                self._send(messages.Stop())
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_STOP_SECONDS)
        finally:
            self._stop_process()

    def _stop_process(self) -> None:
        self._process.kill()
        self._process.wait()
        self._outbox.close()

    def _send(self, message: object) -> None:
        self._owes_report = True
        self._outbox.put(pickle.dumps(message))

    def _receive(self) -> Any:
        """The next message that is not a heartbeat."""
        while isinstance(message := self._read(), messages.Heartbeat):
            pass
        return message

    def _read(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            hint = " If memory ran out, lower --kv-cache-tokens." if status == -signal.SIGKILL else ""
            reason = f"The engine's process ended {how_it_ended(status)}, so Headrace must be started again.{hint}"
            raise EngineDeadError(_SHUT_DOWN if self._is_closed else reason) from None
        if isinstance(message, messages.Failure):
            raise message.error
        return message

    def _watch(self) -> None:
        was_stalled = self._watchdog.is_stalled
        self._watchdog.tick(has_work=self._owes_report)
        if self._watchdog.is_stalled and not was_stalled:
            logger.error("%s", _STALLED)

    def _end(self, cause: Exception) -> EngineDeadError:
        reason = str(cause) if isinstance(cause, HeadraceError) else f"The engine's messages are damaged ({cause!r})."
        self._stop_process()
        self._connection.close()
        with self._call_lock:
            self.ended.set_result(reason)
        for result in self._calls:
            result.set_exception(EngineDeadError(reason))
        return EngineDeadError(reason)
