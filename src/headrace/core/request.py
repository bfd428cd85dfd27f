"""What the engine is asked and what it answers, all in token ids."""

from dataclasses import dataclass, field

from headrace.core.batch import Sample, Sampling


@dataclass(frozen=True, kw_only=True)
class Request:
    """One sequence to generate. It has been checked against the model."""

    id: int
    prompt_token_ids: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    min_tokens: int = 0
    end_ids: frozenset[int] = frozenset()  # tokens that end the output
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None


@dataclass(slots=True)
class Update:
    """What one step added to a request."""

    request_id: int
    samples: list[Sample]
    num_cached_tokens: int
    prompt_scores: list[Sample] | None = None  # once, for every prompt token but the first
    finish_reason: str | None = None  # "stop", "length" or "error"
    error: str | None = None
