"""Every family against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support.checkpoints import CONFIGS, PYTHIA, SMOL, copy_checkpoint, edit_json, edit_tensors, write_tiny
from support.scoring import PROSE, complete, our_logprobs, random_tokens, their_logprobs

from headrace import LLM
from headrace.models.registry import build_program, language_fields

TOKENS = random_tokens(300)


def assert_matches_transformers(folder, tolerance=1e-3, **options):
    ours = our_logprobs(LLM(folder, **{"dtype": "float32"} | options), TOKENS)
    np.testing.assert_allclose(ours, their_logprobs(folder, TOKENS), atol=tolerance, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference", "torch"])
@pytest.mark.parametrize("name", CONFIGS)
def test_tiny_checkpoints(tiny, name, backend):
    assert_matches_transformers(tiny(name), backend=backend)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [(SMOL, "float32", 0.001), (SMOL, "auto", 0.05), (PYTHIA, "float32", 0.02), (PYTHIA, "auto", 0.05)],
)
def test_real_checkpoints(real, name, dtype, tolerance):
    llm = LLM(real(name), dtype=dtype)
    tokens = llm.get_tokenizer().encode(PROSE * 3)
    np.testing.assert_allclose(our_logprobs(llm, tokens), their_logprobs(real(name), tokens), atol=tolerance, rtol=0)


def test_quantised_real_weights_drift_less_than_plain_rounding(real, smol, tmp_path):
    def round_plainly(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            groups = tensors[name].float().reshape(-1, 32)
            scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8  # as GGUF's Q4_0 does
            tensors[name] = ((groups / scales).nan_to_num().round().clamp(-8, 7) * scales).reshape(tensors[name].shape)

    tokens = smol.get_tokenizer().encode((Path(__file__).parents[2] / "LICENSE").read_text())[:1024]
    exact = our_logprobs(smol, tokens)

    def drift(folder, quantization=None):
        return np.sqrt(np.mean((our_logprobs(LLM(folder, quantization=quantization), tokens) - exact) ** 2))

    edit_tensors(copy_checkpoint(real(SMOL), tmp_path), round_plainly)
    assert 0 < drift(real(SMOL), "int8") < 0.1 < drift(real(SMOL), "int4") < 0.85 * drift(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_narrow_checkpoints(tmp_path, dtype):
    write_tiny(tmp_path, "neox", dtype=dtype, shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtype_narrows_the_stored_weights(tiny, dtype):
    wide, narrow = LLM(tiny("qwen3")), LLM(tiny("qwen3"), dtype=dtype)
    assert narrow.stats()["weight_bytes"] < 0.55 * wide.stats()["weight_bytes"]
    np.testing.assert_allclose(our_logprobs(narrow, TOKENS), our_logprobs(wide, TOKENS), atol=0.1)


@pytest.mark.parametrize("name", ["qwen2", "llama", "neox-serial"])
def test_a_version_4_config_means_the_same(tiny, tmp_path, name):
    folder = copy_checkpoint(tiny(name), tmp_path)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    if name.startswith("neox"):
        old = {"rotary_emb_base": theta, "rotary_pct": rope["partial_rotary_factor"]}
    else:
        old = {
            "rope_theta": theta,
            "rope_scaling": {"type": rope.pop("rope_type"), **rope} if name == "llama" else None,
        }
    edit_json(folder / "config.json", drop=["rope_parameters", "layer_types", "dtype"], torch_dtype="float32", **old)
    assert our_logprobs(LLM(folder), TOKENS).tolist() == our_logprobs(LLM(tiny(name)), TOKENS).tolist()


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_may_be_stored_too(tiny, qwen_copy, factor):
    edit_tensors(qwen_copy, lambda t: t.update({"lm_head.weight": factor * t["model.embed_tokens.weight"]}))
    assert_matches_transformers(qwen_copy)
    shared = LLM(qwen_copy).stats()["weight_bytes"] == LLM(tiny("qwen2")).stats()["weight_bytes"]
    assert shared == (factor == 1)


def test_neox_buffers_are_skipped(tiny, tmp_path):
    buffers = ("attention.bias", "attention.masked_bias", "attention.rotary_emb.inv_freq")
    extra = {f"gpt_neox.layers.0.{name}": torch.ones(3, dtype=torch.bool) for name in buffers}
    edit_tensors(copy_checkpoint(tiny("neox"), tmp_path), lambda tensors: tensors.update(extra))
    assert our_logprobs(LLM(tmp_path), TOKENS).tolist() == our_logprobs(LLM(tiny("neox")), TOKENS).tolist()


def test_large_key_biases_get_a_float32_cache(qwen_copy):
    edit_tensors(qwen_copy, lambda tensors: tensors["model.layers.0.self_attn.k_proj.bias"][4:6].fill_(150))
    assert LLM(qwen_copy).stats()["kv_cache_bytes_per_token"] == 2 * 24 * (4 + 2)
    assert_matches_transformers(qwen_copy, tolerance=0.01, dtype="auto")


def test_scores_beyond_float16_stay_finite(tmp_path):
    write_tiny(tmp_path, "qwen2", dtype=torch.float16, hidden_size=128, num_attention_heads=2)
    edit_tensors(
        tmp_path, lambda t: [t[name].fill_(100) for name in t if name.endswith(("q_proj.bias", "k_proj.bias"))]
    )
    assert np.isfinite(our_logprobs(LLM(tmp_path, dtype="float16", kv_cache_dtype="float16"), TOKENS)).all()


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny("qwen3") / "config.json").read_bytes())
    runs = [complete(LLM(tmp_path, load_format="dummy"), [1, 2, 3], logprobs=0, ignore_eos=True) for _ in range(2)]
    assert runs[0] == runs[1]
    assert len(runs[0].token_ids) == 16
    assert runs[0].text == ""


@pytest.mark.parametrize(
    ("name", "num_parameters"),
    [("Qwen2.5-0.5B", 494_032_768), ("Qwen3-0.6B", 596_049_920), ("Llama-3.1-8B", 8_030_261_248)],
)
def test_published_configs_have_their_published_sizes(published, name, num_parameters):
    program, _ = build_program(
        language_fields(json.loads((published / "configs" / name / "config.json").read_text()), name)
    )
    tied = {head for _, head in program.ties}
    assert sum(np.prod(weight.shape) for weight in program.weights if weight.name not in tied) == num_parameters


def test_the_reference_back_end_shows_every_named_value(tiny):
    llm, seen = LLM(tiny("qwen2"), backend="reference"), {}
    engine = llm._engine.client.core
    engine.backend.tap, listing = seen.__setitem__, str(engine.backend.program)
    complete(llm, [1, 2, 3], max_tokens=1)
    assert seen["model.layers.1.self_attn:attention"].shape == (3, 72)
    assert seen["model.layers.1.mlp:mul"].shape == (1, 100)
    assert [line.split()[0] for line in listing.splitlines()[:-1]] == list(seen)
