"""Each mistake gets one error that names it."""

import json
import math

import pytest
import torch
from support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors
from support.scoring import complete

from headrace import LLM, ModelError, OptionError, RequestError, SamplingParams
from headrace.core import resources

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba.*Qwen2ForCausalLM"),
        ({"architectures": ["Qwen2ForQuestionAnswering"]}, "Qwen2ForQuestionAnswering"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type.*spiral"),
        ({"rope_scaling": {"type": "spiral"}}, "rope_type.*spiral"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes.*quantization='int4'"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"model_type": "qwen9", "architectures": ["Qwen9ForCausalLM"]}, "qwen9.*qwen3_5.*qwen3_moe"),
        ({"layer_types": ["full_attention", "indexed_attention"]}, "layer_types.*indexed"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"num_key_value_heads": 4}, "num_key_value_heads.*divisor"),
        ({"hidden_size": "72"}, "hidden_size.*'72'"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"intermediate_size": 101}, r"gate_proj.*\[100, 72\].*ffn 101"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lacks.*layers.2"),
        ({"num_hidden_layers": 1}, "layers.1.*no place"),
        ({"tie_word_embeddings": False}, "lacks.*lm_head"),
    ],
)
def test_configs(qwen_copy, changes, message):
    edit_json(qwen_copy / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LLM(qwen_copy)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "JSON|truncated|damaged"),
        (lambda data: data[:5], "JSON|truncated|damaged"),
        (lambda data: b"", "JSON|truncated|damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ],
)
def test_damaged_files(qwen_copy, filename, damage, message):
    (qwen_copy / filename).write_bytes(damage((qwen_copy / filename).read_bytes()))
    with pytest.raises(ModelError, match=f"{filename}.*({message})"):
        LLM(qwen_copy)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors"])
def test_missing_files(qwen_copy, filename):
    (qwen_copy / filename).unlink()
    with pytest.raises(ModelError, match=f"has no {filename}"):
        LLM(qwen_copy)


def test_a_missing_shard(qwen_copy):
    (qwen_copy / "model.safetensors").rename(qwen_copy / "part-1.safetensors")
    (qwen_copy / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}})
    )
    with pytest.raises(ModelError, match="no part-2"):
        LLM(qwen_copy)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda tensor: tensor.to(torch.int8), {}, "int8"),
        (lambda tensor: tensor.T.contiguous(), {}, r"shape \[72, 100\]"),
        (lambda tensor: tensor * 1e6, {"dtype": "float16"}, "float16's range"),
        (lambda tensor: tensor.index_fill(1, torch.tensor(9), math.nan), {"quantization": "int4"}, "not finite"),
        (lambda tensor: tensor * 1e9, {"quantization": "int8"}, "too large"),
    ],
)
def test_tensors(qwen_copy, change, options, message):
    edit_tensors(qwen_copy, lambda tensors: tensors.update({UP: change(tensors[UP])}))
    with pytest.raises(ModelError, match=f"{UP}.*{message}"):
        LLM(qwen_copy, **options)


def test_paths(qwen_copy):
    for path, message in ((qwen_copy / "absent", "no folder"), (qwen_copy / "config.json", "is a file")):
        with pytest.raises(ModelError, match=message):
            LLM(path)


