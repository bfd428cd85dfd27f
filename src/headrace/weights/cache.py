"""A disposable cache of packed weights, so that quantising, repacking or hashing a model is done once.

An entry is one file: each buffer in turn, followed by a hash of the entry's key, its number and its bytes.
Only its owner can read it, since the model may be private.
"""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.core.log import logger
from headrace.core.options import EngineOptions

Buffer = NDArray[np.uint8]

# Raise it when Python code changes what an entry holds and no result changes. tests/weights/test_weight_cache.py pins
# the entries' bytes for each pair of revisions.
FORMAT_REVISION = 2
_OUR_FILES = re.compile(r"[0-9a-f]{32}\.(?:packed|\w+\.partial)")
_HASH_BYTES = 16
_ABANDONED_SECONDS = 600  # since a partial file was last written to


@dataclass(frozen=True)
class WeightCache:
    folder: Path
    max_bytes: int
    numerics_revision: int

    @classmethod
    def of(cls, options: EngineOptions, numerics_revision: int = 0) -> "WeightCache | None":
        """None if it is turned off."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "headrace"
        folder = Path(os.path.expanduser(options.weight_cache_dir or usual)).absolute()
        return cls(folder, int(options.weight_cache_gb * 1e9), numerics_revision) if options.weight_cache_gb else None

    def entry(self, key: str) -> "Entry":
        """`key` names the source, the formats and the native build. The revisions stand for the Python code."""
        versioned = f"{FORMAT_REVISION} {self.numerics_revision} {key}"
        return Entry(self, xxhash.xxh3_128_hexdigest(versioned.encode(errors="replace")))

    def make_room(self, num_bytes: int) -> None:
        """Removes what dead processes left half written, and then the entries that were used longest ago."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process is tidying too
                if not _OUR_FILES.fullmatch(path.name):
                    continue
                state = path.stat()
                if path.suffix == ".packed":
                    entries.append((state.st_mtime_ns, state.st_size, path))
                elif time.time() - state.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        excess = num_bytes + sum(size for _, size, _ in entries) - self.max_bytes
        for _, size, path in sorted(entries):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= size


class Entry:
    """Call `read` for each buffer, fill those that it cannot, and then call `keep` with all of them."""

    def __init__(self, cache: WeightCache, name: str) -> None:
        self._cache = cache
        self._path = cache.folder / f"{name}.packed"
        self._offset = self._num_read = 0
        self.is_whole = True

    def read(self, buffer: Buffer) -> bool:
        """A `buffer` of zeros is zeros again if this fails."""
        found = opened = False
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            opened = True
            file.seek(self._offset)
            found = file.readinto(buffer.data) == len(buffer) and file.read(_HASH_BYTES) == self._hash(
                self._num_read, buffer
            )
        if opened and not found:
            buffer.fill(0)
        self._offset += len(buffer) + _HASH_BYTES
        self._num_read += 1
        self.is_whole &= found
        return found

    def keep(self, buffers: Sequence[Buffer]) -> None:
        if self.is_whole:
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(self._path)
            return
        try:
            self._path.unlink(missing_ok=True)
            if self._offset <= self._cache.max_bytes:
                self._write(buffers)
        except OSError as error:
            logger.warning(
                "Cannot keep the packed weights in %s (%s), so the next load will hash or pack them again. "
                "Set weight_cache_dir, or weight_cache_gb=0.",
                self._cache.folder,
                error.strerror,
            )

    def _write(self, buffers: Sequence[Buffer]) -> None:
        self._cache.folder.mkdir(parents=True, exist_ok=True)
        self._cache.make_room(self._offset)
        descriptor, partial = tempfile.mkstemp(".partial", f"{self._path.stem}.", self._cache.folder)
        try:
            with open(descriptor, "wb") as file:
                for number, buffer in enumerate(buffers):
                    file.write(buffer.data)
                    file.write(self._hash(number, buffer))
            os.replace(partial, self._path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _hash(self, number: int, buffer: Buffer) -> bytes:
        digest = xxhash.xxh3_128(f"{self._path.name} {number}".encode())
        digest.update(buffer.data)
        return digest.digest()
