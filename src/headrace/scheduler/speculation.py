"""Decides how many draft tokens each sequence gets in a step.

A draft is accepted only if it equals the token that is sampled there, so nothing here can change an output.
"""

import math
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from headrace.scheduler.cost import StepCost, Work
from headrace.scheduler.room import streams_seconds
from headrace.scheduler.sequence import TokenSequence

_MIN_GAIN = 1.05  # the costs and chances are rough, so a smaller gain may be a loss
_LEAST_CHANCE = 0.2  # of a draft that is worth weighing


class Drafter(Protocol):
    def chances(self, sequence: TokenSequence) -> list[float]:
        """For each token that it could draft, the chance that it is right if those before it are."""

    def cost(self, sequence: TokenSequence) -> float:
        """Of each of those tokens, as a share of a step of one row. The sequences of a step pay it together."""

    def draft(self, sequences: Sequence[TokenSequence], lengths: Sequence[int]) -> list[list[int]]:
        """At most that many tokens for each. The target's cache has room for them."""

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_accepted: int) -> None:
        """After each step in which `chances` was asked. The sequence has its new tokens."""

    def remember(self, sequence: TokenSequence) -> None:
        """It has ended."""

    def forget(self) -> None:
        """All that it has remembered."""


@runtime_checkable
class StateReader(Protocol):
    """A drafter that needs the model's hidden states."""

    def wants(self, sequence: TokenSequence, end: int) -> bool:
        """Those of a chunk that ends there."""

    def read(self, sequence: TokenSequence, start: int, states: NDArray[np.float32]) -> None:
        """A row for each position from `start` on. The sequence has the token after each."""


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        cost: StepCost,
        *,
        max_sequences: int | None = None,
        feeds_twice: bool = False,
        reader: StateReader | None = None,
    ) -> None:
        """A recurrent model `feeds_twice`: its next step reads the accepted drafts again."""
        self.drafter = drafter
        self.reader = reader
        self._cost = cost
        self._max_sequences = max_sequences
        self._feeds_twice = feeds_twice
        self.num_accepted_by_position: list[int] = []
        self.num_drafts = self.num_draft_tokens = self.num_accepted_tokens = 0

    def may_pay(self, num_streams: int) -> bool:
        """False once the step is compute-bound: an accepted draft then costs what any token does."""
        if self._max_sequences is not None and num_streams > self._max_sequences:
            return False
        if num_streams == 1:
            return True
        plain, doubled = (self._cost.seconds(Work(count, count)) for count in (num_streams, 2 * num_streams))
        return doubled * _MIN_GAIN < 2 * plain

    def lengths(
        self, sequences: Sequence[TokenSequence], streams: Sequence[TokenSequence], num_rows: int, max_seconds: float
    ) -> list[int]:
        """For `sequences`, which are among the step's `streams`. There is room for `num_rows` drafts.

        The lengths make the geometric mean of the streams' speeds as high as it can be. The sum of the speeds would
        let one stream that is copying slow all the others without limit.
        """
        offers = [(*offer, index) for index, one in enumerate(sequences) for offer in self._offers(one)]
        best = [0] * len(sequences)
        if not offers:
            return best
        cost, lengths = self._cost, list(best)
        work = cost.chunks((len(stream.token_ids), 1) for stream in streams)
        plain_seconds = cost.seconds(work)
        limit = streams_seconds(cost, work, max_seconds) if max_seconds < math.inf else math.inf
        attention = [cost.chunk(len(sequence.token_ids), 1).attention_seconds for sequence in sequences]
        best_speed, total_gain, drafting = _MIN_GAIN / plain_seconds, 0.0, 0.0
        for gain, chance, index in sorted(offers, reverse=True)[:num_rows]:
            rows = 1 + chance * self._feeds_twice
            work = work.plus(Work(rows, 1, rows * attention[index]))
            lengths[index] += 1
            total_gain += gain
            drafting = max(drafting, lengths[index] * self.drafter.cost(sequences[index]))
            seconds = cost.seconds(work) + drafting * plain_seconds
            if seconds > limit:
                break
            if (speed := math.exp(total_gain / len(streams)) / seconds) > best_speed:
                best, best_speed = list(lengths), speed
        return best

    def _offers(self, sequence: TokenSequence) -> list[tuple[float, float]]:
        """For each further draft, what it adds to the logarithm of the tokens to expect, and its chance to count."""
        offers, chance, num_tokens = [], 1.0, 1.0
        for next_chance in self.drafter.chances(sequence)[: sequence.draft_room]:
            chance *= next_chance
            if chance < _LEAST_CHANCE:
                break
            offers.append((math.log1p(chance / num_tokens), chance))
            num_tokens += chance
        return offers

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_run: int, num_accepted: int) -> None:
        self.drafter.learn(sequence, drafts, num_accepted)
        self.num_drafts += bool(num_run)
        self.num_draft_tokens += num_run
        self.num_accepted_tokens += num_accepted
        counts = self.num_accepted_by_position
        counts += [0] * (num_run - len(counts))
        for position in range(num_accepted):
            counts[position] += 1
