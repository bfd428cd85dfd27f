"""Runs an engine in this process, on the threads of whoever waits for it."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from headrace.core.errors import HeadraceError
from headrace.core.outputs import CompletionOutput
from headrace.core.request import Constraint, Request
from headrace.engine.core import EngineCore
from headrace.frontend.outputs import Generation

T = TypeVar("T")
Event = tuple[Generation, CompletionOutput]


class Driver:
    """Any number of threads and open streams share the engine: each step serves them all."""

    def __init__(self, engine: EngineCore, constrain: Callable[[Request], Constraint | None]) -> None:
        self._constrain = constrain
        self._engine: EngineCore | None = engine
        self._turnstile = threading.Lock()
        self._lock = threading.Lock()
        self._inboxes: dict[int, tuple[Generation, deque[Event]]] = {}  # by request id
        self._abandoned: deque[int] = deque()

    def events(self, generations: Sequence[Generation]) -> Generator[Event, None, None]:
        """Runs `generations` to their end. Closing the iterator cancels the rest."""
        inbox: deque[Event] = deque()
        requests = [(request, generation) for generation in generations for request in generation.requests]
        constraints = [self._constrain(request) for request, _ in requests]
        num_unfinished = len(requests)

        def add(engine: EngineCore) -> None:
            for (request, generation), constraint in zip(requests, constraints, strict=True):
                self._inboxes[request.id] = (generation, inbox)
                engine.scheduler.add(request, constraint)

        try:
            self.run(add)
            while num_unfinished:
                if not inbox:
                    self.run(lambda engine: None if inbox else self._step(engine))  # another's step may have filled it
                while inbox:
                    event = inbox.popleft()
                    num_unfinished -= event[1].finished()
                    yield event
        finally:
            # The garbage collector may run this in the middle of a step, so the next turn does the cancelling.
            if num_unfinished:
                self._abandoned.extend(request.id for request, _ in requests)

    def run(self, action: Callable[[EngineCore], T]) -> T:
        """Between steps. Only a bare `with` is sure to release a lock when a signal handler raises."""
        self._queue_up()
        with self._lock:
            return _deferring_interrupts(lambda: action(self._tidy_engine()))

    def close(self) -> None:
        self._queue_up()
        with self._lock:
            if self._engine:
                self._engine.close()
            self._engine = None
            self._inboxes.clear()

    def _queue_up(self) -> None:
        """The turnstile makes a thread that has just had its turn wait behind one that has not."""
        with self._turnstile, self._lock:
            pass

    def _tidy_engine(self) -> EngineCore:
        if self._engine is None:
            raise HeadraceError("This LLM has been closed. Make a new one.")
        while self._abandoned:
            self._forget(self._engine, self._abandoned.popleft())
        return self._engine

    def _step(self, engine: EngineCore) -> None:
        for update in engine.step():
            if update.request_id not in self._inboxes:
                continue  # a stop string has ended it, before its other accepted drafts
            generation, inbox = self._inboxes[update.request_id]
            if delta := generation.apply(update):
                inbox.append((generation, delta))
                if delta.finished():
                    self._forget(engine, update.request_id)

    def _forget(self, engine: EngineCore, request_id: int) -> None:
        self._inboxes.pop(request_id, None)
        engine.scheduler.remove(request_id)


def _deferring_interrupts(action: Callable[[], T]) -> T:
    """Ctrl-C takes effect between steps, where it cannot lose another caller's token."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        return action()
    pending: list[Any] = []
    is_running = True
    try:
        # It passes signals on afterwards, since another handler's exception can keep it from being removed.
        signal.signal(signal.SIGINT, lambda *given: pending.append(given) if is_running else handler(*given))
        return action()
    finally:
        is_running = False
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])
