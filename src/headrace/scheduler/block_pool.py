"""Reference-counted cache blocks, and the prefix cache over them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from headrace.core.batch import Chunk


def salt_hash(salt: str) -> bytes:
    """What a sequence's first block has for a parent. It cannot equal a block's hash, which is longer."""
    return hashlib.blake2b(salt.encode(), digest_size=23).digest()


def chain_hash(parent: bytes, block: Chunk) -> bytes:
    """Names a full block by its inputs and all before them. A collision would mix two users' text."""
    numbers = array("I", [len(parent), len(block.coordinates), *block.token_ids, *block.coordinates])
    return hashlib.blake2b(numbers.tobytes() + parent + block.embeddings, digest_size=24).digest()


class BlockPool:
    """A block is in use, or idle with a prefix worth keeping, or empty, or has never been touched.

    Empty blocks are handed out before untouched ones, so the back end commits no more memory than was ever needed
    at once or holds a prefix.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_touched = 0
        self._references: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._blocks_by_hash: dict[bytes, int] = {}
        self._hashes_by_block: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._references)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._references)

    def count_idle(self, block_ids: Iterable[int]) -> int:
        return sum(block in self._idle for block in block_ids)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks_by_hash[self._hashes_by_block.pop(block)]
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1

    def release(self, block_ids: Sequence[int]) -> None:
        for block in reversed(block_ids):  # so that a prefix is evicted from its end
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._hashes_by_block:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def find(self, block_hash: bytes) -> int | None:
        return self._blocks_by_hash.get(block_hash)

    def publish(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._blocks_by_hash:
            self._blocks_by_hash[block_hash] = block
            self._hashes_by_block[block] = block_hash

    def forget_prefixes(self) -> None:
        self._empty += self._idle
        self._idle.clear()
        self._blocks_by_hash.clear()
        self._hashes_by_block.clear()
