"""Windowed layers free the blocks behind their window, and no result changes."""

import functools
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, write_tiny
from support.engines import open_engine, run_requests, samples_of
from support.scheduling import blocks_held
from support.scoring import random_tokens

from headrace import LLM, OptionError, RequestError, SamplingParams
from headrace.backends.protocol import read_outputs
from headrace.core.batch import Chunk, Sampling
from headrace.core.request import Request

WINDOW = 37
TOKEN_BYTES = 4 * 2 * 24 * 2  # layers, keys and values, their width, float16
STEM = random_tokens(10 * WINDOW)
REQUESTS = [
    Request(
        id=index,
        prompt_token_ids=[*STEM[:length], index],
        max_tokens=40,
        num_logprobs=2,
        sampling=Sampling(0.8, logit_bias=((97, 6.0), (98, 6.0)), seed=index),  # so that n-grams match
    )
    for index, length in enumerate([370, 5, 200, 129, 333])
]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A model of four layers, of which the first `num_full` have no window."""

    @functools.cache
    def write(num_full):
        folder = tmp_path_factory.mktemp("windowed")
        return write_tiny(folder, "qwen2-window", num_hidden_layers=4, max_window_layers=num_full)

    return write


def results(engine):
    return list(map(samples_of, run_requests(engine, REQUESTS)))


@pytest.mark.parametrize("num_full", [0, 1])
def test_at_ten_times_its_window_a_layer_holds_the_window_and_one_step(windowed, num_full):
    options = {"enable_prefix_caching": False, "speculative_config": {"method": "none"}}
    engine = open_engine(windowed(num_full), max_num_batched_tokens=32, **options)
    engine.add(REQUESTS[0])
    sequence, held, samples = engine.scheduler.sequences[0], [], []
    while engine.has_requests:
        samples += samples_of(engine.step())
        held += blocks_held(sequence)[-1:]
    assert (max(held), max(held[12:])) == (5, 4)  # the blocks that 36 + 32 tokens touch, and then 37
    assert engine.scheduler.cache.budget.pools[-1].num_committed == 5
    # One step with no holes in its tables agrees.
    tokens = sequence.token_ids[:-1]
    chunk = Chunk(tokens, 0, [list(range(26))] * (1 + num_full))
    logits = read_outputs(open_engine(windowed(num_full)).backend, [chunk], range(370, 410))
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    np.testing.assert_allclose(
        [one.logprob for one in samples], logprobs[range(40), sequence.token_ids[371:]], atol=1e-4
    )


@pytest.mark.parametrize(
    ("num_full", "options"),
    [
        (0, {"kv_cache_memory_bytes": 128 * TOKEN_BYTES}),
        (1, {"kv_cache_memory_bytes": 192 * TOKEN_BYTES}),
        (1, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}}),
        (1, {"speculative_config": 1, "kv_cache_memory_bytes": 2 * 192 * TOKEN_BYTES}),
        (0, {"speculative_config": 1}),
        (1, {"tensor_parallel_size": 2, "num_threads": 1, "kv_cache_memory_bytes": 96 * TOKEN_BYTES}),
        (1, {"pipeline_parallel_size": 2, "context_parallel_size": 2, "num_threads": 1, "kv_cache_tokens": 448}),
    ],
    ids=str,
)
def test_hits_preemption_drafts_and_splits_keep_the_bits(windowed, num_full, options):
    """A number for `speculative_config` is the draft model's `num_full`."""
    plain = {"enable_prefix_caching": False, "speculative_config": {"method": "none"}}
    expected = results(open_engine(windowed(num_full), max_num_batched_tokens=2048, **plain))
    if isinstance(draft := options.get("speculative_config"), int):
        options = options | {"speculative_config": {"model": windowed(draft), "num_speculative_tokens": 4}}
    with closing(open_engine(windowed(num_full), max_num_batched_tokens=29, **options)) as engine:
        for _ in ("cold", "with prefixes"):
            assert results(engine) == expected
        # In the smallest of these caches, only the latest window outlasts a request.
        run_requests(engine, REQUESTS[-1:])
        prompt = REQUESTS[-1].prompt_token_ids + [sample.token_id for sample in expected[-1][:35]]
        (updates,) = run_requests(engine, [replace(REQUESTS[-1], prompt_token_ids=prompt, max_tokens=5)])
        assert (samples_of(updates), updates[0].num_cached_tokens) == (expected[-1][35:], 368)
        stats = engine.stats()
    assert stats["kv_cache_tokens_in_use"] == 0
    assert stats["num_accepted_draft_tokens"] > 10
    if draft == num_full:
        assert stats["num_accepted_draft_tokens"] == stats["num_draft_tokens"]


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_the_other_back_ends_agree(windowed, backend, monkeypatch):
    """Whatever was never stored is NaN here, so a hole that was read would show."""
    empty = torch.empty

    def poisoned(*sizes, **settings):
        tensor = empty(*sizes, **settings)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", poisoned)
    options = {"dtype": "float32", "max_num_batched_tokens": 64, "max_num_seqs": 2}
    engine = open_engine(windowed(1), backend=backend, kv_cache_memory_bytes=2 * 320 * TOKEN_BYTES, **options)
    requests = [replace(request, max_tokens=12) for request in REQUESTS]
    expected = run_requests(open_engine(windowed(1), **options), requests)
    for ours, theirs in zip(run_requests(engine, requests), expected, strict=True):
        for a, b in zip(samples_of(ours), samples_of(theirs), strict=True):
            assert (a.token_id, a.logprob) == (b.token_id, pytest.approx(b.logprob, abs=0.001))
    assert engine.stats()["num_cached_tokens"] > 0


