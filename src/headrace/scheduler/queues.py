"""Where each unfinished request is: running, waiting or paused. Callers take turns, whatever their numbers of requests.

A caller is one call of the interface, such as an HTTP request, which may bring thousands of sequences.
"""

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from operator import attrgetter

from headrace.scheduler.sequence import TokenSequence

# While so many other places turn over, a caller keeps its one place for its next sequence. Otherwise it would wait out
# a standing queue once for each. With fewer, keeping it could shut the other callers out.
_ENOUGH_PLACES = 4

Queue = OrderedDict[int, TokenSequence]


class _Line:
    """The requests of one priority."""

    def __init__(self) -> None:
        self.waiting: dict[int, Queue] = {}  # by caller
        self.unserved: OrderedDict[int, None] = OrderedDict()  # the callers that wait, and have nothing running
        self.num_running: Counter[int] = Counter()  # of the callers that have any

    def queues(self) -> Iterator[Queue]:
        """First those of the callers that have nothing running, in order. Then those of the callers that have least."""
        yield from map(self.waiting.__getitem__, self.unserved)
        served = filter(self.waiting.__contains__, self.num_running)
        yield from map(self.waiting.__getitem__, sorted(served, key=self.num_running.__getitem__))


class Queues:
    def __init__(self) -> None:
        self.running: dict[int, TokenSequence] = {}  # in the order of their admission
        self.paused: dict[int, TokenSequence] = {}
        self.num_running_by_caller: Counter[int] = Counter()  # of the callers that have any
        self.num_waiting = 0
        self._lines: dict[int, _Line] = {}  # by priority, of those that any running or waiting request has
        self._priorities: list[int] = []  # the same, the most urgent first

    @property
    def num_unpaused(self) -> int:
        return len(self.running) + self.num_waiting

    def waiting(self) -> Iterator[TokenSequence]:
        """In the order of their turns."""
        for queue in self._queues():
            yield from queue.values()

    def firsts(self) -> Iterator[TokenSequence]:
        """Of `waiting`, only the first of each caller and priority."""
        return (next(iter(queue.values())) for queue in self._queues())

    def in_order(self) -> list[TokenSequence]:
        """Those that run: the most urgent first, and then the oldest first."""
        running = list(self.running.values())
        return sorted(running, key=attrgetter("priority")) if len(self._lines) > 1 else running

    def num_running_as_urgent(self, sequence: TokenSequence) -> Counter[int]:
        """By caller, the running requests of this one's priority. Only these decide the turns in its line."""
        return self._lines[sequence.priority].num_running

    def last_running(self, caller: int | None = None) -> TokenSequence:
        """The one that gives way first."""
        return next(one for one in reversed(self.in_order()) if caller in (None, one.caller))

    def enqueue(self, sequence: TokenSequence, *, at_front: bool = False) -> None:
        line = self._line_of(sequence)
        queue = line.waiting.setdefault(sequence.caller, OrderedDict())
        queue[sequence.request.id] = sequence
        self.num_waiting += 1
        if sequence.caller not in line.num_running:
            line.unserved.setdefault(sequence.caller)
        if at_front:
            queue.move_to_end(sequence.request.id, last=False)
            if sequence.caller in line.unserved:
                line.unserved.move_to_end(sequence.caller, last=False)

    def start(self, sequence: TokenSequence) -> None:
        self.take_out(sequence)
        line = self._line_of(sequence)
        self.running[sequence.request.id] = sequence
        self.num_running_by_caller[sequence.caller] += 1
        line.num_running[sequence.caller] += 1
        line.unserved.pop(sequence.caller, None)

    def take_out(self, sequence: TokenSequence) -> None:
        """From wherever it is."""
        request_id, caller = sequence.request.id, sequence.caller
        if self.paused.pop(request_id, None):
            return
        line = self._lines[sequence.priority]
        if self.running.pop(request_id, None):
            _count_down(self.num_running_by_caller, caller)
            _count_down(line.num_running, caller)
            if caller in line.waiting and caller not in line.num_running:
                line.unserved[caller] = None
                if len(self.running) >= _ENOUGH_PLACES:
                    line.unserved.move_to_end(caller, last=False)
        else:
            del line.waiting[caller][request_id]
            self.num_waiting -= 1
            if not line.waiting[caller]:
                del line.waiting[caller]
                line.unserved.pop(caller, None)
        if not (line.waiting or line.num_running):
            del self._lines[sequence.priority]
            self._priorities.remove(sequence.priority)

    def _queues(self) -> Iterator[Queue]:
        for priority in self._priorities:
            yield from self._lines[priority].queues()

    def _line_of(self, sequence: TokenSequence) -> _Line:
        if sequence.priority not in self._lines:
            self._lines[sequence.priority] = _Line()
            insort(self._priorities, sequence.priority)
        return self._lines[sequence.priority]


def _count_down(counts: Counter[int], caller: int) -> None:
    counts[caller] -= 1
    if not counts[caller]:
        del counts[caller]
