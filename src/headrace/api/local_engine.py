"""An engine in this process, or replicas in others, shared by the threads and streams of an `LLM` or `LLMEngine`."""

import contextlib
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from headrace.api.controls import Controls
from headrace.api.submission import Submission
from headrace.core.errors import HeadraceError
from headrace.core.metrics import Metric
from headrace.core.request import Update
from headrace.core.sampling_params import split_processors
from headrace.engine.build import load_engine
from headrace.engine.client import EngineClient, NoReplicaError
from headrace.engine.local_client import LocalClient
from headrace.engine.logits_processors import chain_of
from headrace.frontend.inputs import InputProcessor
from headrace.frontend.media import MediaReader
from headrace.frontend.metrics import Metrics
from headrace.frontend.outputs import Generation, OutputProcessor, Progress
from headrace.loading.from_transformers import describe
from headrace.loading.model import Model
from headrace.loading.tokenization import Tokenization, load_tokenization

T = TypeVar("T")

_TURN_SECONDS = 0.05  # for which a step waits for the replicas, and so keeps other threads and Ctrl-C waiting


class LocalSubmission(Submission):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.inbox: deque[Progress] = deque()


class LocalEngine:
    """Whoever waits for a result takes a turn at running a step, and each step serves all the callers."""

    def __init__(self, model: Any, keywords: Mapping[str, Any]) -> None:
        options, processors = split_processors(keywords)
        self.client: EngineClient
        with contextlib.ExitStack() as held:
            described = held.enter_context(describe(model, options))
            self._has_replicas = described.options.data_parallel_size > 1
            self.client, tokenization = (_start_replicas if self._has_replicas else _load)(described)
            if self._has_replicas:  # a restart reads the described files again
                held.callback(self.client.close)
                weakref.finalize(self, held.pop_all().close)
        media = MediaReader(tokenization.model, described)
        self.inputs = InputProcessor(tokenization, self.client.call("stats")["max_sequence_len"], processors, media)
        self.controls = Controls(self.client, weakref.proxy(self), tokenization.model)
        self._metrics = Metrics()
        self._routes: dict[int, LocalSubmission] = {}
        self._turnstile = threading.Lock()
        self._lock = threading.Lock()
        self._is_lost_to_fork = False
        if described.options.prefix_cache_dir and not self._has_replicas:  # also if it is dropped, or open at exit
            weakref.finalize(self, _finish_writes, self.client, self._lock, os.getpid())
        _ENGINES.add(self)

    def submission(self, generations: Sequence[Generation]) -> LocalSubmission:
        """It has not begun."""
        self._check_usable()
        if self._has_replicas:  # a bad grammar or processor is refused before anything runs, as a local client does
            firsts = [request for generation in generations for request in generation.requests[:1]]
            for request in {(one.grammar, *map(id, one.logits_processors)): one for one in firsts}.values():
                self.inputs.tokenization.constraint(request)
                chain_of(request)
        return LocalSubmission(OutputProcessor(generations), self.controls.gate, self._routes, self._metrics)

    def next_progress(self, submission: LocalSubmission) -> Progress | None:
        """Steps until there is some. None once the submission has ended or been cancelled."""

        def step_if_needed() -> bool:
            if not (submission.inbox or submission.finished):  # another thread's step may have done the work
                self._step()
            return submission.finished

        while not submission.inbox:
            if self.take_turn(step_if_needed) and not submission.inbox:
                return None
        return submission.inbox.popleft()

    def step(self) -> None:
        self.take_turn(self._step)

    def call(self, name: str, *arguments: Any) -> Any:
        return self.take_turn(lambda: self.client.call(name, *arguments))

    def deliver(self, updates: list[Update]) -> None:
        """Those that no step has made."""
        self.take_turn(lambda: self._route(updates))

    def metrics(self) -> list[Metric]:
        return self._metrics.snapshot(self.inputs.model.options.model, self.call("stats"), len(self._routes))

    def close(self) -> None:
        if not self._is_lost_to_fork:
            self.take_turn(self.client.close)

    def note_fork(self) -> None:
        """In the child, which has none of the parent's other threads."""
        uses_torch = self.inputs.model.options.backend not in ("cpu", "reference")  # whose thread pool would hang
        self._is_lost_to_fork |= self._lock.locked() or uses_torch
        self._turnstile = threading.Lock()

    def take_turn(self, action: Callable[[], T]) -> T:
        """Between steps. Only a bare `with` is sure to release a lock when a signal handler raises."""
        self._check_usable()
        with self._turnstile, self._lock:  # a thread that has just had its turn waits here behind one that has not
            pass
        with self._lock:
            return _deferring_interrupts(action)

    def _check_usable(self) -> None:
        if self._is_lost_to_fork:
            raise HeadraceError(
                "An engine cannot be used from a forked process if it was in the middle of a step, or runs on torch. "
                "Load the model in that process."
            )

    def _step(self) -> None:
        try:
            self._route(self.controls.gate.updates())
        except NoReplicaError as error:
            self.controls.gate.abort(error.request_ids)
            self._route([Update(one, [], 0, time.monotonic(), None, "error", str(error)) for one in error.request_ids])

    def _route(self, updates: list[Update]) -> None:
        for update in updates:
            submission = self._routes.get(update.request_id)
            if submission and (progress := submission.process(update)):
                submission.inbox.append(progress)


_ENGINES: weakref.WeakSet[LocalEngine] = weakref.WeakSet()


def _load(model: Model) -> tuple[EngineClient, Tokenization]:
    tokenizations: list[Tokenization] = []
    core = load_engine(model, meanwhile=lambda: tokenizations.append(load_tokenization(model)))
    return LocalClient(core, tokenizations[0].constraint), tokenizations[0]


def _start_replicas(model: Model) -> tuple[EngineClient, Tokenization]:
    from headrace.engine.replicas.client import ReplicaClient

    client = ReplicaClient(model.options, patience_seconds=_TURN_SECONDS)
    return client, client.wait_until_loaded()


def _finish_writes(client: EngineClient, lock: threading.Lock, process: int) -> None:
    if os.getpid() == process:
        with lock, contextlib.suppress(HeadraceError):  # it has been closed, which finished them
            client.call("finish_writes")


def _note_fork() -> None:
    for engine in _ENGINES:
        engine.note_fork()


os.register_at_fork(after_in_child=_note_fork)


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
