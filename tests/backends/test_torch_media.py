"""Towers on the torch back end, against the CPU back end."""

import functools

import pytest
from support import qwen_vl, vision
from support.workloads import assert_close

from headrace import LLM, HeadraceError, OptionError
from headrace.plugins import TorchPlugin

EXACT = {"dtype": "float32", "kv_cache_tokens": 1024, "max_num_batched_tokens": 50, "num_threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        (qwen_vl.write_model if name in qwen_vl.MODELS else vision.write_vision_model)(folder, name)
        return folder

    return write


def outcome(llm, name):
    image = vision.picture(140, 170)
    if name in qwen_vl.MODELS:
        prompt = {"prompt": f"Is {qwen_vl.IMAGE} a wheel?", "multi_modal_data": {"image": image}}
        return [(None, llm.generate(prompt, qwen_vl.PARAMS, use_tqdm=False)[0].outputs)]
    return [(None, vision.ask(llm, f"Is {vision.placeholder(name)} a wheel?", [image]).outputs)]


@pytest.mark.parametrize("name", ["llava", "gemma3", "gemma4", "gemma4-spans", "qwen2_5_vl", "qwen3_vl", "qwen4"])
def test_an_image(model, name):
    assert_close(*(outcome(LLM(model(name), backend=backend, **EXACT), name) for backend in ("torch", "cpu")))


def test_static_shapes_take_what_fits_their_buckets_and_refuse_the_rest(model, monkeypatch):
    monkeypatch.setattr(TorchPlugin, "row_buckets", (4, 200))
    assert_close(*(outcome(LLM(model("gemma3"), backend=name, **EXACT), "gemma3") for name in ("torch", "cpu")))
    monkeypatch.setattr(TorchPlugin, "row_buckets", (4, 64))
    with pytest.raises(HeadraceError, match="needs 196 rows in one step, but the back end takes up to 64"):
        outcome(LLM(model("gemma3"), backend="torch", **EXACT), "gemma3")
    monkeypatch.setattr(TorchPlugin, "row_buckets", (4, 32))
    with pytest.raises(OptionError, match="up to 32 tokens in a step, and an image"):
        LLM(model("gemma3"), backend="torch", **EXACT)


def test_a_devices_cache_leaves_room_for_the_tower(model, monkeypatch):
    monkeypatch.setattr(TorchPlugin, "memory", lambda _: (1200 << 20, 2 << 30))
    whole, text_only = (
        LLM(model("llava"), backend="torch", language_model_only=flag, max_num_seqs=4096, max_num_batched_tokens=4096)
        for flag in (False, True)
    )
    outcome(whole, "llava")
    stats = whole.stats()
    room = (text_only.stats()["kv_cache_tokens"] - stats["kv_cache_tokens"]) * stats["kv_cache_bytes_per_token"]
    assert 0 < stats["tower_weight_bytes"] < room < 2 * stats["tower_weight_bytes"]
