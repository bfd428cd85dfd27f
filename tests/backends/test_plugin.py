"""The example plug-in, installed as a package of its own. Its traces stand for the graphs that a GPU replays."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tape
from support.adapters import write_adapter
from support.scoring import our_logprobs, random_tokens
from support.workloads import assert_close, outcomes
from torch.fx.experimental import proxy_tensor
from typer.testing import CliRunner

from headrace import LLM, OptionError
from headrace.cli.main import app
from headrace.core.options import EngineOptions
from headrace.tools import conformance

EXACT = {"dtype": "float32", "kv_cache_tokens": 4096, "max_model_len": 256, "num_threads": 1}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).parents[2] / "examples/plugin", folder / "source")
    flags = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def plugin(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    # Most of a trace's time goes to noting each result's shape for a compiler, and a replay reads none of those notes.
    monkeypatch.setattr(proxy_tensor, "set_meta", lambda proxy, _: proxy)
    import headrace_traced

    return headrace_traced.TracedPlugin


@pytest.fixture
def quick_traces(plugin, monkeypatch):
    monkeypatch.setattr(plugin, "compile", staticmethod(tape.record))


def test_it_conforms_by_one_command(quick_traces):
    result = CliRunner().invoke(app, ["conformance", "traced", "--dtype", "float32"])
    assert (result.exit_code, result.output.count("passed")) == (0, len(conformance.CASES)), result.output


@pytest.mark.parametrize("method", ["rope", "norm", "gated_activation"])
def test_the_suite_notices_a_slightly_wrong_op(plugin, quick_traces, monkeypatch, method):
    right = getattr(plugin, method)
    monkeypatch.setattr(plugin, method, lambda *arguments: right(*arguments) * 1.01)
    error, limit = conformance.check(
        conformance.CASES["qwen2"], EngineOptions(model="-", backend="traced", dtype="float32")
    )
    assert error > limit


def test_each_padded_shape_is_traced_once_and_replayed_on_fixed_addresses(plugin, tiny, monkeypatch):
    compile, place, shapes, placed = plugin.compile, plugin.place, [], {}

    def watching(self, function, inputs):
        shapes.append(repr({name: tensor.shape for name, tensor in inputs.items()}))
        rows, addresses = (
            inputs.get("positions", next(iter(inputs.values()))),
            [one.data_ptr() for one in inputs.values()],
        )
        assert len(rows) in plugin.row_buckets
        replay = compile(self, function, inputs)
        return lambda: replay() if addresses == [one.data_ptr() for one in inputs.values()] else None

    monkeypatch.setattr(plugin, "compile", watching)
    monkeypatch.setattr(
        plugin,
        "place",
        lambda self, weight, role, name: placed.setdefault((role, name), place(self, weight, role, name)),
    )
    llm = LLM(tiny("qwen2"), backend="traced", **EXACT)
    assert_close(outcomes(llm), outcomes(LLM(tiny("qwen2"), **EXACT)))
    assert len(set(shapes)) == len(shapes) < llm.stats()["num_steps"] / 4
    layer = "model.layers.0"
    assert {f"{layer}.self_attn.k_proj.weight", f"{layer}.mlp.gate_proj.weight+{layer}.mlp.up_proj.weight"} < {
        name for _, name in placed
    }
    assert placed["norm", "model.norm.weight"].dtype == torch.float64
    assert placed["rope_table", "rope"].stride(0) == placed["embedding", "model.embed_tokens.weight"].stride(0) == 1


def test_adapters_that_come_after_a_trace(quick_traces, tiny, tmp_path):
    ours, theirs = (
        LLM(tiny("qwen2"), backend=name, enable_lora=True, max_loras=1, **EXACT) for name in ("traced", "cpu")
    )
    for seed, settings in enumerate(
        [{"target_modules": ["q_proj"]}, {"r": 9}, {"modules_to_save": ["lm_head"]}, {"r": 2}]
    ):
        request, _ = write_adapter(tiny("qwen2"), tmp_path / str(seed), seed=seed, **settings)
        np.testing.assert_allclose(
            *(our_logprobs(one, random_tokens(30), lora_request=request) for one in (ours, theirs)), atol=0.001
        )


def test_the_suite_notices_a_value_that_a_trace_has_fixed(plugin, quick_traces, monkeypatch):
    embed = plugin.embed
    monkeypatch.setattr(
        plugin, "embed", lambda self, table, ids, width: embed(self, table, torch.tensor(ids.tolist()), width)
    )
    error, limit = conformance.check(conformance.CASES["qwen2"], EngineOptions(model="-", backend="traced"))
    assert error > limit


def test_a_context_beyond_its_buckets(plugin, tiny):
    with pytest.raises(OptionError, match="Set max_model_len=2048"):
        LLM(tiny("qwen2"), backend="traced", hf_overrides={"max_position_embeddings": 4096})
