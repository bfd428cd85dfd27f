"""A client over several clients.

Each replica's supervisor has a thread. One more thread owns the dispatcher, and all others post their work to it, so
nothing here takes a lock.
"""

import atexit
import contextlib
import os
import queue
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed, wait
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.core import resources
from headrace.core.errors import EngineDeadError, ModelError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.request import Request, Update
from headrace.engine.client import NoReplicaError
from headrace.engine.link import ChildLink, Death, Link
from headrace.engine.logits_processors import portable
from headrace.engine.messages import State
from headrace.engine.placement import Placement
from headrace.engine.process_client import SHUT_DOWN, ProcessClient, check_owner, new_ending
from headrace.engine.replicas.dispatcher import Dispatcher
from headrace.engine.replicas.stats import Totals
from headrace.engine.replicas.supervisor import Supervisor

if TYPE_CHECKING:
    from headrace.loading.tokenization import Tokenization

T = TypeVar("T")

_FAILED_STARTS = 2  # of every replica, after which requests stop waiting for one
_CALL_ATTEMPTS = 2  # if every replica dies before it answers. No more, since the call may be the cause
_EXIT_SECONDS = 2.0
_POLL_SECONDS = 0.1
_NEEDING_NO_REPLICA = ("stats", "set_thread_share")  # of the calls


