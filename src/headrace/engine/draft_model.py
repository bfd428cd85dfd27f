"""Drafts with a small model, which reads a sequence only when drafts are wanted for it."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from headrace.backends.protocol import Backend
from headrace.core.batch import Chunk, Readout, Sample
from headrace.core.cache_groups import CacheLayout
from headrace.loading.model import Model
from headrace.scheduler.cache.draft import DraftCache
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.sequence import TokenSequence

_FIRST_CHANCE = 0.75
_LEARNING_RATE = 0.1
_FORGETTING_RATE = 0.01  # for each step without drafts, so that it tries again after a while


class DraftModel:
    def __init__(
        self, model: Model, backend: Backend, layout: CacheLayout, max_tokens: int, cost: float, num_target_tokens: int
    ) -> None:
        self._cost = cost
        # Its few states are all for running sequences, and leave no room for snapshots.
        prefix_caching = model.options.enable_prefix_caching and not layout.num_states
        self.cache = DraftCache(CacheManager(layout, prefix_caching=prefix_caching))
        self._backend = backend
        self._max_tokens, self._max_rows = max_tokens, layout.max_rows
        self._max_length = layout.max_length
        self._vocab_size, self._num_target_tokens = model.shape.vocab.size, num_target_tokens
        self._chances: WeakKeyDictionary[TokenSequence, float] = WeakKeyDictionary()

    def chances(self, sequence: TokenSequence) -> list[float]:
        is_unreadable = sequence.request.num_embedded_tokens > sequence.request.num_virtual_tokens
        count = 0 if is_unreadable else min(self._max_tokens, self._max_length - len(sequence.token_ids))
        return [self._chances.setdefault(sequence, _FIRST_CHANCE)] * count

    def cost(self, sequence: TokenSequence) -> float:
        return self._cost

    def learn(self, sequence: TokenSequence, drafts: Sequence[int], num_accepted: int) -> None:
        chance = self._chances[sequence]
        for index in range(min(len(drafts), num_accepted + 1)):
            chance += _LEARNING_RATE * ((index < num_accepted) - chance)
        if drafts:  # of which it has never read the last
            self.cache.accept_drafts(sequence, min(num_accepted, len(drafts) - 1))
        else:
            chance += _FORGETTING_RATE * (1 - chance)
        self._chances[sequence] = chance

    def remember(self, sequence: TokenSequence) -> None:
        """Its prefix cache does that."""

    def forget(self) -> None:
        """Its prefix cache is reset with the target's."""

    def draft(self, sequences: Sequence[TokenSequence], lengths: Sequence[int]) -> list[list[int]]:
        wanted = {sequence: length for sequence, length in zip(sequences, lengths, strict=True) if length}
        drafts: dict[TokenSequence, list[int]] = {sequence: [] for sequence in sequences}
        chunks, room = {}, self._max_rows
        for sequence, length in wanted.items():  # one with a long prompt to catch up on takes several steps over it
            if room and (chunk := self.cache.catch_up(sequence, room, length, wanted)):
                chunk.token_ids = self._known(chunk.token_ids)
                chunks[sequence] = chunk
                room -= len(chunk.token_ids)
        while chunks:
            tokens = self._step(chunks, drafts)
            for sequence, token in tokens.items():
                drafts[sequence].append(token)
            chunks = {
                sequence: self._next_chunk(chunks[sequence], len(sequence.token_ids), drafts[sequence])
                for sequence in tokens
                if len(drafts[sequence]) < wanted[sequence]
            }
        return list(drafts.values())

    def _step(
        self, chunks: dict[TokenSequence, Chunk], drafts: dict[TokenSequence, list[int]]
    ) -> dict[TokenSequence, int]:
        """The next draft of each sequence that has caught up, if it is a token that the target has."""
        batch, readers, num_rows = self.cache.manager.new_batch(), [], 0
        for sequence, chunk in chunks.items():
            batch.chunks.append(chunk)
            num_rows += len(chunk.token_ids)
            if (position := chunk.start + len(chunk.token_ids)) >= len(sequence.token_ids):
                batch.readouts.append(self._readout(sequence, drafts[sequence], num_rows - 1, position))
                readers.append(sequence)
        samples = self._backend.step(batch)
        self.cache.manager.finish(batch.chunks)
        return {
            sequence: sample.token_id
            for sequence, sample in zip(readers, samples, strict=True)
            if isinstance(sample, Sample) and 0 <= sample.token_id < self._num_target_tokens
        }

    def _next_chunk(self, previous: Chunk, num_certain: int, drafts: list[int]) -> Chunk:
        """A cache that keeps no drafts is still at the last certain token, so it gets them all again."""
        fed = drafts[-1:] if self.cache.manager.keeps_drafts else list(drafts)
        start, tables = num_certain + len(drafts) - len(fed), previous.block_tables
        return Chunk(fed, start, tables, previous.prompt_length, state_slot=previous.state_slot, num_drafts=len(fed))

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """Models of one family pad their vocabulary differently."""
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _readout(self, sequence: TokenSequence, drafts: list[int], row: int, position: int) -> Readout:
        """With the target's noise, so that the two agree wherever their distributions nearly do."""
        sampling = sequence.request.sampling
        if sampling.logit_bias:
            sampling = replace(
                sampling, logit_bias=tuple(one for one in sampling.logit_bias if one[0] < self._vocab_size)
            )
        history = self._known(sequence.token_ids + drafts) if sampling.penalizes else []
        return Readout(row, None, 0, sampling, position, *sampling.penalized(history, sequence.num_prompt_tokens))
