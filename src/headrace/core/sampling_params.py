"""How one request chooses its tokens and when it ends."""

import copy
import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.core.checks import Checker, Range
from headrace.core.errors import OptionError, RequestError
from headrace.core.options import option
from headrace.core.structured import StructuredOutputsParams
from headrace.core.tokenize_params import check_truncation

MAX_SAMPLES = 4096
MAX_BAD_WORDS, MAX_WORD_CHARACTERS = 256, 256
MAX_LOGPROB_TOKEN_IDS = 256
_MAX_ID = (1 << 31) - 1

# The server's request schemas take their bounds from these too.
RANGES = {
    "temperature": Range(float, 0),
    "top_p": Range(float, 0, 1, above=True),
    "top_k": Range(int, -1),
    "min_p": Range(float, 0, 1),
    "repetition_penalty": Range(float, 0, above=True),
    "presence_penalty": Range(float, -2, 2),
    "frequency_penalty": Range(float, -2, 2),
    "repeat_last_n": Range(int, -1, _MAX_ID),
    "seed": Range(int, -(1 << 63), (1 << 64) - 1),
    "max_tokens": Range(int, 0),
    "min_tokens": Range(int, 0),
    "logprobs": Range(int, -1),  # -1 is the whole vocabulary
    "prompt_logprobs": Range(int, -1),
}
BIAS_RANGE = Range(float, -1e30, 1e30)
TOKEN_KEY_PATTERN = "[0-9]{1,10}"  # a token id as a key of logit_bias in JSON
_NEVER_NONE = ("presence_penalty", "frequency_penalty", "min_tokens")


