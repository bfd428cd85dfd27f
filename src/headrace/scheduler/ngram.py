"""Drafts by finding the sequence's latest tokens earlier in it, and repeating what followed them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from headrace.scheduler.sequence import TokenSequence

# The chance that a guess is right, by the length of its match, until a sequence has shown its own.
_FIRST_CHANCES = (0.0, 0.15, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85)
_LEARNING_RATE = 0.12


@dataclass
class _History:
    text: str = ""  # a character for each token, which makes the search a library call
    chances: list[float] = field(default_factory=lambda: list(_FIRST_CHANCES))
    guess: list[int] = field(default_factory=list)
    match_length: int = 0

    def bucket(self, index: int) -> int:
        """Of the guess's token `index`, which follows a match that is longer by as much."""
        return min(self.match_length + index, len(self.chances) - 1)


class NgramDrafter:
    """It scores its guesses whether or not they were run, so it notices a passage being copied at no cost."""

    cost = 0.0

    def __init__(self, max_tokens: int, shortest_match: int, longest_match: int) -> None:
        self._max_tokens, self._lengths = max_tokens, range(shortest_match, longest_match + 1)
        self._histories: WeakKeyDictionary[TokenSequence, _History] = WeakKeyDictionary()

    def chances(self, sequence: TokenSequence) -> list[float]:
        tokens, history = sequence.token_ids, self._histories.setdefault(sequence, _History())
        history.text += "".join(chr(token % sys.maxunicode) for token in tokens[len(history.text) :])
        text, end = history.text, len(tokens) - 1
        history.guess, history.match_length = [], 0
        for length in self._lengths:  # the latest of the longest matches
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, history.match_length = start + length, length
        if history.match_length:
            history.guess = list(islice(cycle(tokens[end : end + self._max_tokens]), self._max_tokens))
        if history.match_length == self._lengths[-1]:  # the match may be longer than was looked for
            while (
                history.match_length < min(end, len(history.chances))
                and text[end - history.match_length - 1] == text[-history.match_length - 1]
            ):
                history.match_length += 1
        return [history.chances[history.bucket(index)] for index in range(len(history.guess))]

    def draft(self, sequences: Sequence[TokenSequence], lengths: Sequence[int]) -> list[list[int]]:
        return [self._histories[sequence].guess[:length] for sequence, length in zip(sequences, lengths, strict=True)]

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_accepted: int) -> None:
        history = self._histories[sequence]
        for index, (guess, token) in enumerate(
            zip(history.guess, sequence.token_ids[len(history.text) :], strict=False)
        ):
            bucket = history.bucket(index)
            history.chances[bucket] += _LEARNING_RATE * ((guess == token) - history.chances[bucket])
