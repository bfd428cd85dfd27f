"""The back end's slots for adapters, which a sequence holds while it runs, as it does its blocks."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice

from headrace.core.adapters import AdapterRef
from headrace.scheduler.cache.base import Cache
from headrace.scheduler.sequence import TokenSequence

_LOOKAHEAD = 64  # of the requests behind one that waits for a slot


class AdapterSlots(Cache):
    """A slot is pinned while a running request uses it. Otherwise the one that was used longest ago gives way."""

    def __init__(self, num_slots: int, load: Callable[[int, AdapterRef], None]) -> None:
        self._load = load
        self._num_slots = num_slots
        self.num_loads = 0
        self.restart()

    def restart(self) -> None:
        """A load may have been under way."""
        self._empty = list(reversed(range(self._num_slots)))
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, the least recently used first
        self._pins: Counter[str] = Counter()

    def next_in_line(self, waiting: Iterator[TokenSequence]) -> TokenSequence | None:
        """The first, unless it must wait for a slot. Then a request that needs no further slot may pass it."""
        if (first := next(waiting, None)) is None:
            return None
        ref = first.request.adapter
        if ref is None or ref.digest in self._pins or len(self._pins) < self._num_slots:
            return first
        return next((one for one in islice(waiting, _LOOKAHEAD) if self._may_overtake(one.request.adapter)), None)

    def admit(self, sequence: TokenSequence, length: int) -> None:
        """Passes on any error of loading."""
        if not (ref := sequence.request.adapter):
            return
        if ref.digest not in self._slots:
            if not self._empty:
                self._empty.append(self._slots.pop(next(one for one in self._slots if one not in self._pins)))
            self._load(self._empty[-1], ref)
            self._slots[ref.digest] = self._empty.pop()
            self.num_loads += 1
        self._pins[ref.digest] += 1
        sequence.adapter_slot = self._slots[ref.digest]

    def release(self, sequence: TokenSequence) -> None:
        if (ref := sequence.request.adapter) and sequence.adapter_slot >= 0:
            self._slots.move_to_end(ref.digest)
            self._pins[ref.digest] -= 1
            if not self._pins[ref.digest]:
                del self._pins[ref.digest]

    def _may_overtake(self, ref: AdapterRef | None) -> bool:
        """The slot that was pinned first is left to drain."""
        return ref is None or (ref.digest in self._pins and ref.digest != next(iter(self._pins)))
