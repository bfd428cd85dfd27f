"""`swap_space` on real back ends. tests/scheduler/test_swap.py has its policy."""

import pytest
from support.scoring import bits, random_tokens

from headrace import LLM, OptionError, SamplingParams
from headrace.core import resources

PROMPTS = [random_tokens(length, seed=length) for length in (5, 16, 23, 30)]
PARAMS = SamplingParams(seed=1, max_tokens=40, logprobs=1, prompt_logprobs=0, ignore_eos=True)
SMALL = {"kv_cache_tokens": 128, "max_model_len": 80, "max_num_batched_tokens": 20, "num_threads": 1}


def run(llm):
    return [(one.prompt_logprobs, *bits(one.outputs[0])) for one in llm.generate(PROMPTS, PARAMS, use_tqdm=False)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"kv_cache_dtype": "int8", "enable_prefix_caching": False}),
        ("gemma2", {}),
        ("qwen4-moe", {}),
        ("qwen3.5", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        ("qwen3.5", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_the_bits_stay_the_same(tiny, name, options):
    roomy = {"kv_cache_tokens": 1024, "kv_cache_dtype": options.get("kv_cache_dtype")}
    with LLM(tiny(name), swap_space=0.5, **SMALL | options) as llm:
        assert run(llm) == run(LLM(tiny(name), **SMALL | roomy))
        stats = llm.stats()
    assert stats["num_swaps"] == stats["num_preemptions"] > 0
    assert stats["swap_bytes"] == stats["kv_cache_tokens_in_use"] == 0


@pytest.mark.parametrize("options", [{}, {"swap_space": 0}, {"swap_space": 1e-9}], ids=str)
def test_without_room_a_request_is_computed_again(tiny, options):
    llm = LLM(tiny("qwen2"), **SMALL | options)
    run(llm)
    assert llm.stats()["num_swaps"] == 0 < llm.stats()["num_preemptions"]


def test_it_leaves_half_of_the_spare_memory(tiny, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 2 << 30)
    swap = LLM(tiny("qwen2"), swap_space=64, **SMALL)._engine.client.core.scheduler.cache.swap
    assert 0.9 < swap._max_bytes / (1 << 30) < 1


@pytest.mark.parametrize("value", [-1, float("nan"), "4 GiB"])
def test_a_bad_size(tiny, value):
    with pytest.raises(OptionError, match="swap_space must be"):
        LLM(tiny("qwen2"), swap_space=value)
