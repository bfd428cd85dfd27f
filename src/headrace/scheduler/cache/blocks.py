"""What the kinds of cache that keep keys and values in blocks have in common."""

from collections.abc import Mapping

from headrace.core.batch import BLOCK_TOKENS, NO_BLOCK, count_blocks
from headrace.core.cache_groups import CacheGroup, CacheLayout
from headrace.scheduler.cache.base import StoredCache
from headrace.scheduler.cache.block_pool import BlockPool, Budget
from headrace.scheduler.cache.dealt_pool import DealtPool
from headrace.scheduler.sequence import TokenSequence


class BlockCache(StoredCache):
    """Entry i of a sequence's table is the block of its tokens from 16 * i on. Only the leading ones may be holes."""

    def __init__(self, group: CacheGroup, layout: CacheLayout, budget: Budget) -> None:
        self._group = group
        self._max_rows = layout.max_rows
        self._index = len(budget.pools)  # of its table, among a sequence's
        sizes, num_holders = (layout.sizes[group], layout.block_bytes[group]), layout.num_holders.get(group)
        self._pool = DealtPool(budget, *sizes, num_holders) if num_holders else BlockPool(budget, *sizes)

    def _first_block(self, position: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        return 0

    def bytes_to_admit(self, sequence: TokenSequence, length: int) -> int | None:
        pool, num_tokens = self._pool, len(sequence.token_ids)
        remaining = count_blocks(num_tokens) - self._first_block(length)
        needed = min(remaining, self._group.most_blocks(num_tokens, self._max_rows))
        needed -= sum(map(pool.is_used, self._found(sequence, length)))
        return needed * pool.block_bytes if pool.num_used + needed <= pool.num_blocks else None

    def admit(self, sequence: TokenSequence, length: int) -> None:
        blocks = self._found(sequence, length)
        for block in blocks:
            if block != NO_BLOCK:
                self._pool.hold(block)
        sequence.block_tables.append([NO_BLOCK] * self._first_block(length) + blocks)

    def resume(self, sequence: TokenSequence, length: int) -> None:
        """A beam may go on inside a block. It gets a copy, since other beams will write other tokens there."""
        if length % BLOCK_TOKENS and sequence.is_branch:
            table = sequence.block_tables[self._index]
            source = table.pop()
            self._pool.release([source])
            table.append(self._allocate(table, len(table)))  # which is the source itself, if there is no other
            if table[-1] != source:
                self._pool.copies.append((source, table[-1]))

    def share(self, sequence: TokenSequence, start: int, end: int) -> None:
        table = sequence.block_tables[self._index]
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            if table[index] != NO_BLOCK:
                self._pool.publish(table[index], sequence.prefix_hash((index + 1) * BLOCK_TOKENS))

    def leave_to_beams(self, sequence: TokenSequence) -> None:
        if (length := sequence.num_computed) % BLOCK_TOKENS:
            block = sequence.block_tables[self._index][length // BLOCK_TOKENS]
            self._pool.publish(block, sequence.prefix_hash(length))

    def release(self, sequence: TokenSequence) -> None:
        if sequence.block_tables:  # the last block goes first, so that a prefix is evicted from its end
            table = sequence.block_tables[self._index]
            self._pool.release([block for block in reversed(table) if block != NO_BLOCK])

    def forget_prefixes(self) -> None:
        self._pool.forget_prefixes()

    def restart(self) -> None:
        self._pool.restart()

    def needed(self, length: int) -> range:
        return range(self._first_block(length), length // BLOCK_TOKENS)

    def locate(self, prefix_hash: bytes) -> int | None:
        return self._pool.find(prefix_hash)

    def hold(self, prefix_hash: bytes) -> int | None:
        if (block := self._pool.find(prefix_hash)) is not None:
            self._pool.hold(block)
        return block

    def reserve(self, index: int = 0, previous: int | None = None) -> int | None:
        return (
            self._pool.allocate(index, NO_BLOCK if previous is None else previous) if self._pool.has_room(1) else None
        )

    def put_back(self, places: Mapping[int, bytes]) -> None:
        for block, prefix_hash in places.items():
            self._pool.publish(block, prefix_hash)
        self._pool.release(reversed(list(places)))

    def held(self, sequence: TokenSequence) -> list[int]:
        length = sequence.num_begun
        return sequence.block_tables[self._index][self._first_block(length) : count_blocks(length)]

    def make_room(self, sequence: TokenSequence, length: int) -> dict[int, int]:
        table, first, places = sequence.block_tables[self._index], self._first_block(length), {}
        for index in range(first, len(table)):
            if table[index] == NO_BLOCK:
                table[index] = places[index - first] = self._allocate(table, index)
        return places

    def _found(self, sequence: TokenSequence, length: int) -> list[int]:
        """The blocks that a sequence needs to go on from `length`. Holes are those that only the swap space has."""
        starts = range(self._first_block(length) * BLOCK_TOKENS, length, BLOCK_TOKENS)
        blocks = [self._pool.find(sequence.prefix_hash(min(start + BLOCK_TOKENS, length))) for start in starts]
        if blocks and length % BLOCK_TOKENS and not sequence.is_branch:  # which alone may share a part of a block
            blocks[-1] = None
        return [NO_BLOCK if block is None else block for block in blocks]

    def _extend(self, table: list[int], num_tokens: int) -> bool:
        count = count_blocks(num_tokens) - len(table)
        if not self._pool.has_room(count):
            return False
        for _ in range(count):
            table.append(self._allocate(table, len(table)))
        return True

    def _allocate(self, table: list[int], index: int) -> int:
        return self._pool.allocate(index, table[index - 1] if index else NO_BLOCK)
