"""The 8-bit caches."""

import numpy as np
import pytest
import torch
from support.checkpoints import SMOL, edit_json, edit_tensors
from support.scoring import PROSE, our_logprobs, random_tokens

from headrace import LLM, ModelError, OptionError

TOKENS = random_tokens(200)
BOUNDS = {"int8": 0.02, "fp8": 0.08}  # of the drift


def drift(model, kind, tokens=TOKENS):
    exact = our_logprobs(LLM(model, dtype="float32"), tokens)
    return np.sqrt(np.mean((our_logprobs(LLM(model, kv_cache_dtype=kind), tokens) - exact) ** 2))


def add_scales(folder, scales):
    named = {
        f"model.layers.{n}.self_attn.{name}": torch.tensor(value) for n in (0, 1) for name, value in scales.items()
    }
    edit_tensors(folder, lambda tensors: tensors.update(named))


@pytest.mark.parametrize("kind", BOUNDS)
def test_it_is_small_close_and_off_by_default(tiny, kind):
    sizes = [LLM(tiny("qwen3"), kv_cache_dtype=one).stats()["kv_cache_bytes_per_token"] for one in ("auto", kind)]
    assert sizes == [2 * 2 * 3 * 80, 2 * 2 * 3 * 44]
    assert 0.001 < drift(tiny("qwen3"), kind) < BOUNDS[kind]


@pytest.mark.parametrize("kind", BOUNDS)
def test_it_survives_very_large_key_biases(qwen_copy, kind, caplog):
    def enlarge(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"][[5, 11, 17]] = 150

    edit_tensors(qwen_copy, enlarge)
    assert drift(qwen_copy, kind) < BOUNDS[kind]
    assert "stay float32, in 1 of the layers" in caplog.text


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.1), ("fp8", 0.2)])
def test_on_real_weights(real, smol, kind, bound):
    assert drift(real(SMOL), kind, smol.get_tokenizer().encode(PROSE)) < bound


@pytest.mark.parametrize(
    "names",
    [
        ("k_scale", "v_scale"),
        ("attn.k_scale", "attn.v_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("k_proj.output_scale", "v_proj.output_scale", "q_proj.output_scale"),
        ("kv_scale",),
    ],
)
def test_a_checkpoints_scales_are_used_under_any_name(qwen, qwen_copy, names):
    add_scales(qwen_copy, dict.fromkeys(names, 0.02))
    cache = LLM(qwen_copy, kv_cache_dtype="fp8", backend="reference")._engine.client.core.backend.program
    assert str(cache).count(f"scale={np.float32(0.02).item()}") == 4
    assert drift(qwen_copy, "fp8") < BOUNDS["fp8"]
    assert our_logprobs(LLM(qwen_copy), TOKENS).tolist() == our_logprobs(qwen, TOKENS).tolist()


def test_scales_apply_to_the_type_that_they_were_made_for(qwen_copy):
    add_scales(qwen_copy, {"k_scale": 1e-4, "v_scale": 1e-4})  # which clip nearly everything
    assert drift(qwen_copy, "int8") < BOUNDS["int8"] < 0.3 < drift(qwen_copy, "fp8")
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "int", "num_bits": 8}}
    edit_json(qwen_copy / "config.json", quantization_config=scheme)
    assert drift(qwen_copy, "fp8") < BOUNDS["fp8"] < 0.3 < drift(qwen_copy, "int8")


def test_bad_scales_and_types_are_refused(qwen_copy):
    with pytest.raises(OptionError, match=r"kv_cache_dtype.*'fp8_e5m2'"):
        LLM(qwen_copy, kv_cache_dtype="fp8_e5m2")
    add_scales(qwen_copy, {"k_scale": torch.nan})
    with pytest.raises(ModelError, match=r"k_scale.*not a finite scale"):
        LLM(qwen_copy)
