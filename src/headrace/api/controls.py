"""Puts an engine to sleep, wakes it, and changes its weights, each at a moment when no request is in it."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from headrace.api.gate import ABORTED, Gate
from headrace.core.checks import Checker
from headrace.core.errors import HeadraceError, ModelError, RequestError
from headrace.core.locks import ForkSafeLock
from headrace.core.request import Request, Update
from headrace.engine.client import EngineClient
from headrace.loading.model_facts import ModelFacts

if TYPE_CHECKING:
    from headrace.weights.snapshot import Snapshot

_MEMORY_TAGS = frozenset({"weights", "kv_cache"})
_OF_ARRAYS = " Of a torch model, give state_dict(), which has its buffers too, with any LoRA merged."
_POLL_SECONDS = 0.002

_check = Checker(RequestError)


class Driver(Protocol):
    """How the owner of an engine client runs it. Any thread may call these."""

    def call(self, name: str, *arguments: Any) -> Any: ...

    def step(self) -> None:
        """Lets the requests get a little further. It raises if they cannot."""

    def deliver(self, updates: list[Update]) -> None:
        """To the requests' callers."""


class BackgroundDriver:
    """For a client whose updates another thread takes."""

    def __init__(
        self, client: EngineClient, check_alive: Callable[[], None], deliver: Callable[[list[Update]], None]
    ) -> None:
        self.call, self._check_alive, self._deliver = client.call, check_alive, deliver

    def step(self) -> None:
        self._check_alive()
        time.sleep(_POLL_SECONDS)

    def deliver(self, updates: list[Update]) -> None:
        self._deliver(updates)


