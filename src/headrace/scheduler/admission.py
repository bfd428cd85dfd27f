"""Which waiting requests start in a step, and who gives way to one that finds no place."""

from itertools import islice

from headrace.core.errors import RequestError
from headrace.scheduler import policy
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.policy import StepLimits
from headrace.scheduler.queues import Queues
from headrace.scheduler.room import Room
from headrace.scheduler.sequence import TokenSequence
from headrace.scheduler.step import ScheduledStep

_MAX_PROMPTS = 8  # that are partly read. Each holds the memory of its whole length
_LOOKAHEAD = 64  # of the callers in line, those that may pass a long prompt


class Admission:
    """Fills one step's room with prompts, both those that are being read and new ones."""

    def __init__(
        self, cache: CacheManager, limits: StepLimits, queues: Queues, step: ScheduledStep, room: Room
    ) -> None:
        self._cache, self._limits, self._queues, self._step, self._room = cache, limits, queues, step, room
        self._has_stretched = False
        self.started: list[TokenSequence] = []
        self.refused: dict[TokenSequence, str] = {}  # each with its error. They have left the queues
        self.displaced: TokenSequence | None = None  # which must give up its place before the next step

    def fill(self, prompts: dict[TokenSequence, int], *, may_admit: bool) -> None:
        """`prompts` has those that are being read, each with the rows that the cache has grown to."""
        if may_admit and any(num_rows < prompt.num_unread for prompt, num_rows in prompts.items()):
            self._admit_passing(prompts)
        for prompt, num_rows in prompts.items():
            self._add(prompt, num_rows)
        if may_admit:
            self._make_way_for_adapter()
            self._admit_waiting(list(prompts))

    def _admit_passing(self, prompts: dict[TokenSequence, int]) -> None:
        """Admits other callers' requests beside `prompts`, which would fill the step, and lowers the rows of those.

        How much of a prompt is cached shows only once it is admitted. So a long one is admitted too, for a few rows.
        """
        queues, limits, room, oldest = self._queues, self._limits, self._room, next(iter(prompts))
        unfinished = dict(prompts)
        passed_over: set[TokenSequence] = set()
        while not policy.is_full(limits, len(queues.running)):
            firsts = [first for first in islice(queues.firsts(), _LOOKAHEAD) if first not in passed_over]
            if not (firsts and (sequence := self._cache.next_in_line(iter(firsts)))):
                break
            passed_over.add(sequence)
            leaves_half, length = sequence.priority >= oldest.priority, len(sequence.token_ids)
            is_ahead = policy.is_far_ahead(limits, queues.num_running_by_caller, sequence.caller)
            if is_ahead or not policy.may_pass(limits, sequence, unfinished):
                continue
            if not (num_fitting := room.rows_for(sequence, length, leaves_half=leaves_half)):
                break
            if leaves_half and len(unfinished) >= _MAX_PROMPTS and num_fitting < length:
                continue
            if not self._admit(sequence):
                if self._has_left(sequence) or self._cache.is_computing_prefix(sequence):
                    continue
                break
            (num_wanted,) = self._cache.cut([sequence], [sequence.num_unread])
            if (num_rows := room.rows_for(sequence, num_wanted, leaves_half=leaves_half)) < num_wanted:
                num_rows = max(1, num_rows // len(firsts))
            self._add(sequence, num_rows)
            if sequence.num_unread:
                unfinished[sequence] = num_rows
        if self.started:
            if not all(sequence.num_unread for sequence in self.started):
                room.hurry()
            prompts.update(zip(prompts, room.shares(list(prompts), list(prompts.values())), strict=True))
            prompts.update(dict.fromkeys(unfinished.keys() - prompts.keys(), 0))  # which have had their rows

    def _admit_waiting(self, unfinished: list[TokenSequence]) -> None:
        """In the order of the line, once the `unfinished` prompts leave room."""
        queues, limits, step, room = self._queues, self._limits, self._step, self._room
        while queues.num_waiting and (sequence := self._cache.next_in_line(queues.waiting())):
            if policy.is_far_ahead(limits, queues.num_running_by_caller, sequence.caller):
                return
            if policy.is_full(limits, len(queues.running)):
                self._make_way_for(sequence)
                return
            num_seats = policy.free_seats(limits, queues.num_unpaused, step.num_chunks)
            if num_seats <= 0 or not policy.are_nearly_read(unfinished):
                return
            num_needed = len(sequence.token_ids) if limits.whole_prompts else 1
            if step.num_chunks and room.rows_for(sequence, num_needed) < num_needed:
                return
            if not self._admit(sequence):
                if self._has_left(sequence):
                    continue
                return
            (num_rows,) = self._cache.cut([sequence], [sequence.num_unread])
            if not limits.whole_prompts:
                num_rows = max(1, room.rows_for(sequence, num_rows))
            self._add(sequence, num_rows)
            if sequence.num_unread:
                unfinished.append(sequence)

    def _admit(self, sequence: TokenSequence) -> bool:
        """After True, it must be added to the step at once. After False, it either waits or has left the line."""
        if sequence.media and sequence.media.holds_back(sequence):
            return False
        try:
            is_admitted = self._cache.admit(sequence)
        except RequestError as error:
            self.refused[sequence] = str(error)
            self._queues.take_out(sequence)
            self._cache.release(sequence)
            return False
        if is_admitted:
            self._queues.start(sequence)
            self.started.append(sequence)
        elif not self._cache.is_computing_prefix(sequence):
            self._make_way_for(sequence)
        return is_admitted

    def _has_left(self, sequence: TokenSequence) -> bool:
        return sequence in self.refused or sequence.request.id in self._queues.paused

    def _add(self, prompt: TokenSequence, num_rows: int) -> None:
        """A span may take the step beyond its room, once. The back end has rows to spare for that."""
        if self._has_stretched:
            num_rows = min(num_rows, max(0, self._room.num_rows))
        if (stretched := prompt.through_span(num_rows)) > num_rows:
            num_rows, self._has_stretched = stretched, True
        if num_rows:
            has_grown = self._cache.grow(prompt, prompt.num_begun, prompt.num_begun + num_rows)
            assert has_grown, "it has grown already, or the cache has just admitted it"
            self._room.take(prompt, num_rows)
            self._step.add(prompt, num_rows)

    def _make_way_for(self, sequence: TokenSequence) -> None:
        """It has found no place. A request that is less urgent gives way, or one of a caller that has many more."""
        queues = self._queues
        if queues.running and (last := queues.last_running()).priority > sequence.priority:
            self.displaced = last
        elif (caller := policy.caller_to_displace(queues.num_running_as_urgent(sequence), sequence.caller)) is not None:
            self.displaced = queues.last_running(caller)

    def _make_way_for_adapter(self) -> None:
        """If the first in line lacks a slot for its adapter, a slot that only less urgent requests hold is emptied."""
        adapters, queues = self._cache.adapters, self._queues
        if not (adapters and (first := next(queues.waiting(), None))):
            return
        is_ahead = policy.is_far_ahead(self._limits, queues.num_running_by_caller, first.caller)
        if not (is_ahead or self._cache.is_computing_prefix(first)):  # or the holders would only take the slot back
            self.displaced = adapters.to_displace(first, queues.running.values()) or self.displaced
