"""A sequence's ids and logprobs depend on nothing but the model, its precision and that sequence."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import PYTHIA, SMOL
from support.models import loader
from support.programs import ISAS
from support.scoring import PROSE, bits, complete, our_logprobs, random_tokens

from headrace import LLM, SamplingParams

MODELS = ["qwen2", "qwen3", "neox", "qwen2-window", "qwen2-moe", "qwen3-next", "qwen3.5"]
PROMPT = random_tokens(270, seed=1)
SETTINGS = {"temperature": 0.9, "top_p": 0.95, "seed": 5, "max_tokens": 40, "logprobs": 3, "ignore_eos": True}
CROWD = [random_tokens(length, seed=length) for length in (1, 15, 16, 33, 129, 200, 64)]


@pytest.fixture(
    scope="module",
    params=[
        *((name, quantization) for name in MODELS for quantization in (None, "int4")),
        ("qwen2", "int8"),
        ("qwen2-moe", "int8"),
        *(("qwen2", name) for name in ("gguf", "gptq", "awq", "fp8", "int8 cache", "fp8 cache")),
        ("qwen3-moe", "gptq"),
    ],
    ids=str,
)
def load(request, tmp_path_factory):
    return loader(tmp_path_factory.mktemp("model"), *request.param)


@pytest.fixture(scope="module")
def alone(load):
    return bits(complete(load(num_threads=1, enable_prefix_caching=False), PROMPT, **SETTINGS))


def in_a_crowd(llm):
    params = [SamplingParams(max_tokens=30 + 9 * i, ignore_eos=True) for i in range(len(CROWD))]
    results = llm.generate([*CROWD, PROMPT], [*params, SamplingParams(**SETTINGS)], use_tqdm=False)
    return bits(results[-1].outputs[0])


@pytest.mark.parametrize(("num_threads", "budget"), [(1, 1), (2, 7), (3, 64), (2, 2048), (9, 100)])
def test_in_a_crowd_with_any_chunks_and_threads(load, alone, num_threads, budget):
    assert in_a_crowd(load(num_threads=num_threads, max_num_batched_tokens=budget)) == alone


def test_after_a_cache_hit(load, alone):
    llm = load()
    for num_cached in (0, 256):
        (result,) = llm.generate(PROMPT, SamplingParams(**SETTINGS), use_tqdm=False)
        assert (result.num_cached_tokens, bits(result.outputs[0])) == (num_cached, alone)


@pytest.mark.parametrize("caching", [True, False])
def test_under_preemption(load, alone, caching, request):
    is_windowed = "window" in request.node.callspec.id  # and so needs less
    llm = load(kv_cache_tokens=480 if is_windowed else 800, enable_prefix_caching=caching)
    assert in_a_crowd(llm) == alone
    assert llm.stats()["num_preemptions"] > 0


def test_rescored_as_a_prompt(load, alone):
    tokens, logprobs = alone
    rescored = our_logprobs(load(), PROMPT + tokens)[-len(tokens) :]
    assert rescored.tolist() == [step[token] for token, step in zip(tokens, logprobs, strict=True)]


@pytest.mark.parametrize("isa", ISAS)
def test_on_each_instruction_set(load, alone, isa, monkeypatch):
    monkeypatch.setenv("HEADRACE_ISA", isa)
    llm = load()
    assert (llm.stats()["isa"], in_a_crowd(llm)) == (isa, alone)


def test_from_several_threads(load, alone):
    llm = load()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: in_a_crowd(llm), range(4))) == [alone] * 4


def test_when_another_library_flushes_subnormals(load, alone):
    torch.set_flush_denormal(True)
    try:
        assert in_a_crowd(load()) == alone
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(("name", "quantization"), [(SMOL, None), (SMOL, "int4"), (PYTHIA, None)])
def test_real_weights(real, name, quantization):
    solo = LLM(real(name), quantization=quantization, num_threads=1)
    busy = LLM(real(name), quantization=quantization, num_threads=3, max_num_batched_tokens=37, kv_cache_tokens=256)
    prompts = [PROSE[:60], PROSE[100:400], "Hello", PROSE]
    results = busy.generate(prompts, SamplingParams(**SETTINGS), use_tqdm=False)
    assert busy.stats()["num_preemptions"] > 0
    assert bits(results[-1].outputs[0]) == bits(complete(solo, PROSE, **SETTINGS))
