"""Requests that between them reach every part of a step."""

import pytest

from headrace import SamplingParams, StructuredOutputsParams
from support.scoring import random_tokens


def outcomes(llm):
    """All that can be seen of the results, to compare exactly."""
    greedy = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    sampled = greedy | {"temperature": 0.9, "top_p": 0.95, "seed": 5, "logprobs": 3}
    prompts = [random_tokens(length, seed=length) for length in (150, 1, 16, 33, 70)]
    settings = [sampled | {"prompt_logprobs": 1}, sampled, greedy, sampled | {"n": 2}, greedy | {"logprobs": 0}]
    results = llm.generate(prompts, [SamplingParams(**one) for one in settings], use_tqdm=False)
    # Alone, so that the head is screened.
    for more in (
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {3: 1.0, 300: 1.5}},
        {"structured_outputs": StructuredOutputsParams(regex="[a-zé]{9}"), "ignore_eos": False},
    ):
        results += llm.generate(prompts[0], SamplingParams(**greedy | more), use_tqdm=False)
    return [(result.prompt_logprobs, result.outputs) for result in results]


def assert_close(ours, theirs):
    """The same tokens, and logprobs within 0.001."""
    for (our_scores, our_outputs), (their_scores, their_outputs) in zip(ours, theirs, strict=True):
        assert [one.token_ids for one in our_outputs] == [one.token_ids for one in their_outputs]
        steps = (
            [*(scores or [])[1:], *(step for one in outputs for step in one.logprobs or [])]
            for scores, outputs in ((our_scores, our_outputs), (their_scores, their_outputs))
        )
        for a, b in zip(*steps, strict=True):
            assert [entry.logprob for entry in a.values()] == pytest.approx(
                [entry.logprob for entry in b.values()], abs=0.001
            )
