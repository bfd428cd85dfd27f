"""Layers that attend to all earlier tokens keep every block until the sequence ends."""

from headrace.core.batch import BLOCK_TOKENS
from headrace.scheduler.cache.blocks import BlockCache
from headrace.scheduler.sequence import TokenSequence


class FullAttentionCache(BlockCache):
    def find(self, sequence: TokenSequence, limit: int) -> int:
        for start in range(0, limit, BLOCK_TOKENS):
            if self._pool.find(sequence.prefix_hash(min(start + BLOCK_TOKENS, limit))) is None:
                return start
        return limit

    def grow(self, sequence: TokenSequence, start: int, end: int) -> bool:
        """It takes the whole prompt's blocks at once: a prompt that was preempted half read would be wasted work."""
        table = sequence.block_tables[self._index]
        room = len(table) * BLOCK_TOKENS
        if end <= room and len(sequence.token_ids) <= room:
            return True
        return self._extend(table, max(end, len(sequence.token_ids)))
