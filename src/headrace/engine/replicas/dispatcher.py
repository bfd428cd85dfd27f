"""Follows each request to its replica, and from one that has died to another. It has no thread and no clock."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from headrace.core.errors import EngineDeadError
from headrace.core.request import Request, Update
from headrace.engine.link import Death
from headrace.engine.replicas.blame import Record, Siblings, judge
from headrace.engine.replicas.router import Router


class Replica(Protocol):
    def add(self, requests: Sequence[Request], caller: int) -> None: ...

    def set_paused(self, request_ids: Sequence[int], is_paused: bool) -> None: ...

    def abort(self, request_ids: Sequence[int]) -> None: ...

    def begin_call(self, name: str) -> Future[Any]: ...


@dataclass(eq=False, slots=True)
class _Caller:
    id: int
    unsent: deque["_Flight"] = field(default_factory=deque)
    num_sent: int = 0  # that have not ended


@dataclass(eq=False, slots=True)
class _Flight:
    """An unfinished request."""

    request: Request
    caller: _Caller
    record: Record
    output: list[int] = field(default_factory=list)
    first: Update | None = None
    replica: int | None = None
    is_paused: bool = False

    @property
    def num_cached_tokens(self) -> int:
        return self.first.num_cached_tokens if self.first else 0

    def resumed(self) -> Request:
        """The prompt's scores came with the first token."""
        if not self.output:
            return self.request
        return replace(self.request, output_token_ids=tuple(self.output), num_prompt_logprobs=None)


