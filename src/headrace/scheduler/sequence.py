"""A request's progress."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import BLOCK_TOKENS, NO_CANDIDATE, NOT_FINITE, Chunk, Readout, Sample
from headrace.core.request import Constraint, Request, Update
from headrace.core.speculation import MAX_DRAFT_TOKENS
from headrace.scheduler.bans import Bans
from headrace.scheduler.logits_processor import ProcessedSampler, ProcessorError
from headrace.scheduler.media import SequenceMedia
from headrace.scheduler.prefix_hash import chain_hash, salt_hash

NOT_FINITE_MESSAGE = (
    "The model produced NaN or infinite outputs. Its weights may be damaged; "
    "if its keys or values are beyond float16's range, use kv_cache_dtype='float32'."
)
_NO_CANDIDATE = (
    "No token is left to choose from. "
    "Loosen logit_bias, allowed_token_ids, bad_words, min_tokens or structured_outputs."
)


class TokenSequence:
    """Of its `token_ids`, the first `num_begun` have been given to a step, and the first `num_computed` have run."""

    def __init__(
        self,
        request: Request,
        max_length: int,
        constraint: Constraint | None = None,
        processed: ProcessedSampler | None = None,
        logprobs_mode: str = "raw_logprobs",
    ) -> None:
        self.request = request
        self.processed = processed
        self._constraint = constraint
        self._logprobs_mode = logprobs_mode
        self._no_candidate_message = _NO_CANDIDATE
        self._bans = Bans(request)
        self._penalizes = request.sampling.penalizes
        self.caller = 0  # the same for all the requests that were added together
        self.media: SequenceMedia | None = None  # which whoever encodes the request's items sets
        self.priority = request.priority
        self.admitted_at = 0.0
        self.token_ids = list(request.prompt_token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.max_length = min(max_length, self.num_prompt_tokens + request.max_tokens)
        self.num_computed = self.num_begun = 0
        self.epoch = 0  # the times that it has lost its blocks
        # The cache manager sets these while it runs.
        self.block_tables: list[list[int]] = []
        self.state_slot: int | None = None
        self.adapter_slot = -1
        self.is_shareable = False  # whether it takes from the prefix cache, and adds to it
        # A branch may go on from exactly where a sequence that has branches ended, even with prefix caching off.
        self.is_branch = self.has_branches = request.is_beam
        self.num_shared_tokens = 0  # the prefix that it has in common with an earlier request
        self._next_coordinate = max(request.coordinates, default=0) + 1
        self.num_cached_tokens: int | None = None  # as of the first admission
        # Entry i scores the user's token i + 1. None if they are not wanted, or have been delivered.
        self._prompt_scores: list[Sample] | None = None if request.num_prompt_logprobs is None else []
        self._block_hashes: list[bytes] = []  # entry i names its first i blocks
        if request.output_token_ids:
            self._take_over(request.output_token_ids)

    def _take_over(self, output: Sequence[int]) -> None:
        """It goes on as if it had been preempted.

        But a logits processor may have a state, so it is shown every step again, each with the token that it had.
        """
        self.num_cached_tokens = 0  # so that its prompt is not counted again
        for token_id in () if self.processed else output:
            self.token_ids.append(token_id)
            if self._constraint:
                self._constraint.accept(token_id)

    @property
    def is_constrained(self) -> bool:
        """Whether the tokens that may come next depend on the latest one."""
        return self._constraint is not None or self._bans.reach > 0

    @property
    def num_unread(self) -> int:
        return len(self.token_ids) - self.num_begun

    @property
    def is_stream(self) -> bool:
        """Whether it is past its prompt. It then needs one row, or more if a recurrent model must read drafts again."""
        return self.num_begun >= self.num_prompt_tokens and len(self.token_ids) - self.num_begun <= MAX_DRAFT_TOKENS + 1

    @property
    def scores_prompt(self) -> bool:
        return self._prompt_scores is not None

    def rewind(self) -> None:
        """Forgets what it held of the cache, which someone else must have released."""
        self.num_computed = self.num_begun = 0
        self.block_tables, self.state_slot, self.adapter_slot = [], None, -1
        self.epoch += 1

    def twin(self) -> "TokenSequence":
        """A sequence that always has this one's tokens, but its own progress through another model's cache."""
        twin = copy.copy(self)
        twin.rewind()
        return twin

    @property
    def num_skippable(self) -> int:
        """The leading tokens whose logits are not needed, and which the prefix cache may therefore supply."""
        return len(self.token_ids) - 1 if self._prompt_scores is None else self.next_scoring

    @property
    def next_scoring(self) -> int:
        """The position whose logits give the next prompt score."""
        return self.request.num_virtual_tokens + len(self._prompt_scores or ())

    @property
    def prompt_scores(self) -> Sequence[Sample]:
        """So far, until they are delivered."""
        return () if self._prompt_scores is None else self._prompt_scores

    def add_scores(self, scores: list[Sample]) -> None:
        if self._prompt_scores is not None:
            self._prompt_scores += scores

    def prefix_hash(self, length: int) -> bytes:
        """Names its first `length` tokens."""
        hashes, num_blocks = self._block_hashes, length // BLOCK_TOKENS
        if not hashes:
            hashes.append(salt_hash(self.request.cache_salt))
        while len(hashes) <= num_blocks:
            end = len(hashes) * BLOCK_TOKENS
            hashes.append(self._hash(hashes[-1], end - BLOCK_TOKENS, end))
        if length % BLOCK_TOKENS:
            return self._hash(hashes[num_blocks], num_blocks * BLOCK_TOKENS, length)
        return hashes[num_blocks]

    def _hash(self, parent: bytes, start: int, end: int) -> bytes:
        return chain_hash(parent + self.media.name(start, end) if self.media else parent, self.chunk(start, end))

    def through_span(self, num_rows: int) -> int:
        """At least so many of its next tokens. Those that attend to each other both ways are read together."""
        return self.media.span_end(self.num_begun + num_rows) - self.num_begun if self.media and num_rows else num_rows

    def chunk(self, start: int, end: int) -> Chunk:
        request, length = self.request, self.num_prompt_tokens
        chunk = Chunk(self.token_ids[start:end], start, self.block_tables, length, request.frequencies)
        chunk.adapter_slot = self.adapter_slot
        if request.embeddings:
            row_bytes = len(request.embeddings) // request.num_embedded_tokens
            chunk.embeddings = request.embeddings[start * row_bytes : end * row_bytes]
        if request.coordinates:
            chunk.coordinates = self._coordinates(start, end)
            chunk.earlier_coordinates = self._coordinates(max(0, start - BLOCK_TOKENS), start)
        return chunk

    def _coordinates(self, start: int, end: int) -> list[int]:
        """The output goes on from the prompt's largest, on all three axes."""
        length = self.num_prompt_tokens
        later = range(self._next_coordinate + max(0, start - length), self._next_coordinate + end - length)
        return [*self.request.coordinates[3 * start : 3 * end], *(one for one in later for _ in range(3))]

    def extend(self, chunk: Chunk, drafts: list[int]) -> None:
        """`chunk` reaches the sequence's end."""
        chunk.coordinates = self.chunk(chunk.start, len(self.token_ids) + len(drafts)).coordinates
        chunk.token_ids += drafts
        chunk.num_drafts = len(drafts)

    def readouts(self, start: int, end: int, first_row: int) -> list[Readout]:
        """For those tokens: any prompt scores, then a sample if they reach the sequence's end."""
        request, row_of_start = self.request, first_row - start
        readouts = []
        if self._prompt_scores is not None:
            for position in range(max(start, self.next_scoring), min(end, self.num_prompt_tokens - 1)):
                readouts.append(
                    Readout(
                        row_of_start + position,
                        request.num_prompt_logprobs,
                        self.token_ids[position + 1],
                        logprobs_mode=self._logprobs_mode,
                    )
                )
        if len(self.token_ids) <= end < self.max_length:
            unknown = [0] * (end - len(self.token_ids))
            readouts.append(self._sampling(row_of_start, unknown, self._constraint.mask() if self._constraint else b""))
        return readouts

    @property
    def draft_room(self) -> int:
        """The most drafts that could lead to a token."""
        if self._prompt_scores is not None or self.processed:
            return 0
        return max(0, self.max_length - len(self.token_ids) - 1)

    def draft_readouts(self, drafts: list[int], last: Readout) -> list[Readout]:
        """A sample after each draft, as far as the output could go on from them. `last` is the one before."""
        readouts, constraint = [last], self._constraint and self._constraint.fork() if drafts else None
        for count, token in enumerate(drafts, 1):
            if token in self.request.end_ids:
                break
            mask = b""
            if constraint:
                if not readouts[-1].mask[token // 8] >> token % 8 & 1:
                    break
                constraint.accept(token)
                mask = b"" if constraint.finished or constraint.error else constraint.mask()
                if constraint.finished or constraint.error:  # which the sequence's own constraint must find out
                    break
            readouts.append(self._sampling(last.row + 1 - last.position, drafts[:count], mask))
        return readouts[1:]

    def _sampling(self, row_of_start: int, drafts: list[int], mask: bytes) -> Readout:
        request, position = self.request, len(self.token_ids) + len(drafts)
        readout = Readout(row_of_start + position - 1, request.num_logprobs, 0, request.sampling, position)
        readout.mask = mask
        readout.logprobs_mode = self._logprobs_mode
        readout.logprob_token_ids = request.logprob_token_ids
        readout.returns_row = self.processed is not None
        if self._penalizes:
            num_unknown = request.num_virtual_tokens if request.has_token_ids else self.num_prompt_tokens
            readout.history, readout.num_prompt_tokens = request.sampling.penalized(
                self.token_ids[num_unknown:] + drafts, self.num_prompt_tokens - num_unknown
            )
        if (bans := self._bans).has_any:
            latest = self.token_ids[-bans.reach :] + drafts if bans.reach else ()
            readout.banned_ids = bans.token_ids(latest, position - self.num_prompt_tokens)
            readout.mask = bans.narrow(mask)
        return readout

    def sample_processed(self, logits: NDArray[np.float32], readout: Readout) -> Sample:
        """In place of the back end, for a request with a logits processor. `advance` reports any failure."""
        assert self.processed
        try:
            return self.processed.sample(self.token_ids[self.num_prompt_tokens :], logits, readout)
        except ProcessorError as error:
            self._no_candidate_message = str(error)
            return Sample(NO_CANDIDATE, 0.0, 0, [])

    def advance(self, num_tokens: int, results: Any) -> Update | None:
        """Takes the results of `readouts`. None while there is nothing new, as when the prompt is still being read."""
        self.num_computed += num_tokens
        update = Update(self.request.id, [], self.num_cached_tokens or 0, self.admitted_at)
        for result in results:
            if result.token_id < 0:
                update.finish_reason = "error"
                update.is_models_fault = result.token_id == NOT_FINITE
                update.error = NOT_FINITE_MESSAGE if update.is_models_fault else self._no_candidate_message
                return update
        caught_up = self.num_computed == len(self.token_ids)
        if caught_up and len(self.token_ids) < self.max_length:
            update.samples.append(results.pop())
        self.add_scores(results)
        if not caught_up:
            return None
        update.prompt_scores, self._prompt_scores = self._prompt_scores, None
        constraint, earlier = self._constraint, self.request.output_token_ids
        if (num_generated := len(self.token_ids) - self.num_prompt_tokens) < len(earlier):
            self.token_ids.append(earlier[num_generated])
            if constraint:
                constraint.accept(earlier[num_generated])
            return None
        for sample in update.samples:
            self.token_ids.append(sample.token_id)
        if constraint and update.samples:
            constraint.accept(self.token_ids[-1])
        if constraint and constraint.error:
            update.finish_reason, update.error = "error", constraint.error
        elif update.samples and (self.token_ids[-1] in self.request.end_ids or (constraint and constraint.finished)):
            update.finish_reason = "stop"
        elif len(self.token_ids) >= self.max_length:
            update.finish_reason = "length"
        return update
