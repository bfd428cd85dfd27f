"""Where each unfinished request is: running, waiting or paused. Callers take turns, whatever their numbers of requests.

A caller is one call of the interface, such as an HTTP request, which may bring thousands of sequences.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from headrace.scheduler.sequence import TokenSequence

# While so many other places turn over, a caller keeps its one place for its next sequence. Otherwise it would wait out
# a standing queue once for each. With fewer, keeping it could shut the other callers out.
_ENOUGH_PLACES = 4


class Queues:
    def __init__(self) -> None:
        self.running: dict[int, TokenSequence] = {}  # in the order of their admission
        self.paused: dict[int, TokenSequence] = {}
        self.num_running_by_caller: Counter[int] = Counter()  # of the callers that have any
        self.num_waiting = 0
        self._waiting: dict[int, OrderedDict[int, TokenSequence]] = {}  # by caller
        self._unserved: OrderedDict[int, None] = OrderedDict()  # the callers that wait, and have nothing running

    def waiting(self) -> Iterator[TokenSequence]:
        """First those of the callers that have nothing running, in order. Then those of the callers that have least."""
        for caller in self._unserved:
            yield from self._waiting[caller].values()
        counts = self.num_running_by_caller
        for caller in sorted(filter(self._waiting.__contains__, counts), key=counts.__getitem__):
            yield from self._waiting[caller].values()

    def enqueue(self, sequence: TokenSequence, *, at_front: bool = False) -> None:
        queue = self._waiting.setdefault(sequence.caller, OrderedDict())
        queue[sequence.request.id] = sequence
        self.num_waiting += 1
        if sequence.caller not in self.num_running_by_caller:
            self._unserved.setdefault(sequence.caller)
        if at_front:
            queue.move_to_end(sequence.request.id, last=False)
            if sequence.caller in self._unserved:
                self._unserved.move_to_end(sequence.caller, last=False)

    def start(self, sequence: TokenSequence) -> None:
        self.take_out(sequence)
        self.running[sequence.request.id] = sequence
        self.num_running_by_caller[sequence.caller] += 1
        self._unserved.pop(sequence.caller, None)

    def take_out(self, sequence: TokenSequence) -> None:
        """From wherever it is."""
        request_id, caller = sequence.request.id, sequence.caller
        if self.running.pop(request_id, None):
            self.num_running_by_caller[caller] -= 1
            if not self.num_running_by_caller[caller]:
                del self.num_running_by_caller[caller]
                if caller in self._waiting:
                    self._unserved[caller] = None
                    if len(self.running) >= _ENOUGH_PLACES:
                        self._unserved.move_to_end(caller, last=False)
        elif not self.paused.pop(request_id, None):
            del self._waiting[caller][request_id]
            self.num_waiting -= 1
            if not self._waiting[caller]:
                del self._waiting[caller]
                self._unserved.pop(caller, None)

    def newest_running(self, caller: int | None = None) -> TokenSequence:
        return next(one for one in reversed(self.running.values()) if caller in (None, one.caller))
