"""Continuous batching under one token budget, first come, first served."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from headrace.core.batch import BLOCK_TOKENS, Batch, Chunk, Readout, Result
from headrace.core.errors import RequestError
from headrace.core.request import Update
from headrace.scheduler.adapter_slots import AdapterSlots
from headrace.scheduler.block_pool import BlockPool
from headrace.scheduler.sequence import SequenceState
from headrace.scheduler.speculation import Speculator
from headrace.scheduler.state_pool import StatePool

_LOOKAHEAD = 64  # of the requests behind one that waits for an adapter's slot


@dataclass(slots=True)
class _Scheduled:
    sequence: SequenceState
    chunk: Chunk
    num_tokens: int  # without drafts
    epoch: int  # the sequence's: if that has moved on, its results are not wanted
    num_readouts: int = 0  # without drafts
    drafts: list[int] | None = None  # None if none were considered
    unsampled: tuple[int, Readout] | None = None  # the index and the readout whose row a logits processor gets

    @property
    def end(self) -> int:
        return self.chunk.start + self.num_tokens


class Scheduler:
    """Call `schedule`, run its batch, and then call `update`; or `restart` if anything in between failed.

    Requests are admitted only while the step has room, so only the newest running one can be far from the end of its
    prompt, and it gets what the older ones leave: a long prompt never stalls a stream.

    Several steps may be in flight, if they run and are updated in order. So a block or a state that one of them uses
    can be given to a later one at once. A pipeline's steps share the sequences. With `overlaps`, two steps have all of
    them, and the later one takes its tokens from the earlier one's samples on the device.
    """

    def __init__(
        self,
        *,
        num_blocks: int,
        max_model_len: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        prefix_caching: bool,
        num_states: int = 0,
        whole_prompts: bool = False,
        speculator: Speculator | None = None,
        max_steps_in_flight: int = 1,
        overlaps: bool = False,
        adapters: AdapterSlots | None = None,
    ) -> None:
        """`num_states` is for a recurrent model. With `whole_prompts`, one beyond the budget runs alone, uncut."""
        self._states = StatePool(num_states) if num_states else None
        self._whole_prompts = whole_prompts
        self.speculator = speculator
        self.adapters = adapters
        self._refusals: list[Update] = []
        self.pool = BlockPool(num_blocks)
        self.max_length = min(max_model_len, num_blocks * BLOCK_TOKENS)  # so the oldest request can always finish
        self._max_num_seqs = max_num_seqs
        self._max_rows = max_num_batched_tokens
        self._prefix_caching = prefix_caching and not whole_prompts
        self.sequences: dict[int, SequenceState] = {}  # all that are unfinished, the oldest first
        self.running: dict[int, SequenceState] = {}
        self.waiting: OrderedDict[int, SequenceState] = OrderedDict()
        self._overlaps, self._num_shares = overlaps, max_steps_in_flight
        self.max_steps_in_flight = 2 if overlaps else max_steps_in_flight
        self._in_flight: deque[list[_Scheduled]] = deque()
        self._scheduled: list[_Scheduled] = []  # of the step that is being made
        self._num_rows = 0
        self.num_preemptions = 0
        self.num_prompt_tokens = 0
        self.num_cached_tokens = 0
        self.num_generated_tokens = 0

    def add(self, sequence: SequenceState) -> None:
        request = sequence.request
        if not 0 < len(request.prompt_token_ids) <= self.max_length or request.id in self.sequences:
            raise ValueError(f"Request {request.id} repeats an id, or its prompt is not 1 to {self.max_length} tokens.")
        self.waiting[request.id] = self.sequences[request.id] = sequence

    def remove(self, request_id: int) -> None:
        """Ends a request if it has not ended. Its full blocks stay in the prefix cache."""
        if sequence := self.sequences.pop(request_id, None):
            self.running.pop(request_id, None)
            self.waiting.pop(request_id, None)
            self._release(sequence)

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()
        if self._states:
            self._states.forget_prefixes()

    def schedule(self) -> Batch:
        """A batch without chunks is no step, and needs no update."""
        self._scheduled, self._num_rows = [], 0
        seats = -(-min(len(self.sequences), self._max_num_seqs) // self._num_shares)  # so every stage has work
        if (sources := self._pending_samples()) is None:
            return Batch()
        num_preemptions = self.num_preemptions
        for request_id, sequence in list(self.running.items()):
            if self._num_rows >= self._max_rows or len(self._scheduled) == seats:
                break
            end = len(sequence.token_ids) + (request_id in sources)
            if request_id in self.running and sequence.num_begun < end and self._grow(sequence, end):
                self._append(sequence, sources.get(request_id, -1))
        while self.waiting and len(self._scheduled) < seats and self.num_preemptions == num_preemptions:
            if not ((due := self._next_waiting()) and self._has_room(due) and self._admit(due)):
                break
            if due.request.id in self.running:
                self._append(due)
        if self.adapters and not self._states:  # an adapter's rows then make one product; states are copied in order
            self._scheduled.sort(key=lambda one: one.chunk.adapter_slot)
        if self.speculator and self.speculator.may_pay(self._num_rows, len(self._scheduled)):
            self._add_drafts(self.speculator)
        if self._scheduled:
            self._in_flight.append(self._scheduled)
        return self._batch()

    def update(self, results: list[Result]) -> list[Update]:
        """For the oldest step in flight."""
        for one in self._in_flight[0] if self._in_flight else ():
            if one.unsampled and one.epoch == one.sequence.epoch:
                index, readout = one.unsampled
                results[index] = one.sequence.sample_processed(cast(Any, results[index]), readout)
        updates = []
        first = 0
        for scheduled in self._in_flight.popleft() if self._in_flight else ():
            sequence, snapshot_slot = scheduled.sequence, scheduled.chunk.state_snapshot
            if self._states and snapshot_slot >= 0:
                self._states.publish(snapshot_slot, sequence.block_hash(scheduled.end // BLOCK_TOKENS - 1))
            end = first + scheduled.num_readouts
            is_wanted = scheduled.epoch == sequence.epoch
            sequence.num_in_flight -= scheduled.num_tokens * is_wanted
            if is_wanted and scheduled.chunk.token_source >= 0:
                self._publish(sequence, scheduled.chunk.start, scheduled.end)
            if is_wanted and (update := sequence.advance(scheduled.num_tokens, results[first:end])):
                own = [update]
                if self.speculator and scheduled.drafts is not None:
                    self._verify(scheduled, results[end : end + scheduled.chunk.num_drafts], own)
                    self.speculator.learn(sequence, scheduled.drafts, scheduled.chunk.num_drafts, len(own) - 1)
                updates += own
                self.num_generated_tokens += len(own) - (not own[-1].samples)
                if own[-1].finish_reason:
                    self.remove(update.request_id)
            first = end + scheduled.chunk.num_drafts
        return updates

    def take_refusals(self) -> list[Update]:
        """The ends of requests whose adapter could not be loaded."""
        refusals, self._refusals = self._refusals, []
        return refusals

    def restart(self) -> None:
        """Trusts nothing in the cache: every request is recomputed from its tokens."""
        self.pool = BlockPool(self.pool.num_blocks)
        self._states = self._states and StatePool(self._states.num_slots)
        if self.adapters:
            self.adapters.restart()
        for sequence in self.sequences.values():
            sequence.rewind()
        self.running, self.waiting, self._in_flight = {}, OrderedDict(self.sequences), deque()

    def _release(self, sequence: SequenceState) -> None:
        self.pool.release(sequence.block_ids)
        if self._states and sequence.state_slot is not None:
            self._states.release(sequence.state_slot)
        if self.adapters and sequence.request.adapter and sequence.adapter_slot >= 0:
            self.adapters.release(sequence.request.adapter)
        sequence.rewind()

    def _pending_samples(self) -> dict[int, int] | None:
        """By request, the readout in flight that it can go on from. None if one must first see its token."""
        sources, num_readouts = {}, 0
        for one in self._in_flight[-1] if self._overlaps and self._in_flight else ():
            sequence, num_readouts = one.sequence, num_readouts + one.num_readouts
            if one.epoch == sequence.epoch and one.end == len(sequence.token_ids) < sequence.max_length - 1:
                if sequence.processed:
                    continue
                if sequence.is_constrained or (self._states and one.end + 1 == sequence.next_snapshot()):
                    return None
                sources[sequence.request.id] = num_readouts - 1
        return sources

    def _next_waiting(self) -> SequenceState | None:
        first = next(iter(self.waiting.values()))
        if not (adapters := self.adapters) or adapters.has_room(first.request.adapter):
            return first
        return next(
            (one for one in islice(self.waiting.values(), _LOOKAHEAD) if adapters.may_overtake(one.request.adapter)),
            None,
        )

    def _has_room(self, sequence: SequenceState) -> bool:
        if len(self.running) == self._max_num_seqs or (self._states and not self._states.num_available):
            return False
        if not self._scheduled:
            return True
        # A prompt that was cut at a snapshot must not get newer streams behind it, unless it is nearly read.
        last = self._scheduled[-1]
        unread = len(last.sequence.token_ids) - last.end
        needed = len(sequence.token_ids) if self._whole_prompts else 1
        return self._num_rows + needed <= self._max_rows and unread <= 2 * BLOCK_TOKENS

    def _grow(self, sequence: SequenceState, num_tokens: int) -> bool:
        """Finds blocks for so many of a sequence's tokens by preempting the newest requests. False if it was one."""
        while len(sequence.block_ids) * BLOCK_TOKENS < num_tokens:
            if self.pool.num_free:
                sequence.block_ids.append(self.pool.allocate())
            elif self._preempt_newest() is sequence:
                return False
        return True

    def _preempt_newest(self) -> SequenceState:
        request_id, sequence = self.running.popitem()
        self._release(sequence)
        self.waiting[request_id] = sequence
        self.waiting.move_to_end(request_id, last=False)
        self.num_preemptions += 1
        return sequence

    def _admit(self, sequence: SequenceState) -> bool:
        """Only if all its tokens fit: a prompt that was preempted half read would have been wasted work.

        True if it has left the queue, to run or with an error.
        """
        cached = self._cached_prefix(sequence)
        if self._states:
            if any(
                self._takes_snapshot_of(one, cached) for step in (*self._in_flight, self._scheduled) for one in step
            ):
                return False  # a step's wait saves reading that prefix again
            sequence.num_shared_tokens = len(cached) * BLOCK_TOKENS
            while cached and self._states.find(sequence.block_hash(len(cached) - 1)) is None:
                cached.pop()
        num_new = -(-len(sequence.token_ids) // BLOCK_TOKENS) - len(cached)
        if num_new + self.pool.count_idle(cached) > self.pool.num_free:
            return False
        if self.adapters and (ref := sequence.request.adapter):
            try:
                sequence.adapter_slot = self.adapters.acquire(ref)
            except RequestError as error:
                self._refusals.append(Update(sequence.request.id, [], 0, time.monotonic(), None, "error", str(error)))
                self.remove(sequence.request.id)
                return True
        for block in cached:
            self.pool.share(block)
        sequence.block_ids = cached + [self.pool.allocate() for _ in range(num_new)]
        sequence.num_computed = len(cached) * BLOCK_TOKENS
        if sequence.num_cached_tokens is None:
            num_virtual = sequence.request.num_virtual_tokens
            sequence.num_cached_tokens, sequence.admitted_at = (
                max(0, sequence.num_computed - num_virtual),
                time.monotonic(),
            )
            self.num_prompt_tokens += sequence.num_prompt_tokens - num_virtual
            self.num_cached_tokens += sequence.num_cached_tokens
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        return True

    def _takes_snapshot_of(self, scheduled: _Scheduled, blocks: list[int]) -> bool:
        last = scheduled.end // BLOCK_TOKENS - 1
        return (
            scheduled.chunk.state_snapshot >= 0
            and last < len(blocks)
            and self.pool.find(scheduled.sequence.block_hash(last)) == blocks[last]
        )

    def _cached_prefix(self, sequence: SequenceState) -> list[int]:
        blocks = []
        for index in range(sequence.num_skippable // BLOCK_TOKENS if self._prefix_caching else 0):
            if (block := self.pool.find(sequence.block_hash(index))) is None:
                break
            blocks.append(block)
        return blocks

    def _append(self, sequence: SequenceState, token_source: int = -1) -> None:
        start = sequence.num_begun
        end = len(sequence.token_ids) + (token_source >= 0)
        if not self._whole_prompts:
            end = min(end, start + self._max_rows - self._num_rows)
        if self._states and self._prefix_caching:
            end = min(end, sequence.next_snapshot())
        chunk = sequence.chunk(start, end)
        if token_source >= 0:
            chunk.token_ids, chunk.token_source = [0], token_source
        if self._states:
            self._assign_states(self._states, sequence, chunk)
        self._scheduled.append(_Scheduled(sequence, chunk, end - start, sequence.epoch))
        sequence.num_in_flight += end - start
        self._num_rows += end - start
        if token_source < 0:  # before they are computed, so that later requests of this step share them
            self._publish(sequence, start, end)

    def _publish(self, sequence: SequenceState, start: int, end: int) -> None:
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS) if self._prefix_caching else ():
            self.pool.publish(sequence.block_ids[index], sequence.block_hash(index))

    def _add_drafts(self, speculator: Speculator) -> None:
        """They get only the rows and blocks that are left over."""
        candidates = [
            one for one in self._scheduled if one.end == len(one.sequence.token_ids) and one.sequence.draft_room
        ]
        sequences = [one.sequence for one in candidates]
        lengths = speculator.lengths(sequences, self._num_rows, self._max_rows - self._num_rows)
        for index, (sequence, one) in enumerate(zip(sequences, candidates, strict=True)):
            while len(sequence.block_ids) * BLOCK_TOKENS < one.end + lengths[index] and self.pool.num_free:
                sequence.block_ids.append(self.pool.allocate())
            lengths[index] = min(lengths[index], len(sequence.block_ids) * BLOCK_TOKENS - one.end)
        for one, drafts in zip(candidates, speculator.drafter.draft(sequences, lengths), strict=True):
            one.drafts = drafts

    def _batch(self) -> Batch:
        batch, num_rows = Batch(), 0
        for scheduled in self._scheduled:
            readouts = scheduled.sequence.readouts(scheduled.chunk.start, scheduled.end, num_rows)
            scheduled.num_readouts = len(readouts)
            if scheduled.chunk.token_source >= 0:
                readouts[-1].token_source = scheduled.chunk.token_source
            if scheduled.drafts:
                readouts += scheduled.sequence.draft_readouts(scheduled.drafts, readouts[-1])
                scheduled.sequence.extend(scheduled.chunk, scheduled.drafts[: len(readouts) - scheduled.num_readouts])
            batch.chunks.append(scheduled.chunk)
            batch.readouts += readouts
            if scheduled.sequence.processed and readouts and readouts[-1].returns_row:
                scheduled.unsampled = len(batch.readouts) - 1, readouts[-1]
            num_rows += len(scheduled.chunk.token_ids)
        return batch

    def _verify(self, scheduled: _Scheduled, results: Iterable[object], updates: list[Update]) -> None:
        """Each draft that equals its sample makes the next sample count, as if a step had been run for it."""
        sequence = scheduled.sequence
        for draft, result in zip(scheduled.drafts or (), results, strict=False):
            if updates[-1].finish_reason or draft != sequence.token_ids[-1]:
                break
            updates += filter(None, [sequence.advance(1, [result])])
        if self._states:
            sequence.num_computed = scheduled.end  # where its state still is
        self._publish(sequence, scheduled.end, sequence.num_computed)

    def _assign_states(self, states: StatePool, sequence: SequenceState, chunk: Chunk) -> None:
        if sequence.state_slot is None:
            source = states.find(sequence.block_hash(chunk.start // BLOCK_TOKENS - 1)) if chunk.start else None
            chunk.state_source = -1 if source is None else source
            # This may evict the source, or an earlier chunk's: the back end copies them in order, so none is lost.
            sequence.state_slot = states.allocate()
        chunk.state_slot = sequence.state_slot
        end = chunk.start + len(chunk.token_ids)
        due = self._prefix_caching and end == sequence.next_snapshot()
        if due and states.num_available and states.find(sequence.block_hash(end // BLOCK_TOKENS - 1)) is None:
            chunk.state_snapshot = states.allocate()
