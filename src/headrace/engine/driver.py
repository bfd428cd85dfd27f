"""Runs an engine in this process, on the threads of whoever waits for it."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from headrace.core.errors import HeadraceError
from headrace.core.outputs import CompletionOutput
from headrace.core.request import Constraint, Request
from headrace.engine.engine import Engine
from headrace.engine.generation import Generation

Event = tuple[Generation, CompletionOutput]


class Driver:
    """Any number of threads and open streams share the engine: each step serves them all."""

    def __init__(self, engine: Engine, constrain: Callable[[Request], Constraint | None]) -> None:
        self._constrain = constrain
        self._engine: Engine | None = engine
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
        try:
            with self.exclusive() as engine:
                for (request, generation), constraint in zip(requests, constraints, strict=True):
                    self._inboxes[request.id] = (generation, inbox)
                    engine.scheduler.add(request, constraint)
            while num_unfinished:
                if not inbox:
                    with self.exclusive() as engine:
                        if not inbox:
                            self._step(engine)
                while inbox:
                    event = inbox.popleft()
                    num_unfinished -= event[1].finished()
                    yield event
        finally:
            # The garbage collector may run this in the middle of a step, so the next turn does the cancelling.
            if num_unfinished:
                self._abandoned.extend(request.id for request, _ in requests)

    @contextmanager
    def exclusive(self) -> Iterator[Engine]:
        with self._turn(), _interrupts_deferred():
            if self._engine is None:
                raise HeadraceError("This LLM has been closed. Make a new one.")
            while self._abandoned:
                self._forget(self._engine, self._abandoned.popleft())
            yield self._engine

    def close(self) -> None:
        with self._turn():
            if self._engine:
                self._engine.close()
            self._engine = None
            self._inboxes.clear()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The turnstile makes a thread that has just had its turn queue behind one that is waiting."""
        acquired = False
        try:
            with self._turnstile:
                acquired = self._lock.acquire()
            yield
        finally:
            if acquired:
                self._lock.release()

    def _step(self, engine: Engine) -> None:
        for update in engine.step():
            if update.request_id not in self._inboxes:
                continue  # a stop string has ended it, before its other accepted drafts
            generation, inbox = self._inboxes[update.request_id]
            if delta := generation.apply(update):
                inbox.append((generation, delta))
                if delta.finished():
                    self._forget(engine, update.request_id)

    def _forget(self, engine: Engine, request_id: int) -> None:
        self._inboxes.pop(request_id, None)
        engine.scheduler.remove(request_id)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect between steps, where it cannot lose another caller's token."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    pending: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])
