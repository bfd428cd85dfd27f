"""Drafts by finding the sequence's latest tokens earlier in it or in a recent request, and repeating what followed."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from headrace.scheduler.recent_text import RecentText, count_equal
from headrace.scheduler.sequence import TokenSequence

# The chance that a guess is right, by the length of its match, until a sequence has shown its own.
_FIRST_CHANCES = (0.0, 0.1, 0.25, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9)
_LEARNING_RATE = 0.08
_LONG_MATCH = 32  # more than a chat template puts before a reply
_COPYING_MATCH = 8  # which shows that a passage is being copied
_EDIT_TOKENS = 8  # by which an edit may move the rest of that passage
_RESUMING_BONUS = 6  # a match that takes the passage up again is as good as one that is so much longer


@dataclass
class _History:
    owner: int  # of its recent text
    text: str = ""  # a character for each token, which makes the search a library call
    chances: list[float] = field(default_factory=lambda: list(_FIRST_CHANCES))
    guess: list[int] = field(default_factory=list)
    match_length: int = 0
    copied_at: int = -_LONG_MATCH  # the sequence's length when it was last seen copying from itself
    distance: int = 0  # back to the original

    def bucket(self, index: int) -> int:
        """Of the guess's token `index`, which follows a match that is longer by as much."""
        return min(self.match_length + index, len(self.chances) - 1)


class NgramDrafter:
    """It scores its guesses whether or not they were run, so it notices a passage being copied at no cost."""

    def __init__(self, max_tokens: int, shortest_match: int, longest_match: int, recent: RecentText | None) -> None:
        self._max_tokens, self._lengths = max_tokens, range(shortest_match, longest_match + 1)
        self._recent = recent
        self._histories: WeakKeyDictionary[TokenSequence, _History] = WeakKeyDictionary()

    def chances(self, sequence: TokenSequence) -> list[float]:
        tokens = sequence.token_ids
        if not (history := self._histories.get(sequence)):
            owner = self._recent.owner_of(sequence.request.cache_salt) if self._recent else 0
            history = self._histories[sequence] = _History(owner)
        history.text += "".join([chr(token % sys.maxunicode) for token in tokens[len(history.text) :]])
        match_length, guess = self._find_earlier(history, tokens)
        if self._recent and match_length < _LONG_MATCH:
            length, following = self._recent.find(history.owner, tokens[-_LONG_MATCH:], self._max_tokens)
            if length > match_length and length >= self._lengths[0]:
                match_length, guess = length, following
        if match_length < _LONG_MATCH:  # all replies follow the same few tokens of the template, which promise nothing
            match_length = min(match_length, len(tokens) - sequence.num_prompt_tokens + 1)
        history.match_length, history.guess = match_length, guess
        return [history.chances[history.bucket(index)] for index in range(len(guess))]

    def cost(self, sequence: TokenSequence) -> float:
        return 0.0

    def draft(self, sequences: Sequence[TokenSequence], lengths: Sequence[int]) -> list[list[int]]:
        return [self._histories[sequence].guess[:length] for sequence, length in zip(sequences, lengths, strict=True)]

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_accepted: int) -> None:
        history = self._histories[sequence]
        for index, (guess, token) in enumerate(
            zip(history.guess, sequence.token_ids[len(history.text) :], strict=False)
        ):
            bucket = history.bucket(index)
            history.chances[bucket] += _LEARNING_RATE * ((guess == token) - history.chances[bucket])

    def remember(self, sequence: TokenSequence) -> None:
        """Each turn of a conversation repeats the earlier ones. Those came from the prefix cache, and are left out."""
        if self._recent and len(sequence.token_ids) > sequence.num_prompt_tokens + 1:
            request = sequence.request
            first = max(request.num_embedded_tokens, (sequence.num_cached_tokens or 0) - _LONG_MATCH)
            self._recent.add(self._recent.owner_of(request.cache_salt), sequence.token_ids[first:])

    def forget(self) -> None:
        if self._recent:
            self._recent.clear()

    def _find_earlier(self, history: _History, tokens: list[int]) -> tuple[int, list[int]]:
        """The length of the best match, and the tokens that followed it."""
        text, length = history.text, len(tokens)
        match_length, end = self._search(text, 0, length - 1)
        if match_length >= _COPYING_MATCH:
            history.copied_at, history.distance = length, length - end
        elif match_length and length - history.copied_at < _LONG_MATCH:
            expected = length - history.distance
            first, last = max(0, expected - _EDIT_TOKENS - match_length), min(length - 1, expected + _EDIT_TOKENS)
            near_length, near_end = self._search(text, first, last)
            if near_length == match_length:
                match_length, end = match_length + _RESUMING_BONUS, near_end
        following = tokens[end : end + self._max_tokens] if match_length else []
        return match_length, list(islice(cycle(following), self._max_tokens))

    def _search(self, text: str, first: int, end: int) -> tuple[int, int]:
        """The length and the end of the latest of the longest matches in that part. It is one pass over the text."""
        match_length = 0
        for length in self._lengths:
            if (start := text.rfind(text[-length:], first, end)) < 0:
                return match_length, end
            end, match_length = start + length, length
        # The match may be longer than was looked for.
        return count_equal(text[max(0, end - _LONG_MATCH) : end][::-1], text[-_LONG_MATCH:][::-1]), end
