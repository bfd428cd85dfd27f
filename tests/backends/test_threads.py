"""How the CPU back end shares a step among its threads."""

import json
import os

import pytest
from support import pinned, seeded

from headrace import LLM, SamplingParams
from headrace.backends.cpu import _native
from headrace.core.options import EngineOptions
from headrace.core.request import Request
from headrace.core.topology import Threads, Topology
from headrace.engine.build import load_engine
from headrace.loading.model import Model

needs_masks = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinity masks")


def engine_of(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    options = {"model": str(folder), "load_format": "dummy", "kv_cache_tokens": 1024, "weight_cache_gb": 0} | options
    engine = load_engine(Model(EngineOptions.from_keywords(options)), show_progress=False)
    engine.scheduler.speculator = None
    return engine


def profile_of_a_token(engine, prompt_length):
    engine.add(Request(id=0, prompt_token_ids=[1] * prompt_length, max_tokens=9))
    for _ in range(3):
        engine.step()
    engine.backend.take_profile(enabled=True)
    engine.step()
    return engine.backend.take_profile(enabled=False)


def test_a_token_of_qwen_s_smallest_shape_takes_at_most_100_barriers(tmp_path):
    """The MLP and the vocabulary are narrower, but still wide enough to be shared. Attention is split by span."""
    sizes = {"hidden_size": 896, "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
    config = {"model_type": "qwen2", "intermediate_size": 128, "vocab_size": 2048, "max_position_embeddings": 512}
    engine = engine_of(tmp_path, config | sizes, quantization="int8", num_threads=3)
    assert 4 * 24 < sum(work.num_barriers for work in profile_of_a_token(engine, 130).values()) <= 100


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"enable_lora": True}], ids=str)
@pytest.mark.parametrize("config", [pinned.LLAMA, pinned.QWEN3, pinned.QWEN3_MOE], ids=lambda one: one["model_type"])
def test_attention_shares_a_barrier_with_its_projections(config, options, tmp_path):
    engine = engine_of(tmp_path, config | {"head_dim": 32}, num_threads=2, **options)
    works = profile_of_a_token(engine, 3)
    assert {name: works[name].num_barriers for name in works if name.startswith("attention") and "out" not in name} == {
        "attention, with Q, K, V": config["num_hidden_layers"]
    }


def results(path, **options):
    with LLM(path, kv_cache_tokens=1024, weight_cache_gb=0, **options) as llm:
        return pinned.generating(llm)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (pinned.QWEN3, {"quantization": "int8"}),
        (pinned.QWEN2 | pinned.WINDOW, {"kv_cache_dtype": "int8"}),
        (pinned.QWEN2 | pinned.DUAL_CHUNKS, {}),
        (pinned.QWEN3_NEXT, {}),
    ],
)
def test_fused_steps_and_uneven_shares_keep_the_bits(config, options, tmp_path):
    config = config | {"head_dim": 32}
    path = seeded.write_checkpoint(tmp_path, config, seeded.tensors_of(config))
    assert results(path, num_threads=5, **options) == results(path, num_threads=1, **options)


def masks():
    return {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}


@needs_masks
def test_nodes_and_fewer_decode_threads_keep_the_bits_and_pin_nothing(tmp_path, monkeypatch):
    """The second node has a processor that does not exist, as after a mask has shrunk."""
    config, own = pinned.QWEN2 | {"head_dim": 32}, sorted(os.sched_getaffinity(0))
    path = seeded.write_checkpoint(tmp_path, config, seeded.tensors_of(config))
    expected, before = results(path, num_threads=1), masks()
    monkeypatch.setattr(Topology, "threads", lambda _: Threads(5, 3))
    monkeypatch.setattr(Topology, "nodes_for", lambda *_: [(own[-1:], 2), ([1023, 5000], 1), (own[:1], 2)])
    assert results(path) == expected
    assert masks() == before
    with LLM(path) as llm:
        assert (llm.stats()["num_threads"], llm.stats()["num_decode_threads"]) == (5, 3)
    with LLM(path, num_threads=5) as llm:
        assert llm.stats()["num_decode_threads"] == 5


@needs_masks
def test_a_mask_that_shrinks_in_mid_stream_changes_no_token(tmp_path):
    config, own = pinned.QWEN2 | {"head_dim": 32}, os.sched_getaffinity(0)
    path = seeded.write_checkpoint(tmp_path, config, seeded.tensors_of(config))
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, detokenize=False)
    others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    with LLM(path, num_threads=3) as llm:
        expected = llm.generate([pinned.SHORT], params, use_tqdm=False)[0].outputs[0].token_ids
        tokens = []
        try:
            for piece in llm.stream(pinned.SHORT, params):
                tokens += piece.token_ids
                for thread in set(os.listdir("/proc/self/task")) - others:
                    os.sched_setaffinity(int(thread), {min(own)})
        finally:
            os.sched_setaffinity(0, own)
    assert tokens == list(expected)


def test_each_node_holds_its_threads_share_of_every_matrix():
    nodes = [_native.Node([0], 3), _native.Node([1], 1)]
    runtime, megabyte = _native.Runtime("portable", 4, nodes=nodes), 1 << 20
    floats = _native.Format(_native.Number.float32, _native.Number.float16, 32, _native.Offsets.none, False)
    arena = _native.Arena(16 * megabyte)
    matrices = [_native.Matrix(arena, floats, 2048, 1024, []) for _ in range(2)]
    assert runtime.place(matrices) == [12 * megabyte, 4 * megabyte]
    assert _native.Runtime("portable", 4).place(matrices) == []
    with pytest.raises(ValueError, match="a node for every thread"):
        _native.Runtime("portable", 5, nodes=nodes)
