"""Holds requests back until their media are encoded. The encoding is done in slices, between the engine's steps."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from headrace.core.errors import HeadraceError
from headrace.core.log import logger
from headrace.core.media import MediaItem
from headrace.scheduler.media import Rows, SequenceMedia
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import TokenSequence

if TYPE_CHECKING:
    from headrace.engine.tower_runner import TowerRunner, Work

_MAX_HELD_BYTES = 256 << 20  # of rows that wait for the language model. Beyond it no further request is begun
_LOOKAHEAD = 4  # of each caller's requests, those that are considered
_NO_MEMORY = "The engine has no memory to encode this request's media. Send fewer pixels or seconds."

Key = tuple[str, bytes]  # only requests with the same cache salt share rows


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
        self._turns: Counter[int] = Counter()  # the items encoded for each caller that still waits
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
        sequence.media = SequenceMedia(request.media, partial(self._encode_now, request.cache_salt))
        self._scheduler.pause(request.id)
        self.waiting[request.id] = sequence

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
            self._turns.clear()

    def forget(self) -> None:
        self._cache.clear()
        self._num_cached_bytes = 0

    def restart(self) -> None:
        """After the scheduler's, which has resumed every request."""
        self._job = None
        for request_id in self.waiting:
            self._scheduler.pause(request_id)

    def advance(self) -> None:
        """Works for a slice of time."""
        self._deadline = time.monotonic() + self._slice_seconds
        wanted = self._release_ready()
        while wanted and time.monotonic() < self._deadline:
            if self._job and self._job.key not in wanted:
                self._job = None
            try:
                if not (self._job or self._begin(wanted)):
                    break
                self._work()
            except (HeadraceError, MemoryError) as error:
                return self._fail(wanted, _NO_MEMORY if isinstance(error, MemoryError) else str(error))
            except Exception as error:  # a tower holds nothing of the other requests, so they can go on
                logger.exception("The tower failed.")
                return self._fail(wanted, f"The tower failed on this request's media: {error!r}.")
            wanted = self._release_ready()

    def _release_ready(self) -> dict[Key, list[tuple[TokenSequence, MediaItem]]]:
        """Resumes the requests that lack nothing, and returns the first item that each of the others lacks."""
        wanted: dict[Key, list[tuple[TokenSequence, MediaItem]]] = {}
        num_considered: Counter[int] = Counter()
        for request_id, sequence in list(self.waiting.items()):
            if request_id in self._also_paused or num_considered[sequence.caller] == _LOOKAHEAD:
                continue
            if request_id in self._scheduler.sequences and (item := self._first_missing(sequence)):
                num_considered[sequence.caller] += 1
                wanted.setdefault((sequence.request.cache_salt, item.digest), []).append((sequence, item))
            else:
                self.remove(request_id)
                self._scheduler.resume(request_id)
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

    def _begin(self, wanted: dict[Key, list[tuple[TokenSequence, MediaItem]]]) -> bool:
        """The most urgent request goes first, and callers take turns."""
        is_idle = not self._scheduler.queues.num_unpaused
        if not wait([self._tower()], max(0, self._seconds_left()) if is_idle else 0).done:
            return False
        key, ((sequence, item), *_) = min(
            wanted.items(), key=lambda pair: min((one.priority, self._turns[one.caller]) for one, _ in pair[1])
        )
        others = (
            one for one in self._scheduler.sequences.values() if one.request.id not in self._scheduler.queues.paused
        )
        if sum(rows.nbytes for one in others if one.media for rows in one.media.held.values()) > _MAX_HELD_BYTES:
            return False
        self._turns[sequence.caller] += 1
        self._job = _Job(key, self._tower().result().encode(item, self._seconds_left))
        return True

    def _work(self) -> None:
        assert self._job
        try:
            next(self._job.work)
        except StopIteration as end:
            key, self._job = self._job.key, None
            self._keep(key, end.value)

    def _encode_now(self, salt: str, item: MediaItem) -> Rows:
        if (rows := self._cached((salt, item.digest))) is not None:
            return rows
        self._job = None  # whose back ends this one takes
        work = self._tower().result().encode(item, lambda: math.inf)
        try:
            while True:
                next(work)
        except StopIteration as end:
            return self._keep((salt, item.digest), end.value)

    def _keep(self, key: Key, rows: Rows) -> Rows:
        self.num_encoded += 1
        for sequence in self.waiting.values():
            assert sequence.media
            if sequence.request.cache_salt == key[0]:
                sequence.media.held |= {item: rows for item in sequence.media.items if item.digest == key[1]}
        self._cache[key] = rows
        self._num_cached_bytes += rows.nbytes
        while self._num_cached_bytes > self._max_bytes:
            self._num_cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return rows

    def _cached(self, key: Key) -> Rows | None:
        if key in self._cache:
            self._cache.move_to_end(key)
        return self._cache.get(key)

    def _fail(self, wanted: dict[Key, list[tuple[TokenSequence, MediaItem]]], message: str) -> None:
        """Without a job it was the tower that failed to load, which a later request tries again."""
        failed = wanted[self._job.key] if self._job else [pair for pairs in wanted.values() for pair in pairs]
        self._loading, self._job = self._loading if self._job else None, None
        for sequence, _ in failed:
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
