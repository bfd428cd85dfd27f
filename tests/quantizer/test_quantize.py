"""`headrace quantize`."""

import functools
import json
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import copy_checkpoint, edit_tensors, write_tiny
from support.commands import command_line
from support.encoders import write_encoder, write_modules
from support.quantized import MOE_SIZES, SIZES
from support.scoring import PROSE, loaded_weights, our_logprobs, their_logprobs

from headrace import LLM, HeadraceError
from headrace.quantizer import run, shards
from headrace.quantizer.calibration import sample_sequences
from headrace.quantizer.methods import Quantizer
from headrace.quantizer.options import QuantizeOptions
from headrace.quantizer.run import quantize

TOKENS = list(PROSE.encode())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"neox": {"intermediate_size": 160}, "qwen2-moe": MOE_SIZES | {"shared_expert_intermediate_size": 32}}
    sizes |= {"qwen3-moe": MOE_SIZES, "qwen3.5": SIZES | {"linear_key_head_dim": 16}}
    return functools.cache(lambda name: write_tiny(tmp_path_factory.mktemp(name), name, **sizes.get(name, SIZES)))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text("\n".join([PROSE] * 6))
    return path


@pytest.fixture
def make(tmp_path, text):
    def run(model, name="out", **settings):
        settings = {"calibration": str(text), "calibration_tokens": 2000} | settings
        quantize(str(model), str(tmp_path / name), QuantizeOptions(**settings))
        return tmp_path / name

    return run


def drift(model, original):
    ours, exact = (our_logprobs(LLM(one, dtype="float32"), TOKENS) for one in (model, original))
    return np.sqrt(np.mean((ours - exact) ** 2))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("qwen2", {"method": method}) for method in ("rtn", "gptq", "awq", "fp8")),
        ("qwen2", {"method": "gptq", "bits": 8, "group_size": -1}),
        ("qwen2", {"method": "gptq", "symmetric": True, "group_size": 16}),
        ("qwen2", {"method": "rtn", "group_size": 96}),  # which does not divide the MLP's width
        *((name, {"method": method}) for name in ("llama-biased", "neox", "qwen3.5") for method in ("gptq", "awq")),
        *((name, {"method": "gptq"}) for name in ("qwen2-moe", "qwen3-moe")),
        ("qwen3-moe", {"method": "rtn", "group_size": 96}),
        ("qwen3-moe", {"method": "fp8"}),
        *((name, {"method": "rtn"}) for name in ("mixtral", "phi3", "gemma3")),
    ],
    ids=str,
)
def test_transformers_loads_it_and_agrees(source, make, name, settings):
    out = make(source(name), **settings)
    np.testing.assert_allclose(our_logprobs(LLM(out, dtype="float32"), TOKENS), their_logprobs(out, TOKENS), atol=0.001)
    assert LLM(out).stats()["weight_bytes"] < 0.6 * LLM(source(name)).stats()["weight_bytes"]


@pytest.mark.parametrize("name", ["llama-biased", "neox", "qwen2-moe", "qwen3.5"])
@pytest.mark.parametrize("method", ["gptq", "awq", "smoothquant"])
def test_rescaling_and_correcting_keep_the_model(source, make, name, method):
    """At 8 bits the rounding is small enough to show any other change."""
    original = source(name)
    plain = drift(make(original, "rtn", method="rtn", bits=8, group_size=-1), original)
    assert drift(make(original, method=method, bits=8, group_size=-1), original) < 1.5 * plain


@pytest.mark.parametrize("name", ["llama-biased", "qwen2-moe", "qwen3.5"])
def test_balancing_keeps_the_model(source, tmp_path, name):
    balanced = copy_checkpoint(source(name), tmp_path / "balanced")
    before, after = loaded_weights(source(name)), loaded_weights(source(name), quantization="int4")
    assert not np.array_equal(*(weights["model.layers.1.mlp.up_proj.weight"][1] for weights in (before, after)))

    def overwrite(tensors):
        for stored in [stored for stored in tensors if ".experts." in stored]:
            del tensors[stored]
        tensors.update({stored: torch.tensor(values) for stored, (_, values) in after.items()})

    edit_tensors(balanced, overwrite)
    assert drift(balanced, source(name)) < 1e-4


