"""A request's progress."""

from headrace.core.batch import BLOCK_TOKENS, NOT_FINITE, Readout, Sample
from headrace.core.request import Constraint, Request, Update
from headrace.scheduler.block_pool import chain_hash, salt_hash

_NOT_FINITE = (
    "The model produced NaN or infinite logits. Its weights may be damaged; "
    "if its keys or values are beyond float16's range, use kv_cache_dtype='float32'."
)
_NO_CANDIDATE = "No token is left to choose from. Loosen logit_bias, min_tokens or structured_outputs."


class SequenceState:
    """`num_computed`, the tokens whose keys and values are in `block_ids`, chases `len(token_ids)`."""

    def __init__(self, request: Request, max_length: int, constraint: Constraint | None) -> None:
        self.request = request
        self._constraint = constraint
        self.admitted_at = 0.0
        self.token_ids = list(request.prompt_token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.max_length = min(max_length, self.num_prompt_tokens + request.max_tokens)
        self.num_computed = 0
        self.block_ids: list[int] = []
        self.num_cached_tokens: int | None = None  # as of the first admission
        # Entry i scores token i + 1. None if they are not wanted, or have been delivered.
        self._prompt_scores: list[Sample] | None = None if request.num_prompt_logprobs is None else []
        self._block_hashes: list[bytes] = []

    @property
    def num_skippable(self) -> int:
        """The leading tokens whose logits are not needed, and which the prefix cache may therefore supply."""
        return len(self.token_ids) - 1 if self._prompt_scores is None else len(self._prompt_scores)

    def block_hash(self, index: int) -> bytes:
        hashes = self._block_hashes
        while len(hashes) <= index:
            first = len(hashes) * BLOCK_TOKENS
            hashes.append(
                chain_hash(
                    hashes[-1] if hashes else salt_hash(self.request.cache_salt),
                    self.token_ids[first : first + BLOCK_TOKENS],
                )
            )
        return hashes[index]

    def readouts(self, num_tokens: int, first_row: int) -> list[Readout]:
        """For the next `num_tokens` tokens: any prompt scores, then a sample if they reach the sequence's end."""
        request, end = self.request, self.num_computed + num_tokens
        row_of_start = first_row - self.num_computed
        readouts = []
        if self._prompt_scores is not None:
            for position in range(len(self._prompt_scores), min(end, self.num_prompt_tokens - 1)):
                readouts.append(
                    Readout(row_of_start + position, request.num_prompt_logprobs, self.token_ids[position + 1])
                )
        if end == len(self.token_ids) < self.max_length:
            readouts.append(
                Readout(
                    row_of_start + end - 1,
                    request.num_logprobs,
                    sampling=request.sampling,
                    position=end,
                    history=self.token_ids if request.sampling.penalizes else (),
                    num_prompt_tokens=self.num_prompt_tokens,
                    banned_ids=sorted(request.end_ids) if end - self.num_prompt_tokens < request.min_tokens else (),
                    mask=self._constraint.mask() if self._constraint else b"",
                )
            )
        return readouts

    def advance(self, num_tokens: int, results: list[Sample]) -> Update | None:
        """Takes the results of `readouts`. None while the prompt is still being read."""
        self.num_computed += num_tokens
        update = Update(self.request.id, [], self.num_cached_tokens or 0, self.admitted_at)
        for result in results:
            if result.token_id < 0:
                update.finish_reason = "error"
                update.error = _NOT_FINITE if result.token_id == NOT_FINITE else _NO_CANDIDATE
                return update
        caught_up = self.num_computed == len(self.token_ids)
        if caught_up and len(self.token_ids) < self.max_length:
            update.samples.append(results.pop())
        if self._prompt_scores is not None:
            self._prompt_scores += results
        if not caught_up:
            return None
        update.prompt_scores, self._prompt_scores = self._prompt_scores, None
        self.token_ids += [sample.token_id for sample in update.samples]
        constraint = self._constraint
        if constraint and update.samples:
            constraint.accept(self.token_ids[-1])
        if constraint and constraint.error:
            update.finish_reason, update.error = "error", constraint.error
        elif update.samples and (self.token_ids[-1] in self.request.end_ids or (constraint and constraint.finished)):
            update.finish_reason = "stop"
        elif len(self.token_ids) >= self.max_length:
            update.finish_reason = "length"
        return update
