"""Has a thread read waiting sequences' prefixes from the disk, and puts them into the cache between steps.

The pieces enter the cache as idle prefixes, just as if another request had left them there. So admission needs no
other rule, and a fetch may end at any point.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from headrace.core.batch import BLOCK_TOKENS
from headrace.core.cache_groups import CacheAccess, CacheGroup
from headrace.scheduler.cache.base import StoredCache
from headrace.scheduler.cache.block_pool import Budget
from headrace.scheduler.cache.disk.entry_format import PIECE_BYTES, EntryFormat
from headrace.scheduler.cache.disk.folder import Bytes, Entry, PrefixFolder
from headrace.scheduler.cache.disk.worker import Worker
from headrace.scheduler.sequence import TokenSequence

_MAX_READ_BYTES = 256 << 20  # of the pieces that have been read and are not in the cache yet
_MAX_PROBES = 64  # files that the engine's own thread may look for, at a few microseconds each
_MAX_FETCHES = 3  # for one admission. A fetch falls short if an entry is damaged, or if memory runs out meanwhile


@dataclass
class Search:
    """What is known of the disk for one waiting sequence. Lengths count tokens."""

    memory_length: int  # that it could have gone on from without the disk
    disk_length: int  # that it may be able to go on from with the disk, until a fetch has found out
    shared_length: int = 0  # that it has in common with an earlier request, whether or not it can go on from there
    num_fetches: int = 0
    damaged: set[Entry] = field(default_factory=set)


class _Fetch:
    """`read_first` and `read_next` run on the reader's thread, and the engine's thread looks only between them."""

    def __init__(
        self,
        folder: PrefixFolder,
        caches: Mapping[CacheGroup, StoredCache],
        formats: Mapping[CacheGroup, EntryFormat],
        hashes: Sequence[bytes],
        search: Search,
    ) -> None:
        """Hash i names the first i + 1 blocks."""
        self._folder, self._caches, self._formats, self._hashes, self._search = folder, caches, formats, hashes, search
        self._in_memory = {
            Entry(group, one) for group, own in caches.items() for one in hashes if own.locate(one) is not None
        }
        self.needed: dict[Entry, int] = {}  # to go on from `disk_length`, each with its index, the states last
        self.unread: deque[list[Entry]] = deque()  # in pieces, each of one group

    def read_first(self) -> tuple[list[Entry], Bytes]:
        search, hashes = self._search, self._hashes

        @cache
        def has(group: CacheGroup, index: int) -> bool:
            entry = Entry(group, hashes[index])
            return entry in self._in_memory or (entry not in search.damaged and self._folder.has(entry))

        length = search.shared_length = self._longest(next(iter(self._caches)), len(hashes) * BLOCK_TOKENS, has)
        while (agreed := min(self._longest(group, length, has) for group in self._caches)) < length:
            length = agreed
        search.disk_length = length
        for group, own in self._caches.items():
            entries = {Entry(group, hashes[index]): index for index in own.needed(length)}
            self.needed |= entries
            missing, size = [one for one in entries if one not in self._in_memory], self._formats[group].num_in_piece
            self.unread += (missing[first : first + size] for first in range(0, len(missing), size))
        return self.read_next()

    def read_next(self) -> tuple[list[Entry], Bytes]:
        """Some entries, and a row for each. A damaged entry ends the fetch."""
        entries = self.unread.popleft() if self.unread else []
        self._folder.read_ahead(entries)
        rows = np.empty((len(entries), self._formats[entries[0].group].num_bytes if entries else 0), np.uint8)
        for index, entry in enumerate(entries):
            if not self._folder.read(entry, rows[index]):
                self._search.damaged.add(entry)
                self.unread.clear()
                return entries[:index], rows[:index]
        return entries, rows

    def _longest(self, group: CacheGroup, limit: int, has: Callable[[CacheGroup, int], bool]) -> int:
        """As `Cache.find`, for entries in either place."""
        length = limit
        while (gap := next((at for at in self._caches[group].needed(length) if not has(group, at)), None)) is not None:
            length = gap * BLOCK_TOKENS
        return length


@dataclass
class _Reading:
    fetch: _Fetch
    piece: Future[tuple[list[Entry], Bytes]]
    num_bytes: int  # of the budget, that its sequence will need
    first_end: int  # of the first block after what memory had
    first_hash: bytes


class Loader:
    def __init__(
        self,
        folder: PrefixFolder,
        backend: CacheAccess,
        caches: Mapping[CacheGroup, StoredCache],
        formats: Mapping[CacheGroup, EntryFormat],
        budget: Budget,
    ) -> None:
        self._folder, self._backend, self._caches, self._formats = folder, backend, caches, formats
        self._budget = budget
        self._worker = Worker("headrace-disk-reader")
        largest = max(PIECE_BYTES, *(format.num_bytes for format in formats.values()))
        self._max_readings = max(1, _MAX_READ_BYTES // largest)
        self._readings: dict[TokenSequence, _Reading] = {}
        self.searches: dict[TokenSequence, Search] = {}

    @property
    def is_reading(self) -> bool:
        return bool(self._readings)

    @property
    def is_full(self) -> bool:
        return len(self._readings) >= self._max_readings

    @property
    def num_promised_bytes(self) -> int:
        """Of the budget, for the sequences whose prefixes are being read."""
        return sum(reading.num_bytes for reading in self._readings.values())

    def is_reading_for(self, sequence: TokenSequence) -> bool:
        """Whether its prefix is being read, for itself or for another sequence."""
        return any(
            one.first_end <= sequence.num_skippable and sequence.prefix_hash(one.first_end) == one.first_hash
            for one in self._readings.values()
        )

    def may_have_more(self, sequence: TokenSequence, length: int) -> bool:
        """Than the `length` that memory has. Most requests find nothing, and must not wait a step to learn that."""
        if length >= (limit := _limit(sequence)):
            return False
        if search := self.searches.get(sequence):
            return length < search.disk_length and search.num_fetches < _MAX_FETCHES
        shared = min(sequence.num_shared_tokens, limit)
        first, *others = self._caches
        ends = [(first, shared + BLOCK_TOKENS)] if shared < limit else []
        ends += [(group, end) for group in others for end in range(shared, length, -BLOCK_TOKENS)]
        entries = (Entry(group, sequence.prefix_hash(end)) for group, end in ends)
        return len(ends) > _MAX_PROBES or any(map(self._folder.has, entries))

    def begin(self, sequence: TokenSequence, length: int, num_bytes: int) -> None:
        limit = _limit(sequence)
        search = self.searches.setdefault(sequence, Search(length, limit))
        search.num_fetches += 1
        hashes = [sequence.prefix_hash(end) for end in range(BLOCK_TOKENS, limit + 1, BLOCK_TOKENS)]
        fetch = _Fetch(self._folder, self._caches, self._formats, hashes, search)
        first_end = min(length - length % BLOCK_TOKENS + BLOCK_TOKENS, limit)
        piece = self._worker.submit(fetch.read_first)
        self._readings[sequence] = _Reading(fetch, piece, num_bytes, first_end, sequence.prefix_hash(first_end))

    def advance(self, seconds: float) -> None:
        """Puts about one piece's bytes into the cache, having waited up to so long for them."""
        if seconds and self._readings:
            wait([reading.piece for reading in self._readings.values()], seconds, FIRST_COMPLETED)
        num_bytes = 0
        for sequence, reading in list(self._readings.items()):
            if num_bytes < PIECE_BYTES // 2 and reading.piece.done():
                entries, rows = reading.piece.result()
                num_bytes += rows.nbytes
                if has_more := bool(reading.fetch.unread):
                    reading.piece = self._worker.submit(reading.fetch.read_next)
                has_fitted = not entries or self._install(entries, rows, reading.fetch.needed)
                if not (has_more and has_fitted):
                    self._readings.pop(sequence).piece.cancel()

    def drop(self, sequence: TokenSequence) -> None:
        self.searches.pop(sequence, None)
        if reading := self._readings.pop(sequence, None):
            reading.piece.cancel()

    def drop_all(self) -> None:
        for sequence in list(self.searches):
            self.drop(sequence)

    def _install(self, entries: list[Entry], rows: Bytes, needed: dict[Entry, int]) -> bool:
        """Whether all have fitted. What the cache has of `needed` is held meanwhile, so that none of it gives way."""
        places = {entry: self._caches[entry.group].hold(entry.prefix_hash) for entry in needed}
        group = entries[0].group
        absent = [row for row, entry in enumerate(entries) if places[entry] is None]
        indices: list[int] = []
        by_index = {needed[entry]: place for entry, place in places.items() if entry.group == group}
        for entry in (entries[row] for row in absent):
            index = needed[entry]
            if (place := self._caches[group].reserve(index, by_index.get(index - 1))) is None:
                break
            places[entry] = by_index[index] = place
            indices.append(place)
        if indices:
            taken = rows if len(indices) == len(rows) else rows[absent[: len(indices)]]
            self._backend.write_cache(group, indices, self._formats[group].unpack(taken), self._budget.take_discards())
        for group, own in self._caches.items():
            own.put_back({at: one.prefix_hash for one, at in places.items() if one.group == group and at is not None})
        return len(indices) == len(absent)


def _limit(sequence: TokenSequence) -> int:
    """The disk has only whole blocks."""
    return sequence.num_skippable - sequence.num_skippable % BLOCK_TOKENS
