"""The back end's slots for adapters."""

from collections import Counter, OrderedDict
from collections.abc import Callable

from headrace.core.adapters import AdapterRef


class AdapterSlots:
    """A slot is pinned while a running request uses it. Otherwise the one that was used longest ago gives way."""

    def __init__(self, num_slots: int, load: Callable[[int, AdapterRef], None]) -> None:
        self._load = load
        self._empty = list(reversed(range(num_slots)))
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, the least recently used first
        self._pins: Counter[str] = Counter()
        self._num_slots = num_slots
        self.num_loads = 0

    def has_room(self, ref: AdapterRef | None) -> bool:
        return ref is None or ref.digest in self._pins or len(self._pins) < self._num_slots

    def may_overtake(self, ref: AdapterRef | None) -> bool:
        """Whether a request may pass one that waits for a slot. The slot that was pinned first is left to drain."""
        return ref is None or (ref.digest in self._pins and ref.digest != next(iter(self._pins)))

    def acquire(self, ref: AdapterRef) -> int:
        """Passes on any error of loading."""
        if ref.digest not in self._slots:
            if not self._empty:
                self._empty.append(self._slots.pop(next(one for one in self._slots if one not in self._pins)))
            self._load(self._empty[-1], ref)
            self._slots[ref.digest] = self._empty.pop()
            self.num_loads += 1
        self._pins[ref.digest] += 1
        return self._slots[ref.digest]

    def release(self, ref: AdapterRef) -> None:
        self._slots.move_to_end(ref.digest)
        self._pins[ref.digest] -= 1
        if not self._pins[ref.digest]:
            del self._pins[ref.digest]

    def restart(self) -> None:
        """A load may have been under way."""
        self._empty = list(reversed(range(self._num_slots)))
        self._slots.clear()
        self._pins.clear()
