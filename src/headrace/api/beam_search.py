"""Beam search, with the rules of transformers' `generate`.

Each beam's next token is a request of its own, and beams share their common beginning through the prefix cache.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from headrace.core.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from headrace.core.errors import RequestError
from headrace.core.outputs import Logprob
from headrace.core.sampling_params import SamplingParams
from headrace.frontend.inputs import InputProcessor
from headrace.frontend.outputs import Generation
from headrace.frontend.prompts import Prompt


class BeamSearch:
    """For one prompt. Run what `generations` returns and pass it to `advance`, until there is nothing to run."""

    def __init__(self, inputs: InputProcessor, prompt: Prompt, params: BeamSearchParams) -> None:
        if prompt.embeddings or prompt.coordinates:
            raise RequestError("Beam search takes text or token ids, not prompt_embeds or position_ids.")
        self._inputs, self._params, self._prompt = inputs, params, prompt
        self._end_ids = frozenset() if params.ignore_eos else inputs.tokenization.end_ids
        # So many that a full set of beams is left even if every end token is among them.
        self._num_candidates = max(2, 1 + len(self._end_ids)) * params.beam_width
        self._step_params = SamplingParams(max_tokens=1, logprobs=self._num_candidates)
        self._num_logprobs = inputs.settings(self._step_params).num_logprobs
        whole = inputs.request(prompt)
        # Beams share blocks even with prefix caching off, but then with no other search.
        self._salt = prompt.cache_salt + ("" if inputs.model.options.enable_prefix_caching else f"|{whole.id}")
        self._max_tokens = min(params.max_tokens, inputs.max_length - len(whole.prompt_token_ids))
        first = BeamSearchSequence(list(prompt.token_ids), [])
        self._beams = [first] if self._max_tokens else []
        self._finished = [] if self._max_tokens else [replace(first, finish_reason="length")]

    def generations(self) -> list[Generation]:
        return list(map(self._generation, self._beams))

    def advance(self, generations: Sequence[Generation]) -> None:
        width = self._params.beam_width
        steps = [(generation.result.outputs[0].logprobs or [])[0] for generation in generations]
        candidates = [
            (beam.cum_logprob + entry.logprob, beam, token, step)
            for beam, step in zip(self._beams, steps, strict=True)
            for token, entry in step.items()
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        self._beams = []
        for rank, candidate in enumerate(candidates[: self._num_candidates]):
            beam = self._extended(*candidate)
            if beam.finish_reason and rank < width:
                self._finished.append(beam)
            elif not beam.finish_reason and len(self._beams) < width:
                self._beams.append(beam)
        self._finished = sorted(self._finished, key=self._score, reverse=True)[:width]
        worst = self._score(self._finished[-1]) if len(self._finished) == width else -math.inf
        if self._beams and self._score(self._beams[0]) <= worst:
            self._beams = []  # even the best running beam scores no better than every finished one

    def result(self) -> BeamSearchOutput:
        params, tokenizer = self._params, self._inputs.tokenization.tokenizer
        for beam in self._finished if tokenizer is not None else ():
            hides_end = beam.finish_reason == "stop" and not params.include_stop_str_in_output
            shown = beam.tokens[:-1] if hides_end else beam.tokens
            beam.text = self._inputs.tokenizer.decode(shown, params.skip_special_tokens)
        return BeamSearchOutput(self._finished)

    def _generation(self, beam: BeamSearchSequence) -> Generation:
        request = self._inputs.request(replace(self._prompt, token_ids=beam.tokens, cache_salt=self._salt))
        request = replace(request, max_tokens=1, num_logprobs=self._num_logprobs, is_beam=True)
        return Generation([request], None, self._step_params, self._inputs.tokenization.tokenizer)

    def _extended(
        self, cum_logprob: float, beam: BeamSearchSequence, token: int, step: dict[int, Logprob]
    ) -> BeamSearchSequence:
        reason = "stop" if token in self._end_ids else "length" if len(beam.logprobs) + 1 == self._max_tokens else None
        return BeamSearchSequence([*beam.tokens, token], [*beam.logprobs, step], cum_logprob, finish_reason=reason)

    def _score(self, beam: BeamSearchSequence) -> float:
        return beam.cum_logprob / math.pow(max(1, len(beam.logprobs)), self._params.length_penalty)
