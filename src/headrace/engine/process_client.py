"""Runs an engine in a process of its own, where its steps never wait for this one's Python."""

import os
import pickle
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Lock
from typing import TYPE_CHECKING, Any

from headrace.core.errors import EngineDeadError, HeadraceError, ModelError, RankLostError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.request import Request, Update
from headrace.engine import messages
from headrace.engine.link import STALLED, ChildLink, Death, Link, LinkError

if TYPE_CHECKING:
    from headrace.loading.tokenization import Tokenization

SHUT_DOWN = "This engine has been shut down. Make a new one."
_STOP_SECONDS = 60.0  # for a step to end, and for the prefix cache on disk to be written
_STALLED = f"{STALLED} Let it continue, or start Headrace again."


class ProcessClient:
    """A `RemoteClient`. A replica is given its `link`, and the arguments of the latest `set_state` as its `state`."""

    def __init__(self, options: EngineOptions, link: Link | None = None, state: messages.State | None = None) -> None:
        self.stats: dict[str, Any] = {}
        self.ended = new_ending()
        self.death = Death(SHUT_DOWN)  # once it has ended
        self.link = link or ChildLink(options)
        self._calls: deque[Future[Any]] = deque()
        self._call_lock = Lock()  # keeps them in the order of their messages
        self._is_closed = False
        self._writes_to_disk = bool(options.prefix_cache_dir)
        self._owner = os.getpid()
        self._owes_report = False
        self._send(messages.Load(options, self.link.placement, state))

    @property
    def process_ids(self) -> list[int]:
        return [] if self.link.host else [self.link.pid]

    def wait_until_loaded(self) -> "Tokenization":
        return self._load(pickle.loads)  # type: ignore[no-any-return]

    def wait_until_ready(self) -> None:
        """In place of `wait_until_loaded`, for one whose tokenizer is not needed."""
        self._load(len)

    def add(self, requests: Sequence[Request], caller: int | None = None) -> None:
        self.check_alive()
        self._send(messages.Add(list(requests), caller))

    def set_paused(self, request_ids: Sequence[int], is_paused: bool) -> None:
        self._send(messages.SetPaused(list(request_ids), is_paused))

    def abort(self, request_ids: Sequence[int]) -> None:
        self._send(messages.Abort(list(request_ids)))

    def call(self, name: str, *arguments: Any) -> Any:
        return self.begin_call(name, *arguments).result()

    def begin_call(self, name: str, *arguments: Any) -> Future[Any]:
        result: Future[Any] = Future()
        self.check_alive()  # also before the lock, which may have been held at a fork
        with self._call_lock:
            self.check_alive()
            self._calls.append(result)
            self._send(messages.Call(name, arguments))
        return result

    def updates(self) -> list[Update]:
        try:
            report: messages.Report | messages.Heartbeat = self._read(is_loading=False)
        except Exception as error:
            raise self._end(error) from None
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
        for update in report.updates if self.link.clock_offset else ():
            update.admitted_at += self.link.clock_offset
        return report.updates

    def check_alive(self) -> None:
        check_owner(self._owner)
        if self._is_closed or self.ended.done():
            raise EngineDeadError(self.ended.result() if self.ended.done() else SHUT_DOWN)

    def check_health(self) -> None:
        self.check_alive()
        if self.link.is_stalled:
            raise HeadraceError(_STALLED, code="engine_stalled")

    def close(self) -> None:
        self._is_closed = True
        if os.getpid() != self._owner:
            return
        try:
            if self._writes_to_disk and self.stats and not (self.link.is_stalled or self.ended.done()):
                self._send(messages.Stop())
                self.link.wait(_STOP_SECONDS)
        finally:
            self.link.kill()

    def _send(self, message: object) -> None:
        self._owes_report = True
        self.link.send(message)

    def _load(self, read_tokenization: Any) -> Any:
        try:
            tokenization = read_tokenization(self._receive().tokenization)
            self.stats, self._owes_report = self._receive().stats, False
        except BaseException as error:
            reason = self._death_of(error).reason
            self.close()
            self.link.close()
            if isinstance(error, LinkError):
                raise ModelError(reason) from None
            raise
        return tokenization

    def _receive(self) -> Any:
        """While it loads, the next message that is not a heartbeat."""
        while isinstance(message := self._read(is_loading=True), messages.Heartbeat):
            pass
        return message

    def _read(self, *, is_loading: bool) -> Any:
        was_stalled = False
        while (data := self.link.receive(has_work=self._owes_report and not is_loading)) is None:
            if self.link.is_stalled and not was_stalled:
                logger.error("%s", _STALLED)
            was_stalled = self.link.is_stalled
        if isinstance(message := pickle.loads(data), messages.Failure):
            raise message.error
        return message

    def _death_of(self, cause: BaseException) -> Death:
        if isinstance(cause, LinkError):
            return Death(SHUT_DOWN) if self._is_closed else cause.death
        if isinstance(cause, HeadraceError):
            return Death(str(cause), is_crash=not isinstance(cause, RankLostError))
        return Death(f"The engine's messages are damaged ({cause!r}).", is_crash=True)

    def _end(self, cause: Exception) -> EngineDeadError:
        self.death = self._death_of(cause)
        self.link.close()
        with self._call_lock:
            self.ended.set_result(self.death.reason)
        for result in self._calls:
            result.set_exception(EngineDeadError(self.death.reason))
        return EngineDeadError(self.death.reason)


def new_ending() -> Future[str]:
    ended: Future[str] = Future()
    ended.set_running_or_notify_cancel()  # so that nobody who waits for it can cancel it
    return ended


def check_owner(process: int) -> None:
    if os.getpid() != process:
        raise EngineDeadError(
            "An AsyncLLM, or an engine with replicas, cannot be used from a forked process. Make one in that process."
        )
