"""The tokens of requests that have ended, from which later requests with the same salt can be drafted."""

import hashlib
import os
from collections.abc import Sequence

import numpy as np

_SLOT_BITS = 20
_NUM_TOKENS = 1 << 18  # with the index, that is 7 MB once it has all been used
_RUN_LENGTHS = (8, 3)  # that are indexed. The longer tells apart places where the same few tokens occur
_MASK = (1 << 64) - 1


class RecentText:
    """A ring of tokens, and a hash table from runs of tokens to where they last occurred.

    Each token is marked with its owner, a secret hash of the salt, and no other owner reads it. The owner is also the
    multiplier of the runs' hash. So which entries of one owner's another overwrites says nothing of either's text.
    """

    def __init__(self) -> None:
        self._key = os.urandom(16)
        self.clear()

    def clear(self) -> None:
        self._tokens = np.zeros(_NUM_TOKENS, np.uint32)
        self._owners = np.zeros(_NUM_TOKENS, np.uint64)  # 0 between two texts
        self._places = np.zeros(1 << _SLOT_BITS, np.uint32)  # of the token after the run
        self._end = 0

    def owner_of(self, salt: str) -> int:
        return int.from_bytes(hashlib.blake2b(salt.encode(), digest_size=8, key=self._key).digest(), "little") | 1

    def add(self, owner: int, token_ids: Sequence[int]) -> None:
        """Of a text that would take more than half of the ring, the end is kept."""
        tokens = np.array(token_ids[-_NUM_TOKENS // 2 :], np.uint64)
        start = self._end + 1 if self._end + len(tokens) + 2 <= _NUM_TOKENS else 1
        end = self._end = start + len(tokens)
        self._tokens[start:end] = tokens
        self._owners[start:end] = owner
        self._owners[end] = 0
        hashes = np.ones(len(tokens), np.uint64)  # entry i is of the run that begins at token i
        for length in range(1, min(max(_RUN_LENGTHS) + 1, len(tokens))):
            hashes = (hashes[:-1] + tokens[length - 1 : -1]) * np.uint64(owner)
            if length in _RUN_LENGTHS:
                self._places[hashes >> np.uint64(64 - _SLOT_BITS)] = np.arange(start + length, end)

    def find(self, owner: int, latest: Sequence[int], max_tokens: int) -> tuple[int, list[int]]:
        """How many of the `latest` tokens end a match, and the tokens that followed it."""
        for length in _RUN_LENGTHS:
            run_hash = 1
            for token in latest[-length:]:
                run_hash = (run_hash + token) * owner & _MASK
            place = self._places.item(run_hash >> 64 - _SLOT_BITS)
            if self._owners.item(place) == owner:
                before = self._read(owner, range(place - 1, place - 1 - len(latest), -1))
                if (match_length := count_equal(before, latest[::-1])) >= length:
                    return match_length, self._read(owner, range(place, place + max_tokens))
        return 0, []

    def _read(self, owner: int, places: range) -> list[int]:
        """As far as the text goes. Both ends of the ring have no owner."""
        tokens, owners, found = self._tokens.data, self._owners.data, []
        for place in places:
            if owners[place] != owner:
                break
            found.append(tokens[place])
        return found


def count_equal(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common beginning."""
    for count, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return count
    return min(len(first), len(second))
