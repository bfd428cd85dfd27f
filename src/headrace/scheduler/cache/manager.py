"""Answers the scheduler's questions about memory, for all of a program's cache groups together.

How much of a sequence is already computed (`admit`), can it grow (`grow`), what may others now share (`share`), and
`release`. base.py says what each method asks of a group.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from headrace.core.batch import BLOCK_TOKENS, Batch, Chunk
from headrace.core.cache_groups import CacheAccess, CacheGroup, CacheLayout
from headrace.scheduler.cache.adapter_slots import AdapterSlots
from headrace.scheduler.cache.base import Cache, StoredCache
from headrace.scheduler.cache.block_pool import Budget
from headrace.scheduler.cache.full_attention import FullAttentionCache
from headrace.scheduler.cache.recurrent import RecurrentCache
from headrace.scheduler.cache.scores import ScoreCache
from headrace.scheduler.cache.swap import SwapSpace
from headrace.scheduler.cache.window import WindowCache
from headrace.scheduler.sequence import TokenSequence

if TYPE_CHECKING:
    from headrace.scheduler.cache.disk.folder import PrefixFolder
    from headrace.scheduler.cache.disk.tier import DiskTier

KINDS: dict[str, Callable[[CacheGroup, CacheLayout, Budget], StoredCache]] = {
    "full_attention": FullAttentionCache,
    "window": WindowCache,
    "recurrent": RecurrentCache,
}


class CacheManager:
    def __init__(
        self,
        layout: CacheLayout,
        *,
        prefix_caching: bool,
        adapters: AdapterSlots | None = None,
        draft: Cache | None = None,
    ) -> None:
        self.num_tokens = layout.num_tokens
        self.max_length = layout.max_length
        self.adapters = adapters
        self.budget = Budget(layout.budget_bytes)
        self._prefix_caching = prefix_caching
        self.groups = {group: KINDS[group.kind](group, layout, self.budget) for group in layout.sizes}
        self.scores = ScoreCache()
        self.disk: DiskTier | None = None
        self.swap: SwapSpace | None = None
        self._caches: list[Cache] = [*self.groups.values(), *filter(None, [adapters, draft])]
        self.keeps_drafts = all(cache.keeps_drafts for cache in self._caches)

    def add_disk(self, folder: "PrefixFolder", backend: CacheAccess) -> None:
        """From now on, the engine must call `disk.exchange` between steps."""
        from headrace.scheduler.cache.disk.tier import DiskTier

        self.disk = DiskTier(folder, backend, self)
        self._caches.append(self.disk)

    def add_swap(self, max_bytes: int, backend: CacheAccess) -> None:
        """From now on, each batch must be begun before the next is scheduled."""
        self.swap = SwapSpace(max_bytes, backend, self.groups, self.budget)
        self._caches.append(self.swap)

    @property
    def num_tokens_in_use(self) -> int:
        """The share of `num_tokens` that running sequences hold of the budget."""
        budget = self.budget
        return self.num_tokens - budget.free_bytes * self.num_tokens // budget.num_bytes

    def next_in_line(self, waiting: Iterator[TokenSequence]) -> TokenSequence | None:
        """A request whose prefix is being scored, or read from the disk, is passed over meanwhile."""
        waiting = self.scores.unhindered(waiting)
        if self.disk:
            waiting = self.disk.unhindered(waiting, self)
        return self.adapters.next_in_line(waiting) if self.adapters else next(waiting, None)

    def admit(self, sequence: TokenSequence) -> bool:
        """Starts the sequence after its longest computed prefix, if all its tokens fit. Its first chunk can then grow.

        After a RequestError, the sequence must be released.
        """
        length = self.num_cached(sequence)
        if self.bytes_to_admit(sequence, length) is None:
            return False
        sequence.is_shareable = self._prefix_caching or sequence.is_branch or sequence.has_branches
        if self.disk:
            sequence.num_shared_tokens = max(sequence.num_shared_tokens, self.disk.shared_length(sequence))
        for cache in self._caches:
            cache.admit(sequence, length)
        for cache in self._caches:
            cache.resume(sequence, length)
        sequence.num_computed = sequence.num_begun = length
        return True

    def bytes_to_admit(self, sequence: TokenSequence, length: int) -> int | None:
        """What it would take of the budget to go on from `length`. None if it must wait."""
        total, free_bytes = 0, self.budget.free_bytes
        for cache in self._caches:
            needed = cache.bytes_to_admit(sequence, length)
            if needed is None or (total := total + needed) > free_bytes:
                return None
        return total

    def is_computing_prefix(self, sequence: TokenSequence) -> bool:
        """After `admit` has said no: whether that was only to wait for a step, and not for lack of memory."""
        return any(cache.is_computing_prefix(sequence) for cache in self._caches)

    def cut(self, sequences: Sequence[TokenSequence], counts: list[int]) -> list[int]:
        for cache in self._caches:
            counts = cache.cut(sequences, counts)
        return counts

    def grow(self, sequence: TokenSequence, start: int, end: int) -> bool:
        for cache in self._caches:  # noqa: SIM110, as a generator would double the time of this call
            if not cache.grow(sequence, start, end):
                return False
        return True

    def begin(self, sequence: TokenSequence, chunk: Chunk, end: int) -> None:
        """Its blocks are shared before they are computed, so that later chunks of the same step can use them."""
        for cache in self._caches:
            cache.begin(sequence, chunk, end)
        if chunk.token_source < 0:
            self.share(sequence, chunk.start, end)

    def share(self, sequence: TokenSequence, start: int, end: int) -> None:
        if start // BLOCK_TOKENS < end // BLOCK_TOKENS and sequence.is_shareable:
            for cache in self._caches:
                cache.share(sequence, start, end)
            self.scores.expect(sequence, start, end)

    def new_batch(self) -> Batch:
        """A batch with no chunks yet, but with what the back end must first do to its blocks. It must be run."""
        batch = Batch(block_discards=self.budget.take_discards())
        for table, pool in enumerate(self.budget.pools):
            if pool.copies:
                batch.block_copies += [(table, source, target) for source, target in pool.copies]
                pool.copies.clear()
        if self.swap:
            self.swap.begin_batch()
        return batch

    def finish(self, chunks: Sequence[Chunk]) -> None:
        for cache in self._caches:
            cache.finish(chunks)

    def accept_drafts(self, sequence: TokenSequence, start: int, end: int) -> None:
        """The drafts from `start` to `end` have proved right. They count as computed if every group has kept them."""
        sequence.num_computed = sequence.num_begun = end if self.keeps_drafts else start
        self.share(sequence, start, sequence.num_computed)

    def release(self, sequence: TokenSequence) -> None:
        if sequence.has_branches and 0 < sequence.num_computed == sequence.num_begun:
            for cache in self._caches:
                cache.leave_to_beams(sequence)
        for cache in self._caches:
            cache.release(sequence)
        self.scores.release(sequence)
        sequence.rewind()

    def preempt(self, sequence: TokenSequence) -> None:
        """As `release`, for a sequence that will be admitted again."""
        if self.swap:
            self.swap.swap_out(sequence, self.release)
        else:
            self.release(sequence)

    def forget_prefixes(self) -> None:
        for cache in self._caches:
            cache.forget_prefixes()
        self.scores.clear()

    def restart(self) -> None:
        for cache in self._caches:
            cache.restart()
        self.scores.clear()

    def num_cached(self, sequence: TokenSequence) -> int:
        """The leading tokens that it would skip if it were admitted now."""
        return self.find(sequence) if self._prefix_caching or sequence.is_branch else self._num_swapped(sequence)

    def find(self, sequence: TokenSequence) -> int:
        """The greatest length that every group can go on from. Only branches and swapped ones end inside a block."""
        self.scores.supply(sequence)
        limit = sequence.num_skippable
        if not sequence.is_branch:
            limit -= limit % BLOCK_TOKENS
        length = sequence.num_shared_tokens = self._caches[0].find(sequence, limit)
        while length and (agreed := min(cache.find(sequence, length) for cache in self._caches)) < length:
            length = agreed
        return max(length, self._num_swapped(sequence))

    def _num_swapped(self, sequence: TokenSequence) -> int:
        return self.swap.length_of(sequence) if self.swap else 0