@pytest.mark.parametrize("name", ["gpt-oss", "granite-hybrid", "gemma4-moe", "qwen4-moe"])
def test_experts_of_other_kinds(source, make, monkeypatch, caplog, name):
    """The sample must reach the last matrix as it does in transformers, whatever the experts add on the way."""
    original, expected, seen = source(name), [], {}
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    last = [module for module, _ in model.named_modules() if module.endswith("q_proj")][-1]
    model.get_submodule(last).register_forward_pre_hook(lambda _, inputs: expected.append(inputs[0][0].numpy()))
    their_logprobs(model, TOKENS[:60])

    def visit(self, values, inputs, usual=Quantizer._visit):
        seen.update({matrix.weight.name: inputs.copy() for matrix in values})
        usual(self, values, inputs)

    monkeypatch.setattr(Quantizer, "_visit", visit)
    monkeypatch.setattr(run, "_sample", lambda *_: [TOKENS[:60]])
    out = make(original, method="awq", bits=8)
    assert name == "qwen4-moe" or "leaves the experts random" in caplog.text
    np.testing.assert_allclose(seen[f"{last}.weight"], expected[0], atol=0.02)
    ours, exact = (our_logprobs(LLM(one, dtype="float32"), TOKENS) for one in (out, original))
    assert 0 < np.median(abs(ours - exact)) < 0.1  # a median, since a router's near tie may fall either way


def test_an_encoder_keeps_its_tables_and_its_sentence_layers(make, tmp_path):
    dense = "Dense", {"in_features": 96, "out_features": 8, "bias": False}, {"linear.weight": torch.eye(8, 96)}
    pooling = "Pooling", {"pooling_mode_mean_tokens": True}
    original = write_modules(write_encoder(tmp_path / "bert", "bert"), ("Transformer", {}), pooling, dense)
    out = make(original, method="gptq", bits=8, calibration_tokens=300)
    ours, exact = (LLM(one, dtype="float32").embed("a wheel")[0].outputs.embedding for one in (out, original))
    assert exact != ours == pytest.approx(exact, abs=0.02)
    packed = [name for name in load_file(out / "model.safetensors") if name.endswith("weight_packed")]
    assert (len(packed), all(name.startswith("encoder.layer.") for name in packed)) == (12, True)


def test_smoothquant_tames_outlying_activations(source, make, tmp_path):
    def add_outliers(tensors):
        for layer in ("model.layers.0", "model.layers.1"):
            tensors[f"{layer}.post_attention_layernorm.weight"][::16] *= 100
            for name in ("gate", "up"):
                tensors[f"{layer}.mlp.{name}_proj.weight"][:, ::16] /= 100

    edit_tensors(spiky := copy_checkpoint(source("qwen2"), tmp_path / "spiky"), add_outliers)
    exact = our_logprobs(LLM(spiky), TOKENS)
    plain, smooth = make(spiky, "rtn", method="rtn", bits=8, group_size=-1), make(spiky, method="smoothquant")
    errors = [np.abs(our_logprobs(LLM(one), TOKENS) - exact).mean() for one in (plain, smooth)]
    assert errors[1] < errors[0] / 4
    # transformers rounds the activations by whole rows, which is coarser.
    assert np.abs(their_logprobs(smooth, TOKENS) - exact).mean() < errors[0] / 2


def test_transformers_loads_smoothed_experts(source, make):
    out = make(source("qwen3-moe"), method="smoothquant")
    assert np.median(np.abs(our_logprobs(LLM(out), TOKENS) - their_logprobs(out, TOKENS))) < 0.05


def test_calibration_beats_rounding(source, make):
    original = source("qwen2")
    assert drift(make(original, method="gptq"), original) < 0.7 * drift(make(original, "rtn", method="rtn"), original)


