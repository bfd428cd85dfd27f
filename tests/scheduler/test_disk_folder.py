"""The files of the prefix cache on disk."""

import os
import stat
import threading
import time

import numpy as np
import pytest

from headrace.core.cache_groups import FULL_ATTENTION, RECURRENT
from headrace.scheduler.cache.disk.folder import Entry, PrefixFolder

PAGE, SIZE = 4096, 4000  # so an entry takes one page, as the ledger does


def folder_for(path, num_entries=100, identity="a"):
    return PrefixFolder(path / "cache", PAGE * (1 + num_entries), identity * 64)


def entry(number):
    return Entry(FULL_ATTENTION, b"%d" % number)


def write(folder, *numbers, used_ns=None):
    folder.write((entry(n), used_ns or time.time_ns(), np.full(SIZE, n % 256, np.uint8)) for n in numbers)


def kept(folder, count=20):
    data = np.empty(SIZE, np.uint8)
    return [n for n in range(count) if folder.read(entry(n), data) and (data == n % 256).all()]


def test_the_least_recently_used_gives_way_whoever_used_it(tmp_path):
    one, other = folder_for(tmp_path, 3), folder_for(tmp_path, 3)
    write(one, 0, 1)
    write(other, 2, 3)
    assert kept(one) == [1, 2, 3]
    assert one.touch(entry(1), time.time_ns())
    assert not one.touch(entry(0), time.time_ns())
    write(other, 4)
    write(other, 5, used_ns=1)
    assert kept(one) == [1, 3, 4]


def test_two_writers_stay_within_one_bound(tmp_path):
    def fill(first):
        folder = folder_for(tmp_path, 10)
        for number in range(first, first + 100):
            write(folder, number)

    threads = [threading.Thread(target=fill, args=(first,)) for first in (0, 50)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(kept(folder_for(tmp_path), 150)) == len(list(tmp_path.glob("cache/*.prefix"))) == 10


def test_entries_are_of_one_model_and_one_group(tmp_path):
    one, other = folder_for(tmp_path), folder_for(tmp_path, identity="b")
    write(one, 0)
    write(other, 1)
    assert (kept(one), kept(other)) == ([0], [1])
    assert not one.has(Entry(RECURRENT, entry(0).prefix_hash))
    one.clear()
    assert (kept(one), kept(other)) == ([], [1])


DAMAGES = {
    "flipped": lambda path, _: path.write_bytes(b"?" + path.read_bytes()[1:]),
    "cut short": lambda path, _: os.truncate(path, SIZE),
    "empty": lambda path, _: os.truncate(path, 0),
    "longer": lambda path, _: path.write_bytes(path.read_bytes() + b"?"),
    "another entry": lambda path, other: path.write_bytes(other.read_bytes()),
    "a link": lambda path, other: (path.unlink(), path.symlink_to(other)),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(tmp_path, damage):
    folder = folder_for(tmp_path)
    write(folder, 0)
    (first,) = tmp_path.glob("cache/*.prefix")
    write(folder, 1)
    (second,) = set(tmp_path.glob("cache/*.prefix")) - {first}
    DAMAGES[damage](first, second)
    assert kept(folder) == [1]
    write(folder, 0)
    assert kept(folder) == [0, 1]


@pytest.mark.parametrize("ledger", [b"", bytes(24), b"?" * 10_000], ids=["empty", "void", "foreign"])
def test_after_a_crash_the_entries_are_counted_again(tmp_path, ledger):
    write(folder_for(tmp_path), 0, 1, 2)
    (tmp_path / "cache/headrace.ledger").write_bytes(ledger)
    (tmp_path / "cache/headrace.partial").write_bytes(b"half")
    write(folder := folder_for(tmp_path, 3), 3)
    assert kept(folder) == [1, 2, 3]
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/*")) == 3 * (SIZE + 16) + 24


def test_a_lower_bound_evicts_only_entries_and_first_those_of_a_wrong_clock(tmp_path):
    write(folder_for(tmp_path), 0, 1)
    write(folder_for(tmp_path), 2, used_ns=2 * time.time_ns())
    foreign = [tmp_path / "cache" / name for name in ("notes.prefix", "0" * 64, "a.partial")]
    for path in foreign:
        path.write_bytes(bytes(5 * PAGE))
        os.utime(path, (0, 0))
    (folder := folder_for(tmp_path, 1)).trim()
    assert kept(folder) == [1]
    assert all(path.exists() for path in foreign)


def test_it_is_private_under_any_umask(tmp_path):
    umask = os.umask(0)
    try:
        write(folder_for(tmp_path / "a" / "b"), 0)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
