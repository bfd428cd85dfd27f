"""Holds requests back until their media are encoded. The encoding is done in slices, between the engine's steps."""

import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.core.errors import HeadraceError
from headrace.core.log import logger
from headrace.core.media import MediaItem
from headrace.scheduler.media import Rows, SequenceMedia
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import TokenSequence

if TYPE_CHECKING:
    from headrace.engine.tower_runner import TowerRunner, Work

_MAX_HELD_BYTES = 256 << 20  # of rows that wait for the language model
_LOOKAHEAD = 4  # of each caller's requests, those that are considered
_IDLE_SECONDS = 0.02  # for which an engine with nothing else to do waits for the tower, and so ignores new requests
_NO_MEMORY = "The engine has no memory to encode this request's media. Send fewer pixels or seconds."

Key = tuple[str, bytes]  # only requests with the same cache salt share rows
Wanted = dict[Key, list[tuple[TokenSequence, MediaItem]]]  # the most urgent first, and then the oldest


@dataclass
class _Job:
    key: Key
    work: "Work"


class MediaEncoder:
    def __init__(
        self,
        scheduler: Scheduler,
        load: Callable[[], "TowerRunner"],
        *,
        cache_bytes: int,
        slice_seconds: float,
        loads_beside: bool,
    ) -> None:
        """With `loads_beside`, the tower loads on another thread while steps go on."""
        self._scheduler, self._load, self._loads_beside = scheduler, load, loads_beside
        self._max_bytes, self._slice_seconds = cache_bytes, slice_seconds
        self._loading: Future[TowerRunner] | None = None
        self._cache: OrderedDict[Key, Rows] = OrderedDict()  # the least recently used first
        self._num_cached_bytes = 0
        self.waiting: dict[int, TokenSequence] = {}  # the scheduler has these as paused
        self._also_paused: set[int] = set()  # by their callers
        self._turns: dict[int, int] = {}  # of the callers that wait. The lowest is next
        self._next_turns = itertools.count(1)
        self._job: _Job | None = None
        self._deadline = math.inf
        self.num_encoded = 0

    @property
    def has_work(self) -> bool:
        return len(self.waiting) > len(self._also_paused)

    @property
    def num_weight_bytes(self) -> int:
        loading = self._loading
        return loading.result().num_weight_bytes if loading and loading.done() and not loading.exception() else 0

    def add(self, sequence: TokenSequence, *, at_front: bool = False) -> None:
        """In place of the scheduler's, for any sequence."""
        request = sequence.request
        self._scheduler.add(sequence, at_front=at_front)
        if not request.media:
            return
        sequence.media = SequenceMedia(request.media, self._holds_back)
        # A pause would cost it a place at the front, and what the disk has of a prompt shows only at its admission.
        if not (at_front or self._scheduler.cache.disk):
            self._hold_back(sequence)

    def set_paused(self, request_id: int, is_paused: bool) -> None:
        """In place of the scheduler's `pause` and `resume`."""
        if request_id in self.waiting:
            (self._also_paused.add if is_paused else self._also_paused.discard)(request_id)
        else:
            (self._scheduler.pause if is_paused else self._scheduler.resume)(request_id)

    def remove(self, request_id: int) -> None:
        self.waiting.pop(request_id, None)
        self._also_paused.discard(request_id)
        if not self.waiting:
            self._job = None

    def forget(self) -> None:
        self._cache.clear()
        self._num_cached_bytes = 0

    def restart(self) -> None:
        """After the scheduler's, which has resumed every request."""
        self._job = None
        for request_id in self.waiting:
            self._scheduler.pause(request_id)

    def close(self) -> None:
        """Drops all that refers back to it, so that the back ends need not wait for the garbage collector."""
        self._job = None
        for sequence in self._scheduler.sequences.values():
            sequence.media = None

    def advance(self) -> None:
        """Works for a slice of time. However short that is, some work gets done."""
        self._deadline = time.monotonic() + self._slice_seconds
        wanted = self._release_ready()
        while wanted:
            if self._job and self._job.key not in wanted:
                self._job = None
            try:
                if not (self._job or self._begin(wanted)):
                    break
                self._work(wanted)
            except (HeadraceError, MemoryError) as error:
                return self._fail(wanted, _NO_MEMORY if isinstance(error, MemoryError) else str(error))
            except Exception as error:  # a tower holds nothing of the other requests, so they can go on
                logger.exception("The tower failed.")
                return self._fail(wanted, f"The tower failed on this request's media: {error!r}.")
            wanted = self._release_ready()
            if self._seconds_left() <= 0:
                break

    def _holds_back(self, sequence: TokenSequence) -> bool:
        if is_missing := self._first_missing(sequence) is not None:
            self._hold_back(sequence)
        return is_missing

    def _hold_back(self, sequence: TokenSequence) -> None:
        self._scheduler.pause(sequence.request.id)
        self.waiting[sequence.request.id] = sequence

    def _release_ready(self) -> Wanted:
        """Resumes the requests that lack nothing, and returns the first item that each of the others lacks."""
        wanted: Wanted = {}
        num_considered: Counter[int] = Counter()
        for sequence in sorted(self.waiting.values(), key=lambda one: (one.priority, not _has_begun(one))):
            request_id = sequence.request.id
            if request_id in self._also_paused or num_considered[sequence.caller] == _LOOKAHEAD:
                continue
            if request_id in self._scheduler.sequences and (item := self._first_missing(sequence)):
                num_considered[sequence.caller] += 1
                wanted.setdefault((sequence.request.cache_salt, item.digest), []).append((sequence, item))
            else:
                self.remove(request_id)
                self._scheduler.resume(request_id, at_front=_has_begun(sequence))
        self._turns = {caller: self._turns.get(caller) or next(self._next_turns) for caller in num_considered}
        return wanted

    def _first_missing(self, sequence: TokenSequence) -> MediaItem | None:
        """An item whose tokens are all in the prefix cache needs no rows."""
        assert sequence.media
        held, num_computed = sequence.media.held, self._scheduler.cache.num_cached(sequence)
        for item in sequence.media.items:
            if item.end > num_computed and item not in held:
                if (rows := self._cached((sequence.request.cache_salt, item.digest))) is None:
                    return item
                held[item] = rows
        return None

    def _begin(self, wanted: Wanted) -> bool:
        """The most urgent request goes first, and callers take turns."""
        is_idle = not self._scheduler.queues.num_unpaused
        if not wait([self._tower()], _IDLE_SECONDS if is_idle else 0).done:
            return False
        runner = self._tower().result()
        if not (allowed := self._with_room([pair for pairs in wanted.values() for pair in pairs])):
            return False
        sequence, item = min(allowed, key=lambda pair: (pair[0].priority, self._turns[pair[0].caller]))
        self._turns[sequence.caller] = next(self._next_turns)
        self._job = _Job((sequence.request.cache_salt, item.digest), runner.encode(item, self._seconds_left))
        return True

    def _with_room(self, pairs: list[tuple[TokenSequence, MediaItem]]) -> list[tuple[TokenSequence, MediaItem]]:
        """A caller that holds no rows may go to twice the bound, so that another's backlog does not shut it out.

        The first request waits only for rows that steps are about to read, since no others are sure to be freed.
        """
        sequences, paused = self._scheduler.sequences.values(), self._scheduler.queues.paused
        holders = [one for one in sequences if one.media and one.media.held]
        callers, num_bytes = {one.caller for one in holders}, _held_bytes(holders)
        allowed = [pair for pair in pairs if num_bytes <= _MAX_HELD_BYTES * (1 if pair[0].caller in callers else 2)]
        if _held_bytes(one for one in holders if one.request.id not in paused) <= _MAX_HELD_BYTES:
            return [pairs[0], *allowed]
        return allowed

    def _work(self, wanted: Wanted) -> None:
        assert self._job
        try:
            next(self._job.work)
        except StopIteration as end:
            key, self._job = self._job.key, None
            self._keep(key, end.value)
            self._hand_out(key, end.value, wanted)

    def _hand_out(self, key: Key, rows: Rows, wanted: Wanted) -> None:
        """Requests that need the rows only later get them too, while there is room."""
        has_room = _held_bytes(self.waiting.values()) <= _MAX_HELD_BYTES // 2
        for sequence in self.waiting.values() if has_room else (sequence for sequence, _ in wanted[key]):
            assert sequence.media
            if sequence.request.cache_salt == key[0]:
                sequence.media.held |= {item: rows for item in sequence.media.items if item.digest == key[1]}

    def _keep(self, key: Key, rows: Rows) -> None:
        self.num_encoded += 1
        self._cache[key] = rows
        self._num_cached_bytes += rows.nbytes
        while self._num_cached_bytes > self._max_bytes:
            self._num_cached_bytes -= self._cache.popitem(last=False)[1].nbytes

    def _cached(self, key: Key) -> Rows | None:
        if key in self._cache:
            self._cache.move_to_end(key)
        return self._cache.get(key)

    def _fail(self, wanted: Wanted, message: str) -> None:
        """Without a job it was the tower that failed to load, which a later request tries again."""
        if self._job:
            failed, self._job = [sequence for sequence, _ in wanted[self._job.key]], None
        else:
            failed, self._loading = list(self.waiting.values()), None
        for sequence in failed:
            self.remove(sequence.request.id)
            self._scheduler.refuse(sequence.request.id, message)

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _tower(self) -> "Future[TowerRunner]":
        if not self._loading:
            thread = ThreadPoolExecutor(1, "tower")
            self._loading = thread.submit(self._load)
            thread.shutdown(wait=not self._loads_beside)
        return self._loading


def _has_begun(sequence: TokenSequence) -> bool:
    return sequence.num_cached_tokens is not None


def _held_bytes(sequences: Iterable[TokenSequence]) -> int:
    """Rows that several of them share count once."""
    return sum({id(rows): rows.nbytes for one in sequences if one.media for rows in one.media.held.values()}.values())
