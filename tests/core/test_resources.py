"""Threads and cache size follow the container's limits."""

import os

import pytest
from support.hosts import write_tree

from headrace import LLM
from headrace.core import resources


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cores_follow_the_quota(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    write_tree(tmp_path, {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert resources.usable_cores(tmp_path) == cores


def test_hyperthreads_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": ("0-1", "2-3")[n // 2] for n in range(4)
    }
    assert resources.usable_cores(write_tree(tmp_path, siblings)) == 2


def test_memory_follows_the_limit_less_what_cannot_be_reclaimed(tmp_path):
    files = {"max": "150000000", "high": "max", "current": "90000000", "stat": "anon 1\ninactive_file 60000000\n"}
    write_tree(
        tmp_path, {"proc/self/cgroup": "0::/"} | {f"sys/fs/cgroup/memory.{k}": text for k, text in files.items()}
    )
    assert resources.available_memory(tmp_path) == 120_000_000


def test_the_cache_fits_the_limit_and_is_logged(tiny, monkeypatch, caplog):
    monkeypatch.setattr(resources, "available_memory", lambda: 150_000_000)
    monkeypatch.setattr(resources, "usable_cores", lambda *_: 1)
    stats = LLM(tiny("qwen2")).stats()
    assert 1e6 < stats["kv_cache_tokens"] * stats["kv_cache_bytes_per_token"] < 10e6
    assert f"1 thread ({stats['isa']}), a KV cache of {stats['kv_cache_tokens']} tokens" in caplog.text


def test_a_bidirectional_model_leaves_room_for_a_whole_prompt_s_activations(tiny, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 150_000_000)
    causal, whole = (
        LLM(tiny("qwen2"), hf_overrides={"is_causal": flag}).stats()["kv_cache_tokens"] for flag in (True, False)
    )
    assert 0 < whole < causal / 10
