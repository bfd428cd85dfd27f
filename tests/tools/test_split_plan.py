"""`headrace plan`."""

import json

from support.checkpoints import edit_json
from support.commands import headrace

from headrace import LLM
from headrace.core.options import EngineOptions
from headrace.loading.model import Model
from headrace.tools.split_plan import plan_split


def test_the_plan_is_what_loading_gives(tiny, tmp_path):
    options = {"tensor_parallel_size": 3, "enable_expert_parallel": True, "pipeline_parallel_size": 2}
    (tmp_path / "config.json").write_text((tiny("qwen2-moe") / "config.json").read_text())
    flags = "plan", tmp_path, "-tp", 3, "-pp", 2, "--enable-expert-parallel", "-q", "int8", "--kv-cache-tokens", 4096
    plan = json.loads(headrace(*flags, "--json")[1])
    with LLM(tiny("qwen2-moe"), quantization="int8", **options) as llm:
        assert [rank["weight_bytes"] for rank in plan["ranks"]] == llm.stats()["weight_bytes_by_rank"]
    assert [rank["query_heads"] for rank in plan["ranks"][:3]] == [[0, 2], [2, 3], [3, 6]]
    assert [rank["kv_heads"] for rank in plan["ranks"][:3]] == [[0, 1], [0, 1], [1, 2]]
    assert [rank["experts"] for rank in plan["ranks"][3:]] == [[0, 3], [3, 5], [5, 7]]
    assert [rank["kv_cache_tokens"] for rank in plan["ranks"]] == [4096] * 6
    status, text, _ = headrace(*flags)
    assert (status, "tensor_parallel_size 2 or 6" in text) == (0, True)


def test_replicas_divide_the_memory(qwen_copy, monkeypatch):
    def cache_tokens(free_bytes, **options):
        monkeypatch.setattr("headrace.core.resources.available_memory", lambda: free_bytes)
        return plan_split(Model(EngineOptions(model=qwen_copy, **options)), None).ranks[0].kv_cache_tokens

    assert cache_tokens(420 << 20) > (alone := cache_tokens(140 << 20)) > 0
    assert cache_tokens(420 << 20, data_parallel_size=3) == alone
    assert cache_tokens(140 << 20, data_parallel_size=3, data_parallel_backend="ray") == alone
    assert "That is one replica. All 3 hold" in headrace("plan", qwen_copy, "-dp", 3)[1]


def test_the_plan_counts_exchanged_bytes_and_declared_bits(qwen_copy):
    def first_rank(*flags):
        return json.loads(headrace("plan", qwen_copy, "--json", *flags)[1])["ranks"][0]

    # Half of each layer's attention, and what lies beyond its first 64 columns of the layer's three products and
    # beyond 192 of the head; the embedding as often as the other rank has the token.
    assert first_rank("-tp", 2)["bytes_per_token"] == 4 * (2 * (36 + 8 + 36 + 8) + 139) + 4 * 72 * 139 // 331
    floats = first_rank()["weight_bytes"]
    edit_json(qwen_copy / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    assert first_rank()["weight_bytes"] < floats / 2
