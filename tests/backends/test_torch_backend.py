"""The torch back end on the CPU. The family, format, sampler, adapter and server tests also run on it."""

import subprocess
import sys
from importlib import util

import numpy as np
import pytest
import torch
from support.adapters import write_adapter
from support.checkpoints import SMOL, edit_tensors, write_tiny
from support.first_qwen import TWIN, write_first_qwen
from support.models import loader
from support.scoring import PROSE, our_logprobs, random_tokens, their_logprobs
from support.workloads import assert_close, outcomes

from headrace import LLM, GenerationError, ModelError, OptionError, SamplingParams
from headrace.backends.torch.backend import TorchBackend
from headrace.core.options import EngineOptions
from headrace.plugins import TorchPlugin
from headrace.tools import conformance

EXACT = {"dtype": "float32", "kv_cache_tokens": 4096, "max_num_batched_tokens": 100, "num_threads": 1}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", conformance.CASES)
def test_conformance(name, dtype):
    error, limit = conformance.check(conformance.CASES[name], EngineOptions(model="-", backend="torch", dtype=dtype))
    assert error <= limit


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.001), ("bfloat16", 0.5)])
def test_real_weights(real, dtype, tolerance):
    llm = LLM(real(SMOL), backend="torch", dtype=dtype, kv_cache_tokens=256)
    tokens = llm.get_tokenizer().encode(PROSE)
    np.testing.assert_allclose(our_logprobs(llm, tokens), their_logprobs(real(SMOL), tokens), atol=tolerance, rtol=0)


def test_scalings_that_depend_on_the_prompt(tmp_path):
    folder = write_first_qwen(write_tiny(tmp_path / "twin", "qwen2", **TWIN), tmp_path)
    assert_close(outcomes(LLM(folder, backend="torch", **EXACT)), outcomes(LLM(folder, **EXACT)))


@pytest.fixture(scope="module", params=["qwen2", "qwen3-next"])
def solved(tiny, request):
    return tiny(request.param), outcomes(LLM(tiny(request.param), **EXACT))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"async_scheduling": False},
        {"kv_cache_tokens": 208},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
    ],
    ids=str,
)
def test_overlapped_steps_preemption_and_drafts(solved, options):
    folder, expected = solved
    llm = LLM(folder, backend="torch", **EXACT | options)
    for _ in ("cold", "with prefixes"):
        assert_close(outcomes(llm), expected)
    assert llm.stats()["kv_cache_tokens_in_use"] == 0


def test_a_device_with_its_own_memory_swaps_by_default(solved, monkeypatch):
    monkeypatch.setattr(TorchPlugin, "memory", lambda _: (3 << 30, 4 << 30))
    folder, expected = solved
    llm = LLM(folder, backend="torch", **EXACT | {"kv_cache_tokens": 208})
    assert_close(outcomes(llm), expected)
    assert llm.stats()["num_swaps"] == llm.stats()["num_preemptions"] > 0


def test_a_step_begins_before_the_last_one_is_read(tiny, monkeypatch):
    events, begin = [], TorchBackend.begin_step

    def recording(backend, batch):
        finish = begin(backend, batch)
        events.append("begun")
        return lambda: events.append("read") or finish()

    monkeypatch.setattr(TorchBackend, "begin_step", recording)
    LLM(tiny("qwen2"), backend="torch", **EXACT).generate("A", SamplingParams(max_tokens=3, ignore_eos=True))
    assert events == ["begun", "begun", "read", "begun", "read", "read"]


def test_a_pipeline_over_gloo(tmp_path):
    """Each process takes seconds to import torch, so test_torch_splits.py has the other layouts on threads."""
    load = loader(tmp_path, "qwen2-moe", "int4")
    adapter, _ = write_adapter(
        tmp_path / "a", tmp_path / "adapter", target_modules=["embed_tokens", "o_proj", "down_proj"]
    )
    whole, tokens = load(enable_lora=True, **EXACT), random_tokens(40)
    options = EXACT | {"pipeline_parallel_size": 2, "kv_cache_tokens": 208, "swap_space": 1}
    with load(backend="torch", enable_lora=True, **options) as llm:
        assert_close(outcomes(llm), outcomes(whole))
        np.testing.assert_allclose(
            *(our_logprobs(one, tokens, lora_request=adapter) for one in (llm, whole)), atol=0.001
        )
        assert llm.stats()["num_swaps"]


