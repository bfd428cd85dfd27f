"""The cache split along the sequence: the same bits wherever the blocks lie, in a part of the memory."""

import json
import random

import pytest
from support.checkpoints import write_tiny
from support.commands import headrace
from support.scoring import random_tokens
from support.workloads import assert_close

from headrace import LLM, BeamSearchParams, SamplingParams
from headrace.core.batch import BLOCK_TOKENS
from headrace.core.cache_groups import FULL_ATTENTION
from headrace.parallel.rank import call
from headrace.scheduler.cache.dealt_pool import DealtPool

SMALL = {"kv_cache_tokens": 2048, "max_num_batched_tokens": 100, "num_threads": 1}
PAIR = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
ONE_HEAD = {"num_key_value_heads": 1}
SAMPLED = SamplingParams(seed=3, max_tokens=14, ignore_eos=True, logprobs=2, repetition_penalty=0.7)
PROMPTS = [random_tokens(length, seed=length) for length in (378, 1, 122, 250)]


def generate(llm, prompts=PROMPTS, params=SAMPLED):
    return [(one.prompt_logprobs, one.outputs) for one in llm.generate(prompts, params, use_tqdm=False)]


def search(llm):
    (found,) = llm.beam_search([{"prompt_token_ids": PROMPTS[2]}], BeamSearchParams(beam_width=3, max_tokens=9))
    return [(one.tokens, one.cum_logprob) for one in found.sequences]


@pytest.fixture
def scattered(monkeypatch):
    """About half of the spans have several holders, as in a pool that is nearly full."""
    chance, allocate = random.Random(0), DealtPool.allocate
    monkeypatch.setattr(
        DealtPool,
        "allocate",
        lambda pool, index, previous: allocate(pool, index, previous + (previous >= 0 and chance.random() < 0.1)),
    )


@pytest.fixture(scope="module")
def fourteen(tmp_path_factory):
    sizes = {"num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 32}
    return write_tiny(tmp_path_factory.mktemp("model"), "qwen2", **sizes)


@pytest.mark.parametrize("num_ranks", [4, 8])
def test_fourteen_heads_keep_their_bits_in_a_part_of_the_memory(fourteen, num_ranks):
    whole, size = LLM(fourteen, **SMALL), num_ranks // 2
    share = whole.stats()["kv_cache_bytes_by_rank"][0] // num_ranks
    with LLM(fourteen, **SMALL, tensor_parallel_size=num_ranks, decode_context_parallel_size=size) as llm:
        assert generate(llm, PROMPTS[:2]) == generate(whole, PROMPTS[:2])
        assert llm.stats()["kv_cache_bytes_by_rank"] == [share] * num_ranks
        # Every rank has so many blocks, and no more.
        workers, count = llm._engine.client.core.backend._workers, 2048 // BLOCK_TOKENS // size
        for planes in workers.ask([call("read_cache", FULL_ATTENTION, range(count))] * num_ranks):
            assert sum(plane.nbytes for plane in planes) == share
        with pytest.raises(Exception, match=f"index {count} is out of bounds"):
            workers.ask([call("read_cache", FULL_ATTENTION, [count])] * num_ranks)


def test_the_plan_and_the_cache_size_count_the_saving(fourteen):
    def plan(*flags):
        return json.loads(headrace("plan", fourteen, "--json", "--kv-cache-memory-bytes", 1 << 20, *flags)[1])

    copied, split = plan("-tp", 8), plan("-tp", 8, "-dcp", 4)
    assert "decode_context_parallel_size 4 splits it" in str(copied["hints"])
    assert "copy" not in str(split["hints"])
    for before, after in zip(copied["ranks"], split["ranks"], strict=True):
        assert after["kv_cache_tokens"] == 4 * before["kv_cache_tokens"]
        assert after["kv_cache_bytes"] == before["kv_cache_bytes"] == 1 << 20


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("gpt-oss", ONE_HEAD, {"kv_cache_dtype": "int8"}),  # sinks and windows
        ("gemma2", ONE_HEAD, {"context_parallel_size": 2, "kv_cache_dtype": "fp8"}),  # soft caps
        ("gemma4", ONE_HEAD, {"pipeline_parallel_size": 2, "pipeline_layer_partition": "3,1"}),  # shared caches
        ("gemma4-moe", {}, {}),  # only its global layers have copies
        ("qwen4", ONE_HEAD, {"num_threads": 2}),  # an indexer, and recurrent layers
    ],
)
def test_each_kind_of_attention(tmp_path, scattered, name, sizes, options):
    folder = write_tiny(tmp_path, name, **sizes)
    whole = LLM(folder, **SMALL, kv_cache_dtype=options.get("kv_cache_dtype"))
    with LLM(folder, **SMALL | PAIR | options) as llm:
        assert (generate(llm), search(llm)) == (generate(whole), search(whole))
        assert max(llm.stats()["kv_cache_bytes_by_rank"]) <= whole.stats()["kv_cache_bytes_by_rank"][0] / 2


