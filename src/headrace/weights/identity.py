"""Digests that name a model's files by their content. Whatever is stored about a model is keyed by these.

The hash is BLAKE3. It runs about as fast as a cached file is read, and unlike a checksum it cannot be made to collide,
so a crafted model cannot take over what is stored for another. The hub's own hashes are not used, since they would
miss a change to a file in its cache.
"""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from headrace.core import resources
from headrace.core.log import logger
from headrace.weights.cache import WeightCache
from headrace.weights.stored import StoredFile

_DIGEST_BYTES = 32
_RUN_BYTES = 64 << 20  # of a file, hashed by one thread. Another size would change the digests.
_READ_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16
_QUICK_BYTES = 16 << 20  # hashed in a few milliseconds
_SLOW_BYTES = 4 << 30
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems


def digest_of_fields(fields: object) -> str:
    """Of anything that JSON can hold."""
    return blake3(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def digest_of_arrays(arrays: Iterable[NDArray[Any]]) -> str:
    """Of their bytes, however those are divided among them."""
    digest = blake3()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class Digests:
    """Computes each digest once, and keeps the slow ones in `cache`. A pickle of it brings those that it knows."""

    def __init__(self, cache: WeightCache | None) -> None:
        self._cache = cache
        self._known: dict[str, str] = {}

    def of_files(self, files: Sequence[StoredFile]) -> str:
        """Of their contents in this order, wherever they lie and whatever they are named."""
        key = digest_of_fields([[str(file.real_path), *file.version, _sample(file)] for file in files])
        num_bytes = sum(file.version.num_bytes for file in files)
        # A file that was written in this tick of the clock could be written again and keep its version.
        is_settled = all(abs(time.time_ns() - file.version.changed_ns) > _CLOCK_TICK_NS for file in files)
        return self.once(key, lambda: _hash_files(files), num_bytes if is_settled else 0)

    def once(self, key: str, compute: Callable[[], str], num_bytes: int) -> str:
        """The digest that `compute` gives by reading `num_bytes`. `key` must determine it."""
        if key not in self._known:
            self._known[key] = self._cached(key, compute) if num_bytes > _QUICK_BYTES else compute()
        return self._known[key]

    def _cached(self, key: str, compute: Callable[[], str]) -> str:
        if self._cache is None:
            return compute()
        entry, digest = self._cache.entry(f"digest {key}"), np.zeros(_DIGEST_BYTES, np.uint8)
        if not entry.read(digest):
            digest[:] = list(bytes.fromhex(compute()))
        entry.keep([digest])
        return digest.tobytes().hex()


def _sample(file: StoredFile) -> str:
    """Tells apart the files of read-only images, in which every time may be zero."""
    digest = blake3()
    with file.open() as opened:
        for third in range(3):
            opened.seek(file.version.num_bytes * third // 3)
            digest.update(opened.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _hash_files(files: Sequence[StoredFile]) -> str:
    sizes = [file.version.num_bytes for file in files]
    if sum(sizes) > _SLOW_BYTES:
        logger.info("Reading %s of new files to identify them.", resources.format_bytes(sum(sizes)))
    runs = [(file, start) for file in files for start in range(0, file.version.num_bytes, _RUN_BYTES)]
    with ThreadPoolExecutor(resources.usable_cores()) as threads:
        return digest_of_fields([sizes, list(threads.map(lambda run: _hash_run(*run), runs))])


def _hash_run(file: StoredFile, start: int) -> str:
    digest = blake3()
    with file.open() as opened:
        opened.seek(start)
        for _ in range(start, min(start + _RUN_BYTES, file.version.num_bytes), _READ_BYTES):
            digest.update(opened.read(_READ_BYTES))
    return digest.hexdigest()
