"""Each cache group's reference-counted blocks, and the budget of bytes that the groups share."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from headrace.core.batch import NO_BLOCK


class BlockPool:
    """A block is in use, or idle with a prefix worth keeping, or empty; or else it has no memory behind it.

    Empty blocks are handed out first, so the back end commits no more memory than was ever needed at once or holds a
    prefix.
    """

    def __init__(self, budget: "Budget", num_blocks: int, block_bytes: int) -> None:
        self.num_blocks, self.block_bytes = num_blocks, block_bytes
        self._budget = budget
        budget.pools.append(self)
        self._num_touched = 0
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, int] = OrderedDict()  # to when each was released, the earliest first
        self._empty: list[int] = []
        self._discarded: list[int] = []  # their memory has gone to another group
        self._num_reported = 0  # of those, the first ones, which the back end has been told of
        self._blocks_by_hash: dict[bytes, int] = {}
        self._hashes_by_block: dict[int, bytes] = {}
        self.copies: list[tuple[int, int]] = []  # sources and targets, for the next step to copy

    @property
    def num_used(self) -> int:
        return len(self._references)

    @property
    def num_committed(self) -> int:
        return self._num_touched - len(self._discarded)

    @property
    def oldest_spare(self) -> int | None:
        """When the block that would best give way was released. An empty one goes before all others."""
        return -1 if self._empty else next(iter(self._idle.values()), None)

    def has_room(self, count: int) -> bool:
        return len(self._references) + count <= self.num_blocks and count * self.block_bytes <= self._budget.free_bytes

    def is_used(self, block: int) -> bool:
        return block in self._references

    def allocate(self, index: int = 0, previous: int = NO_BLOCK) -> int:
        """There must be room. The block will be entry `index` of a table, after `previous`."""
        while not self._empty:
            if self.num_committed == self.num_blocks:
                self._evict_oldest()
            elif self._budget.uncommitted_bytes >= self.block_bytes:
                self._commit()
            elif (donor := self._budget.donor()) is self:
                self._evict_oldest()
            else:
                donor._discard()
        block = self._empty.pop()
        self._references[block] = 1
        return block

    def hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1

    def release(self, blocks: Iterable[int]) -> None:
        """Idle blocks are evicted in the order of their release."""
        now = next(self._budget.clock)
        for block in blocks:
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._hashes_by_block:
                    self._idle[block] = now
                else:
                    self._empty.append(block)

    def find(self, prefix_hash: bytes) -> int | None:
        return self._blocks_by_hash.get(prefix_hash)

    def publish(self, block: int, prefix_hash: bytes) -> None:
        """A block is computed again if another group has lost the prefix. It then replaces its idle original."""
        original = self._blocks_by_hash.get(prefix_hash)
        if original is not None:
            if original in self._references:
                return
            self._evict(original)
        self._blocks_by_hash[prefix_hash] = block
        self._hashes_by_block[block] = prefix_hash

    def take_discards(self) -> list[int]:
        """The blocks whose memory the back end has yet to give back."""
        blocks = self._discarded[self._num_reported :]
        self._num_reported = len(self._discarded)
        return blocks

    def forget_prefixes(self) -> None:
        self._empty += self._idle
        self._idle.clear()
        self._blocks_by_hash.clear()
        self._hashes_by_block.clear()

    def restart(self) -> None:
        """Memory that has been committed stays so."""
        self.forget_prefixes()
        self._references.clear()
        self.copies.clear()
        self._empty = sorted(set(range(self._num_touched)) - set(self._discarded), reverse=True)
        self._num_reported = 0

    def _commit(self) -> None:
        if self._discarded:
            self._empty.append(self._discarded.pop())
            self._num_reported = min(self._num_reported, len(self._discarded))
        else:
            self._empty.append(self._num_touched)
            self._num_touched += 1

    def _evict_oldest(self) -> None:
        self._evict(next(iter(self._idle)))

    def _evict(self, block: int) -> None:
        del self._idle[block]
        del self._blocks_by_hash[self._hashes_by_block.pop(block)]
        self._empty.append(block)

    def _discard(self) -> None:
        if not self._empty:
            self._evict_oldest()
        self._discarded.append(self._empty.pop())


class Budget:
    """The pools' committed blocks stay within `num_bytes`. For one to have more, another discards what it can spare."""

    def __init__(self, num_bytes: int) -> None:
        self.num_bytes = num_bytes
        self.pools: list[BlockPool] = []  # in the order of a chunk's block tables
        self.clock = itertools.count()

    @property
    def free_bytes(self) -> int:
        return self.num_bytes - sum([pool.num_used * pool.block_bytes for pool in self.pools])

    @property
    def uncommitted_bytes(self) -> int:
        return self.num_bytes - sum([pool.num_committed * pool.block_bytes for pool in self.pools])

    def take_discards(self) -> list[tuple[int, int]]:
        """Those of every pool, each with the index of its table."""
        return [(table, block) for table, pool in enumerate(self.pools) for block in pool.take_discards()]

    def donor(self) -> BlockPool:
        """The pool whose spare block was released longest ago."""
        times = {pool: time for pool in self.pools if (time := pool.oldest_spare) is not None}
        return min(times, key=times.__getitem__)
