"""Reads runs of a weight file.

They are read, not mapped: mapped pages would count towards the process's peak memory, and a file that shrank would
end it with SIGBUS.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import ModelError
from headrace.core.text_files import LFS_SIGNATURE, lfs_message


def read_opening(path: Path, num_bytes: int) -> tuple[bytes, int]:
    """Up to `num_bytes` from the start, and the file's size."""
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(max(min(num_bytes, file_bytes), len(LFS_SIGNATURE)))
    except OSError as error:
        raise _unreadable(path, error) from None
    if opening.startswith(LFS_SIGNATURE):
        raise ModelError(lfs_message(path))
    return opening[:num_bytes], file_bytes


@dataclass(frozen=True, eq=False)
class FileRows:
    """Reads a tensor whose rows lie one after another from `offset`."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    row_shape: Sequence[int]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def __call__(self, first: int, count: int) -> NDArray[Any]:
        rows = np.empty((count, *self.row_shape), self.dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first * self.row_bytes)
                num_bytes = file.readinto(rows.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise _unreadable(self.path, error) from None
        if num_bytes != rows.nbytes:
            raise damaged(self.path, "it has shrunk while it was being read")
        return rows


def identity(paths: Sequence[Path]) -> str:
    """Changes when any of the files is written to or replaced."""
    try:
        states = [(path.resolve(), path.stat()) for path in paths]
    except OSError as error:
        raise _unreadable(Path(error.filename), error) from None
    return repr([(path, at.st_ino, at.st_size, at.st_mtime_ns, at.st_ctime_ns) for path, at in states])


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged: {reason}. Delete it and download it again.")


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.")
