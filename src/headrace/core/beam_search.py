"""The parameters and results of a beam search, in vLLM's shapes."""

from dataclasses import dataclass

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.core.outputs import Logprob

_MAX_BEAMS = 1024


@dataclass(frozen=True)
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # beams are ranked by the model's raw logprobs, so this changes nothing
    length_penalty: float = 1.0  # a beam's score is its logprob over its number of new tokens to this power
    include_stop_str_in_output: bool = False  # keeps the end token in the text
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        check = Checker(RequestError)
        check.integer("beam_width", self.beam_width, 1, _MAX_BEAMS)
        check.integer("max_tokens", self.max_tokens, 1)
        check.number("temperature", self.temperature, 0)
        check.number("length_penalty", self.length_penalty, -32, 32)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            check.flag(name, getattr(self, name))


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # the prompt's, and then the new ones
    logprobs: list[dict[int, Logprob]]  # of the candidates for each new token
    cum_logprob: float = 0.0
    text: str | None = None  # of all its tokens
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first
