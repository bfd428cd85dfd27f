"""Drafts with a model's own head for multi-token prediction, which reads the states that the model's steps return."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.protocol import Backend
from headrace.core.batch import Batch, Chunk, Readout, Sample, count_blocks
from headrace.core.cache_groups import CacheGroup
from headrace.core.speculation import MAX_DRAFT_TOKENS
from headrace.scheduler.cache.base import Cache
from headrace.scheduler.sequence import TokenSequence

MAX_ROWS = 512  # of a step of the head, and so of the states that wait for it
_FIRST_CHANCE = 0.75
_LEARNING_RATE, _SLOW_LEARNING_RATE = 0.1, 0.03  # of one sequence's chances, and of those that a new one starts with
_FORGETTING_RATE = 0.002  # for each step without that draft, so that it is tried again after a while

States = NDArray[np.float32]


def blocks_per_slot(group: CacheGroup, max_rows: int) -> int:
    """They form a ring, which holds the window and all that one round of drafts writes."""
    return 1 + count_blocks(group.window + max_rows + MAX_DRAFT_TOKENS)


@dataclass
class _Reading:
    """The head's progress through one sequence. Its row at a position reads the state there, and the next token."""

    slot: int
    chances: list[float]  # of each draft, if those before it are right
    unread: deque[States]  # at the positions just before `end`
    end: int = 0
    first: int = 0  # the position that the head's cache begins with
    num_read: int = 0  # from there
    num_wanted: int = 0  # drafts, in the latest step


class HeadDrafter(Cache):
    """The head runs only when drafts are wanted, on the latest states.

    A cached prefix gives no states, and a long prompt's earlier ones are dropped. The head then starts after them, as
    if the text began there. As a cache, this learns when a sequence has stopped running.
    """

    def __init__(
        self, backend: Backend, group: CacheGroup, *, num_slots: int, max_rows: int, max_tokens: int, cost: float
    ) -> None:
        self._backend, self._cost = backend, cost
        self._num_slots, self._max_rows = num_slots, max_rows
        self._ring_blocks = blocks_per_slot(group, max_rows)
        self._usual_chances = [_FIRST_CHANCE] * max_tokens
        self._readings: dict[TokenSequence, _Reading] = {}

    @property
    def cache(self) -> Cache:
        """For the cache manager, as a draft model has one."""
        return self

    def wants(self, sequence: TokenSequence, end: int) -> bool:
        length = len(sequence.token_ids)
        may_draft = sequence.max_length - length > 1 and not sequence.processed
        has_slot = sequence in self._readings or len(self._readings) < self._num_slots
        return may_draft and has_slot and length - end < self._max_rows

    def read(self, sequence: TokenSequence, start: int, states: States) -> None:
        if not self.wants(sequence, start + len(states)):
            return
        if not (reading := self._readings.get(sequence)):
            slot = min(set(range(self._num_slots)) - {other.slot for other in self._readings.values()})
            reading = self._readings[sequence] = _Reading(slot, list(self._usual_chances), deque(maxlen=self._max_rows))
        if start > reading.end:
            reading.unread.clear()
        # A recurrent model computes accepted drafts a second time. The copy lets go of the step's other rows.
        reading.unread.extend(states[max(0, reading.end - start) :].copy())
        reading.end = max(reading.end, start + len(states))

    def release(self, sequence: TokenSequence) -> None:
        self._readings.pop(sequence, None)

    def restart(self) -> None:
        self._readings.clear()

    def cost(self, sequence: TokenSequence) -> float:
        return self._cost

    def chances(self, sequence: TokenSequence) -> list[float]:
        reading = self._readings.get(sequence)
        return reading.chances if reading and reading.unread and reading.end == len(sequence.token_ids) - 1 else []

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_accepted: int) -> None:
        """A draft that the head failed to give counts as wrong."""
        if not (reading := self._readings.get(sequence)):
            return
        for chances, rate in ((reading.chances, _LEARNING_RATE), (self._usual_chances, _SLOW_LEARNING_RATE)):
            for index, chance in enumerate(chances):
                if index < min(reading.num_wanted, num_accepted + 1):
                    chances[index] += rate * ((index < num_accepted) - chance)
                else:
                    chances[index] += _FORGETTING_RATE * max(0.0, _FIRST_CHANCE - chance)
        reading.num_wanted = 0

    def remember(self, sequence: TokenSequence) -> None:
        """Nothing of a sequence outlasts it."""

    def forget(self) -> None:
        """It has remembered nothing."""

    def draft(self, sequences: Sequence[TokenSequence], lengths: Sequence[int]) -> list[list[int]]:
        drafts: dict[TokenSequence, list[int]] = {sequence: [] for sequence in sequences}
        chunks, room = {}, self._max_rows
        for sequence, length in zip(sequences, lengths, strict=True):
            if length and len((reading := self._readings[sequence]).unread) <= room:
                room -= len(reading.unread)
                reading.num_wanted = length
                chunks[sequence] = self._catch_up(sequence, reading)
        while chunks:
            chunks = self._step(chunks, drafts)
        return list(drafts.values())

    def _catch_up(self, sequence: TokenSequence, reading: _Reading) -> Chunk:
        start = reading.end - len(reading.unread)
        if start != reading.first + reading.num_read:
            reading.first, reading.num_read = start, 0
        num_blocks, ring = count_blocks(reading.end - reading.first + reading.num_wanted), self._ring_blocks
        table = [reading.slot * ring + index % ring for index in range(num_blocks)]
        chunk = Chunk(sequence.token_ids[start + 1 :], reading.num_read, [table])
        chunk.inputs = np.concatenate(reading.unread).tobytes()
        reading.num_read += len(reading.unread)
        reading.unread.clear()
        return chunk

    def _step(
        self, chunks: dict[TokenSequence, Chunk], drafts: dict[TokenSequence, list[int]]
    ) -> dict[TokenSequence, Chunk]:
        """Adds a draft for each. Returns the chunks for the next, which read that draft and the head's own state."""
        batch, num_rows = Batch(list(chunks.values()), returns_hidden=True), 0
        for sequence, chunk in chunks.items():
            num_rows += len(chunk.token_ids)
            batch.readouts.append(_readout(sequence, drafts[sequence], num_rows - 1))
        *samples, states = self._backend.step(batch)
        following = {}
        for (sequence, chunk), readout, sample in zip(chunks.items(), batch.readouts, samples, strict=True):
            if (token := cast(Sample, sample).token_id) < 0:
                continue
            drafts[sequence].append(token)
            if len(drafts[sequence]) < self._readings[sequence].num_wanted:
                inputs = cast(States, states)[readout.row].tobytes()
                start = chunk.start + len(chunk.token_ids)
                following[sequence] = Chunk([token], start, chunk.block_tables, inputs=inputs)
        return following


def _readout(sequence: TokenSequence, drafts: list[int], row: int) -> Readout:
    """With the model's noise, so that the two agree wherever their distributions nearly do."""
    sampling, position = sequence.request.sampling, len(sequence.token_ids) + len(drafts)
    history = sequence.token_ids + drafts if sampling.penalizes else []
    return Readout(row, None, 0, sampling, position, *sampling.penalized(history, sequence.num_prompt_tokens))
