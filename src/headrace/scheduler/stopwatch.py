"""Times the steps for the cost model, also while several are in flight."""

from collections import deque

from headrace.core.batch import Batch
from headrace.scheduler.cost import StepCost

_ALIKE = 0.8  # the least ratio of two steps' times


class Stopwatch:
    """Steps stop in the order in which they were started."""

    def __init__(self, cost: StepCost, *, is_pipeline: bool) -> None:
        self._cost = cost
        self._is_pipeline = is_pipeline
        self._started: deque[tuple[Batch, float, bool]] = deque()  # with the time, and whether it is held up
        self._stopped_at = 0.0

    def start(self, batch: Batch) -> None:
        """In a pipeline, a step that follows a longer one goes at that one's pace, and shows nothing of its own."""
        cost, is_held_up = self._cost, False
        if self._is_pipeline and self._started:
            longest = max(cost.seconds(cost.batch(earlier)) for earlier, _, _ in self._started)
            is_held_up = cost.seconds(cost.batch(batch)) < _ALIKE * longest
        self._started.append((batch, cost.clock(), is_held_up))

    def stop(self) -> None:
        batch, started_at, is_held_up = self._started.popleft()
        if not self._is_pipeline:  # one device begins a step only when it has finished the one before
            started_at = max(started_at, self._stopped_at)
        self._stopped_at = self._cost.clock()
        if not is_held_up:
            self._cost.learn(batch, self._stopped_at - started_at)

    def reset(self) -> None:
        self._started.clear()
