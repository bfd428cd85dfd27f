"""What a request returns, in vLLM's shapes."""

from dataclasses import dataclass, field


@dataclass
class Logprob:
    """A token's raw log-probability, before any bias, penalty, filter or temperature. The likeliest has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` completions. In a stream, `text`, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # the chosen token first, then the alternatives
    finish_reason: str | None = None  # "stop", "length", "error" or "abort"
    stop_reason: int | str | None = None  # the stop string or stop token id; None for the model's own end tokens

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """One prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = False
    num_cached_tokens: int = 0
