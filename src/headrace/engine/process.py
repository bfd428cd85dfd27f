"""The engine's own process: a local client, driven over a socket. It ends when that socket closes."""

import contextlib
import os
import pickle
import queue
import threading
import time
import traceback
from concurrent.futures import Future
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from headrace.core import heartbeat
from headrace.core.errors import HeadraceError, ModelError, RequestError
from headrace.core.request import Constraint, LogitsProcessor, Request, Update
from headrace.engine import messages
from headrace.engine.build import load_engine
from headrace.engine.core import EngineCore
from headrace.engine.local_client import LocalClient
from headrace.engine.logits_processors import chain_of
from headrace.engine.marks import Marks
from headrace.loading.model import Model
from headrace.loading.tokenization import Tokenization, load_tokenization

_CHECK_SECONDS = 1.0
_IDLE_SECONDS = 10.0  # so that an idle engine hardly ever wakes


class EngineProcess:
    """The main thread steps, another reads the socket, a third compiles grammars and imports logits processors,
    and a fourth reports that a long step is getting on.
    """

    def __init__(self, connection: Connection, parent: int, marks: Marks | None) -> None:
        self._connection = connection
        self._parent = parent
        self._marks = marks  # of a replica
        self._order: Future[messages.Load] = Future()
        self._client: LocalClient
        self._pickled_tokenization = b""
        self._unprepared: queue.SimpleQueue[tuple[int, list[Request]]] = queue.SimpleQueue()  # with their caller
        self._sending = threading.Lock()
        self._is_active = threading.Event()  # from a message until the engine has been idle for a while
        self._preparing: set[int] = set()  # the ids of those that have not been aborted meanwhile
        # Only the main thread touches these.
        self._paused: set[int] = set()  # ids that were paused while they were being prepared
        self._refusals: list[Update] = []
        self._results: list[Any] = []

    def run(self) -> NoReturn:
        threading.Thread(target=self._receive, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            self._load()
            threading.Thread(target=self._prepare, daemon=True).start()
            self._serve()
        except HeadraceError as error:
            self._send(messages.Failure(error))
        except MemoryError:
            self._send(messages.Failure(ModelError("The engine ran out of memory. Lower kv_cache_tokens.")))
        except ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _load(self) -> None:
        options, placement, state = self._order.result()
        model = Model(placement.settle(options) if placement else options)

        def describe() -> None:
            self._pickled_tokenization = pickle.dumps(load_tokenization(model))
            self._send(messages.Description(self._pickled_tokenization))

        core = load_engine(
            model.with_weights(state[0]) if state else model,
            show_progress=not (placement and placement.index),
            meanwhile=describe,
            expects_arrivals=True,
        )
        if state:
            core.set_state(*state)
        self._client = LocalClient(core, self._constraint, self._processor)

    def _serve(self) -> NoReturn:
        client, core = self._client, self._client.core
        updates: list[Update] = []
        options = self._order.result().options
        needs_checks = (
            options.num_ranks > 1 or options.distributed_executor_backend == "ray" or options.prefix_cache_dir
        )
        while True:
            self._send(messages.Report(self._refusals + updates, core.stats(), self._results))
            self._refusals, self._results = [], []
            while not client.wait(_CHECK_SECONDS if needs_checks or self._is_active.is_set() else _IDLE_SECONDS):
                self._is_active.clear()
                core.check()
            self._is_active.set()
            updates = client.updates()

    def _send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def _beat(self) -> None:
        """It also watches the parent, since a process that the parent has forked keeps the socket open."""
        try:
            count = heartbeat.count()
            while os.getppid() == self._parent:
                self._is_active.wait(_IDLE_SECONDS)
                time.sleep(_CHECK_SECONDS)
                earlier, count = count, heartbeat.count()
                if count != earlier:
                    self._send(messages.Heartbeat())
        finally:
            os._exit(0)

    def _receive(self) -> None:
        try:
            while True:
                self._dispatch(self._connection.recv())
                self._is_active.set()
        finally:
            os._exit(0)  # even in the middle of loading or of a step

    def _dispatch(self, message: object) -> None:
        match message:
            case messages.Load():
                self._order.set_result(message)
            case messages.Add(requests, caller) if any(one.grammar or one.logits_processors for one in requests):
                self._preparing.update(request.id for request in requests)
                self._unprepared.put((requests[0].id if caller is None else caller, requests[::-1]))
            case messages.Add(requests, caller):
                self._client.add(requests, caller)
            case messages.SetPaused(request_ids, is_paused):
                self._client.defer(partial(self._set_paused, request_ids, is_paused))
            case messages.Abort(request_ids):
                self._preparing.difference_update(request_ids)
                self._client.abort(request_ids)
                self._client.defer(partial(self._set_paused, request_ids, False))
            case messages.Stop():
                self._client.defer(_stop)
            case messages.Refusal(error):
                self._client.defer(lambda _: self._results.append(error))
            case messages.Call(name, arguments):
                self._client.defer(partial(self._call, name, arguments))

    def _call(self, name: str, arguments: tuple[Any, ...], core: EngineCore) -> None:
        try:
            self._results.append(getattr(core, name)(*arguments))
        except HeadraceError as error:
            self._results.append(error)

    def _set_paused(self, request_ids: list[int], is_paused: bool, core: EngineCore) -> None:
        if is_paused:
            self._paused.update(self._preparing.intersection(request_ids))
        else:
            self._paused.difference_update(request_ids)
        core.set_paused(request_ids, is_paused)

    def _prepare(self) -> None:
        """One sequence at a time, taking turns between calls, so that a call with many holds up no other."""
        while True:
            caller, requests = self._unprepared.get()
            if (request := requests.pop()).id in self._preparing:
                self._add_slowly(request, caller)
            if requests:
                self._unprepared.put((caller, requests))

    def _add_slowly(self, request: Request, caller: int) -> None:
        try:
            with self._marks.preparing(request.id) if self._marks else contextlib.nullcontext():
                self._client.add([request], caller)
            self._client.defer(lambda core: core.set_paused(self._paused & {request.id}, True))
        except BaseException as error:  # whatever it is, it must end only this request
            reason = str(error) if isinstance(error, RequestError) else f"The request could not be set up: {error!r}"
            refusal = Update(request.id, [], 0, time.monotonic(), finish_reason="error", error=reason)
            self._client.defer(lambda _: self._refusals.append(refusal))
        if request.id not in self._preparing:
            self._client.abort([request.id])  # the first abort came before the request had been added
        self._preparing.discard(request.id)

    def _constraint(self, request: Request) -> Constraint | None:
        return self._tokenization.constraint(request) if request.grammar else None

    def _processor(self, request: Request) -> LogitsProcessor | None:
        processor = chain_of(request)
        return self._marks.around(processor, request.id) if processor and self._marks else processor

    @cached_property
    def _tokenization(self) -> Tokenization:
        """A tokenizer takes memory, and only grammars need one here."""
        tokenization: Tokenization = pickle.loads(self._pickled_tokenization)
        return tokenization


def _stop(core: EngineCore) -> NoReturn:
    core.close()
    os._exit(0)


def main(argument: str) -> NoReturn:
    parent, connection, *marks = map(int, argument.split())
    EngineProcess(Connection(connection), parent, Marks(marks[0]) if marks else None).run()
