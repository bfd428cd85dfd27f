"""The first Qwen, the scalings that depend on a prompt's length, and hf_overrides."""

import math

import numpy as np
import pytest
from support.checkpoints import copy_checkpoint, edit_json, write_tiny
from support.direct import direct_logprobs
from support.first_qwen import NEW_SIZES, TWIN, write_first_qwen
from support.scoring import bits, complete, our_logprobs, random_tokens, their_logprobs
from support.servers import HI

from headrace import LLM, SamplingParams

TOKENS = random_tokens(200)
GREEDY = {"max_tokens": 30, "logprobs": 0, "ignore_eos": True}
DUAL = {"dual_chunk_attention_config": {"chunk_size": 50, "local_size": 9, "original_max_position_embeddings": 60}}
OLD_SIZES = {"n_embd": 72, "n_head": 6, "n_layer": 2, "ffn_hidden_size": 200, "n_positions": 900}


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("twin"), "qwen2", **TWIN)


def generated_logprobs(llm, prompt):
    tokens, steps = bits(complete(llm, prompt, **GREEDY))
    return prompt + tokens, [step[token] for token, step in zip(tokens, steps, strict=True)]


@pytest.mark.parametrize("sizes", [NEW_SIZES, OLD_SIZES])
def test_the_first_qwen_within_its_trained_length(twin, tmp_path, sizes):
    ours = our_logprobs(LLM(write_first_qwen(twin, tmp_path, sizes), dtype="float32"), TOKENS[:64])
    np.testing.assert_allclose(ours, their_logprobs(twin, TOKENS[:64]), atol=1e-3)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_its_ntk_factor_is_the_prompt_s_and_log_n_follows_the_position(twin, tmp_path, backend):
    llm = LLM(write_first_qwen(twin, tmp_path), dtype="float32", backend=backend)
    for length, alpha in ((50, 1), (120, 3), (129, 7)):  # each begins as the one before, whose keys it must not reuse
        tokens, ours = generated_logprobs(llm, TOKENS[:length])
        expected = direct_logprobs(
            twin, tokens, base=1e6 * alpha ** (12 / 10), query_scale=lambda i: max(1, math.log(i + 1, 64))
        )
        np.testing.assert_allclose(ours, expected[length - 1 :], atol=1e-3)
    assert llm.generate(TOKENS)[0].num_cached_tokens == 128


def test_its_chat_stops_under_any_template(twin, tmp_path):
    llm = LLM(write_first_qwen(twin, tmp_path), chat_template="{{ messages[0].content }}")
    assert llm.chat(HI, SamplingParams(logit_bias={264: 100}))[0].outputs[0].token_ids == [264]


def test_its_tokenizer_and_chat_format(twin, tmp_path):
    llm = LLM(write_first_qwen(twin, tmp_path))
    assert llm.get_tokenizer().encode("abc ab 12e\u0301<|im_end|><|extra_1|>") == [
        258,
        32,
        257,
        32,
        49,
        50,
        261,
        264,
        266,
    ]
    (result,) = llm.chat(HI, SamplingParams(logit_bias={264: 100}))
    assert result.prompt.startswith("<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\nHi")
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([264], "stop")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_dual_chunk_attention(tiny, backend):
    def distance(i, j):
        return [i % 41, min(i % 41 + 41, 50), min(2 * 41 - 1, 50)][min(2, abs(i // 41 - j // 41))] - j % 41

    llm = LLM(tiny("qwen2"), dtype="float32", hf_overrides=DUAL, backend=backend, max_model_len=5000)
    for length in (45, 170):

        def scale(index, length=length):
            return max(1, 1 + 0.1 * math.log(max(length, index + 1) / 60))

        tokens, ours = generated_logprobs(llm, TOKENS[:length])
        expected = direct_logprobs(tiny("qwen2"), tokens, query_scale=scale, key_scale=scale, distance=distance)
        np.testing.assert_allclose(ours, expected[length - 1 :], atol=1e-3)


@pytest.mark.parametrize(("name", "overrides"), [("qwen2", DUAL), ("qwen3-dynamic", None)])
def test_length_dependent_scalings_keep_their_bits(tiny, name, overrides):
    prompts = [TOKENS[:length] for length in (140, 150, 150, 50, 200)]
    solo = LLM(tiny(name), hf_overrides=overrides, enable_prefix_caching=False, num_threads=1)
    busy = LLM(tiny(name), hf_overrides=overrides, kv_cache_tokens=352, max_num_batched_tokens=23, num_threads=3)
    results = busy.generate(prompts, SamplingParams(temperature=0, **GREEDY))
    assert [bits(result.outputs[0]) for result in results] == [bits(complete(solo, one, **GREEDY)) for one in prompts]
    assert busy.stats()["num_preemptions"] > 0


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen2-window", {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1, "rope_theta": 1e4}),
        ("qwen2-linear", {"rope_scaling": {"type": "linear", "factor": 3}, "rope_theta": 1e4}),
        ("qwen2-linear", '{"rope_parameters": {"rope_type": "linear", "factor": 3, "rope_theta": 10000}}'),
    ],
)
def test_overrides_act_like_an_edited_config(tiny, tmp_path, name, overrides):
    folder = copy_checkpoint(tiny(name), tmp_path)
    (folder / "config.json").write_bytes((tiny("qwen2") / "config.json").read_bytes())
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert (
        our_logprobs(LLM(folder, hf_overrides=overrides), TOKENS).tolist()
        == our_logprobs(LLM(tiny(name)), TOKENS).tolist()
    )


def test_yarn_extends_the_context(tiny):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}}
    assert LLM(tiny("qwen2"), hf_overrides=yarn).stats()["max_model_len"] == 4096


def test_yarn_s_trained_length_may_stand_at_the_top(qwen_copy):
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    edit_json(qwen_copy / "config.json", rope_parameters=yarn, original_max_position_embeddings=64)
    np.testing.assert_allclose(
        our_logprobs(LLM(qwen_copy, dtype="float32"), TOKENS), their_logprobs(qwen_copy, TOKENS), atol=1e-3
    )


def test_an_override_reaches_both_spellings_and_keeps_the_rest(tiny, tmp_path):
    def logprobs(folder, **overrides):
        return our_logprobs(LLM(folder, hf_overrides=overrides), TOKENS).tolist()

    folder = copy_checkpoint(tiny("qwen2-linear"), tmp_path)
    edit_json(
        folder / "config.json", drop=["rope_parameters"], rope_scaling={"type": "linear", "factor": 3}, rope_theta=7
    )
    assert logprobs(folder, rope_parameters={"rope_theta": 1e4}) == logprobs(tiny("qwen2-linear"))
    assert logprobs(tiny("neox"), rotary_emb_base=50) == logprobs(tiny("neox"), rope_theta=50) != logprobs(tiny("neox"))


def test_attn_factor_multiplies_yarn_s_magnitude(tiny):
    def logprobs(**settings):
        return our_logprobs(LLM(tiny("qwen3-yarn"), hf_overrides={"rope_parameters": settings}), TOKENS)

    np.testing.assert_allclose(
        logprobs(attn_factor=1 / (1 + 0.1 * math.log(4))), logprobs(attention_factor=1.0), atol=1e-3
    )
