"""What is particular to Granite, Gemma, gpt-oss, Mistral, Phi-3 and SmolLM3. test_families.py has their plain cases."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from support.adapters import peft_logprobs, write_adapter
from support.checkpoints import COMMON, CONFIGS, copy_checkpoint, edit_json, edit_tensors, randomize, write_tiny
from support.gguf_files import Type, write_gguf
from support.scoring import PROSE, complete, our_logprobs, random_tokens, their_logprobs

from headrace import LLM, ModelError, OptionError
from headrace.models.registry import build_program, language_fields

GRANITE = "ibm-granite/granite-4.0-350m"
TOKENS = random_tokens(150)
EXACT = {"dtype": "float32", "num_threads": 1}
BLOCKS = {"hidden_size": 96, "intermediate_size": 64}  # whole blocks of 32
_DENSE_GRANITE4 = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}


def assert_close(model, theirs, tokens=TOKENS):
    ours = our_logprobs(LLM(model, **EXACT), tokens)
    np.testing.assert_allclose(ours, their_logprobs(theirs, tokens), atol=1e-3, rtol=0)


def test_real_granite(real):
    llm = LLM(real(GRANITE), **EXACT)
    tokens = llm.get_tokenizer().encode(PROSE)
    expected = their_logprobs(real(GRANITE), tokens)
    np.testing.assert_allclose(our_logprobs(llm, tokens), expected, atol=1e-3, rtol=0)
    np.testing.assert_allclose(our_logprobs(LLM(real(GRANITE)), tokens), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", {"sliding_window": None}),
        ("ministral3", {}),
        ("mixtral", {}),
        ("phi3", {}),
        ("smollm3", {}),
        ("granite", {}),
        ("granite-moe", {}),
        ("granite-hybrid", {}),
        ("granite-hybrid", _DENSE_GRANITE4),
        ("gemma2", {"query_pre_attn_scalar": 32}),
        ("gemma3", {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None}),
        ("gemma4", {}),
        ("gemma4-moe", {}),
        ("gpt-oss", {"swiglu_limit": 7.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gguf_files(tmp_path, name, settings):
    """The settings are those that a file has no key for."""
    source = write_tiny(tmp_path / "a", name, **BLOCKS | settings)
    assert_close(*write_gguf(source, tmp_path / "b", lambda name: Type.Q8_0))


def test_granite_with_a_gate_and_an_up_projection_of_two_types(tmp_path):
    source = write_tiny(tmp_path / "a", "granite-hybrid", **BLOCKS)
    assert_close(*write_gguf(source, tmp_path / "b", lambda name: Type.Q4_0 if "gate" in name else Type.Q8_0))


def test_mixtral_with_a_gguf_tensor_for_each_expert(tiny, tmp_path, monkeypatch):
    """As its first files have."""
    add_tensor = gguf.GGUFWriter.add_tensor

    def add_apart(writer, name, values, **options):
        parts = {name.replace("_exps", f".{index}"): part for index, part in enumerate(values) if "_exps" in name}
        for part_name, part in (parts or {name: values}).items():
            add_tensor(writer, part_name, part, **options)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_apart)
    path, decoded = write_gguf(tiny("mixtral"), tmp_path / "a")
    assert b"blk.1.ffn_gate.4.weight" in path.read_bytes()
    assert_close(path, decoded)


@pytest.mark.parametrize("name", ["granite", "gemma2"])
def test_prompt_embeds_are_multiplied_only_where_transformers_does_it(tiny, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name))
    with torch.no_grad():
        rows = model.get_input_embeddings()(torch.tensor(TOKENS))
        expected = model(inputs_embeds=rows[None]).logits[0, -1].log_softmax(-1).max().item()
    output = complete(LLM(tiny(name), **EXACT), {"prompt_embeds": rows}, max_tokens=1, logprobs=0)
    assert output.cumulative_logprob == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A checkpoint as OpenAI stores it, and a float32 one of the values that transformers decodes from it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    decoded, stored = write_tiny(tmp_path_factory.mktemp("decoded"), "gpt-oss", **BLOCKS), {}
    generator = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors[name].shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            stored.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()

    edit_tensors(decoded, quantize)
    folder = copy_checkpoint(decoded, tmp_path_factory.mktemp("mxfp4"))
    edit_tensors(folder, lambda t: [*(t.pop(name.rpartition("_")[0], None) for name in stored), t.update(stored)])
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, decoded


def test_mxfp4_has_its_values_at_its_stored_size(mxfp4):
    assert_close(*mxfp4)
    num_values = 2 * 5 * 3 * 96 * 64
    packed, floats = (LLM(folder).stats()["weight_bytes"] for folder in mxfp4)
    assert packed - (floats - 4 * num_values) <= 1.06 * num_values * 17 / 32


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t, name: t.pop(name), "scales' is missing"),
        (lambda t, name: t.update({name: t[name][:, 1:].contiguous()}), "16 bytes for each"),
        (lambda t, name: t[name][3].fill_(255), "not finite"),
    ],
)
def test_damaged_mxfp4_is_refused(mxfp4, tmp_path, edit, message):
    edit_tensors(copy_checkpoint(mxfp4[0], tmp_path), lambda t: edit(t, "model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi3", {}),
        ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
        ("granite-hybrid", {"target_modules": ["in_proj", "q_proj", "input_linear", "output_linear"]}),
        ("gemma3", {"target_modules": ["embed_tokens", "lm_head", "k_proj", "up_proj"]}),
        ("gemma3", {"virtual_tokens": 5}),
        ("gemma4", {}),
        ("gpt-oss", {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_adapters(tiny, tmp_path, name, settings):
    request, model = write_adapter(tiny(name), tmp_path, **settings)
    llm = LLM(tiny(name), enable_lora=True, **EXACT)
    ours = our_logprobs(llm, TOKENS, lora_request=request)
    np.testing.assert_allclose(ours, peft_logprobs(model, TOKENS), atol=1e-3)
    assert abs(ours - our_logprobs(llm, TOKENS)).mean() > 0.02


@pytest.mark.parametrize("name", ["mixtral", "granite-moe", "gpt-oss", "gemma4-moe"])
def test_experts_in_memory(tiny, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name))
    assert_close(model, model)


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(("wrapper", "name"), [("gemma3", "gemma3"), ("gemma4", "gemma4"), ("mistral3", "ministral3")])
def test_the_text_of_multimodal_checkpoints(tmp_path, wrapper, name):
    model_type, settings = CONFIGS[name]
    changes = {"model_type": model_type, "final_logit_softcapping": None, "pad_token_id": 0}
    text = json.loads(json.dumps(COMMON | settings | changes))
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(_VISION))
    randomize(model := transformers.AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(tmp_path)
    assert_close(tmp_path, model, [token for token in TOKENS if token != 10])  # Mistral's token for an image


_OLDER_CONFIGS = {
    "gemma3": {
        "rope_theta": 1e5,
        "rope_local_base_freq": 3e3,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    },
    "gemma4-moe": {"global_head_dim": 64, "num_global_key_value_heads": 1},
    "granite-hybrid": {"layer_types": ["mamba", "attention", "mamba"], "time_step_limit": [0, float("inf")]},
    "phi3": {
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "su", "short_factor": [1, 1.2, 1.5, 2], "long_factor": [1.1, 2, 4, 8]},
    },
    "ministral": {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]},
    "smollm3": {},
    "gpt-oss": {},
}


@pytest.mark.parametrize("name", _OLDER_CONFIGS)
def test_older_configs_mean_the_same(tiny, tmp_path, name):
    changes = _OLDER_CONFIGS[name]
    newer = {"rope_parameters", "layer_types", "per_layer_config", "no_rope_layers", "tie_word_embeddings"}
    edit_json(copy_checkpoint(tiny(name), tmp_path) / "config.json", drop=newer - changes.keys(), **changes)
    assert our_logprobs(LLM(tmp_path), TOKENS).tolist() == our_logprobs(LLM(tiny(name)), TOKENS).tolist()


@pytest.mark.parametrize(
    "model_type",
    "mistral ministral ministral3 mixtral phi3 smollm3 granite granitemoe granitemoeshared granitemoehybrid gemma2 "  # noqa: SIM905
    "gemma3_text gemma4_text gemma4_unified_text gpt_oss".split(),
)
def test_absent_fields_have_the_defaults_of_transformers(model_type):
    spelled_out = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    bare, full = (build_program(language_fields(one, "it")) for one in ({"model_type": model_type}, spelled_out))
    assert bare == full


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite-hybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("granite-hybrid", {"mamba_d_head": 7}, "mamba_d_head"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 5}}}, "sliding_window"),
        ("phi3", {"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "long_factor"),
        ("smollm3", {"no_rope_layers": [3]}, "no_rope_layers"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, name, changes, message):
    with pytest.raises(ModelError, match=message):
        build_program(language_fields(json.loads((tiny(name) / "config.json").read_text()) | changes, "it"))


def test_long_rope_goes_by_the_length_that_a_request_can_reach(tiny):
    llm, model = LLM(tiny("phi3"), **EXACT), transformers.AutoModelForCausalLM.from_pretrained(tiny("phi3"))
    for num_tokens in (9, 20):  # the first reads 128 tokens, which is the trained length
        output = complete(llm, TOKENS[:120], max_tokens=num_tokens, logprobs=0, ignore_eos=True)
        with torch.no_grad():
            logits = model(torch.tensor([TOKENS[:120] + output.token_ids[:-1]])).logits[0, 119:]
        ours = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        np.testing.assert_allclose(ours, logits.log_softmax(-1).max(-1).values, atol=1e-3)


def test_windows_and_shared_caches_save_memory(tiny):
    llm = LLM(tiny("gemma4"))  # of four layers, one keeps a window and one keeps every key
    assert llm.stats()["kv_cache_bytes_per_token"] == 2 * 2 * 2 * (32 + 64)


def test_gemma_with_residuals_beyond_float16(tiny, tmp_path):
    name = "model.layers.0.post_feedforward_layernorm.weight"
    edit_tensors(copy_checkpoint(tiny("gemma3"), tmp_path), lambda tensors: tensors[name][:2].fill_(3e5))
    expected = their_logprobs(tmp_path, TOKENS)
    for options in ({}, {"quantization": "int8"}, {"backend": "torch", "dtype": "float16"}):
        assert np.median(abs(our_logprobs(LLM(tmp_path, **options), TOKENS) - expected)) < 0.05


def test_embedding_gemma_within_half_its_window(tmp_path):
    write_tiny(tmp_path, "gemma3", use_bidirectional_attention=True, sliding_window=64)
    llm, tokens = LLM(tmp_path, runner="pooling", pooler_config={"pooling_type": "MEAN"}, **EXACT), TOKENS[:33]
    with torch.no_grad():
        mean = transformers.AutoModel.from_pretrained(tmp_path)(torch.tensor([tokens])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(llm.embed([tokens], use_tqdm=False)[0].outputs.embedding, mean / mean.norm(), atol=1e-4)
    with pytest.raises(OptionError, match="33 tokens"):
        LLM(tmp_path, max_model_len=34)