def test_the_seed_chooses_the_sample_and_shards_hold_the_same(source, make, tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": PROSE[n:]}) for n in range(0, 400, 20)))
    run = functools.partial(make, source("qwen2"), calibration=str(tmp_path / "rows.jsonl"), calibration_tokens=600)
    first, other = run("a", seed=1), run("b", seed=2)
    monkeypatch.setattr(shards, "_SHARD_BYTES", 50_000)
    again = run("c", seed=1)
    assert len(list(again.glob("model-*.safetensors"))) > 2
    results = [our_logprobs(LLM(out), TOKENS[:20]).tolist() for out in (first, again, other)]
    assert results[0] == results[1] != results[2]


def test_other_parts_and_names_are_kept(source, make, tmp_path):
    def nest(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)
        tensors["model.visual.blocks.0.attn.proj.weight"] = torch.ones(32, 32)

    edit_tensors(nested := copy_checkpoint(source("qwen2"), tmp_path / "nested"), nest)
    out = make(nested, method="awq")
    names = load_file(out / "model.safetensors").keys()
    assert {
        "model.visual.blocks.0.attn.proj.weight",
        "model.language_model.layers.0.mlp.up_proj.weight_packed",
    } <= names
    assert (
        r"re:(.*\.)?visual\.blocks\.\d+\.attn\.proj$"
        in json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    )
    assert LLM(out).get_tokenizer().encode("a") == [97]


def test_memory_does_not_grow_with_depth(make, tmp_path):
    peaks = []
    for depth in (2, 8):
        model = write_tiny(
            tmp_path / f"{depth}", "qwen2", hidden_size=192, intermediate_size=768, num_hidden_layers=depth
        )
        tracemalloc.start()
        make(model, f"out{depth}", calibration_tokens=512)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "hqq"}, "--method.*'hqq'"),
        ({"bits": 3}, "--bits must be 4 or 8, but is 3"),
        ({"method": "fp8", "bits": 4}, "8 for fp8"),
        ({"group_size": 0}, "--group-size.*is 0"),
        ({"method": "awq", "calibration": None}, "needs sample text"),
        ({"calibration": "absent.txt"}, "Cannot read absent.txt"),
    ],
)
def test_bad_settings_leave_nothing(source, make, tmp_path, settings, message):
    with pytest.raises(HeadraceError, match=message):
        make(source("qwen2"), **settings)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_or_quantised_twice(source, make, tmp_path):
    out = make(source("qwen2"), method="rtn")
    (tmp_path / "link").symlink_to(out)
    before = (out / "model.safetensors").read_bytes()
    for name, message in (("out", "already exists"), ("link", "already exists"), ("new", "already quantised")):
        with pytest.raises(HeadraceError, match=message):
            make(out, name)
    assert (out / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("method", ["rtn", "gptq", "awq", "fp8"])
@pytest.mark.parametrize("tensor", ["0.self_attn.o_proj", "1.mlp.down_proj"])
def test_a_weight_that_is_not_finite_is_named(qwen_copy, make, method, tensor):
    edit_tensors(qwen_copy, lambda tensors: tensors[f"model.layers.{tensor}.weight"][3].fill_(torch.nan))
    with pytest.raises(HeadraceError, match=f"{tensor}.*not finite"):
        make(qwen_copy, method=method)


def test_calibration_files(qwen, tmp_path, caplog):
    def sample(name, content, num_tokens=300, encoding="utf-8"):
        (tmp_path / name).write_text(content, encoding)
        return sample_sequences(tmp_path / name, qwen.get_tokenizer(), num_tokens, 128, 0)

    rows = [json.dumps(PROSE), json.dumps({"text": PROSE[9:], "id": 1}), json.dumps({"prompt": "a", "completion": "b"})]
    assert sample("a.jsonl", "\n".join(rows)) == sample("b.jsonl", "\r\n\r\n".join(["", *rows]), encoding="utf-16")
    assert sample("c.txt", PROSE) == [TOKENS[:128], TOKENS[128:256], TOKENS[256:300]]
    assert sum(map(len, sample("c.txt", PROSE, 16384))) == len(TOKENS)
    assert f"only {len(TOKENS)} tokens of calibration text, where 16384" in caplog.text
    for content, message in (("Hi.", "too little calibration text: it has 3"), (f'{rows[1]}\n{{"id": 2}}', "Line 2")):
        with pytest.raises(HeadraceError, match=message):
            sample("d.txt", content)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_checkpoint(text, tmp_path, make, number):
    model = write_tiny(tmp_path / "model", "qwen2", hidden_size=192, intermediate_size=768, num_hidden_layers=12)
    with subprocess.Popen(command_line("quantize", model, tmp_path / "out", "--calibration", text)) as process:
        while process.poll() is None and not list(tmp_path.glob(".out.partial/*/shard-1")):
            time.sleep(0.01)
        process.send_signal(number)
    assert process.returncode != 0
    assert {path.name for path in tmp_path.iterdir()} == {"model", *[".out.partial"] * (number == signal.SIGKILL)}
    make(model, method="fp8")
    assert {path.name for path in tmp_path.iterdir()} == {"model", "out"}


def test_it_needs_no_torch(source, text, tmp_path):
    script = "import sys; sys.modules.update(torch=None, transformers=None); from headrace.cli.main import main; main()"
    arguments = ["quantize", source("qwen2"), tmp_path / "out", "--method", "gptq", "--calibration", text]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert LLM(tmp_path / "out").stats()["vocab_size"] == 331