class ReplicaClient:
    """A `RemoteClient`. `updates` returns nothing after `patience_seconds` without any."""

    def __init__(self, options: EngineOptions, *, patience_seconds: float | None = None) -> None:
        self.ended = new_ending()
        self.state: State | None = None
        self._options, self._patience_seconds = options, patience_seconds
        self._owner = os.getpid()
        self._is_closed = False
        self._thread_share = 0  # none has been set
        self._max_length = 0  # which every replica allows
        self._up: dict[int, ProcessClient] = {}  # replaced at each change, so that any thread may read it
        self._latest: ProcessClient | None = None  # to have been up
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[list[Update] | NoReplicaError | None] = queue.SimpleQueue()
        self._dispatcher = Dispatcher(
            options.data_parallel_size,
            window=2 * options.total_num_seqs,
            by_prefix=options.enable_prefix_caching,
            clock=time.monotonic,
            post=self._work.put,
        )
        new_link = _link_maker(options)
        self._supervisors = [Supervisor(index, options, new_link, self) for index in range(options.data_parallel_size)]
        atexit.register(self._close_at_exit)
        threading.Thread(target=self._dispatch, name="dispatcher", daemon=True).start()
        for supervisor in self._supervisors:
            supervisor.thread.start()

    @property
    def stats(self) -> Mapping[str, Any]:
        client = next(iter(self._up.values()), self._latest)
        settings = ChainMap({"max_sequence_len": self._max_length}, client.stats if client else {})
        return Totals(settings, self._stats_by_replica)

    @property
    def process_ids(self) -> list[int]:
        return [pid for supervisor in self._supervisors for pid in supervisor.process_ids]

    def wait_until_loaded(self) -> "Tokenization":
        try:
            for loaded in as_completed(supervisor.loaded for supervisor in self._supervisors):
                loaded.result()
            firsts = [supervisor.first_stats for supervisor in self._supervisors]
            self._max_length = min(stats["max_sequence_len"] for stats in firsts)
            if self._options.backend == "cpu" and len({stats["fingerprint"] for stats in firsts}) > 1:
                raise ModelError(
                    f"The replicas' copies of {self._options.model} differ. "
                    "Give every host the same files and the same version of Headrace."
                )
        except BaseException:
            self.close()
            raise
        tokenization = self._supervisors[0].loaded.result()
        assert tokenization
        tokenization.model = replace(tokenization.model, options=self._options)  # and not as one replica has them
        return tokenization

    def add(self, requests: Sequence[Request]) -> None:
        """While every replica is down, they wait for one to start."""
        self.check_alive()
        if requests:
            processors = {id(one): one for request in requests for one in request.logits_processors}
            pickled = {key: portable(processor) for key, processor in processors.items()}
            self._work.put(partial(self._add, [self._for_any_replica(request, pickled) for request in requests]))

    def set_paused(self, request_ids: Sequence[int], is_paused: bool) -> None:
        self._work.put(partial(self._dispatcher.set_paused, list(request_ids), is_paused))

    def abort(self, request_ids: Sequence[int]) -> None:
        self._work.put(partial(self._dispatcher.abort, list(request_ids)))

    def call(self, name: str, *arguments: Any) -> Any:
        """On every replica that is up, or else on the first to start. It raises any refusal once all have answered."""
        for _ in range(_CALL_ATTEMPTS):
            self._check_open()
            begin = partial(self._begin_calls, name, arguments)
            while not ((calls := self._ask(begin)) or name in _NEEDING_NO_REPLICA):
                self.check_alive()
                time.sleep(_POLL_SECONDS)
            answered = [call for call in calls if not isinstance(call.exception(), EngineDeadError)]
            results = [call.result() for call in answered]
            if name in _NEEDING_NO_REPLICA:
                return dict(self.stats) if name == "stats" else None
            if results:
                return results[0]
        self._check_open()
        raise self._no_replica()

    def updates(self) -> list[Update]:
        check_owner(self._owner)
        try:
            news = self._news.get(timeout=self._patience_seconds)
        except queue.Empty:
            return []
        if news is None:
            self._news.put(None)
            raise EngineDeadError(self.ended.result())
        if isinstance(news, NoReplicaError):
            raise news
        return news

    def check_alive(self) -> None:
        self._check_open()
        if self._has_given_up:
            raise self._no_replica()

    def check_health(self) -> None:
        self._check_open()
        if not self._up:
            raise self._no_replica()

    def close(self) -> None:
        self._is_closed = True
        if os.getpid() == self._owner:
            atexit.unregister(self._close_at_exit)
            self._work.put(None)
            for supervisor in self._supervisors:
                supervisor.close()

    def check_fit(self, stats: dict[str, Any], first: dict[str, Any], state: State | None) -> None:
        has_own_weights = not (state and state[0])
        if has_own_weights and stats["fingerprint"] != first["fingerprint"]:
            raise ModelError(
                f"The files of {self._options.model} have changed since the other replicas read them. "
                "Put them back, or start Headrace again."
            )
        if stats["max_sequence_len"] < self._max_length:
            raise ModelError(f"Its cache would hold no sequence of {self._max_length} tokens. Free some memory.")

    def join(self, index: int, client: ProcessClient, state: State | None) -> bool:
        def join_if_current() -> bool:
            if is_current := state is self.state:
                self._up, self._latest = self._up | {index: client}, client
                if self._thread_share:
                    with contextlib.suppress(EngineDeadError):
                        client.begin_call("set_thread_share", self._thread_share)
                self._dispatcher.note_start(index, client)
            return is_current

        return self._ask(join_if_current)

    def note_updates(self, index: int, updates: list[Update]) -> None:
        self._work.put(lambda: self._tell(self._dispatcher.take_updates(index, updates)))

    def note_death(self, index: int, death: Death) -> None:
        def move_requests() -> None:
            self._latest = self._up[index]
            self._up = {other: client for other, client in self._up.items() if other != index}
            errors = self._dispatcher.note_death(index, death)
            if errors:
                logger.error("A request has ended two replicas, so it has been failed.")
            self._tell(errors)

        self._work.put(move_requests)

    def note_failed_start(self) -> None:
        self._work.put(self._fail_if_given_up)

    @property
    def _has_given_up(self) -> bool:
        return not self._up and all(one.num_failed_starts >= _FAILED_STARTS for one in self._supervisors)

    def _no_replica(self, request_ids: Sequence[int] = ()) -> NoReplicaError:
        fault = self._supervisors[0].last_fault
        return NoReplicaError(
            f"Every replica is down, and is being started again. Try again soon. {fault}", request_ids
        )

    def _check_open(self) -> None:
        check_owner(self._owner)
        if self._is_closed:
            raise EngineDeadError(self.ended.result() if self.ended.done() else SHUT_DOWN)

    def _for_any_replica(self, request: Request, pickled: Mapping[int, Any]) -> Request:
        """A replica with a larger cache must not let the output grow longer."""
        if request.max_tokens > (room := self._max_length - len(request.prompt_token_ids)):
            request = replace(request, max_tokens=room)
        if request.logits_processors:
            request = replace(request, logits_processors=tuple(pickled[id(one)] for one in request.logits_processors))
        return request

    def _stats_by_replica(self) -> list[dict[str, Any]]:
        loads, num_moved = self._dispatcher.router.loads, self._dispatcher.num_moved
        return [
            supervisor.stats() | {"num_assigned": loads[index], "num_moved": num_moved[index]}
            for index, supervisor in enumerate(self._supervisors)
        ]

    def _ask(self, work: Callable[[], T]) -> T:
        """Has the dispatcher's thread do it, and waits."""
        result: Future[T] = Future()
        self._work.put(lambda: result.set_result(work()))
        while not (result.done() or self.ended.done()):
            wait([result], _POLL_SECONDS)
        if not result.done():
            raise EngineDeadError(self.ended.result())
        return result.result()

    def _close_at_exit(self) -> None:
        """Before Ray is shut down under the supervisors."""
        self.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for supervisor in self._supervisors:
            supervisor.thread.join(max(0, deadline - time.monotonic()))

    # The rest runs on the dispatcher's thread.

    def _dispatch(self) -> None:
        reason = SHUT_DOWN
        try:
            for work in iter(self._work.get, None):
                work()
        except Exception as error:
            logger.exception("The replicas' dispatcher has failed.")
            reason = f"The replicas' dispatcher has failed ({error!r}), so Headrace must be started again."
            self.close()
        self.ended.set_result(reason)
        self._news.put(None)

    def _tell(self, updates: list[Update]) -> None:
        if updates:
            self._news.put(updates)

    def _add(self, requests: list[Request]) -> None:
        self._dispatcher.add(requests)
        self._fail_if_given_up()

    def _fail_if_given_up(self) -> None:
        if self._has_given_up and (request_ids := self._dispatcher.abandon()):
            self._news.put(self._no_replica(request_ids))

    def _begin_calls(self, name: str, arguments: tuple[Any, ...]) -> list[Future[Any]]:
        if name == "set_state":
            self.state = arguments
        elif name == "set_thread_share":
            (self._thread_share,) = arguments
        if name in ("set_state", "reset_prefix_cache"):
            self._dispatcher.router.forget()
        calls = []
        for client in self._up.values():
            with contextlib.suppress(EngineDeadError):
                calls.append(client.begin_call(name, *arguments))
        return calls


def _link_maker(options: EngineOptions) -> Callable[[int], Link]:
    if options.has_replicas_on_ray:
        from headrace.engine.replicas.ray_nodes import RayNodes

        return RayNodes(options).new_link
    count = options.data_parallel_size
    place = partial(Placement.on_this_host, memory_bytes=resources.available_memory(), directory=os.getcwd())
    placements = [place(options, index, seat=index, num_seats=count) for index in range(count)]
    return lambda index: ChildLink(options, placements[index])
