"""Drafts with a small model. Its cache has the target's blocks, and is filled only when drafts are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from headrace.backends.protocol import Backend, Capacity
from headrace.core.batch import BLOCK_TOKENS, Batch, Chunk, Readout, Sample
from headrace.loading.model import Model
from headrace.scheduler.sequence import SequenceState

_FIRST_CHANCE = 0.75
_LEARNING_RATE = 0.1
_FORGETTING_RATE = 0.01  # for each step without drafts, so that it tries again after a while


@dataclass
class _Progress:
    chance: float = _FIRST_CHANCE
    block_ids: list[int] | None = None  # the list that the sequence had: it gets another when it is preempted
    num_computed: int = 0
    slot: int = 0


class DraftModel:
    def __init__(
        self, model: Model, backend: Backend, capacity: Capacity, max_tokens: int, cost: float, num_target_tokens: int
    ) -> None:
        self._num_target_tokens = num_target_tokens
        self.cost = cost
        self._backend, self._capacity, self._max_tokens = backend, capacity, max_tokens
        self._vocab_size, self._max_length = model.shape.vocab.size, model.max_model_len
        self._progress: WeakKeyDictionary[SequenceState, _Progress] = WeakKeyDictionary()
        self._hashes: dict[int, bytes] = {}  # of the blocks that hold a whole block's keys and values
        self._slots: list[_Progress | None] = [None] * capacity.num_states

    def chances(self, sequence: SequenceState) -> list[float]:
        progress = self._progress.setdefault(sequence, _Progress())
        is_unreadable = sequence.request.num_embedded_tokens > sequence.request.num_virtual_tokens
        count = 0 if is_unreadable else min(self._max_tokens, self._max_length - len(sequence.token_ids))
        return [progress.chance] * count

    def learn(self, sequence: SequenceState, drafts: Sequence[int], num_accepted: int) -> None:
        progress = self._progress[sequence]
        for index in range(min(len(drafts), num_accepted + 1)):
            progress.chance += _LEARNING_RATE * ((index < num_accepted) - progress.chance)
        if not drafts:
            progress.chance += _FORGETTING_RATE * (1 - progress.chance)
        elif not self._slots:  # the last draft has never been fed
            progress.num_computed += min(num_accepted, len(drafts) - 1)

    def draft(self, sequences: Sequence[SequenceState], lengths: Sequence[int]) -> list[list[int]]:
        wanted = {sequence: length for sequence, length in zip(sequences, lengths, strict=True) if length}
        active = list(wanted)[: len(self._slots) or None]
        drafts: dict[SequenceState, list[int]] = {sequence: [] for sequence in sequences}
        chunks, room = {}, self._capacity.max_rows
        for sequence in active:  # one with a long prompt to catch up on takes several steps over it
            if room:
                chunks[sequence] = self._catch_up(sequence, room, active)
                room -= len(chunks[sequence].token_ids)
        while chunks:
            batch, readers, num_rows = Batch(list(chunks.values())), [], 0
            for sequence, chunk in chunks.items():
                num_rows += len(chunk.token_ids)
                if (position := chunk.start + len(chunk.token_ids)) >= len(sequence.token_ids):
                    batch.readouts.append(self._readout(sequence, drafts[sequence], num_rows - 1, position))
                    readers.append(sequence)
            chunks = {}
            for sequence, sample in zip(readers, self._backend.step(batch), strict=True):
                if isinstance(sample, Sample) and 0 <= sample.token_id < self._num_target_tokens:
                    (tokens := drafts[sequence]).append(sample.token_id)
                    if len(tokens) < wanted[sequence]:  # a recurrent state stays at the last certain token
                        fed = tokens[0 if self._slots else -1 :]
                        chunks[sequence] = self._chunk(sequence, fed, len(sequence.token_ids) + len(tokens) - len(fed))
                        chunks[sequence].num_drafts = len(fed)
        return list(drafts.values())

    def _catch_up(self, sequence: SequenceState, room: int, active: Sequence[SequenceState]) -> Chunk:
        progress, blocks, length = self._progress[sequence], sequence.block_ids, len(sequence.token_ids)
        if self._slots and self._slots[progress.slot] is not progress:
            busy = [id(self._progress[other]) for other in active]
            progress.slot = next(slot for slot, owner in enumerate(self._slots) if id(owner) not in busy)
            self._slots[progress.slot], progress.block_ids = progress, None
        if progress.block_ids is not blocks:
            progress.block_ids, progress.num_computed = blocks, 0
            for index in range(0 if self._slots else (length - 1) // BLOCK_TOKENS):
                if self._hashes.get(blocks[index]) != sequence.block_hash(index):
                    break
                progress.num_computed += BLOCK_TOKENS
        start = progress.num_computed if progress.num_computed < length else 0  # else a step has failed
        end = progress.num_computed = min(length, start + room)
        for index in range(max(0, start // BLOCK_TOKENS - 1), len(blocks)):
            self._hashes[blocks[index]] = sequence.block_hash(index) if index < end // BLOCK_TOKENS else b""
        return self._chunk(sequence, sequence.token_ids[start:end], start)

    def _chunk(self, sequence: SequenceState, tokens: list[int], start: int) -> Chunk:
        slot = self._progress[sequence].slot
        return Chunk(self._known(tokens), start, sequence.block_ids, sequence.num_prompt_tokens, state_slot=slot)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """Models of one family pad their vocabulary differently."""
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _readout(self, sequence: SequenceState, drafts: list[int], row: int, position: int) -> Readout:
        """With the target's noise, so that the two agree wherever their distributions nearly do."""
        sampling = sequence.request.sampling
        if sampling.logit_bias:
            sampling = replace(
                sampling, logit_bias=tuple(one for one in sampling.logit_bias if one[0] < self._vocab_size)
            )
        history = self._known(sequence.token_ids + drafts) if sampling.penalizes else ()
        return Readout(row, None, 0, sampling, position, history, sequence.num_prompt_tokens)
