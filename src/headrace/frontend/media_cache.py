"""Keeps media as their tower has cut them, so that each turn of a conversation does not decode them all again."""

from collections import OrderedDict
from typing import TYPE_CHECKING

from headrace.core.locks import ForkSafeLock

if TYPE_CHECKING:
    from headrace.models.towers.tower import Expansion

_MAX_ENTRIES = 4096


class ExpansionCache:
    """For any thread. The least recently used give way."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._entries: OrderedDict[bytes, Expansion] = OrderedDict()
        self._lock = ForkSafeLock()

    def get(self, key: bytes) -> "Expansion | None":
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, expansion: "Expansion") -> None:
        with self._lock:
            if key in self._entries or num_bytes_of(expansion) > self._max_bytes:
                return
            self._entries[key] = expansion
            self._num_bytes += num_bytes_of(expansion)
            while self._num_bytes > self._max_bytes or len(self._entries) > _MAX_ENTRIES:
                self._num_bytes -= num_bytes_of(self._entries.popitem(last=False)[1])


def num_bytes_of(expansion: "Expansion") -> int:
    return sum(item.data.nbytes for item in expansion.items)
