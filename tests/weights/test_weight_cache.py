"""The cache of packed weights saves work, and never changes a result."""

import hashlib
import os
import random
import shutil
from functools import partial

import pytest
from support import pinned
from support.checkpoints import edit_tensors
from support.scoring import our_logprobs, random_tokens

from headrace import LLM
from headrace.backends.cpu import packing
from headrace.loading import int4_rescale, prepare
from headrace.weights import cache

# What the entries hold for some of the pinned cases, by format revision and numerics revision.
ENTRY_DIGESTS = {
    (2, 2): {
        "int8": "ff426810bc9a",
        "int4": "7870780a5969",
        "int4-qwen3_next": "35ae633ae03d",
        "gptq-4-reordered": "7750c9892c71",
        "gptq-experts": "1c9defc051e4",
        "awq": "178d36b0f58f",
        "fp8-blocks": "a3b3a7656cfc",
        "compressed-int4-zero-points": "151d48f5a3b2",
    }
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "packed"


@pytest.fixture
def load(qwen_copy, folder, monkeypatch):
    """Returns the logprobs, and how many matrices had to be packed or probes run."""
    packed, fill, probe = [], packing._fill, int4_rescale._probe
    monkeypatch.setattr(int4_rescale, "_probe", lambda *arguments: packed.append(1) or probe(*arguments))
    monkeypatch.setattr(packing, "_fill", lambda *arguments: packed.append(1) or fill(*arguments))

    def run(**options):
        packed.clear()
        llm = LLM(qwen_copy, **{"quantization": "int4", "weight_cache_dir": folder} | options)
        return our_logprobs(llm, random_tokens(20)).tolist(), len(packed)

    return run


def test_the_work_is_done_once_unless_the_cache_is_off(load, folder):
    logprobs, count = load(weight_cache_gb=0)
    assert not folder.exists()
    assert [load(), load(), load(weight_cache_gb=0)] == [(logprobs, count), (logprobs, 0), (logprobs, count)]


def test_the_key_has_the_source_the_options_the_build_and_the_revisions(load, qwen_copy, monkeypatch):
    _, count = load()
    assert load(quantization="int8") == load(quantization="int8", weight_cache_gb=0)
    before = (qwen_copy / "model.safetensors").stat()
    edit_tensors(qwen_copy, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][50].mul_(-3))
    os.utime(qwen_copy / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load() == load(weight_cache_gb=0)
    monkeypatch.setattr(int4_rescale, "build_id", lambda: "another")
    monkeypatch.setattr(packing, "build_id", lambda: "another")
    assert load()[1] == count
    monkeypatch.setattr(cache, "FORMAT_REVISION", -1)
    assert load()[1] == count
    monkeypatch.setattr(prepare, "_NUMERICS_REVISION", -1)
    assert load()[1] == count


def test_entries_change_only_with_a_revision(tmp_path, folder, monkeypatch):
    """If this fails, an entry that an earlier commit wrote would be misread. Raise cache.FORMAT_REVISION."""
    kept = []
    monkeypatch.setattr(cache.Entry, "keep", lambda _, buffers: kept.extend(map(bytes, buffers)))
    monkeypatch.setattr(pinned, "load", partial(LLM, kv_cache_tokens=1024, num_threads=1, weight_cache_dir=folder))

    def digest(name):
        kept.clear()
        (tmp_path / name).mkdir()
        pinned.CASES[name](tmp_path / name)
        assert kept
        return hashlib.sha256(b"".join(kept)).hexdigest()[:12]

    expected = ENTRY_DIGESTS[cache.FORMAT_REVISION, prepare._NUMERICS_REVISION]
    assert {name: digest(name) for name in expected} == expected


@pytest.mark.parametrize("index", [0, 1], ids=["factors", "matrices"])
def test_a_damaged_entry_is_rebuilt(load, folder, index):
    expected, _ = load()
    path = sorted(folder.iterdir(), key=lambda path: path.stat().st_size)[index]
    whole, rng = path.read_bytes(), random.Random(0)
    flipped = [bytes(whole[:at]) + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in rng.sample(range(len(whole)), 6)]
    for data in (b"", whole[:-1], whole[: len(whole) // 2], bytes(len(whole)), *flipped):
        path.write_bytes(data)
        logprobs, count = load()
        assert (logprobs, count > 0, path.read_bytes() == whole) == (expected, True, True)


def test_it_stays_within_its_size_and_removes_only_its_own_files(load, folder):
    load(quantization="int8")
    (older,) = folder.iterdir()
    size = older.stat().st_size
    abandoned, foreign = folder / f"{'0' * 32}.x.partial", folder / "notes.packed"
    for path in (abandoned, foreign):
        path.write_bytes(bytes(size))
        os.utime(path, (0, 0))
    load(weight_cache_gb=1.2 * size / 1e9)
    assert [path.exists() for path in (older, abandoned, foreign)] == [False, False, True]
    load(quantization="int8", weight_cache_gb=0.9 * size / 1e9)
    assert len(list(folder.iterdir())) == 3
    assert not older.exists()


def test_a_folder_that_cannot_be_written_only_warns(load, folder, caplog):
    folder.write_text("a file in the way")
    assert load() == load(weight_cache_gb=0)
    assert "Cannot keep the packed weights" in caplog.text


def test_only_their_owner_can_read_the_entries(load, folder):
    load()
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}


def test_a_copy_of_a_model_uses_its_entries(load, qwen_copy):
    logprobs, _ = load()
    moved = qwen_copy.rename(qwen_copy.with_name("moved"))
    shutil.copytree(moved, qwen_copy)
    assert load() == (logprobs, 0)
