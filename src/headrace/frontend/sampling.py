"""Checks a `SamplingParams` against the model, and fills in what it leaves to the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.core.batch import Sampling
from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.core.sampling_params import SamplingParams
from headrace.loading.tokenization import Tokenization

_MIN_TEMPERATURE = 1e-5  # colder is greedy, as in vLLM


class SamplingSettings:
    """The part of a request that does not depend on its prompt. Prompts that share their parameters share one."""

    def __init__(self, params: object, tokenization: Tokenization, check_ids: Callable[[Any, str], list[int]]) -> None:
        if not isinstance(params, SamplingParams):
            Checker(RequestError).refuse("sampling_params", params, "a headrace.SamplingParams")
        self.params = params = replace(params)  # a checked copy: the caller may have changed it, and may again
        if params.max_tokens is None and (limit := tokenization.other_defaults.get("max_tokens")) is not None:
            params.max_tokens = max(limit, params.min_tokens)
        if params.structured_outputs is not None and tokenization.model.options.compact_json:
            params.structured_outputs = replace(params.structured_outputs, disable_any_whitespace=True)
        self._tokenization = tokenization
        self._check_ids = check_ids
        self.stop_ids = frozenset(check_ids(params.stop_token_ids, "stop_token_ids"))
        self.sampling = self._sampling(params)  # without its seed
        self.allowed_mask = self._allowed_mask(params.allowed_token_ids)
        self.bad_words = self._bad_words(params.bad_words or ()) + self._banned_runs(params)
        self.logprob_token_ids = tuple(check_ids(params.logprob_token_ids or (), "logprob_token_ids"))
        self.num_logprobs = 0 if self.logprob_token_ids else self._num_logprobs(params.logprobs)
        self.num_prompt_logprobs = self._num_logprobs(params.prompt_logprobs)

    def _allowed_mask(self, token_ids: Sequence[int] | None) -> bytes:
        if token_ids is None:
            return b""
        allowed = np.zeros(self._tokenization.vocab_size, bool)
        allowed[self._check_ids(token_ids, "allowed_token_ids")] = True
        return np.packbits(allowed, bitorder="little").tobytes()

    def _bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each as it is spelled at the start of a text, and after a space."""
        spellings = {word if word.isspace() else space + word.lstrip() for word in words for space in ("", " ")}
        encoded = (self._tokenization.require_tokenizer().encode(spelling, False) for spelling in sorted(spellings))
        return tuple(tuple(self._check_ids(token_ids, "bad_words")) for token_ids in encoded if token_ids)

    def _banned_runs(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        """The model's bans are defaults, so a request that names a token lifts the ban on it."""
        named = {*(params.logit_bias or ()), *(params.allowed_token_ids or ())}
        return tuple(run for run in self._tokenization.banned_runs if run[-1] not in named)

    def _num_logprobs(self, count: int | None) -> int | None:
        vocab_size = self._tokenization.vocab_size
        return vocab_size if count is not None and not 0 <= count < vocab_size else count

    def _sampling(self, params: SamplingParams) -> Sampling:
        def inherited(name: str, neutral: float | None) -> Any:
            value = getattr(params, name)
            return self._tokenization.sampling_defaults.get(name, neutral) if value is None else value

        def in_float32(value: float) -> float:
            return min(max(value, 1e-30), 1e30)

        temperature, top_k = inherited("temperature", 1.0), inherited("top_k", 0)
        logit_bias = params.logit_bias or {}
        self._check_ids(list(logit_bias), "logit_bias")
        return Sampling(
            temperature=0.0 if temperature < _MIN_TEMPERATURE else in_float32(temperature),
            top_k=top_k if 0 < top_k < self._tokenization.vocab_size else 0,
            top_p=in_float32(inherited("top_p", 1.0)),
            min_p=float(inherited("min_p", 0.0)),
            repetition_penalty=in_float32(inherited("repetition_penalty", 1.0)),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repeat_last_n=inherited("repeat_last_n", None),
            logit_bias=tuple(logit_bias.items()),
        )
