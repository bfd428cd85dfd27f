"""Keeps the blocks and states of preempted sequences in the host's memory, so that they are not computed again."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from headrace.core.batch import Chunk
from headrace.core.cache_groups import CacheAccess, CacheGroup, Planes
from headrace.scheduler.cache.base import Cache, StoredCache
from headrace.scheduler.cache.block_pool import Budget
from headrace.scheduler.sequence import TokenSequence


@dataclass(frozen=True)
class _Copy:
    """What a sequence needs to go on from `length`."""

    length: int
    num_bytes: int
    planes: dict[CacheGroup, Callable[[], Planes]]  # of each group's `held` places


class SwapSpace(Cache):
    """It takes memory only while a sequence is swapped out. One that finds no room is computed again."""

    def __init__(
        self, max_bytes: int, backend: CacheAccess, groups: Mapping[CacheGroup, StoredCache], budget: Budget
    ) -> None:
        self._max_bytes, self._backend, self._groups, self._budget = max_bytes, backend, groups, budget
        self._place_bytes = {group: _place_bytes(backend.begin_read(group, [])()) for group in groups}
        self.num_swaps = 0
        self.restart()

    def restart(self) -> None:
        self.forget_prefixes()
        self.begin_batch()

    def forget_prefixes(self) -> None:
        self._copies: dict[TokenSequence, _Copy] = {}
        self.num_bytes = 0

    def begin_batch(self) -> None:
        """The chunks so far have left for the back end, ahead of any later write."""
        self._has_state_copies = False

    def swap_out(self, sequence: TokenSequence, release: Callable[[TokenSequence], None]) -> None:
        """Copies what the sequence holds, and has it released.

        The copy follows the steps in flight, and a recurrent state cannot be rewound to before them. So the sequence
        keeps its progress while it waits, and takes their results.
        """
        copy, progress = self._copy(sequence), (sequence.num_computed, sequence.num_begun, sequence.epoch)
        release(sequence)
        if copy:
            sequence.num_computed, sequence.num_begun, sequence.epoch = progress
            sequence.is_shareable = False  # it has no blocks to offer
            self._copies[sequence] = copy
            self.num_bytes += copy.num_bytes
            self.num_swaps += 1

    def length_of(self, sequence: TokenSequence) -> int:
        """From which its copy lets it go on, or 0."""
        copy = self._copies.get(sequence)
        return copy.length if copy and copy.length <= sequence.num_skippable else 0

    def is_computing_prefix(self, sequence: TokenSequence) -> bool:
        """A write takes effect before the step that is being made, and could hit a place that it has yet to copy."""
        if sequence.num_computed < sequence.num_begun:
            return True
        return sequence in self._copies and (self._has_state_copies or any(pool.copies for pool in self._budget.pools))

    def bytes_to_admit(self, sequence: TokenSequence, length: int) -> int | None:
        return None if self.is_computing_prefix(sequence) else 0

    def resume(self, sequence: TokenSequence, length: int) -> None:
        """Writes back whatever the prefix cache has lost."""
        if (copy := self._copies.get(sequence)) and copy.length == length:
            for group, cache in self._groups.items():
                if places := cache.make_room(sequence, length):
                    planes = [plane[list(places)] for plane in copy.planes[group]()]
                    self._backend.write_cache(group, list(places.values()), planes, self._budget.take_discards())
                if sequence.is_shareable:
                    cache.share(sequence, 0, length)
        self.release(sequence)

    def begin(self, sequence: TokenSequence, chunk: Chunk, end: int) -> None:
        self._has_state_copies |= chunk.state_source >= 0

    def release(self, sequence: TokenSequence) -> None:
        if copy := self._copies.pop(sequence, None):
            self.num_bytes -= copy.num_bytes

    def _copy(self, sequence: TokenSequence) -> _Copy | None:
        """Beams and a prompt's endings have none, since they hand their blocks on through the prefix cache."""
        if sequence.is_branch or sequence.has_branches or not sequence.num_begun:
            return None
        places = {group: cache.held(sequence) for group, cache in self._groups.items()}
        num_bytes = sum(len(own) * self._place_bytes[group] for group, own in places.items())
        if not all(places.values()) or self.num_bytes + num_bytes > self._max_bytes:
            return None
        try:
            planes = {group: self._backend.begin_read(group, own) for group, own in places.items()}
        except MemoryError:
            return None
        return _Copy(sequence.num_begun, num_bytes, planes)


def _place_bytes(planes: Planes) -> int:
    return sum(math.prod(plane.shape[1:]) * plane.itemsize for plane in planes)
