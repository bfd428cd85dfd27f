"""Lets each sequence draft, in each step, with whichever of several drafters promises it the most."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from headrace.scheduler.sequence import TokenSequence
from headrace.scheduler.speculation import Drafter

_ROW_COST = 0.05  # of a further row, as a share of a step. It only ranks the drafters, so it may be rough


class BestDrafter:
    """Of drafters that promise the same, it takes the first."""

    def __init__(self, *drafters: Drafter) -> None:
        self._drafters = drafters
        self._chosen: WeakKeyDictionary[TokenSequence, Drafter] = WeakKeyDictionary()

    def cost(self, sequence: TokenSequence) -> float:
        return self._chosen[sequence].cost(sequence)

    def chances(self, sequence: TokenSequence) -> list[float]:
        offers = [(drafter, drafter.chances(sequence)) for drafter in self._drafters]
        self._chosen[sequence], chances = max(offers, key=lambda offer: _speed(offer[1], offer[0].cost(sequence)))
        return chances

    def draft(self, sequences: Sequence[TokenSequence], lengths: Sequence[int]) -> list[list[int]]:
        drafts: dict[TokenSequence, list[int]] = {}
        for drafter in self._drafters:
            own = {one: length for one, length in zip(sequences, lengths, strict=True) if self._chosen[one] is drafter}
            drafts.update(zip(own, drafter.draft(list(own), list(own.values())), strict=True))
        return [drafts[sequence] for sequence in sequences]

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_accepted: int) -> None:
        for drafter in self._drafters:
            is_chosen = drafter is self._chosen[sequence]
            drafter.learn(sequence, drafts if is_chosen else (), num_accepted if is_chosen else 0)

    def remember(self, sequence: TokenSequence) -> None:
        for drafter in self._drafters:
            drafter.remember(sequence)

    def forget(self) -> None:
        for drafter in self._drafters:
            drafter.forget()


def _speed(chances: Sequence[float], cost: float) -> float:
    """Of a stream by itself, with the best number of these drafts. Without any it is 1."""
    best = num_tokens = chance = 1.0
    for count, next_chance in enumerate(chances, 1):
        chance *= next_chance
        num_tokens += chance
        best = max(best, num_tokens / (1 + count * (cost + _ROW_COST)))
    return best
