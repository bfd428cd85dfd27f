"""What is particular to Qwen4. test_families.py has its plain cases, which go beyond the indexer's budget."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.adapters import peft_logprobs, write_adapter
from support.checkpoints import END_OF_TEXT, copy_checkpoint, edit_json, edit_tensors, write_tiny
from support.qwen4_gguf import write_qwen4_gguf
from support.scoring import our_logprobs, random_tokens, their_logprobs

from headrace import LLM, ModelError
from headrace.core.options import EngineOptions
from headrace.loading.model import Model
from headrace.models.registry import build_program, language_fields
from headrace.tools import quality

TOKENS = [*random_tokens(50), END_OF_TEXT, END_OF_TEXT, 7, END_OF_TEXT, *random_tokens(70, seed=1)]
EXACT = {"dtype": "float32", "num_threads": 1}
TABLE = "model.layers.1.ple.ple_embedding"


def scores(model, **options):
    return our_logprobs(LLM(model, **EXACT | options), TOKENS)


def test_ngrams_begin_again_after_an_end_token_even_across_chunks(tiny):
    ours = scores(tiny("qwen4-moe"), max_num_batched_tokens=3)
    np.testing.assert_allclose(ours, their_logprobs(tiny("qwen4-moe"), TOKENS), atol=1e-3, rtol=0)


def test_the_budget_matters_only_beyond_it(tiny):
    limited, dense = scores(tiny("qwen4")), scores(tiny("qwen4"), hf_overrides={"indexer_budget": 128})
    assert limited[:67].tolist() == dense[:67].tolist()
    assert abs(limited - dense)[67:].max() > 0.01


def test_the_table_takes_no_memory(tiny, tmp_path):
    larger = write_tiny(tmp_path, "qwen4-moe", ngram_vocab_size_base=20_000)
    assert LLM(larger).stats()["weight_bytes"] == LLM(tiny("qwen4-moe")).stats()["weight_bytes"]


def test_an_fp8_table_has_one_scale(tiny, tmp_path):
    def narrow(tensors, widen):
        for name in [name for name in tensors if name.startswith(f"{TABLE}.ngram_embedding")]:
            levels = (64 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[name] = levels.float() / 64 if widen else levels
        if not widen:
            tensors[f"{TABLE}.ngram_embedding.weight_scale"] = torch.tensor([1 / 64])

    stored, wide = (copy_checkpoint(tiny("qwen4-moe"), tmp_path / name) for name in "ab")
    edit_tensors(stored, lambda tensors: narrow(tensors, False))
    edit_json(stored / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    edit_tensors(wide, lambda tensors: narrow(tensors, True))
    assert scores(stored).tolist() == scores(wide).tolist()


@pytest.mark.parametrize(
    ("lost", "message"),
    [("ngram_embedding.shard_3.weight", "that its 3 shards have"), ("layer_multipliers", "layer_multipliers is not")],
)
def test_an_incomplete_table_is_refused(tiny, tmp_path, lost, message):
    edit_tensors(copy_checkpoint(tiny("qwen4-moe"), tmp_path), lambda tensors: tensors.pop(f"{TABLE}.{lost}"))
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"indexer_compress_ratio": 3},
        {"indexer_kv_heads": 2},
        {"ple_layer_ids": [0]},
        {"ngram_size": 9},
        {"eos_token_id": None},
        {"is_causal": False},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, changes):
    config = json.loads((tiny("qwen4-moe") / "config.json").read_text())
    with pytest.raises(ModelError, match=next(iter(changes))):
        build_program(language_fields(config | changes, "config.json"))


@pytest.mark.parametrize("model_type", ["qwen4", "qwen4_moe"])
def test_absent_fields_have_the_defaults_of_transformers(model_type):
    whole = transformers.AutoConfig.for_model(model_type).to_dict()
    programs = [build_program(language_fields(config, ""))[0] for config in (whole, {"model_type": model_type})]
    assert programs[0].ops == programs[1].ops


def test_the_text_of_a_multimodal_checkpoint(tiny, tmp_path):
    def nest(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors["model.visual.pos_embed.weight"] = torch.ones(2, 2)

    edit_tensors(copy_checkpoint(tiny("qwen4-moe"), tmp_path), nest)
    text = json.loads((tmp_path / "config.json").read_text())
    outer = {"model_type": "qwen4_exp", "architectures": ["Qwen4ExpForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert scores(tmp_path).tolist() == scores(tiny("qwen4-moe")).tolist()


def test_an_adapter(tiny, tmp_path):
    modules = ["q_proj", "index_qk_proj", "input_mix_weight_up", "block_inject_weight", "key_proj"]
    request, model = write_adapter(tiny("qwen4-moe"), tmp_path, target_modules=modules)
    ours = our_logprobs(LLM(tiny("qwen4-moe"), enable_lora=True, **EXACT), TOKENS, lora_request=request)
    np.testing.assert_allclose(ours, peft_logprobs(model, TOKENS), atol=1e-3)


def test_dummy_weights_need_no_table(tiny):
    assert np.isfinite(scores(tiny("qwen4-moe"), load_format="dummy")).all()


@pytest.mark.parametrize("table_type", ["F32", "Q8_0"])
def test_a_gguf_file(tmp_path, table_type):
    sizes = {"ple_layer_ids": [2], "ple_embed_dim": 192, "split_ngram_parts": 1}
    source = write_tiny(tmp_path / "a", "qwen4-moe", **sizes)
    path = write_qwen4_gguf(source, tmp_path / "model.gguf", table_type)
    np.testing.assert_allclose(scores(path), their_logprobs(source, TOKENS), atol=1e-3, rtol=0)


def test_quality_reads_ngrams_across_its_steps(tiny, monkeypatch):
    monkeypatch.setattr(quality, "STEP_TOKENS", 5)
    model = Model(EngineOptions(model=tiny("qwen4-moe"), **EXACT))
    expected = np.exp(-np.mean(scores(tiny("qwen4-moe"))))
    assert quality.measure(model, model, [TOKENS]).perplexity == pytest.approx(expected, rel=1e-5)