def test_nan_fails_only_its_own_request_and_leaves_nothing_behind(tmp_path):
    edit_tensors(
        write_tiny(tmp_path, "qwen3-next"), lambda tensors: tensors["model.embed_tokens.weight"][330].fill_(np.nan)
    )
    llm, params, good = LLM(tmp_path, backend="torch", **EXACT), SamplingParams(temperature=0, max_tokens=5), [1, 2, 3]
    with pytest.raises(GenerationError, match="NaN") as caught:
        llm.generate([[330] * 15, good], params)
    expected = LLM(tmp_path).generate(good, params)[0].outputs
    assert [one.outputs for one in (caught.value.outputs[1], *llm.generate([good] * 2, params))] == [expected] * 3


@pytest.mark.parametrize(("name", "quantization"), [("qwen2-moe", "int8"), ("qwen3-next", None), ("neox", None)])
def test_a_step_reads_nothing_back_and_mixes_no_devices(tiny, name, quantization):
    """Tensors on the meta device have no values. Loading runs the largest step on any device but the CPU."""
    llm = LLM(tiny(name), device="meta", quantization=quantization, kv_cache_tokens=256)
    assert (llm.stats()["backend"], llm.stats()["isa"]) == ("torch", "meta, bfloat16")


def test_the_cache_takes_the_share_of_a_devices_memory(tiny, monkeypatch):
    monkeypatch.setattr(TorchPlugin, "memory", lambda _: (3 << 30, 4 << 30))
    options = {"backend": "torch", "hf_overrides": {"max_position_embeddings": 1 << 18}}
    small, large = (LLM(tiny("qwen2"), gpu_memory_utilization=share, **options).stats() for share in (0.3, 0.5))
    assert (large["kv_cache_tokens"] - small["kv_cache_tokens"]) * large["kv_cache_bytes_per_token"] == pytest.approx(
        0.2 * (4 << 30), 1e-4
    )
    with pytest.raises(ModelError, match=r"on device 0.* gpu_memory_utilization"):
        LLM(tiny("qwen2"), gpu_memory_utilization=0.1, **options)


def test_running_out_of_device_memory_names_the_options(tiny, monkeypatch):
    def place(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TorchPlugin, "place", place)
    with pytest.raises(ModelError, match="Lower gpu_memory_utilization, kv_cache_tokens"):
        LLM(tiny("qwen2"), backend="torch")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "device 'cuda:99' cannot be used: .* leave device out"),
        ({"device": "gpu"}, "device must be a torch device"),
        ({"device": "cuda", "backend": "cpu"}, "'torch' or left out"),
        ({"backend": "neuron"}, "backend is 'neuron', but there are only 'cpu'"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
    ],
)
def test_bad_options(tiny, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(tiny("qwen2"), **options)


def test_a_missing_extra(tiny, monkeypatch):
    monkeypatch.setattr(util, "find_spec", lambda _: None)
    with pytest.raises(OptionError, match=r"headrace\[torch\]"):
        LLM(tiny("qwen2"), device="cuda")


def test_a_format_that_a_plugin_lacks(tiny, monkeypatch):
    monkeypatch.setattr(TorchPlugin, "quantized_kinds", frozenset({"int8"}))
    with pytest.raises(ModelError, match=r"has no int4 matrices\. Use a float checkpoint"):
        LLM(tiny("qwen2"), backend="torch", quantization="int4")


def test_the_default_never_imports_torch(tiny):
    script = (
        "import sys, headrace; headrace.LLM(sys.argv[1], device='cpu').generate('A'); print('torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tiny("qwen2")], capture_output=True, text=True).stdout
        == "False\n"
    )
