"""Files are named by their content, which is hashed once."""

import os
import pickle
import shutil

import pytest

from headrace.weights import identity
from headrace.weights.cache import WeightCache
from headrace.weights.identity import Digests
from headrace.weights.stored import StoredFile

NUM_BYTES = 1 << 20


@pytest.fixture
def path(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(NUM_BYTES))
    return tmp_path / "weights"


@pytest.fixture
def cache(tmp_path):
    return WeightCache(tmp_path / "cache", 10**6, 0)


@pytest.fixture
def hashed(monkeypatch):
    """A list that grows whenever files are hashed. Small files count as large ones, and new files as old ones."""
    calls, original = [], identity._hash_files
    monkeypatch.setattr(identity, "_hash_files", lambda files: calls.append(1) or original(files))
    monkeypatch.setattr(identity, "_QUICK_BYTES", 0)
    monkeypatch.setattr(identity, "_CLOCK_TICK_NS", -1)
    return calls


def digest(path, cache=None):
    return Digests(cache).of_files([StoredFile(path)])


def test_a_file_is_hashed_once_for_each_version(path, cache, hashed):
    first = digest(path, cache)
    assert (digest(path, cache), len(hashed)) == (first, 1)
    state = path.stat()
    with path.open("r+b") as file:
        file.seek(NUM_BYTES // 2)
        file.write(b"\1")
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert digest(path, cache) == digest(path) != first


def test_a_file_that_was_just_written_is_hashed_again(path, cache, hashed, monkeypatch):
    monkeypatch.setattr(identity, "_CLOCK_TICK_NS", 10**15)
    assert (digest(path, cache) == digest(path, cache), len(hashed)) == (True, 2)


def test_a_damaged_record_is_not_believed(path, cache, hashed):
    first = digest(path, cache)
    (record,) = cache.folder.iterdir()
    record.write_bytes(bytes(record.stat().st_size))
    assert (digest(path, cache), len(hashed)) == (first, 2)


def test_a_rank_gets_the_known_digests_without_a_cache(path, hashed):
    digests = Digests(None)
    first = digests.of_files([StoredFile(path)])
    assert (pickle.loads(pickle.dumps(digests)).of_files([StoredFile(path)]), len(hashed)) == (first, 1)


def test_every_byte_counts_and_the_name_does_not(path, monkeypatch):
    monkeypatch.setattr(identity, "_RUN_BYTES", 4)
    monkeypatch.setattr(identity, "_READ_BYTES", 2)
    found = set()
    for data in (bytes(11), bytes(12), *(bytes(at) + b"\1" + bytes(10 - at) for at in range(11))):
        path.write_bytes(data)
        found.add(digest(path))
    assert len(found) == 13
    assert digest(shutil.copy(path, path.with_name("copy"))) == digest(path)