def test_the_cache_options_keep_their_meanings(windowed):
    def load(num_full, **options):
        return LLM(windowed(num_full), max_num_batched_tokens=32, **options)

    given = {"kv_cache_memory_bytes": 160 * TOKEN_BYTES}
    # A window holds up to 6 blocks, which leaves the one full layer 4 * 10 - 3 * 6.
    for num_full, length in ((4, 160), (1, 22 * 16), (0, 1024)):
        stats = load(num_full, **given).stats()
        assert (stats["kv_cache_tokens"], stats["max_sequence_len"]) == (160, length)
    for llm, length in ((load(1, **given), 352), (load(1, kv_cache_tokens=160), 352)):
        (output,) = llm.generate(STEM[:150], SamplingParams(max_tokens=999, ignore_eos=True))[0].outputs
        assert (len(output.token_ids), output.finish_reason) == (length - 150, "length")
        with pytest.raises(RequestError, match=f"length is {length} tokens with this KV cache"):
            llm.generate(STEM[: length + 1])


def test_a_hybrid_models_states_come_out_of_the_given_bytes(tiny):
    stats = LLM(tiny("qwen3.5"), kv_cache_memory_bytes=1_000_000).stats()
    state_bytes = 3 * 4 * (4 * (2 * 36 + 96) + 18 * 96)
    assert stats["num_recurrent_states"] == 250_000 // state_bytes
    used = stats["num_recurrent_states"] * state_bytes + stats["kv_cache_tokens"] * stats["kv_cache_bytes_per_token"]
    assert 0 <= 1_000_000 - used < 16 * stats["kv_cache_bytes_per_token"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_memory_bytes": 1 << 20, "kv_cache_tokens": 64}, "Leave one of them out"),
        ({"kv_cache_memory_bytes": 100}, f"Raise it to at least {16 * TOKEN_BYTES}"),
        ({"kv_cache_memory_bytes": 0}, "kv_cache_memory_bytes.* 0"),
        ({"kv_cache_memory_bytes": 1 << 50}, "the weights leave .* Lower it to at most"),
    ],
)
def test_bad_sizes_are_refused(windowed, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(windowed(1), **options)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_committed_memory_stays_within_the_budget(tmp_path):
    """Short prompts fill both groups, and then a long one needs nearly all the bytes in its one full layer."""
    write_tiny(tmp_path, "qwen2-window", num_hidden_layers=4)
    edit_json(tmp_path / "config.json", num_attention_heads=2, head_dim=1024, max_position_embeddings=4096)
    script = """if True:
        import os, sys, headrace
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        llm = headrace.LLM(
            sys.argv[1], load_format="dummy", kv_cache_memory_bytes=32 << 20, max_num_batched_tokens=32, num_threads=1
        )
        params = headrace.SamplingParams(max_tokens=1)
        llm.generate([1] * 64, params)
        before = resident()
        llm.generate([[index] * 64 for index in range(2, 20)], params)
        llm.generate([0] * 3500, params)
        print(resident() - before)
    """
    growth = int(subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, check=True).stdout)
    assert 20 << 20 < growth < 38 << 20  # the long prompt alone would take 109 MiB if its windows kept their blocks
