"""One step: from the rows that each sequence got to a batch, and from its results to updates."""

from dataclasses import dataclass
from typing import Any

from headrace.core.batch import Batch, Chunk, Readout
from headrace.core.request import Update
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.sequence import TokenSequence
from headrace.scheduler.speculation import Speculator, StateReader


@dataclass(slots=True)
class _Entry:
    sequence: TokenSequence
    chunk: Chunk
    end: int  # of the chunk's tokens, without drafts
    epoch: int  # the sequence's: if that has moved on, these results are not wanted
    num_readouts: int = 0  # without drafts
    drafts: list[int] | None = None  # None if none were considered


class ScheduledStep:
    def __init__(self, cache: CacheManager, speculator: Speculator | None, num_earlier_ids: int) -> None:
        self._cache = cache
        self._speculator = speculator
        self._num_earlier_ids = num_earlier_ids
        self._entries: list[_Entry] = []
        self._chunks: list[Chunk] = []  # the batch's
        self._unsampled: list[tuple[_Entry, int, Readout]] = []  # rows for logits processors, with their indices
        self._reader: StateReader | None = None  # if the batch returns hidden states
        self.num_chunks = 0
        self.num_rows = 0  # without drafts
        self._has_prompts = False

    def add(self, sequence: TokenSequence, num_rows: int, token_source: int = -1) -> None:
        """Takes the sequence's next tokens, to which the cache must have grown."""
        self._has_prompts = self._has_prompts or not sequence.is_stream
        start = sequence.num_begun
        end = start + num_rows
        chunk = sequence.chunk(start, end)
        if self._num_earlier_ids:
            chunk.earlier_ids = sequence.token_ids[max(0, start - self._num_earlier_ids) : start]
        if sequence.media:
            sequence.media.attach(chunk)
        if token_source >= 0:
            chunk.token_ids, chunk.token_source = [0], token_source
        self._cache.begin(sequence, chunk, end)
        sequence.num_begun = end
        self._entries.append(_Entry(sequence, chunk, end, sequence.epoch))
        self.num_chunks += 1
        self.num_rows += num_rows

    def add_drafts(self, max_rows: int, max_seconds: float) -> None:
        """Drafts get only the rows and blocks that are left over, and never delay a prompt."""
        speculator = self._speculator
        if not speculator or self._has_prompts or not speculator.may_pay(self.num_chunks):
            return
        entries = [one for one in self._entries if one.end == len(one.sequence.token_ids) and one.sequence.draft_room]
        sequences, streams = [entry.sequence for entry in entries], [entry.sequence for entry in self._entries]
        lengths = speculator.lengths(sequences, streams, max_rows - self.num_rows, max_seconds)
        for index, entry in enumerate(entries):
            while lengths[index] and not self._cache.grow(
                entry.sequence, entry.chunk.start, entry.end + lengths[index]
            ):
                lengths[index] -= 1
        for entry, drafts in zip(entries, speculator.drafter.draft(sequences, lengths), strict=True):
            entry.drafts = drafts

    def make_batch(self) -> Batch:
        # An adapter's rows make one product if they lie together. But states must be copied in the order of admission.
        if self._cache.adapters and all(entry.chunk.state_source < 0 for entry in self._entries):
            self._entries.sort(key=lambda entry: entry.chunk.adapter_slot)
        batch, num_rows = self._cache.new_batch(), 0
        for entry in self._entries:
            sequence, chunk = entry.sequence, entry.chunk
            readouts = sequence.readouts(chunk.start, entry.end, num_rows)
            entry.num_readouts = len(readouts)
            if chunk.token_source >= 0:
                readouts[-1].token_source = chunk.token_source
            if entry.drafts:
                readouts += sequence.draft_readouts(entry.drafts, readouts[-1])
                sequence.extend(chunk, entry.drafts[: len(readouts) - entry.num_readouts])
            batch.chunks.append(chunk)
            batch.readouts += readouts
            if sequence.processed and readouts and readouts[-1].returns_row:
                self._unsampled.append((entry, len(batch.readouts) - 1, readouts[-1]))
            num_rows += len(chunk.token_ids)
        self._chunks = batch.chunks
        if self._speculator and (reader := self._speculator.reader):
            batch.returns_hidden = any(reader.wants(entry.sequence, entry.end) for entry in self._entries)
            self._reader = reader if batch.returns_hidden else None
        return batch

    def pending_samples(self) -> dict[TokenSequence, int] | None:
        """The sequences that can go on from a sample of this step before it is known, each with its readout's index.

        None if the next step must wait for this one. A sequence with a logits processor sits that step out instead.
        """
        pending, num_readouts = {}, 0
        for entry in self._entries:
            sequence = entry.sequence
            num_readouts += entry.num_readouts
            goes_on = entry.epoch == sequence.epoch and entry.end == len(sequence.token_ids) < sequence.max_length - 1
            if goes_on and not sequence.processed:
                if sequence.is_constrained:
                    return None
                pending[sequence] = num_readouts - 1
        return pending

    def finish(self, results: list[Any]) -> list[Update]:
        # Logits processors run before any sequence advances, so that an interrupt inside one loses no update.
        for entry, index, readout in self._unsampled:
            if entry.epoch == entry.sequence.epoch:
                results[index] = entry.sequence.sample_processed(results[index], readout)
        self._cache.finish(self._chunks)
        updates, first, first_row = [], 0, 0
        for entry in self._entries:
            sequence, chunk = entry.sequence, entry.chunk
            end = first + entry.num_readouts
            if entry.epoch == sequence.epoch:
                if chunk.token_source >= 0:  # its token is known by now
                    self._cache.share(sequence, chunk.start, entry.end)
                scores = sequence.prompt_scores  # the list that it is about to extend, if it wants any
                update = sequence.advance(entry.end - chunk.start, results[first:end])
                if scores:
                    self._cache.scores.keep(sequence, scores)
                accepted = []
                if update and entry.drafts is not None:
                    accepted = self._verify(entry, entry.drafts, update, results[end : end + chunk.num_drafts])
                if update:
                    updates += [update, *accepted]
                if self._reader:
                    num_right = entry.end - chunk.start + len(accepted)
                    self._reader.read(sequence, chunk.start, results[-1][first_row : first_row + num_right])
            first, first_row = end + chunk.num_drafts, first_row + len(chunk.token_ids)
        return updates

    def _verify(self, entry: _Entry, drafts: list[int], first: Update, results: list[Any]) -> list[Update]:
        """Each draft that equals its sample makes the next sample count, as if a step had been run for it."""
        sequence, updates = entry.sequence, [first]
        for draft, result in zip(drafts, results, strict=False):
            if updates[-1].finish_reason or draft != sequence.token_ids[-1]:
                break
            updates += filter(None, [sequence.advance(1, [result])])
        self._cache.accept_drafts(sequence, entry.end, sequence.num_computed)
        assert self._speculator
        self._speculator.learn(sequence, drafts, entry.chunk.num_drafts, len(updates) - 1)
        return updates[1:]
