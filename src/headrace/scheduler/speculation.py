"""Decides how many draft tokens each sequence gets in a step.

A draft is accepted only if it equals the token that is sampled there, so nothing here can change an output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Protocol

from headrace.scheduler.sequence import TokenSequence

_MIN_GAIN = 1.05  # the costs are rough, so a smaller gain may be a loss


class Drafter(Protocol):
    cost: float  # of one more token for every sequence, as a share of a step of one row

    def chances(self, sequence: TokenSequence) -> list[float]:
        """For each token that it could draft, the chance that it is right if those before it are."""

    def draft(self, sequences: Sequence[TokenSequence], lengths: Sequence[int]) -> list[list[int]]:
        """At most that many tokens for each. The target's cache has room for them."""

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_accepted: int) -> None:
        """After each step in which `chances` was asked. The sequence has its new tokens."""


@dataclass(frozen=True)
class StepCost:
    """A step's time, in units of one row's arithmetic."""

    overhead: float
    ridge: float  # the rows whose arithmetic takes as long as reading the weights
    feeds_twice: bool = False  # a recurrent model reads accepted drafts again

    def __call__(self, num_rows: float) -> float:
        return self.overhead + math.hypot(self.ridge, num_rows)


class Speculator:
    def __init__(self, drafter: Drafter, cost: StepCost, max_sequences: int | None = None) -> None:
        self.drafter = drafter
        self._cost = cost
        self._max_sequences = max_sequences
        self.num_accepted_by_position: list[int] = []
        self.num_drafts = self.num_draft_tokens = self.num_accepted_tokens = 0

    def may_pay(self, num_rows: int, num_sequences: int) -> bool:
        """False once the step is compute-bound: an accepted draft then costs what any token does."""
        is_limited = self._max_sequences is not None and num_sequences > self._max_sequences
        return not is_limited and self._cost(2 * num_rows) * (2 * _MIN_GAIN - 1) < 2 * self._cost(num_rows)

    def lengths(self, sequences: Sequence[TokenSequence], num_rows: int, room: int) -> list[int]:
        """Those that promise the most tokens for the time. The step has `num_rows` rows, and may get `room` more."""
        offers = [
            (chance, index, length)
            for index, sequence in enumerate(sequences)
            for length, chance in enumerate(accumulate(self.drafter.chances(sequence)[: sequence.draft_room], mul), 1)
        ]
        offers.sort(key=lambda offer: -offer[0])
        cost, lengths = self._cost, [0] * len(sequences)
        best, best_rate = list(lengths), _MIN_GAIN * num_rows / cost(num_rows)
        rows = tokens = float(num_rows)
        for chance, index, length in offers[:room]:
            rows, tokens, lengths[index] = rows + 1 + chance * cost.feeds_twice, tokens + chance, length
            if (rate := tokens / (cost(rows) + max(lengths) * self.drafter.cost * cost(len(sequences)))) > best_rate:
                best, best_rate = list(lengths), rate
        return best

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_run: int, num_accepted: int) -> None:
        self.drafter.learn(sequence, drafts, num_accepted)
        self.num_drafts += bool(num_run)
        self.num_draft_tokens += num_run
        self.num_accepted_tokens += num_accepted
        counts = self.num_accepted_by_position
        counts += [0] * (num_run - len(counts))
        for position in range(num_accepted):
            counts[position] += 1