def test_swapping_drafts_and_prefixes_in_memory_and_on_disk(tiny, tmp_path):
    options = SMALL | {"kv_cache_tokens": 37 * BLOCK_TOKENS, "prefix_cache_dir": tmp_path}
    drafts = {"method": "ngram", "num_speculative_tokens": 4}
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=1, ignore_eos=True, logit_bias={7: 6, 8: 6})
    prompts, later = [random_tokens(135, seed) * 2 for seed in range(3)], random_tokens(300, 9)
    with LLM(tiny("llama"), **options) as whole:
        generate(whole, [later])
    plain = LLM(tiny("llama"), **SMALL)
    split = {"tensor_parallel_size": 3, "decode_context_parallel_size": 3}
    with LLM(tiny("llama"), speculative_config=drafts, swap_space=0.01, **options, **split) as llm:
        assert generate(llm, prompts, params) == generate(plain, prompts, params)
        assert min(llm.stats()[name] for name in ("num_swaps", "num_accepted_draft_tokens")) > 0
        for _ in range(2):
            (result,) = llm.generate([later], SAMPLED, use_tqdm=False)
            assert (result.num_cached_tokens, result.outputs) == (288, generate(plain, [later])[0][1])
    with LLM(tiny("llama"), **options) as whole:
        (result,) = whole.generate(prompts[:1], params, use_tqdm=False)
        assert (result.num_cached_tokens, result.outputs) == (256, generate(plain, prompts[:1], params)[0][1])


def test_more_spans_than_one_round_holds(tmp_path, scattered):
    """A span of this cache takes half a megabyte, so a round has 16."""
    folder = write_tiny(tmp_path, "llama", head_dim=512, num_attention_heads=2, num_hidden_layers=1)
    options = {"dtype": "float32", "kv_cache_dtype": "float32", "kv_cache_tokens": 4096, "num_threads": 1}
    prompts = [random_tokens(600, 0) + random_tokens(30, seed) for seed in range(1, 8)]
    with LLM(folder, **options, **PAIR) as llm:
        assert generate(llm, prompts) == generate(LLM(folder, **options), prompts)


def test_on_torch(tmp_path, scattered):
    folder = write_tiny(tmp_path / "model", "gpt-oss", **ONE_HEAD)
    options = SMALL | {"backend": "torch", "prefix_cache_dir": tmp_path / "cache", "kv_cache_dtype": "float32"}
    with LLM(folder, **options) as whole:
        expected = generate(whole, PROMPTS[:1])
    whole = LLM(folder, **options | {"prefix_cache_dir": None})
    with LLM(folder, **options, **PAIR) as llm:
        (result,) = llm.generate(PROMPTS[:1], SAMPLED, use_tqdm=False)
        assert result.num_cached_tokens == 368
        assert_close([(None, result.outputs)], expected)
        assert_close(generate(llm, PROMPTS[1:]), generate(whole, PROMPTS[1:]))
        for ours, theirs in zip(search(llm), search(whole), strict=True):
            assert ours == (theirs[0], pytest.approx(theirs[1], abs=0.001))
    with LLM(folder, **options) as again:
        (result,) = again.generate(PROMPTS[3:], SAMPLED, use_tqdm=False)
        assert result.num_cached_tokens == 240
        assert_close([(None, result.outputs)], generate(whole, PROMPTS[3:]))
