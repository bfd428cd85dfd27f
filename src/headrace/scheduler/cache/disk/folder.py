"""The files of the prefix cache on disk, and the bound on their size.

An entry is one file: a block or a state, followed by a checksum of its name and its bytes. Nothing is synced, since the
checksum exposes what a crash leaves. A file's time of modification says when it was last used.

Any number of processes and models may share the folder. Readers take no lock. A writer locks the ledger, a small file
that holds the entries' total size.
"""

import contextlib
import fcntl
import hashlib
import heapq
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.core.cache_groups import CacheGroup

Bytes = NDArray[np.uint8]

_ENTRY_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{48}\.prefix")
_LEDGER, _PARTIAL = "headrace.ledger", "headrace.partial"
_CHECKSUM_BYTES, _TOTAL_BYTES = 16, 8
_PAGE_BYTES = 4096  # file systems round a file up to this
_NUM_CANDIDATES = 8192  # for eviction, that one listing of the folder yields
_FUTURE_NS = 60 * 10**9  # a time this far ahead comes from a wrong clock, and must not protect its entry


class Entry(NamedTuple):
    """A group's block that ends a prefix, or its state after that prefix."""

    group: CacheGroup
    prefix_hash: bytes


class PrefixFolder:
    """One model's view of the folder. Any thread may read it, and one thread may change it."""

    def __init__(self, path: Path, max_bytes: int, identity: str) -> None:
        """`identity` is a hexadecimal digest of all that decides an entry's bytes, apart from its prefix."""
        self.path, self.max_bytes = path, max_bytes
        self.num_bytes = 0  # of all models' entries and the ledger, when this process last held the lock
        self._identity = identity
        self._candidates: list[tuple[int, str]] = []  # times of last use and names, the oldest last

    def has_room_for(self, num_bytes: int) -> bool:
        """Whether an entry of this size would fit into the empty folder."""
        return _PAGE_BYTES + _on_disk(num_bytes + _CHECKSUM_BYTES) <= self.max_bytes

    def has(self, entry: Entry) -> bool:
        return os.access(self._file(entry), os.R_OK)

    def read(self, entry: Entry, data: Bytes) -> bool:
        """Fills `data`. False if the entry is missing, damaged or of another size."""
        path = self._file(entry)
        try:
            with open(path, "rb", opener=_open_private) as file:
                is_whole = file.readinto(data.data) == len(data)
                return is_whole and file.read(_CHECKSUM_BYTES + 1) == _checksum(os.path.basename(path), data.data)
        except OSError:
            return False

    def read_ahead(self, entries: Iterable[Entry]) -> None:
        """Has the system begin on all of them at once, where it can. One by one, each would wait for the disk."""
        for entry in entries if hasattr(os, "posix_fadvise") else ():
            with contextlib.suppress(OSError), open(self._file(entry), "rb", 0, opener=_open_private) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def touch(self, entry: Entry, used_ns: int) -> bool:
        """Marks it as used then, unless it has been used since. False if it is missing."""
        path = self._file(entry)
        try:
            if _last_use(os.lstat(path)) < used_ns:
                os.utime(path, ns=(used_ns, used_ns), follow_symlinks=False)
        except OSError:
            return False
        return True

    def write(self, entries: Iterable[tuple[Entry, int, Bytes]]) -> None:
        """Each comes with the time of its use, and evicts only entries that were used earlier. It raises OSError."""
        with self._locked():
            for entry, used_ns, data in entries:
                if self.read(entry, np.empty_like(data)):
                    self.touch(entry, used_ns)
                    continue
                path, num_bytes = self._file(entry), _on_disk(len(data) + _CHECKSUM_BYTES)
                if os.path.isdir(path):
                    continue
                self._remove(os.path.basename(path))  # a damaged one
                if self.has_room_for(len(data)) and self._make_room(num_bytes, used_ns):
                    self._write_file(path, data, used_ns)
                    self.num_bytes += num_bytes

    def trim(self) -> None:
        """Counts the entries afresh, and evicts what exceeds the bound. It raises OSError."""
        with self._locked():
            self._list()
            self._make_room(0, time.time_ns() + _FUTURE_NS)

    def clear(self) -> None:
        """Removes this model's entries. It raises OSError."""
        with self._locked():
            for name, _ in list(self._entries()):
                if name.startswith(self._identity[:16]):
                    self._remove(name)

    def _file(self, entry: Entry) -> str:
        key = f"{self._identity} {entry.group.kind} {entry.group.window} {entry.prefix_hash.hex()}"
        return f"{self.path}/{self._identity[:16]}-{hashlib.blake2b(key.encode(), digest_size=24).hexdigest()}.prefix"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The ledger is void meanwhile, so whoever comes after a crash or an error counts the entries again."""
        make_private_folder(self.path)  # which the user may have deleted
        ledger = _open_private(self.path / _LEDGER, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            record = os.pread(ledger, _TOTAL_BYTES + _CHECKSUM_BYTES, 0)
            total = record[:_TOTAL_BYTES]
            if record == total + _checksum(_LEDGER, total):
                self.num_bytes = int.from_bytes(total, "little")
                os.pwrite(ledger, bytes(len(record)), 0)
            else:
                os.ftruncate(ledger, 0)
                (self.path / _PARTIAL).unlink(missing_ok=True)
                self._list()
            yield
            total = max(_PAGE_BYTES, self.num_bytes).to_bytes(_TOTAL_BYTES, "little")
            os.pwrite(ledger, total + _checksum(_LEDGER, total), 0)
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing would not do it if a forked child has the descriptor
            os.close(ledger)

    def _write_file(self, path: str, data: Bytes, used_ns: int) -> None:
        partial = self.path / _PARTIAL
        partial.unlink(missing_ok=True)
        try:
            with open(partial, "xb", opener=_open_private) as file:
                file.write(data.data)
                file.write(_checksum(os.path.basename(path), data.data))
            os.utime(partial, ns=(used_ns, used_ns))
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, num_bytes: int, used_ns: int) -> bool:
        while self.num_bytes + num_bytes > self.max_bytes:
            if not self._candidates:
                self._list()
                if not self._candidates:
                    return self.num_bytes + num_bytes <= self.max_bytes
                continue
            listed_ns, name = self._candidates[-1]
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                if _last_use(os.lstat(self.path / name)) == listed_ns:  # and otherwise it has been used since
                    if listed_ns >= used_ns:
                        return False
                    self._remove(name)
            self._candidates.pop()
        return True

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            state = os.lstat(self.path / name)
            os.unlink(self.path / name)
            self.num_bytes -= _on_disk(state.st_size) * stat.S_ISREG(state.st_mode)

    def _list(self) -> None:
        def counted() -> Iterator[tuple[int, str]]:
            for name, state in self._entries():
                self.num_bytes += _on_disk(state.st_size)
                yield _last_use(state), name

        self.num_bytes = _PAGE_BYTES
        self._candidates = heapq.nsmallest(_NUM_CANDIDATES, counted())[::-1]

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        with os.scandir(self.path) as files:
            for file in files:
                if _ENTRY_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        yield file.name, file.stat(follow_symlinks=False)


def make_private_folder(path: Path) -> None:
    """And any missing parents, which are private too. It raises if the folder is another user's."""
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
    state = path.stat()
    if {state.st_uid, path.lstat().st_uid} != {os.geteuid()}:
        raise PermissionError(0, f"{path} belongs to another user")
    if state.st_mode & 0o077:
        path.chmod(stat.S_IMODE(state.st_mode) & 0o700)


def _open_private(path: str | Path, flags: int) -> int:
    """A link or a pipe in an entry's place is neither followed nor waited for."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    digest.update(data)
    return digest.digest()


def _on_disk(num_bytes: int) -> int:
    return -(-num_bytes // _PAGE_BYTES) * _PAGE_BYTES


def _last_use(state: os.stat_result) -> int:
    return state.st_mtime_ns if state.st_mtime_ns < time.time_ns() + _FUTURE_NS else 0
