"""The rows and the time that a step has for prompts, and how the prompts share them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from headrace.scheduler.cost import StepCost, Work
from headrace.scheduler.sequence import TokenSequence

_DECODE_STEPS = 3  # a step may always take as long as so many without a prompt
_LEAST_SPEED = 0.6  # that a bound leaves a prompt, of its speed in full steps. It is a half, with room for error
_GOOD_SPEED = 0.8  # while a prompt keeps so much of it, a step stays further below its bound:
_SPARE_TIME = 1.3  # on shared cores, one step in ten takes nearly twice as long as the others
_WEIGHT_PASSES = 50  # a step of so many spends at most 2% of its time on reading the weights


class Room:
    """What a step has left after its streams. `max_seconds` bounds the whole step.

    If nobody `is_waiting`, the bound only serves requests that are yet to come, and may cost next to no speed.
    """

    def __init__(
        self, cost: StepCost, streams: Sequence[tuple[int, int]], max_rows: int, max_seconds: float, is_waiting: bool
    ) -> None:
        """`streams` has each one's start and rows."""
        self._cost = cost
        self._max_seconds, self._is_waiting = max_seconds, is_waiting
        self.num_rows = self._num_first_rows = max_rows - sum(num_rows for _, num_rows in streams)
        self._work = self._streams = cost.chunks(streams) if max_seconds < math.inf else Work()
        self._seconds = math.inf  # that the step is planned to take

    @property
    def has_prompts(self) -> bool:
        return self.num_rows < self._num_first_rows

    def rows_for(self, sequence: TokenSequence, num_wanted: int, *, leaves_half: bool = False) -> int:
        """How many of its next tokens fit. With `leaves_half`, in the first half of the room."""
        most = min(num_wanted, self.num_rows - leaves_half * ((self._num_first_rows + 1) // 2))
        if most <= 0 or self._max_seconds == math.inf:
            return max(0, most)
        if self._seconds == math.inf:
            self._seconds = self._plan_seconds(sequence)
        limit = (self._seconds + self._cost.seconds(self._streams)) / 2 if leaves_half else self._seconds
        if self._seconds_with(sequence, most) <= limit:
            return most
        count = bisect_right(range(1, most), limit, key=lambda count: self._seconds_with(sequence, count))
        return count if self.has_prompts else max(1, count)

    def take(self, sequence: TokenSequence, num_rows: int) -> None:
        self.num_rows -= num_rows
        if num_rows and self._max_seconds < math.inf:
            self._work = self._with(sequence, num_rows)

    def hurry(self) -> None:
        """A first token awaits this step, so what is yet to be added may only double its time."""
        self._seconds = min(self._seconds, 2 * self._cost.seconds(self._work) or math.inf)

    def shares(self, prompts: Sequence[TokenSequence], wanted: Sequence[int]) -> list[int]:
        """The rows that each would get. They come the most urgent first, and then the oldest first.

        The prompts that have least left go first, but they leave half to the oldest, which therefore cannot starve.
        """
        kept = self.num_rows, self._work
        shares, is_before_oldest = [0] * len(prompts), True
        for index in sorted(range(len(prompts)), key=lambda at: (prompts[at].priority, prompts[at].num_unread)):
            is_before_oldest &= index > 0
            share = self.rows_for(prompts[index], wanted[index], leaves_half=is_before_oldest)
            shares[index] = share if index else max(share, min(1, wanted[0], self.num_rows))
            self.take(prompts[index], shares[index])
        self.num_rows, self._work = kept
        return shares

    def _plan_seconds(self, sequence: TokenSequence) -> float:
        """The first prompt to ask stands for all."""
        cost, counts = self._cost, range(1, self.num_rows + 1)
        if not self._is_waiting:
            return max(self._max_seconds, _WEIGHT_PASSES * cost.weights_seconds)

        def seconds(count: int) -> float:
            return self._seconds_with(sequence, count)

        def seconds_to_keep(share: float) -> float:
            speed = share * counts[-1] / seconds(counts[-1])
            return seconds(1 + bisect_left(counts, speed, key=lambda count: count / seconds(count)))

        likely = max(1, bisect_right(counts, self._max_seconds / 2, key=seconds))
        safe = self._max_seconds / cost.margin(self._with(sequence, likely))
        planned = min(safe, max(safe / _SPARE_TIME, seconds_to_keep(_GOOD_SPEED)))
        return max(planned, _DECODE_STEPS * cost.seconds(self._streams), seconds_to_keep(_LEAST_SPEED))

    def _with(self, sequence: TokenSequence, num_rows: int) -> Work:
        num_readouts = num_rows if sequence.scores_prompt else int(num_rows == sequence.num_unread)
        return self._work.plus(self._cost.chunk(sequence.num_begun, num_rows, num_readouts))

    def _seconds_with(self, sequence: TokenSequence, num_rows: int) -> float:
        return self._cost.seconds(self._with(sequence, num_rows))


def streams_seconds(cost: StepCost, streams: Work, max_seconds: float) -> float:
    """How long drafts may make a step of these streams."""
    return max(max_seconds / cost.margin(streams), _DECODE_STEPS * cost.seconds(streams))
