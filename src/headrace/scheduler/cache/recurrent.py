"""Recurrent layers keep one state for each sequence. It cannot be rewound, so only a snapshot of it can be reused."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from headrace.core.batch import BLOCK_TOKENS, Chunk
from headrace.core.cache_groups import CacheGroup, CacheLayout
from headrace.scheduler.cache.base import StoredCache
from headrace.scheduler.cache.block_pool import Budget
from headrace.scheduler.sequence import TokenSequence

MAX_SNAPSHOTS = 64  # a state takes 19 MB even in Qwen3.5-0.8B
_SNAPSHOT_TOKENS = 1024


class RecurrentCache(StoredCache):
    """A slot is a running sequence's, or awaits a snapshot from a step in flight, or keeps a snapshot, or is free.

    The slots' bytes were set aside before the blocks got their budget.
    """

    keeps_drafts = False

    def __init__(self, group: CacheGroup, layout: CacheLayout, budget: Budget) -> None:
        self._num_slots = layout.sizes[group]
        self.restart()

    def restart(self) -> None:
        self._free = list(reversed(range(self._num_slots)))  # a stack, so that few slots are ever touched
        self._awaited: dict[int, tuple[int, bytes]] = {}  # by slot, the prefix's length and hash
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # by prefix hash, the least recently used first

    def find(self, sequence: TokenSequence, limit: int) -> int:
        length = limit
        while length and self._look_up(sequence.prefix_hash(length)) is None:
            length = (length - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        return length

    def is_computing_prefix(self, sequence: TokenSequence) -> bool:
        return any(
            end <= sequence.num_shared_tokens and sequence.prefix_hash(end) == prefix_hash
            for end, prefix_hash in self._awaited.values()
        )

    def bytes_to_admit(self, sequence: TokenSequence, length: int) -> int | None:
        return 0 if self._has_slot and not self.is_computing_prefix(sequence) else None

    def cut(self, sequences: Sequence[TokenSequence], counts: list[int]) -> list[int]:
        return [_cut_at_snapshot(sequence, count) for sequence, count in zip(sequences, counts, strict=True)]

    def begin(self, sequence: TokenSequence, chunk: Chunk, end: int) -> None:
        if sequence.state_slot is None:
            if chunk.start:
                chunk.state_source = self._snapshots[sequence.prefix_hash(chunk.start)]
            # This may evict the source, or an earlier chunk's: the back end copies them in order, so none is lost.
            sequence.state_slot = self._allocate()
        chunk.state_slot = sequence.state_slot
        is_due = sequence.is_shareable and end % BLOCK_TOKENS == 0 and end == _next_snapshot(sequence)
        if is_due and self._has_slot and self._look_up(prefix_hash := sequence.prefix_hash(end)) is None:
            chunk.state_snapshot = self._allocate()
            self._awaited[chunk.state_snapshot] = end, prefix_hash

    def finish(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks if self._awaited else ():
            if chunk.state_snapshot >= 0:
                _, prefix_hash = self._awaited.pop(chunk.state_snapshot)
                self._publish(chunk.state_snapshot, prefix_hash)

    def leave_to_beams(self, sequence: TokenSequence) -> None:
        if sequence.state_slot is not None:
            self._publish(sequence.state_slot, sequence.prefix_hash(sequence.num_computed))
            sequence.state_slot = None

    def release(self, sequence: TokenSequence) -> None:
        if sequence.state_slot is not None:
            self._free.append(sequence.state_slot)

    def forget_prefixes(self) -> None:
        self._free += self._snapshots.values()
        self._snapshots.clear()

    def needed(self, length: int) -> range:
        return range(length // BLOCK_TOKENS)[-1:]

    def locate(self, prefix_hash: bytes) -> int | None:
        return self._snapshots.get(prefix_hash)

    def hold(self, prefix_hash: bytes) -> int | None:
        return self._snapshots.pop(prefix_hash, None)

    def reserve(self, index: int = 0, previous: int | None = None) -> int | None:
        return self._allocate() if self._has_slot else None

    def put_back(self, places: Mapping[int, bytes]) -> None:
        for slot, prefix_hash in places.items():
            self._publish(slot, prefix_hash)

    def held(self, sequence: TokenSequence) -> list[int]:
        return [] if sequence.state_slot is None else [sequence.state_slot]

    def make_room(self, sequence: TokenSequence, length: int) -> dict[int, int]:
        sequence.state_slot = self._allocate()
        return {0: sequence.state_slot}

    @property
    def _has_slot(self) -> bool:
        return bool(self._free or self._snapshots)

    def _allocate(self) -> int:
        return self._free.pop() if self._free else self._snapshots.popitem(last=False)[1]

    def _look_up(self, prefix_hash: bytes) -> int | None:
        if prefix_hash in self._snapshots:
            self._snapshots.move_to_end(prefix_hash)
        return self._snapshots.get(prefix_hash)

    def _publish(self, slot: int, prefix_hash: bytes) -> None:
        if self._snapshots.setdefault(prefix_hash, slot) != slot:
            self._free.append(slot)
        if len(self._snapshots) > MAX_SNAPSHOTS:
            self._free.append(self._snapshots.popitem(last=False)[1])


def _cut_at_snapshot(sequence: TokenSequence, count: int) -> int:
    """A snapshot is named by its tokens, so a chunk that ends at one waits until its last token is known."""
    start = sequence.num_begun
    if not sequence.is_shareable or start % BLOCK_TOKENS + count < BLOCK_TOKENS:
        return count
    snapshot = _next_snapshot(sequence)
    if start + count < snapshot:
        return count
    return snapshot - start if snapshot <= len(sequence.token_ids) else 0


def _next_snapshot(sequence: TokenSequence) -> int:
    """The next length at which the state is worth keeping, because a later prompt may go on from there."""
    start = sequence.num_begun
    ends = (sequence.num_shared_tokens, sequence.request.num_lasting_tokens, sequence.num_prompt_tokens - 1)
    lengths = [length for end in ends if (length := end - end % BLOCK_TOKENS) > start]
    return min([*lengths, (start // _SNAPSHOT_TOKENS + 1) * _SNAPSHOT_TOKENS])
