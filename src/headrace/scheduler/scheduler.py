"""Continuous batching: moves requests between waiting and running, and makes each step's batch.

The policy says how many rows each request gets, and the cache manager whether there is memory for them.
"""

import time
from collections import deque

from headrace.core.batch import Batch, Result
from headrace.core.errors import RequestError
from headrace.core.request import Update
from headrace.scheduler import policy
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.policy import Load, StepLimits
from headrace.scheduler.queues import Queues
from headrace.scheduler.sequence import TokenSequence
from headrace.scheduler.speculation import Speculator
from headrace.scheduler.step import ScheduledStep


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
        *,
        max_model_len: int,
        speculator: Speculator | None = None,
        overlaps: bool = False,
    ) -> None:
        self.cache = cache
        self.speculator = speculator
        self._limits = limits
        self._overlaps = overlaps
        self.max_length = min(max_model_len, cache.max_length)  # so the oldest request can always finish
        self.max_steps_in_flight = 2 if overlaps else limits.num_stages
        self.sequences: dict[int, TokenSequence] = {}  # all that are unfinished, the oldest first
        self.queues = Queues()
        self._displaced_caller: int | None = None  # who gives up a place before the next step
        self._in_flight: deque[ScheduledStep] = deque()
        self._refusals: list[Update] = []
        self.num_preemptions = 0
        self.num_prompt_tokens = 0
        self.num_cached_tokens = 0
        self.num_generated_tokens = 0

    def add(self, sequence: TokenSequence) -> None:
        request_id = sequence.request.id
        if not 0 < sequence.num_prompt_tokens <= self.max_length or request_id in self.sequences:
            raise ValueError(f"Request {request_id} repeats an id, or its prompt is not 1 to {self.max_length} tokens.")
        self.sequences[request_id] = sequence
        self.queues.enqueue(sequence)

    def remove(self, request_id: int) -> None:
        """Ends a request if it has not ended. What it has computed stays in the prefix cache."""
        if sequence := self.sequences.pop(request_id, None):
            self._set_aside(sequence)

    def pause(self, request_id: int) -> None:
        """It takes no memory and no rows until it is resumed."""
        if sequence := self.sequences.get(request_id):
            self._set_aside(sequence)
            self.queues.paused[request_id] = sequence

    def resume(self, request_id: int) -> None:
        if sequence := self.queues.paused.pop(request_id, None):
            self.queues.enqueue(sequence)

    def schedule(self) -> Batch:
        """A batch without chunks is no step, and needs no update."""
        pending = self._in_flight[-1].pending_samples() if self._overlaps and self._in_flight else {}
        if pending is None:
            return Batch()
        if self._displaced_caller in self.queues.num_running_by_caller:
            self._preempt(self.queues.newest_running(self._displaced_caller))
        self._displaced_caller = None
        step, num_preemptions = ScheduledStep(self.cache, self.speculator), self.num_preemptions
        self._continue_running(step, pending)
        if self.num_preemptions == num_preemptions:
            self._admit_waiting(step)
        if not step.num_chunks:
            return Batch()
        step.add_drafts(self._limits.max_rows)
        self._in_flight.append(step)
        return step.make_batch()

    def update(self, results: list[Result]) -> list[Update]:
        """Takes the results of the oldest step in flight."""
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

    def restart(self) -> None:
        """Trusts nothing in the cache: every request is recomputed from its tokens."""
        self.cache.restart()
        self.queues = Queues()
        for sequence in self.sequences.values():
            sequence.rewind()
            self.queues.enqueue(sequence)
        self._in_flight.clear()

    def _load(self, step: ScheduledStep) -> Load:
        return Load(len(self.sequences) - len(self.queues.paused), step.num_chunks, step.num_rows, step.num_unread)

    def _continue_running(self, step: ScheduledStep, pending: dict[TokenSequence, int]) -> None:
        """`pending` has the sequences whose next token is still being sampled, each with its readout's index."""
        running = self.queues.running
        sequences = policy.taking_part(self._limits, self.queues.num_running_by_caller, list(running.values()))
        unread = [len(one.token_ids) + (one in pending) - one.num_begun for one in sequences]
        shares = policy.share_rows(self._limits, self._load(step), self.cache.cut(sequences, unread))
        for sequence, num_rows in zip(sequences, shares, strict=True):
            start = sequence.num_begun
            while num_rows and sequence.request.id in running:
                if self.cache.grow(sequence, start, start + num_rows):
                    step.add(sequence, num_rows, pending.get(sequence, -1))
                    break
                self._preempt(self.queues.newest_running())

    def _set_aside(self, sequence: TokenSequence) -> None:
        self.queues.take_out(sequence)
        self.cache.release(sequence)

    def _preempt(self, sequence: TokenSequence) -> None:
        self._set_aside(sequence)
        self.queues.enqueue(sequence, at_front=True)
        self.num_preemptions += 1

    def _admit_waiting(self, step: ScheduledStep) -> None:
        queues, limits = self.queues, self._limits
        while queues.num_waiting and (sequence := self.cache.next_in_line(queues.waiting())):
            if policy.is_far_ahead(limits, queues.num_running_by_caller, sequence.caller):
                return
            load, is_full = self._load(step), policy.is_full(limits, len(queues.running))
            if not (is_full or policy.has_room(limits, load, len(sequence.token_ids))):
                return
            try:
                if is_full or not self.cache.admit(sequence):
                    if is_full or not self.cache.is_computing_prefix(sequence):
                        counts = queues.num_running_by_caller
                        self._displaced_caller = policy.caller_to_displace(counts, sequence.caller)
                    return
            except RequestError as error:
                self._refusals.append(Update(sequence.request.id, [], 0, time.monotonic(), None, "error", str(error)))
                self.remove(sequence.request.id)
                continue
            self._start_running(sequence)
            start = sequence.num_begun
            wanted = self.cache.cut([sequence], [len(sequence.token_ids) - start])
            (num_rows,) = policy.share_rows(limits, load, wanted)
            has_grown = self.cache.grow(sequence, start, start + num_rows)
            assert has_grown, "the cache admits only what it has room for"
            step.add(sequence, num_rows)

    def _start_running(self, sequence: TokenSequence) -> None:
        request = sequence.request
        self.queues.start(sequence)
        if sequence.num_cached_tokens is None:  # and otherwise it was counted before it was preempted
            sequence.num_cached_tokens = max(0, sequence.num_computed - request.num_virtual_tokens)
            sequence.admitted_at = time.monotonic()
            self.num_prompt_tokens += sequence.num_prompt_tokens - request.num_virtual_tokens
            self.num_cached_tokens += sequence.num_cached_tokens
