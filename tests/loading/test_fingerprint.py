"""The fingerprint changes with whatever changes a logprob, and with nothing in the code but the numerics revision."""

import json

import numpy as np
import pytest
from support import engines, pinned, seeded

from headrace.loading import prepare

CONFIG = pinned.QWEN2


def fingerprint(path, **options):
    with pinned.load(path, **options) as llm:
        return llm.stats()["fingerprint"]


def write(folder, fields=None, tensors=None):
    return seeded.write_checkpoint(folder, CONFIG | (fields or {}), seeded.tensors_of(CONFIG) | (tensors or {}))


def test_these_stay_as_they_are_while_the_numerics_do(tmp_path, monkeypatch):
    """Any other value would orphan the journals that users have."""
    monkeypatch.setattr(prepare, "_NUMERICS_REVISION", 2)
    hybrid = seeded.write_checkpoint(tmp_path / "hybrid", pinned.QWEN3_NEXT, seeded.tensors_of(pinned.QWEN3_NEXT))
    assert [
        fingerprint(write(tmp_path / "window", pinned.WINDOW)),
        fingerprint(hybrid, quantization="int4", kv_cache_dtype="int8"),
        fingerprint(seeded.write_gguf(tmp_path, pinned.LLAMA | seeded.WIDE, "Q4_K")),
    ] == ["1e955ec2f4fa", "94d8b6ea5939", "e3dd62ec24cd"]


def test_whatever_changes_a_logprob_changes_it(tmp_path, monkeypatch):
    plain = write(tmp_path / "plain")
    scaled = write(tmp_path / "scaled", tensors={"model.layers.1.self_attn.k_scale": np.float32([0.02])})
    norm = seeded.tensor("another.weight", (CONFIG["hidden_size"],))
    all_of_them = [
        fingerprint(plain),
        fingerprint(write(tmp_path / "config", {"rms_norm_eps": 1e-5})),
        fingerprint(write(tmp_path / "weight", tensors={"model.norm.weight": norm})),
        fingerprint(plain, hf_overrides={"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        fingerprint(plain, runner="pooling"),
        fingerprint(plain, logprobs_mode="raw_logits"),
        fingerprint(plain, backend="reference"),
        *(fingerprint(plain, dtype=dtype) for dtype in ("float32", "float16", "bfloat16")),
        *(fingerprint(plain, quantization=kind) for kind in ("int8", "int4")),
        *(fingerprint(plain, quantization="int8", kv_cache_dtype="float32", dtype=one) for one in ("auto", "float32")),
        *(fingerprint(plain, kv_cache_dtype=dtype) for dtype in ("float32", "int8", "fp8")),
        fingerprint(scaled, kv_cache_dtype="fp8"),
    ]
    monkeypatch.setattr(prepare, "_NUMERICS_REVISION", prepare._NUMERICS_REVISION + 1)
    all_of_them.append(fingerprint(plain))
    assert len(set(all_of_them)) == len(all_of_them)


@pytest.mark.parametrize(
    "options", [{"max_num_seqs": 3}, {"max_model_len": 99}, {"enable_lora": True}, {"kv_cache_dtype": "float16"}]
)
def test_a_copy_with_options_that_change_no_bit_has_the_same(tmp_path, options):
    copy = write(tmp_path / "copy", {"transformers_version": "4.0", "_name_or_path": "elsewhere"})
    assert fingerprint(copy, **options) == fingerprint(write(tmp_path / "original"))


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_one_byte_in_the_middle_of_a_weight_changes_it(tmp_path, kind):
    if kind == "gguf":
        model = path = seeded.write_gguf(tmp_path, pinned.LLAMA | seeded.WIDE, "Q4_K")
    else:
        model, path = write(tmp_path / "model"), tmp_path / "model/model.safetensors"
    first, data = fingerprint(model), bytearray(path.read_bytes())
    data[len(data) // 4 * 2] ^= 1
    path.write_bytes(data)
    assert fingerprint(model) != first


def test_so_does_one_value_of_a_model_in_memory(tiny):
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(tiny("qwen2"))
    first, again = fingerprint(module), fingerprint(module)
    module.model.layers[1].mlp.up_proj.weight.data[20, 20] += 1
    assert first == again != fingerprint(module)


def test_the_tokenizer_and_the_end_tokens_change_it(tmp_path):
    plain, ending, other = (write(tmp_path / name) for name in ("plain", "ending", "other"))
    for folder in (plain, ending, other):
        seeded.write_tokenizer(folder)
    assert fingerprint(plain, tokenizer=str(other)) == fingerprint(plain)
    (ending / "generation_config.json").write_text('{"eos_token_id": [7]}')
    settings = json.loads((other / "tokenizer.json").read_text())
    (other / "tokenizer.json").write_text(json.dumps(settings | {"normalizer": {"type": "Lowercase"}}))
    all_of_them = [
        *map(fingerprint, (plain, ending)),
        fingerprint(plain, tokenizer=str(other)),
        fingerprint(plain, override_generation_config={"eos_token_id": 8}),
    ]
    assert len(set(all_of_them)) == len(all_of_them)


def test_an_engine_that_takes_only_token_ids_loads_beside_a_damaged_tokenizer(tmp_path):
    """As that of `headrace bench` does."""
    expected = fingerprint(write(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{")
    assert engines.open_engine(str(tmp_path), kv_cache_tokens=64).stats()["fingerprint"] != expected
