"""The prefix cache on disk, through `LLM` and the server."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import pinned, seeded, seeded_qwen4
from support.scoring import bits
from support.servers import Server

from headrace import LLM, LoRARequest, OptionError, SamplingParams
from headrace.scheduler.cache.disk import saver

PROMPT = seeded.token_ids("prompt", 150)
CACHED = 144
PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True)
CONFIGS = {
    "dense": pinned.QWEN2,
    "window": pinned.QWEN2 | pinned.WINDOW,
    "hybrid": pinned.QWEN3_NEXT,
    "shared": pinned.GEMMA4,
    "indexed": pinned.QWEN4_MOE,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in CONFIGS}
    for name, folder in folders.items():
        tensors = (seeded_qwen4 if name == "indexed" else seeded).tensors_of(CONFIGS[name])
        seeded.write_checkpoint(folder, CONFIGS[name], tensors)
        seeded.write_tokenizer(folder)
    return folders


def ask(llm, salt="", **keywords):
    (result,) = llm.generate({"prompt_token_ids": PROMPT, "cache_salt": salt}, PARAMS, use_tqdm=False, **keywords)
    return result.num_cached_tokens, bits(result.outputs[0])


def load(model, folder, **options):
    return LLM(model, prefix_cache_dir=folder, num_threads=1, **options)


def ask_once(model, folder, **options):
    with load(model, folder, **options) as llm:
        return ask(llm)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("dense", "float16"), ("dense", "fp8"), ("window", "float32"), ("window", "int8"), ("hybrid", "auto")],
)
def test_a_restart_finds_the_prompt_and_gives_the_same_bits(models, tmp_path, name, dtype, backend):
    # On torch only equal chunks give equal bits, so there are no drafts, and the yardstick is a hit in memory.
    options = {"kv_cache_dtype": dtype, "backend": backend, "speculative_config": {"method": "none"}}
    with load(models[name], tmp_path, **options) as llm:
        cold, warm = ask(llm), ask(llm)
    assert (cold[0], warm[0]) == (0, CACHED)
    assert backend == "torch" or cold[1] == warm[1]
    with load(models[name], tmp_path, **options) as llm:
        assert ask(llm) == ask(llm) == warm
        metrics = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert metrics["vllm:external_prefix_cache_hits"] == CACHED
    assert metrics["vllm:external_prefix_cache_queries"] == 2 * len(PROMPT) - CACHED


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("hybrid", {"tensor_parallel_size": 3}),
        ("hybrid", {"pipeline_parallel_size": 2}),
        ("window", {"context_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("shared", {"pipeline_parallel_size": 2, "pipeline_layer_partition": "2,2"}),
        ("indexed", {"tensor_parallel_size": 2}),
    ],
    ids=["tensor", "pipeline", "context", "shared", "indexed"],
)
def test_a_split_writes_and_reads_what_one_process_does(models, tmp_path, name, split):
    _, expected = ask_once(models[name], tmp_path)
    with load(models[name], tmp_path, max_num_batched_tokens=32, **split) as llm:
        assert ask(llm) == (CACHED, expected)
        assert ask(llm, "theirs") == (0, expected)
    with load(models[name], tmp_path) as llm:
        assert ask(llm, "theirs") == (CACHED, expected)


def test_only_the_same_weights_precision_and_salt_find_an_entry(models, tmp_path):
    folder, moved = tmp_path / "cache", shutil.copytree(models["dense"], tmp_path / "moved")
    ask_once(models["dense"], folder)
    with load(moved, folder, max_model_len=200, logprobs_mode="raw_logits") as llm:
        assert [ask(llm, salt)[0] for salt in ("", "other")] == [CACHED, 0]
    others = [{"quantization": "int8"}, {"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "fp8"}, {"dtype": "bfloat16"}]
    for options in [*others, {"hf_overrides": {"rope_theta": 5e5}}, {"backend": "torch"}]:
        assert ask_once(moved, folder, **options)[0] == 0
    tensors = seeded.tensors_of(CONFIGS["dense"])
    tensors["model.layers.0.self_attn.k_proj.weight"][40, 7] += 1
    assert ask_once(seeded.write_checkpoint(moved, CONFIGS["dense"], tensors), folder)[0] == 0


def test_an_adapter_is_known_by_its_content(models, tmp_path):
    def ask_adapted(name, rank, **options):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        seeded.write_lora(tmp_path / name, seeded.tensors_of(CONFIGS["dense"]), rank)
        with load(models["dense"], tmp_path / "cache", enable_lora=True, **options) as llm:
            return ask(llm, lora_request=LoRARequest(name, ord(name), str(tmp_path / name)))

    ask_once(models["dense"], tmp_path / "cache")
    num_cached, expected = ask_adapted("a", 4)
    assert ask_adapted("b", 4) == (CACHED, expected)
    assert num_cached == ask_adapted("a", 6)[0] == ask_adapted("b", 4, lora_dtype="float16")[0] == 0


def test_a_draft_model_reads_the_prompt_for_itself(models, tmp_path):
    _, expected = ask_once(models["dense"], tmp_path)
    drafts = {"model": models["dense"], "num_speculative_tokens": 2}
    assert ask_once(models["dense"], tmp_path, speculative_config=drafts) == (CACHED, expected)


def test_a_reset_reaches_the_disk_only_if_asked(models, tmp_path):
    with load(models["hybrid"], tmp_path) as llm:
        ask(llm)
        llm.reset_prefix_cache()
        assert ask(llm)[0] == llm.stats()["num_disk_cached_tokens"] == CACHED
        llm.reset_prefix_cache(reset_connector=True)
        assert not list(tmp_path.rglob("*.prefix"))
        assert ask(llm)[0] == 0


def test_a_full_disk_stops_only_the_writing(models, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _, expected = ask_once(models["dense"], tmp_path)
    files = set(tmp_path.rglob("*"))
    with load(models["dense"], tmp_path) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", refuse)
            assert [ask(llm, salt) for salt in ("a", "b", "")] == [(0, expected), (0, expected), (CACHED, expected)]
            llm.reset_prefix_cache()
        assert set(tmp_path.rglob("*")) == files
        monkeypatch.setattr(saver, "_RETRY_SECONDS", 0)
        ask(llm, "a")
    assert len(set(tmp_path.rglob("*")) - files) == CACHED // 16
    assert caplog.text.count("No space left") == 1


SLOW_EXIT = """
import sys, time
from headrace import LLM, SamplingParams
from headrace.scheduler.cache.disk.folder import PrefixFolder
write = PrefixFolder.write
PrefixFolder.write = lambda *arguments: time.sleep(0.3) or write(*arguments)
llm = LLM(sys.argv[1], prefix_cache_dir=sys.argv[2], num_threads=1)
llm.generate([eval(sys.argv[3])], SamplingParams(max_tokens=1))
"""


def test_an_llm_that_is_never_closed_finishes_its_writes(models, tmp_path):
    subprocess.run([sys.executable, "-c", SLOW_EXIT, models["dense"], tmp_path, str(PROMPT)], check=True)
    llm = load(models["dense"], tmp_path)
    assert [ask(llm, salt)[0] for salt in ("", "dropped")] == [CACHED, 0]
    del llm
    gc.collect()
    assert len(list(tmp_path.rglob("*.prefix"))) == 2 * CACHED // 16


def test_a_key_keeps_its_prefixes_through_a_restart_and_a_new_order(models, tmp_path):
    def num_cached(server, key):
        body = {"prompt": PROMPT, "max_tokens": 1}
        reply = server.http.post("/v1/completions", json=body, headers={"x-api-key": key}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = ["--prefix-cache-dir", tmp_path, "--prefix-cache-dir-bytes", "1G", "--num-threads", 1]
    ask_once(models["hybrid"], tmp_path)
    with Server(models["hybrid"], *flags, "--api-key", "first-key") as server:
        assert num_cached(server, "first-key") == 0
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
    with Server(models["hybrid"], *flags, "--api-key", "new-key", "--api-key", "first-key", key="new-key") as server:
        assert [num_cached(server, key) for key in ("new-key", "first-key")] == [0, CACHED]
        assert server.http.post("/reset_prefix_cache?reset_external=maybe").status_code == 400
        server.post("/reset_prefix_cache?reset_external=true")
        assert num_cached(server, "first-key") == 0


def test_bad_options_are_refused_by_name(models, tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"prefix_cache_dir": tmp_path / "file"}, "a file is in the way"),
        ({"prefix_cache_dir": ""}, "prefix_cache_dir"),
        ({"prefix_cache_dir_bytes": 0}, "prefix_cache_dir_bytes"),
        ({"enable_prefix_caching": False}, "enable_prefix_caching"),
        ({"backend": "reference"}, "prefix_cache_dir.*'reference'"),
    ]:
        with pytest.raises(OptionError, match=message):
            LLM(models["dense"], **{"prefix_cache_dir": tmp_path} | options)