class Dispatcher:
    """A caller has at most `window` requests on the replicas. Its others wait here, for whichever replica gets free.

    Suspects are tried one at a time, on a replica whose other requests are paused, and which gets no new ones.
    `post` is for any thread, and has the dispatcher's own do some work.
    """

    def __init__(
        self,
        num_replicas: int,
        *,
        window: int,
        by_prefix: bool,
        clock: Callable[[], float],
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        self.router = Router(num_replicas)
        self.num_moved = [0] * num_replicas  # the requests that have outlived each
        self._window, self._by_prefix, self._clock, self._post = window, by_prefix, clock, post
        self._replicas: dict[int, Replica] = {}  # those that are up
        self._flights: dict[int, _Flight] = {}
        self._due: dict[_Caller, None] = {}  # the callers that may have something to send
        self._suspects: deque[_Flight] = deque()
        self._on_trial: _Flight | None = None
        self._trial_replica: int | None = None
        self._pausing: Future[Any] = Future()  # has a result once that replica has paused all that it was told to

    def add(self, requests: Sequence[Request]) -> None:
        caller = _Caller(requests[0].id)
        siblings = Siblings()
        for request in sorted(requests, key=lambda request: request.priority):
            if not request.sampling.sample_index:
                siblings = Siblings()
            siblings.request_ids.append(request.id)
            self._flights[request.id] = flight = _Flight(request, caller, Record(request.id, siblings))
            caller.unsent.append(flight)
        self._due[caller] = None
        self._advance()

    def set_paused(self, request_ids: Iterable[int], is_paused: bool) -> None:
        flights = self._known(request_ids)
        for flight in flights:
            flight.is_paused = is_paused
        for replica, own in _by_replica(flights).items():
            if replica != self._trial_replica:
                self._replicas[replica].set_paused(own, is_paused)

    def abort(self, request_ids: Iterable[int]) -> None:
        self._withdraw(self._known(request_ids))
        self._advance()

    def abandon(self) -> list[int]:
        """Ends all the requests, and returns their ids."""
        self.abort(request_ids := list(self._flights))
        self._due.clear()
        return request_ids

    def take_updates(self, replica: int, updates: Iterable[Update]) -> list[Update]:
        """Returns those that are still wanted, as they would have been if no request had moved."""
        wanted = []
        for update in updates:
            if (flight := self._flights.get(update.request_id)) is None:
                continue
            first = flight.first = flight.first or update
            update.replica = replica
            update.num_cached_tokens, update.admitted_at = first.num_cached_tokens, first.admitted_at
            flight.output += [sample.token_id for sample in update.samples]
            flight.record.note_tokens(len(update.samples))
            if update.finish_reason:
                self._end(flight)
            wanted.append(update)
        self._advance()
        return wanted

    def note_start(self, index: int, replica: Replica) -> None:
        self._replicas[index] = replica
        self.router.set_open(index, True)
        self._advance()

    def note_death(self, index: int, death: Death) -> list[Update]:
        """Its requests go on elsewhere. It returns the errors of those that have killed it."""
        del self._replicas[index]
        self.router.set_open(index, False)
        self.router.forget(index)
        flights = self._flights_on(index)
        running = [flight for flight in flights if not flight.is_paused]
        if index == self._trial_replica:
            running = [self._on_trial] if self._on_trial else running
            self._on_trial = self._trial_replica = None
        present = {flight.record: None for flight in (*running, *self._known(death.marks))}
        guilty = judge(death, present, self._clock())
        errors = self._fail(guilty, index, death) if guilty else []
        for flight in reversed(flights):
            if flight.request.id in self._flights:
                self._take_back(flight)
                self.num_moved[index] += 1
        self._advance()
        return errors

    def _fail(self, guilty: Record, replica: int, death: Death) -> list[Update]:
        if guilty.is_suspect:  # which explains the death that the others are suspected of
            while self._suspects:
                (other := self._suspects.pop()).record.acquit()
                self._take_back(other)
        flights = self._known(guilty.siblings.request_ids)
        self._withdraw(flights)
        error = (
            f"This request has ended two replicas, so it is not given to another. {death.reason} "
            "Check its logits processors, grammar and media, or shorten it."
        )
        return [
            Update(one.request.id, [], one.num_cached_tokens, self._clock(), None, "error", error, replica=replica)
            for one in flights
        ]

    def _withdraw(self, flights: list[_Flight]) -> None:
        for index, own in _by_replica(flights).items():
            if replica := self._replicas.get(index):
                replica.abort(own)
        for flight in flights:
            self._end(flight)

    def _take_back(self, flight: _Flight) -> None:
        self._unassign(flight)
        if flight.record.is_suspect:
            self._suspects.appendleft(flight)
        else:
            flight.caller.unsent.appendleft(flight)
            self._due[flight.caller] = None

    def _end(self, flight: _Flight) -> None:
        """If it is in a queue, it is dropped when its turn comes."""
        del self._flights[flight.request.id]
        flight.record.acquit()
        self._unassign(flight)

    def _assign(self, flight: _Flight, replica: int) -> None:
        flight.replica, flight.record.sent_at = replica, self._clock()
        flight.caller.num_sent += 1
        self.router.count(replica, 1)

    def _unassign(self, flight: _Flight) -> None:
        if flight.replica is not None:
            self.router.count(flight.replica, -1)
            flight.replica = None
            flight.caller.num_sent -= 1
        if flight.caller.unsent:
            self._due[flight.caller] = None

    def _advance(self) -> None:
        if self._suspects or self._trial_replica is not None:
            self._advance_trials()
        if self._due and self.router.has_open:
            callers, self._due = self._due, {}
            for caller in callers:
                self._send_unsent(caller)

    def _send_unsent(self, caller: _Caller) -> None:
        batches: defaultdict[int, list[_Flight]] = defaultdict(list)
        while caller.unsent and caller.num_sent < self._window:
            if (request := (flight := caller.unsent.popleft()).request).id in self._flights:
                replica = self.router.route(request, by_prefix=self._by_prefix or request.is_beam)
                self._assign(flight, replica)
                batches[replica].append(flight)
        for replica, flights in batches.items():
            self._send(replica, flights)
            if paused := [flight.request.id for flight in flights if flight.is_paused]:
                self._replicas[replica].set_paused(paused, True)

    def _send(self, replica: int, flights: list[_Flight]) -> None:
        with contextlib.suppress(EngineDeadError):  # and then `note_death` is about to be called
            self._replicas[replica].add([flight.resumed() for flight in flights], flights[0].caller.id)

    def _advance_trials(self) -> None:
        if (tried := self._on_trial) and tried.record.is_suspect:
            return
        self._on_trial = None
        while self._suspects and not self._suspects[0].record.is_suspect:
            self._suspects.popleft()
        replica = self._trial_replica
        if replica is None and self._suspects and self.router.has_open:
            replica = self._trial_replica = self.router.idlest()
            self.router.set_open(replica, False)
            self._pause_for_trial(replica, self._flights_on(replica))
        if replica is None:
            return
        if tried:
            self._pause_for_trial(replica, [tried])
        if not self._suspects:
            self._trial_replica = None
            self.router.set_open(replica, True)
            wanted = [flight.request.id for flight in self._flights_on(replica) if not flight.is_paused]
            self._replicas[replica].set_paused(wanted, False)
        elif self._pausing.done() and not self._pausing.exception():
            self._on_trial = self._suspects.popleft()
            self._assign(self._on_trial, replica)
            self._send(replica, [self._on_trial])

    def _pause_for_trial(self, index: int, flights: list[_Flight]) -> None:
        """Until the replica has answered, one of these may yet end it, and the next suspect would take the blame."""
        replica, self._pausing = self._replicas[index], Future()
        replica.set_paused([flight.request.id for flight in flights], True)
        with contextlib.suppress(EngineDeadError):
            self._pausing = replica.begin_call("stats")
            self._pausing.add_done_callback(lambda _: self._post(self._advance))

    def _known(self, request_ids: Iterable[int]) -> list[_Flight]:
        return [self._flights[one] for one in dict.fromkeys(request_ids) if one in self._flights]

    def _flights_on(self, replica: int) -> list[_Flight]:
        return [flight for flight in self._flights.values() if flight.replica == replica]


def _by_replica(flights: Iterable[_Flight]) -> dict[int, list[int]]:
    """The ids of those that have one."""
    request_ids = defaultdict(list)
    for flight in flights:
        if flight.replica is not None:
            request_ids[flight.replica].append(flight.request.id)
    return request_ids
