"""What the engine is asked and what it answers, all in token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from headrace.core.adapters import AdapterRef
from headrace.core.batch import Sample, Sampling
from headrace.core.checks import Range
from headrace.core.media import MediaItem

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# From the output's token ids so far and the next token's logits, which it may change, to the logits to sample from.
LogitsProcessor = Callable[[list[int], "NDArray[np.float32]"], "NDArray[np.float32]"]

PRIORITY_RANGE = Range(int, -(1 << 63), (1 << 63) - 1)


@dataclass(frozen=True)
class Grammar:
    text: str  # in llguidance's JSON form
    max_thought_tokens: int | None = None  # if it lets the output begin with a thought
    starts_in_thought: bool = False
    thought_markers: tuple[str, str] = ("", "")  # what opens a thought, and what closes it


class Constraint(Protocol):
    """One sequence's place in its grammar."""

    @property
    def finished(self) -> bool: ...

    @property
    def error(self) -> str | None: ...

    def mask(self) -> bytes:
        """One bit for each token that may come next, the lowest bit first."""

    def accept(self, token_id: int) -> None: ...

    def fork(self) -> "Constraint":
        """A copy that can go on by itself."""


@dataclass(frozen=True)
class Pooling:
    """The rows at `positions`, or at all if there are none: each of them, or folded into one by each of `modes`."""

    positions: tuple[int, ...] = ()
    modes: tuple[str, ...] = ()  # cls, max, mean, mean_sqrt_len, weightedmean or lasttoken
    pair_start: int = 0  # where a pair's second text begins, not counting virtual tokens; 0 if there is none


@dataclass(frozen=True, kw_only=True)
class Request:
    """One sequence to generate, pool or score. It has been checked against the model."""

    id: int
    prompt_token_ids: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    min_tokens: int = 0
    end_ids: frozenset[int] = frozenset()  # tokens that end the output
    allowed_mask: bytes = b""  # as a readout's
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output may not have
    num_logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()  # as a readout's, for each generated token
    num_prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    logits_processors: tuple[Callable[..., Any] | str, ...] = ()  # as the user gave them
    cache_salt: str = ""  # only requests with the same salt share prefixes
    priority: int = 0  # the lowest is served first
    pooling: Pooling | None = None
    endings: tuple[tuple[int, ...], ...] = ()  # runs of tokens whose likelihoods are wanted, in place of an output
    frequencies: tuple[float, ...] = ()  # its own rotary frequencies, if they depend on the prompt's length
    embeddings: bytes = b""  # float32, one row for each of the prompt's first `num_embedded_tokens`
    num_embedded_tokens: int = 0
    coordinates: tuple[int, ...] = ()  # three for each prompt token
    media: tuple[MediaItem, ...] = ()  # in the prompt's order
    has_token_ids: bool = True  # otherwise the prompt's ids only stand in for its embeddings
    num_lasting_tokens: int = 0  # of a chat prompt, those that the next turn's will begin with
    adapter: AdapterRef | None = None  # if it needs a slot
    num_virtual_tokens: int = 0  # of a tuned prompt: the leading ones, which the user never sees
    # A beam's prompt may go on from exactly where an earlier beam's ended, even with prefix caching off.
    is_beam: bool = False
    # What another engine has generated and delivered. This one goes on from there.
    output_token_ids: tuple[int, ...] = ()


@dataclass(slots=True)
class Update:
    """What a step added to a request: at most one token. Each accepted draft brings a further update."""

    request_id: int
    samples: list[Sample]
    num_cached_tokens: int
    admitted_at: float  # by time.monotonic, which all processes share
    prompt_scores: list[Sample] | None = None  # once, for every prompt token but the first
    finish_reason: str | None = None  # "stop", "length", "error" or "abort"
    error: str | None = None
    is_models_fault: bool = False  # and not the request's, as when a grammar leaves no token
    pooled: bytes = b""  # float32
    likelihoods: Sequence[float] = ()  # the logprob of each of the request's endings
    replica: int = 0  # that made it
