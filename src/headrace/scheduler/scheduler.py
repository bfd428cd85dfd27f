"""Continuous batching: moves requests between waiting and running, and makes each step's batch.

The streams get their rows first. admission.py then fills the room that they leave with prompts.
"""

import math
import time
from collections import deque
from itertools import islice

from headrace.core.batch import Batch, Result
from headrace.core.request import Update
from headrace.scheduler import policy
from headrace.scheduler.admission import Admission
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.cost import StepCost
from headrace.scheduler.policy import StepLimits
from headrace.scheduler.queues import Queues
from headrace.scheduler.room import Room
from headrace.scheduler.sequence import TokenSequence
from headrace.scheduler.speculation import Speculator
from headrace.scheduler.step import ScheduledStep
from headrace.scheduler.stopwatch import Stopwatch


class Scheduler:
    """Call `schedule`, run its batch, and then call `update`; or `restart` if anything in between failed.

    Several steps may be in flight, if they run and are updated in order. So memory that one of them uses can be given
    to a later one at once. A pipeline's steps share the requests. With `overlaps`, two steps have all of them, and the
    later one takes its tokens from the earlier one's samples on the device.
    """

    def __init__(
        self,
        cache: CacheManager,
        limits: StepLimits,
        cost: StepCost,
        *,
        max_model_len: int,
        speculator: Speculator | None = None,
        overlaps: bool = False,
        num_earlier_ids: int = 0,
    ) -> None:
        self.cache = cache
        self.speculator = speculator
        self._limits = limits
        self._cost = cost
        uses_costs = speculator is not None or limits.max_seconds < math.inf
        self._stopwatch = Stopwatch(cost, is_pipeline=limits.num_stages > 1) if uses_costs else None
        self._overlaps = overlaps
        self._num_earlier_ids = num_earlier_ids
        self.max_length = min(max_model_len, cache.max_length)  # so the oldest request can always finish
        self.max_steps_in_flight = 2 if overlaps else limits.num_stages
        self.sequences: dict[int, TokenSequence] = {}  # all that are unfinished, the oldest first
        self.queues = Queues()
        self._displaced: TokenSequence | None = None  # which gives up a place before the next step
        self._in_flight: deque[ScheduledStep] = deque()
        self._refusals: list[Update] = []
        self.num_preemptions = 0
        self.num_prompt_tokens = 0
        self.num_cached_tokens = 0
        self.num_generated_tokens = 0

    def add(self, sequence: TokenSequence, *, at_front: bool = False) -> None:
        request_id = sequence.request.id
        if not 0 < sequence.num_prompt_tokens <= self.max_length or request_id in self.sequences:
            raise ValueError(f"Request {request_id} repeats an id, or its prompt is not 1 to {self.max_length} tokens.")
        self.sequences[request_id] = sequence
        self.queues.enqueue(sequence, at_front=at_front)

    def remove(self, request_id: int) -> None:
        """Ends a request if it has not ended. What it has computed stays in the prefix cache."""
        if sequence := self.sequences.pop(request_id, None):
            self._set_aside(sequence)
            if self.speculator:
                self.speculator.drafter.remember(sequence)

    def refuse(self, request_id: int, error: str) -> None:
        """Ends a request that is not running. `take_refusals` has its update."""
        self.remove(request_id)
        self._refusals.append(Update(request_id, [], 0, time.monotonic(), None, "error", error))

    def pause(self, request_id: int) -> None:
        """It takes no memory and no rows until it is resumed."""
        if sequence := self.sequences.get(request_id):
            self._set_aside(sequence)
            self.queues.paused[request_id] = sequence

    def resume(self, request_id: int, *, at_front: bool = False) -> None:
        if sequence := self.queues.paused.pop(request_id, None):
            self.queues.enqueue(sequence, at_front=at_front)

    def schedule(self) -> Batch:
        """A batch without chunks is no step, and needs no update."""
        pending = self._in_flight[-1].pending_samples() if self._overlaps and self._in_flight else {}
        if pending is None:
            return Batch()
        if self._displaced and self._displaced.request.id in self.queues.running:
            self._preempt(self._displaced)
        self._displaced = None
        step, num_preemptions = ScheduledStep(self.cache, self.speculator, self._num_earlier_ids), self.num_preemptions
        room, prompts = self._continue_running(step, pending)
        if room:
            admission = Admission(self.cache, self._limits, self.queues, step, room)
            try:
                admission.fill(prompts, may_admit=self.num_preemptions == num_preemptions)
            finally:  # so that a refusal outlives a restart
                self._record(admission)
        if not step.num_chunks:
            return Batch()
        step.add_drafts(
            self._limits.max_rows, self._max_seconds if self.speculator and step.num_chunks > 1 else math.inf
        )
        self._in_flight.append(step)
        batch = step.make_batch()
        if self._stopwatch:
            self._stopwatch.start(batch)
        return batch

    def update(self, results: list[Result]) -> list[Update]:
        """Takes the results of the oldest step in flight."""
        if self._stopwatch:
            self._stopwatch.stop()
        updates = self._in_flight.popleft().finish(results)
        for update in updates:
            self.num_generated_tokens += len(update.samples)
            if update.finish_reason:
                self.remove(update.request_id)
        return updates

    def take_refusals(self) -> list[Update]:
        """The ends of requests that failed as they were admitted."""
        refusals, self._refusals = self._refusals, []
        return refusals

    def forget_prefixes(self) -> None:
        """And the text of recent requests."""
        self.cache.forget_prefixes()
        if self.speculator:
            self.speculator.drafter.forget()

    def restart(self) -> None:
        """Trusts nothing in the cache: every request is recomputed from its tokens."""
        self.cache.restart()
        self.queues = Queues()
        for sequence in self.sequences.values():
            sequence.rewind()
            self.queues.enqueue(sequence)
        self._in_flight.clear()
        if self._stopwatch:
            self._stopwatch.reset()

    def _free_seats(self, num_chunks: int) -> int:
        return policy.free_seats(self._limits, self.queues.num_unpaused, num_chunks)

    @property
    def _has_rivals(self) -> bool:
        """Whether several callers take part in the steps, or are about to."""
        queues = self.queues
        callers = set(islice(queues.num_running_by_caller, 2))
        if not policy.is_full(self._limits, len(queues.running)):
            num_places = self._limits.max_num_seqs - len(queues.running)
            callers.update(first.caller for first in islice(queues.firsts(), min(2, num_places)))
        return len(callers) > 1

    @property
    def _max_seconds(self) -> float:
        return self._limits.max_seconds if self._limits.expects_arrivals or self._has_rivals else math.inf

    def _continue_running(
        self, step: ScheduledStep, pending: dict[TokenSequence, int]
    ) -> tuple[Room | None, dict[TokenSequence, int]]:
        """Adds the streams. `pending` has those whose next token is still being sampled, with its readout's index.

        It returns the room for prompts, if there are any, and the rows that the cache has grown to for each that runs.
        """
        limits, queues = self._limits, self.queues
        sequences = policy.taking_part(limits, queues.num_running_by_caller, queues.in_order())
        wanted = self.cache.cut(sequences, [len(one.token_ids) + (one in pending) - one.num_begun for one in sequences])
        streams: dict[TokenSequence, int] = {}
        prompts: dict[TokenSequence, int] = {}
        for sequence, count in zip(sequences, wanted, strict=True):
            if count:
                (streams if sequence.is_stream else prompts)[sequence] = count
        counts = policy.share_among_streams(limits, self._free_seats(0), list(streams.values()))
        streams, room = dict(zip(streams, counts, strict=True)), None
        if prompts or queues.num_waiting:
            spans = [(stream.num_begun, num_rows) for stream, num_rows in streams.items() if num_rows]
            max_rows = limits.max_rows if self._free_seats(len(spans)) else 0
            room = Room(self._cost, spans, max_rows, self._max_seconds, bool(spans) or self._has_rivals)
            prompts = dict(zip(prompts, room.shares(list(prompts), list(prompts.values())), strict=True))
        for sequence in sequences:  # in this order, so that none that has grown is preempted
            if (num_rows := streams.get(sequence)) and self._grow(sequence, num_rows):
                step.add(sequence, num_rows, pending.get(sequence, -1))
            elif num_rows := prompts.get(sequence):
                self._grow(sequence, sequence.through_span(num_rows))
        return room, {prompt: num_rows for prompt, num_rows in prompts.items() if prompt.request.id in queues.running}

    def _grow(self, sequence: TokenSequence, num_rows: int) -> bool:
        """It preempts others for the memory. False if it has been preempted itself."""
        while sequence.request.id in self.queues.running:
            if self.cache.grow(sequence, sequence.num_begun, sequence.num_begun + num_rows):
                return True
            self._preempt(self.queues.last_running())
        return False

    def _set_aside(self, sequence: TokenSequence) -> None:
        self.queues.take_out(sequence)
        self.cache.release(sequence)

    def _preempt(self, sequence: TokenSequence) -> None:
        self.queues.take_out(sequence)
        self.cache.preempt(sequence)
        self.queues.enqueue(sequence, at_front=True)
        self.num_preemptions += 1

    def _record(self, admission: Admission) -> None:
        self._displaced = admission.displaced
        for sequence, error in admission.refused.items():
            del self.sequences[sequence.request.id]
            self._refusals.append(Update(sequence.request.id, [], 0, time.monotonic(), None, "error", error))
        for sequence in admission.started:
            if sequence.num_cached_tokens is None:  # and otherwise it was counted before it was preempted
                num_virtual = sequence.request.num_virtual_tokens
                sequence.num_cached_tokens = max(0, sequence.num_computed - num_virtual)
                sequence.admitted_at = time.monotonic()
                self.num_prompt_tokens += sequence.num_prompt_tokens - num_virtual
                self.num_cached_tokens += sequence.num_cached_tokens
