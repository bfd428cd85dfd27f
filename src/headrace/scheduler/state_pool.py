"""Slots for recurrent states, which cannot be rewound: a prefix can be reused only where a snapshot was taken."""

from collections import OrderedDict

MAX_SNAPSHOTS = 64  # a state takes 19 MB even in Qwen3.5-0.8B


class StatePool:
    """A slot is held, or keeps a snapshot that gives way when a slot is needed, or is free."""

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self._free = list(reversed(range(num_slots)))  # a stack, so that few slots are ever touched
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # by block hash, the least recently used first

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._snapshots)

    def allocate(self) -> int:
        return self._free.pop() if self._free else self._snapshots.popitem(last=False)[1]

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def find(self, block_hash: bytes) -> int | None:
        if block_hash in self._snapshots:
            self._snapshots.move_to_end(block_hash)
        return self._snapshots.get(block_hash)

    def publish(self, slot: int, block_hash: bytes) -> None:
        """A held slot, which has the state after that block, becomes a snapshot."""
        if self._snapshots.setdefault(block_hash, slot) != slot:
            self.release(slot)
        if len(self._snapshots) > MAX_SNAPSHOTS:
            self.release(self._snapshots.popitem(last=False)[1])

    def forget_prefixes(self) -> None:
        self._free += self._snapshots.values()
        self._snapshots.clear()
