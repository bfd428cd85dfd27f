"""Logits processors as vLLM's users write them."""

import math

import pytest
import torch
from support.processors import Counting, explode
from support.scoring import complete

from headrace import LLM, GenerationError, OptionError, RequestError, SamplingParams

SAMPLED = {"temperature": 1, "seed": 5, "logprobs": 2, "ignore_eos": True}


def test_both_signatures_get_their_tokens_and_a_tensor(qwen):
    seen = []

    def of_output(output_ids, logits):
        seen.append((output_ids, type(logits)))
        return logits

    def of_both(prompt_ids, output_ids, logits):
        assert (prompt_ids, output_ids) == ([97, 98], seen[-1][0])
        return logits.clone()

    output = complete(qwen, "ab", logits_processors=[of_output, of_both], **SAMPLED)
    assert output == complete(qwen, "ab", **SAMPLED)
    assert seen == [(output.token_ids[:count], torch.Tensor) for count in range(16)]


def test_a_ban_equals_a_bias(qwen):
    banned = complete(qwen, "ab", **SAMPLED).token_ids

    def ban(output_ids, logits):
        logits[banned] = -math.inf
        return logits

    biased = complete(qwen, "ab", logit_bias=dict.fromkeys(banned, -math.inf), **SAMPLED)
    assert complete(qwen, "ab", logits_processors=[ban], **SAMPLED) == biased


def test_a_class_gives_each_sequence_its_own_state_and_the_engine_may_have_one(tiny, qwen):
    params = SamplingParams(n=2, max_tokens=3, logits_processors=[Counting])
    assert [output.text for output in qwen.generate("x", params.clone())[0].outputs] == ["abc", "abc"]
    assert complete(LLM(tiny("qwen2"), logits_processors=[Counting]), "x", max_tokens=2).text == "ab"
    with pytest.raises(OptionError, match="logits_processors"):
        LLM(tiny("qwen2"), logits_processors=[1])


@pytest.mark.parametrize(
    ("processor", "message"),
    [(explode, "boom"), (lambda ids, logits: None, "returned None"), (lambda ids, logits: logits[:3], "shape")],
)
def test_a_failing_processor_ends_only_its_own_request(qwen, processor, message):
    params = [SamplingParams(logits_processors=[processor], **SAMPLED), SamplingParams(**SAMPLED)]
    with pytest.raises(GenerationError, match=message) as failure:
        qwen.generate(["a", "b"], params)
    bad, good = (result.outputs[0] for result in failure.value.outputs)
    assert (bad.finish_reason, good) == ("error", complete(qwen, "b", **SAMPLED))
    assert qwen.stats()["kv_cache_tokens_in_use"] == 0


@pytest.mark.parametrize("processor", ["absent.module:f", "math:pi", lambda logits: logits, 3])
def test_an_unusable_processor_is_refused_before_anything_runs(qwen, processor):
    steps = qwen.stats()["num_steps"]
    with pytest.raises(RequestError, match=r"logits.processor"):
        qwen.generate(["a", "b"], [SamplingParams(), SamplingParams(logits_processors=[processor])])
    assert qwen.stats()["num_steps"] == steps
