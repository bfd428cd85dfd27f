"""Finished responses, kept in memory so that a later request can go on from one."""

import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

_OVERHEAD_BYTES = 400  # of the objects and the table's entry around each piece of JSON


@dataclass(frozen=True)
class StoredResponse:
    """It is JSON, whose size is known and which the garbage collector need not visit."""

    response: bytes
    history: bytes  # the items that it answered, with those of the responses before it, joined by commas
    output: dict[str, bytes]  # its own items, by id

    @property
    def num_bytes(self) -> int:
        return sum(len(piece) + _OVERHEAD_BYTES for piece in (self.response, self.history, *self.output.values()))


class ResponseStore:
    """For any thread. Each tenant sees only its own. The one that holds most gives up its least recently used."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._by_tenant: defaultdict[int, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._num_bytes: Counter[int] = Counter()

    def put(self, tenant: int, response_id: str, stored: StoredResponse) -> bool:
        """Whether there was room for it."""
        if stored.num_bytes > self.max_bytes:
            return False
        with self._lock:
            self._by_tenant[tenant][response_id] = stored
            self._num_bytes[tenant] += stored.num_bytes
            while self._num_bytes.total() > self.max_bytes:
                ((largest, _),) = self._num_bytes.most_common(1)
                self._num_bytes[largest] -= self._by_tenant[largest].popitem(last=False)[1].num_bytes
            return response_id in self._by_tenant[tenant]

    def get(self, tenant: int, response_id: str) -> StoredResponse | None:
        with self._lock:
            if stored := self._by_tenant[tenant].get(response_id):
                self._by_tenant[tenant].move_to_end(response_id)
            return stored

    def delete(self, tenant: int, response_id: str) -> None:
        with self._lock:
            if stored := self._by_tenant[tenant].pop(response_id, None):
                self._num_bytes[tenant] -= stored.num_bytes
