"""Layers that attend to a sliding window keep only the blocks of that window and of the step."""

from headrace.core.batch import BLOCK_TOKENS, NO_BLOCK
from headrace.scheduler.cache.blocks import BlockCache
from headrace.scheduler.sequence import TokenSequence


class WindowCache(BlockCache):
    """A block that falls behind the window leaves a hole in the table. It stays in the prefix cache until evicted."""

    def _first_block(self, position: int) -> int:
        return max(0, position + 1 - self._group.window) // BLOCK_TOKENS

    def find(self, sequence: TokenSequence, limit: int) -> int:
        """A hit needs only the window before it. The search goes backwards, and starts again before each miss."""
        length = end = limit
        while end > self._first_block(length) * BLOCK_TOKENS:
            start = (end - 1) // BLOCK_TOKENS * BLOCK_TOKENS
            if self._pool.find(sequence.prefix_hash(end)) is None:
                length = start
            end = start
        return length

    def grow(self, sequence: TokenSequence, start: int, end: int) -> bool:
        """A step in flight may still read the blocks that it frees, but runs before any step that reuses them."""
        table = sequence.block_tables[self._index]
        first_kept = first_freed = self._first_block(start)
        while first_freed and table[first_freed - 1] != NO_BLOCK:
            first_freed -= 1
        if first_freed < first_kept:
            self._pool.release(table[first_freed:first_kept])
            table[first_freed:first_kept] = [NO_BLOCK] * (first_kept - first_freed)
        return end <= len(table) * BLOCK_TOKENS or self._extend(table, end)
