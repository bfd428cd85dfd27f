"""The back end's slots for adapters, which a sequence holds while it runs, as it does its blocks."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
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
        self._pins: OrderedDict[str, int] = OrderedDict()  # the counts of running requests, by digest

    def next_in_line(self, waiting: Iterator[TokenSequence]) -> TokenSequence | None:
        """The first, unless it must wait for a slot. Then a request that needs no further slot may pass it."""
        if (first := next(waiting, None)) is None:
            return None
        if not self._lacks_slot(first):
            return first
        return next((one for one in islice(waiting, _LOOKAHEAD) if self._may_overtake(one.request.adapter)), None)

    def to_displace(self, first: TokenSequence, running: Iterable[TokenSequence]) -> TokenSequence | None:
        """If the first in line lacks a slot: the newest holder of one that only less urgent requests hold."""
        if not self._lacks_slot(first):
            return None
        holders: dict[str, list[TokenSequence]] = {digest: [] for digest in self._pins}
        for sequence in running:
            if ref := sequence.request.adapter:
                holders[ref.digest].append(sequence)
        for digest, own in holders.items():
            if all(one.priority > first.priority for one in own):
                self._pins.move_to_end(digest, last=False)  # so that it drains, and its holders do not come back
                return own[-1]
        return None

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
        self._pins[ref.digest] = self._pins.get(ref.digest, 0) + 1
        sequence.adapter_slot = self._slots[ref.digest]

    def release(self, sequence: TokenSequence) -> None:
        if (ref := sequence.request.adapter) and sequence.adapter_slot >= 0:
            self._slots.move_to_end(ref.digest)
            self._pins[ref.digest] -= 1
            if not self._pins[ref.digest]:
                del self._pins[ref.digest]

    def _lacks_slot(self, sequence: TokenSequence) -> bool:
        ref = sequence.request.adapter
        return ref is not None and ref.digest not in self._pins and len(self._pins) >= self._num_slots

    def _may_overtake(self, ref: AdapterRef | None) -> bool:
        """The first of the pinned slots is left to drain."""
        return ref is None or (ref.digest in self._pins and ref.digest != next(iter(self._pins)))
