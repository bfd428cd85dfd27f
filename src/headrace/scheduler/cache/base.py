"""What the cache manager asks of each kind of cache."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from headrace.core.batch import Chunk
from headrace.scheduler.sequence import TokenSequence


class Cache:
    """The bookkeeping of one cache group. The defaults suit a kind that has no say in the matter.

    Lengths and positions count a sequence's tokens. The methods come in the order of a sequence's life.
    """

    keeps_drafts = True  # whether it still has a draft that proves right, so that it need not be computed again

    def find(self, sequence: TokenSequence, limit: int) -> int:
        """The greatest length, up to `limit`, that the sequence could go on from. Below `limit`, it ends a block."""
        return limit

    def is_computing_prefix(self, sequence: TokenSequence) -> bool:
        """Whether a step under way will let it skip more of its prompt, which is worth waiting for."""
        return False

    def bytes_to_admit(self, sequence: TokenSequence, length: int) -> int | None:
        """What it would take of the budget to compute all the tokens after `length`. None if it must wait anyway."""
        return 0

    def admit(self, sequence: TokenSequence, length: int) -> None:
        """Takes hold of what `find` found. It must not allocate, which could evict what another group has found."""

    def resume(self, sequence: TokenSequence, length: int) -> None:
        """Follows `admit`, once every group has had that."""

    def cut(self, sequences: Sequence[TokenSequence], counts: list[int]) -> list[int]:
        """Of each sequence's next `count` tokens, how many one chunk may have."""
        return counts

    def grow(self, sequence: TokenSequence, start: int, end: int) -> bool:
        """Finds memory for a chunk of the tokens from `start` to `end`. False if there is too little."""
        return True

    def begin(self, sequence: TokenSequence, chunk: Chunk, end: int) -> None:
        """The chunk will be run. Fills in any of its fields that are this kind's."""

    def share(self, sequence: TokenSequence, start: int, end: int) -> None:
        """The tokens from `start` to `end` are known and complete a block. Others may use them from now on."""

    def finish(self, chunks: Sequence[Chunk]) -> None:
        """A step has run these chunks."""

    def leave_to_beams(self, sequence: TokenSequence) -> None:
        """Before a beam's release: makes `find` give exactly its computed length, even inside a block."""

    def release(self, sequence: TokenSequence) -> None:
        """Of all that the sequence holds, which may be nothing."""

    def forget_prefixes(self) -> None:
        """Makes `find` find nothing."""

    def restart(self) -> None:
        """Drops everything, whatever state a failure has left it in."""


class StoredCache(Cache, ABC):
    """A cache group whose entries, which are whole blocks or snapshots, the disk tier can save and bring back.

    An entry is named by the hash of the prefix that it ends. Its place is the index of its block or slot.
    The swap space copies a sequence's own places instead, at any length.
    """

    @abstractmethod
    def needed(self, length: int) -> range:
        """The entries without which no sequence can go on from `length`. Entry i ends the first i + 1 blocks."""

    @abstractmethod
    def locate(self, prefix_hash: bytes) -> int | None: ...

    @abstractmethod
    def hold(self, prefix_hash: bytes) -> int | None:
        """As `locate`, and keeps the entry from being evicted until it is put back."""

    @abstractmethod
    def reserve(self, index: int = 0, previous: int | None = None) -> int | None:
        """Holds a place for the new entry `index`, if running sequences leave one. `previous` is its predecessor's."""

    @abstractmethod
    def put_back(self, places: Mapping[int, bytes]) -> None:
        """Leaves held places to the prefix cache, each under its hash. They come in the order of their positions."""

    @abstractmethod
    def held(self, sequence: TokenSequence) -> list[int]:
        """The places that a running sequence needs to go on from the tokens that it has begun."""

    @abstractmethod
    def make_room(self, sequence: TokenSequence, length: int) -> dict[int, int]:
        """For a sequence admitted at the length of its swapped copy: new places for all that `admit` did not find.

        Each is under its index in what `held` gave.
        """
