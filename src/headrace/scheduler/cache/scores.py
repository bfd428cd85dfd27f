"""Keeps the scores of prompts' tokens, without which a request that wants them could skip no block."""

import pickle
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import filterfalse, islice

from headrace.core.batch import BLOCK_TOKENS, Sample
from headrace.scheduler.sequence import TokenSequence

MAX_BYTES = 32 << 20  # over half a million tokens, with one alternative each
_MAX_ALTERNATIVES = 64  # scores with more are not kept, since a few prompts would push out all the others
_ENTRY_BYTES = 320  # that Python takes beside an entry's scores
_LOOKAHEAD = 128  # of the waiting requests

# A block's last row scores the token after the block, so that token is part of the name.
_Key = tuple[bytes, int]


class ScoreCache:
    """An entry has the scores that one block's rows gave. The block's hash covers the salt and the adapter."""

    def __init__(self) -> None:
        self.num_bytes = 0
        # Each with its number of alternatives, the least recently used first.
        self._entries: OrderedDict[_Key, tuple[int, bytes]] = OrderedDict()
        self._awaited: dict[_Key, tuple[TokenSequence, int]] = {}  # from steps under way, with the block's end

    def supply(self, sequence: TokenSequence) -> None:
        """Gives the sequence as many of the scores that it needs next as are kept.

        One that was swapped out during a step gets none yet, since that step will bring it the next ones.
        """
        if (count := _num_alternatives(sequence)) is None or sequence.num_computed < sequence.num_begun:
            return
        used = []
        while (key := _next_key(sequence)) and (entry := self._entries.get(key)) and entry[0] >= count:
            scores = pickle.loads(entry[1])[sequence.next_scoring - _next_end(sequence) :]
            sequence.add_scores([Sample(token, logprob, rank, top[:count], []) for token, logprob, rank, top in scores])
            used.append(key)
        for key in reversed(used):  # so that a prefix is evicted from its end
            self._entries.move_to_end(key)

    def unhindered(self, waiting: Iterator[TokenSequence]) -> Iterator[TokenSequence]:
        """Passes over those whose next scores a step under way will bring."""
        return filterfalse(self._is_awaited, islice(waiting, _LOOKAHEAD)) if self._awaited else waiting

    def expect(self, sequence: TokenSequence, start: int, end: int) -> None:
        """A step will compute the tokens from `start` to `end`."""
        if _num_alternatives(sequence) is not None:
            first = max(start // BLOCK_TOKENS * BLOCK_TOKENS + BLOCK_TOKENS, _next_end(sequence))
            for block_end in range(first, min(end + 1, sequence.num_prompt_tokens), BLOCK_TOKENS):
                self._awaited[_key(sequence, block_end)] = sequence, block_end

    def keep(self, sequence: TokenSequence, scores: Sequence[Sample]) -> None:
        """`scores` are all that the sequence has so far."""
        num_virtual, count = sequence.request.num_virtual_tokens, sequence.request.num_prompt_logprobs or 0
        for key, (scorer, end) in reversed(list(self._awaited.items())):
            if scorer is sequence and end - num_virtual <= len(scores):
                del self._awaited[key]
                own = scores[max(0, end - BLOCK_TOKENS - num_virtual) : end - num_virtual]
                self._store(key, count, pickle.dumps([score[:4] for score in own]))

    def release(self, sequence: TokenSequence) -> None:
        if self._awaited and sequence.scores_prompt:
            self._awaited = {key: entry for key, entry in self._awaited.items() if entry[0] is not sequence}

    def clear(self) -> None:
        self._entries.clear()
        self._awaited.clear()
        self.num_bytes = 0

    def _is_awaited(self, sequence: TokenSequence) -> bool:
        if (count := _num_alternatives(sequence)) is None:
            return False
        self.supply(sequence)
        key = _next_key(sequence)
        return key in self._awaited and (_num_alternatives(self._awaited[key][0]) or 0) >= count

    def _store(self, key: _Key, count: int, packed: bytes) -> None:
        if key in self._entries:
            if self._entries[key][0] >= count:
                return
            self._evict(key)
        self._entries[key] = count, packed
        self.num_bytes += _ENTRY_BYTES + len(packed)
        while self.num_bytes > MAX_BYTES:
            self._evict(next(iter(self._entries)))

    def _evict(self, key: _Key) -> None:
        self.num_bytes -= _ENTRY_BYTES + len(self._entries.pop(key)[1])


def _num_alternatives(sequence: TokenSequence) -> int | None:
    """None unless the sequence still wants scores, of a kind that is kept."""
    count = sequence.request.num_prompt_logprobs
    return count if sequence.scores_prompt and count is not None and count <= _MAX_ALTERNATIVES else None


def _key(sequence: TokenSequence, end: int) -> _Key:
    return sequence.prefix_hash(end), sequence.token_ids[end]


def _next_end(sequence: TokenSequence) -> int:
    """Of the block whose row gives the sequence's next score."""
    return (sequence.next_scoring // BLOCK_TOKENS + 1) * BLOCK_TOKENS


def _next_key(sequence: TokenSequence) -> _Key | None:
    end = _next_end(sequence)
    return _key(sequence, end) if end < sequence.num_prompt_tokens else None
