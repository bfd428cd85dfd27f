"""The CUDA path on a real GPU. No model is downloaded."""

import numpy as np
import pytest
import torch
from support.adapters import write_adapter
from support.models import loader
from support.scoring import our_logprobs, random_tokens
from support.workloads import assert_close, outcomes

from headrace import LLM
from headrace.core.options import EngineOptions
from headrace.tools import conformance

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")

EXACT = {"dtype": "float32", "kv_cache_tokens": 4096, "max_num_batched_tokens": 100}


@pytest.mark.parametrize("dtype", ["float32", "auto", "float16"])
@pytest.mark.parametrize("name", conformance.CASES)
def test_conformance(name, dtype):
    error, limit = conformance.check(conformance.CASES[name], EngineOptions(model="-", device="cuda", dtype=dtype))
    assert error <= limit


@pytest.mark.parametrize("enforce_eager", [False, True])
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen2", "gguf"),
        ("qwen3-moe", "gptq"),
        ("qwen3-next", "int4"),
        *((name, None) for name in ("neox", "gpt-oss", "granite-hybrid", "qwen4-moe")),
    ],
)
def test_with_and_without_graphs(tmp_path, name, format, enforce_eager):
    load = loader(tmp_path, name, format)
    with load(device="cuda", enforce_eager=enforce_eager, **EXACT) as llm:
        assert_close(outcomes(llm), outcomes(load(**EXACT)))
        engine = llm._engine.client.core
        assert bool(engine.backend._replays) != enforce_eager


@pytest.mark.parametrize("name", ["qwen2", "qwen3-next"])
def test_swapping(tiny, name):
    with LLM(tiny(name), device="cuda", **EXACT | {"kv_cache_tokens": 208}) as llm:
        assert_close(outcomes(llm), outcomes(LLM(tiny(name), **EXACT)))
        assert llm.stats()["num_swaps"]


def test_adapters(tiny, tmp_path):
    ours, theirs = (
        LLM(tiny("qwen2"), device=device, enable_lora=True, max_loras=1, **EXACT) for device in ("cuda", "cpu")
    )
    for seed in range(2):
        request, _ = write_adapter(tiny("qwen2"), tmp_path / str(seed), seed=seed, r=4 + 8 * seed)
        np.testing.assert_allclose(
            *(our_logprobs(one, random_tokens(101), lora_request=request) for one in (ours, theirs)), atol=0.001
        )


def test_the_cache_fills_its_share_of_the_memory(tiny):
    options = {"hf_overrides": {"max_position_embeddings": 1 << 20}, "gpu_memory_utilization": 0.3}
    with LLM(tiny("llama-biased"), device="cuda", **options):
        assert 0.1 < torch.cuda.memory_allocated() / torch.cuda.mem_get_info()[1] <= 0.3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
@pytest.mark.parametrize("option", ["tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size"])
def test_two_gpus(tiny, option):
    with LLM(tiny("qwen2-moe"), device="cuda", **{option: 2}, **EXACT) as llm:
        assert_close(outcomes(llm), outcomes(LLM(tiny("qwen2-moe"), **EXACT)))