class Controls:
    """Requests must reach the engine through `gate`. Changes take turns, from any thread."""

    def __init__(
        self,
        client: EngineClient,
        driver: Driver,
        model: ModelFacts,
        on_pass: Callable[[Sequence[Request]], None] | None = None,
    ) -> None:
        self.gate = Gate(client, on_pass)
        self.snapshot: Snapshot | None = None  # of the latest update, which `update_weights` also takes
        self._driver, self._model = driver, model
        self._lock = ForkSafeLock()
        self._level: int | None = None  # of the sleep
        self._keeps_requests = False
        self._asleep: frozenset[str] = frozenset()  # the tags that have yet to be woken
        self._series: set[object] = set()  # one for each open `same_weights` block
        self._is_changing = False

    @property
    def is_sleeping(self) -> bool:
        return self._level is not None

    @property
    def is_pinned(self) -> bool:
        """Whether the engine is, or is becoming, something else than a new load of its model would be."""
        return self.is_sleeping or self.snapshot is not None or self._is_changing

    def sleep(self, level: int, mode: str) -> None:
        level = _check.integer("level", level, 0, 2)
        _check.choice("mode", mode, ("abort", "wait", "keep"))
        with self._change(waits=mode == "wait"):
            level = max(level, self._level or 0)
            if mode == "keep" and level:
                raise RequestError(f"Requests cannot be kept at level {level}. Use level 0, or mode 'wait' or 'abort'.")
            if level == 1:
                self._driver.call("check_sleep")
            if mode != "keep":
                self.gate.shut(refuses=True, freezes=False)
                self._driver.deliver(self.gate.release_held())
                self._drain(mode)
            self._level, self._keeps_requests = level, mode == "keep"
            if level:
                self._asleep = _MEMORY_TAGS
                self._driver.call("set_state", self.snapshot, level)

    def wake_up(self, tags: Iterable[str] | None) -> bool:
        if isinstance(tags, str) or not isinstance(tags, Iterable | None):
            _check.refuse("tags", tags, "a list")
        known = ("weights", "kv_cache", "scheduling")
        woken = known if tags is None else [_check.choice("each of tags", tag, known) for tag in tags]
        with self._change(waits=False):
            if self._asleep.difference(woken):
                self._asleep = self._asleep.difference(woken)
                return False
            if level := self._level:
                self._set_state(self.snapshot, 0, level)
            self._level, self._asleep = None, frozenset()
            return True

    def update_weights(self, weights: object, mode: str) -> None:
        from headrace.loading.new_weights import snapshot_of

        if mode == "keep":
            raise RequestError("A request that is kept would mix old and new weights. Use mode 'wait' or 'abort'.")
        _check.choice("mode", mode, ("wait", "abort"))
        with self._change(waits=mode == "wait"):
            hint = ""
            try:
                snapshot = snapshot_of(weights, self._model, self.snapshot)
                hint = _OF_ARRAYS * (not isinstance(weights, str | os.PathLike))
                self._driver.call("check_weights", snapshot)
            except HeadraceError as error:
                if isinstance(error, ValueError):  # and otherwise the engine has failed
                    raise ModelError(f"The weights have not been changed. {error}{hint}") from None
                raise
            self.gate.shut(refuses=self.is_sleeping and not self._keeps_requests, freezes=False)
            self._drain(mode)
            self._set_state(snapshot, self._level or 0, self._level or 0)

    @contextlib.contextmanager
    def same_weights(self) -> Iterator[None]:
        """For a result that is made of several requests in turn, such as a beam search or a transcript.

        A change with the mode "wait" waits for the block to end. After any other update, the block ends by raising.
        """
        series = object()
        try:
            with self._lock:
                self._series.add(series)
                snapshot = self.snapshot
            yield
            self._check_same(snapshot)
        finally:
            self._series.discard(series)

    @contextlib.asynccontextmanager
    async def same_weights_async(self) -> AsyncIterator[Callable[[], None]]:
        """Likewise, but it is what it gives that raises. Call that before each use of a result."""
        import asyncio  # which programs that use only `LLM` never import

        series = object()
        try:
            self._series.add(series)
            while self._is_changing:  # which a change sets before it looks for series
                self._series.discard(series)
                await asyncio.sleep(_POLL_SECONDS)
                self._series.add(series)
            yield partial(self._check_same, self.snapshot)
        finally:
            self._series.discard(series)

    def _check_same(self, snapshot: "Snapshot | None") -> None:
        if snapshot is not self.snapshot:
            raise HeadraceError(ABORTED, code="engine_sleeping")

    @contextlib.contextmanager
    def _change(self, *, waits: bool) -> Iterator[None]:
        """However it ends, the gate is then as the engine's state calls for."""
        with self._lock:
            try:
                self._is_changing = True
                while waits and self._series and not self.is_sleeping:
                    time.sleep(_POLL_SECONDS)
                yield
            finally:
                self._is_changing = False
                if self.is_sleeping:
                    self.gate.shut(refuses=not self._keeps_requests, freezes=self._keeps_requests)
                    failures = [] if self._keeps_requests else self.gate.refuse_held()
                else:
                    failures = self.gate.open()
                if failures:
                    self._driver.deliver(failures)

    def _drain(self, mode: str) -> None:
        if mode == "abort":
            self._driver.deliver(self.gate.abort_running())
        while not self.gate.is_drained:
            self._driver.step()

    def _set_state(self, snapshot: "Snapshot | None", level: int, earlier_level: int) -> None:
        """If any replica fails, all go back to the earlier state. If that fails too, they sleep until an update."""
        earlier, self.snapshot = self.snapshot, snapshot  # Ctrl-C comes only after the call has taken effect
        if not (failure := self._try_state(level)):
            return
        self.snapshot = earlier
        if self._try_state(earlier_level):
            self._level, self._keeps_requests, self._asleep = 2, False, _MEMORY_TAGS
            self._driver.call("set_state", earlier, 2)
            failure += (
                " The earlier weights cannot be loaded either, so the engine sleeps until it is updated and woken."
            )
        raise ModelError(failure)

    def _try_state(self, level: int) -> str:
        """Returns any failure's message. The error itself would keep a half-loaded back end in memory."""
        try:
            self._driver.call("set_state", self.snapshot, level)
        except HeadraceError as error:
            if error.code == "engine_stopped":
                raise
            return str(error)
        return ""