def test_a_model_too_large_for_memory(qwen_copy, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 2 * 10**9)
    edit_json(qwen_copy / "config.json", vocab_size=16_000_000)
    with pytest.raises(ModelError, match=r"needs 4.7 GB.*2.0 GB.*int4"):
        LLM(qwen_copy, load_format="dummy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "awq"}, "'awq'.*'int8' or 'int4'"),
        ({"dtype": "float8"}, "dtype.*float8"),
        ({"skip_tokenizer_init": True}, "skip_tokenizer_init=True"),
        ({"hf_overrides": {"use_sliding_window": True}}, "sliding_window too"),
        ({"hf_overrides": "{"}, "hf_overrides"),
        ({"num_threads": 0}, "num_threads.*0"),
        ({"max_num_seqs": 1.5}, "max_num_seqs.*1.5"),
        ({"max_model_len": 1025}, "1025.*1024"),
        ({"kv_cache_tokens": 1 << 28}, "kv_cache_tokens.*Lower"),
        ({"max_model_length": 5}, "Did you mean 'max_model_len'"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
        ({"chat_template": "{% if %}"}, "not valid Jinja"),
    ],
)
def test_options(tiny, options, message, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 10**9)
    with pytest.raises(OptionError, match=message):
        LLM(tiny("qwen2"), **options)


def test_vllm_s_other_options_are_accepted_with_a_notice(tiny, caplog):
    LLM(
        tiny("qwen2"),
        trust_remote_code=True,
        gpu_memory_utilization=0.9,
        tensor_parallel_size=1,
        dtype=torch.half,
        enable_lora=False,
        device="cpu",
        max_model_len=-1,
        task="generate",
    )
    assert "Ignoring gpu_memory_utilization" in caplog.text


def test_an_unknown_instruction_set(tiny, monkeypatch):
    monkeypatch.setenv("HEADRACE_ISA", "mmx")
    with pytest.raises(OptionError, match=r"HEADRACE_ISA.*portable.*mmx"):
        LLM(tiny("qwen2"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, math.nan, math.inf, "1", 10**400)],
        *[("top_p", value) for value in (0, 1.1)],
        ("top_k", -2),
        ("min_p", 2),
        ("n", 0),
        ("n", True),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("seed", 1 << 64),
        ("stop", [""]),
        ("stop", 5),
        ("logprobs", -2),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {VOCAB_SIZE: 1}),
        ("stop_token_ids", [VOCAB_SIZE]),
    ],
)
def test_sampling_values(qwen, name, value):
    with pytest.raises(RequestError, match=name):
        complete(qwen, "a", **{name: value})
    changed = SamplingParams()
    setattr(changed, name, value)
    with pytest.raises(RequestError, match=name):
        qwen.generate("a", changed)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [1, VOCAB_SIZE]}, f"0 to {VOCAB_SIZE - 1}.*{VOCAB_SIZE}"),
        ({"prompt_token_ids": [-1]}, "-1"),
        ({"prompt_token_ids": [1.0]}, "1.0"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "This model takes only text"),
        (None, "None"),
        ("a\ud800", "surrogate"),
        ("a" * 1025, "1025 tokens.*maximum context length is 1024"),
    ],
)
def test_prompts(qwen, prompt, message):
    steps = qwen.stats()["num_steps"]
    with pytest.raises(RequestError, match=message):
        qwen.generate(["fine", prompt])
    assert qwen.stats()["num_steps"] == steps
    assert complete(qwen, "fine").finished()


def test_a_prompt_longer_than_the_cache(tiny):
    with pytest.raises(RequestError, match=r"65 tokens.*64 tokens.*kv_cache_tokens"):
        LLM(tiny("qwen2"), kv_cache_tokens=64).generate("a" * 65)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("Hi", "list"),
        ([{"content": "Hi"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}], "image_url"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "has a name"),
    ],
)
def test_messages(qwen, messages, message):
    with pytest.raises(RequestError, match=message):
        qwen.chat(messages)


def test_chat_without_a_template_and_text_without_a_tokenizer(tiny, qwen_copy):
    with pytest.raises(RequestError, match="no chat template"):
        LLM(tiny("neox")).chat([{"role": "user", "content": "Hi"}])
    (qwen_copy / "tokenizer.json").unlink()
    with pytest.raises(RequestError, match="no tokenizer"):
        LLM(qwen_copy).generate("Hi")
    assert LLM(qwen_copy, tokenizer=tiny("qwen2")).generate("Hi")[0].prompt_token_ids == [72, 105]