class RequestOutputKind(enum.Enum):
    """What `AsyncLLM.generate` and `LLMEngine.step` return while a request runs."""

    CUMULATIVE = 0  # the whole output so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # nothing until the end


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's sampling parameters.

    Where `temperature`, `top_p`, `top_k`, `min_p` or `repetition_penalty` is None, the model's generation config
    decides, and then the neutral value.
    """

    n: int = option(1, "Completions for each prompt.")
    temperature: float | None = option(None, "0 always takes the likeliest token. Default: the model's, or 1.")
    top_p: float | None = option(None, "Keep the likeliest tokens that hold this share of the probability.")
    top_k: int | None = option(None, "Keep this many of the likeliest tokens; 0 or -1 keeps all.")
    min_p: float | None = option(None, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float | None = option(None, "Above 1, discourages tokens of the prompt and the output.")
    presence_penalty: float = option(0.0, "Subtracted from the logit of each token in the output.")
    frequency_penalty: float = option(0.0, "Subtracted once for each time that a token is in the output.")
    repeat_last_n: int | None = option(None, "Make the three penalties cover this many latest tokens; -1 is all.")
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    seed: int | None = option(None, "Makes sampling repeatable.")
    max_tokens: int | None = option(16, "Most tokens to generate. The context may end the output sooner.")
    min_tokens: int = option(0, "Tokens to generate before anything may stop the output.")
    stop: str | Sequence[str] | None = option(None, "End the output before this text. May be repeated.")
    stop_token_ids: Sequence[int] | None = option(None, "End the output at this token. May be repeated.")
    ignore_eos: bool = option(False, "Go on past the model's end tokens.")
    include_stop_str_in_output: bool = option(False, "Keep the stop string or token in the text.")
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.")
    detokenize: bool = True
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] | None = None  # the tokens to report, in place of the likeliest
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logits_processors: Sequence[Callable[..., Any] | str] | None = None  # callables, or their import paths
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    best_of: int | None = None  # accepted only where it asks for nothing
    spaces_between_special_tokens: bool = True  # as with vLLM's fast tokenizers, it changes nothing

    def __post_init__(self) -> None:
        check = Checker(RequestError)
        self.n = check.integer("n", self.n, 1, MAX_SAMPLES)
        if self.best_of not in (None, 1, self.n):
            check.refuse("best_of", self.best_of, "equal to n, or left out")
        if not isinstance(self.output_kind, RequestOutputKind):
            check.refuse("output_kind", self.output_kind, "a headrace.RequestOutputKind")
        check_truncation(self.truncate_prompt_tokens)
        check_logits_processors(check, self.logits_processors)
        for name, allowed in RANGES.items():
            if (value := getattr(self, name)) is not None or name in _NEVER_NONE:
                setattr(self, name, check.within(name, value, allowed))
        if self.logprob_token_ids is not None:
            self.logprob_token_ids = _token_ids(check, "logprob_token_ids", self.logprob_token_ids)
            check.integer("the number of logprob_token_ids", len(self.logprob_token_ids), 0, MAX_LOGPROB_TOKEN_IDS)
        self._check_bias(check)
        self._check_bans(check)
        self._check_ending(check)
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.of(self.structured_outputs)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize"):
            check.flag(name, getattr(self, name))

    def clone(self) -> "SamplingParams":
        """A deep copy, which shares the logits processors themselves."""
        return copy.deepcopy(self, {id(processor): processor for processor in self.logits_processors or ()})

    def _check_bias(self, check: Checker) -> None:
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                check.refuse("logit_bias", self.logit_bias, "a mapping from token ids to numbers")
            self.logit_bias = dict(_bias_entry(check, token, bias) for token, bias in self.logit_bias.items())

    def _check_bans(self, check: Checker) -> None:
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids(check, "allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                check.refuse("allowed_token_ids", self.allowed_token_ids, "at least one token id, or left out")
        words = [] if self.bad_words is None else self.bad_words
        if not isinstance(words, list | tuple | set) or not all(words):
            check.refuse("bad_words", self.bad_words, "a list of strings, none of them empty")
        check.integer("the number of bad_words", len(words), 0, MAX_BAD_WORDS)
        self.bad_words = [check.text("each of bad_words", word) for word in words]
        check.integer("the length of each of bad_words", max(map(len, words), default=0), 0, MAX_WORD_CHARACTERS)

    def _check_ending(self, check: Checker) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            check.refuse("min_tokens", self.min_tokens, f"at most max_tokens, {self.max_tokens}")
        stops = [] if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple | set) or not all(stops):
            check.refuse("stop", self.stop, "a string or a list of strings, none of them empty")
        self.stop = [check.text("stop", stop) for stop in stops]
        if self.stop and not self.detokenize:
            check.refuse("detokenize", self.detokenize, "true when there are stop strings")
        stop_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = _token_ids(check, "stop_token_ids", stop_ids)


def check_logits_processors(check: Checker, given: object) -> None:
    if not isinstance(given, list | tuple | None):
        check.refuse("logits_processors", given, "a list")
    for processor in given or ():
        if not (callable(processor) or isinstance(processor, str)):
            check.refuse("each of logits_processors", processor, "a callable or its import path, 'module:name'")


def split_processors(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[Callable[..., Any] | str, ...]]:
    """Logits processors belong to the front end, which adds them to each request. The rest are the engine's."""
    others = dict(keywords)
    processors = others.pop("logits_processors", None)
    check_logits_processors(Checker(OptionError), processors)
    return others, tuple(processors or ())


def _token_ids(check: Checker, name: str, given: object) -> list[int]:
    if not isinstance(given, list | tuple | set | range):
        check.refuse(name, given, "a list of token ids")
    return check.token_ids(name, given, _MAX_ID)


def _bias_entry(check: Checker, token: object, bias: object) -> tuple[int, float]:
    if isinstance(token, str) and re.fullmatch(TOKEN_KEY_PATTERN, token):
        token = int(token)
    token_id = check.integer("a token id in logit_bias", token, 0, _MAX_ID)
    if isinstance(bias, float) and bias == -math.inf:  # the usual way to ban a token
        return token_id, -math.inf
    return token_id, check.within(f"logit_bias[{token_id}]", bias, BIAS_RANGE)
