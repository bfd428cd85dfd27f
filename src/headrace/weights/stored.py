"""Reads runs of one version of a weight file.

They are read, not mapped: mapped pages would count towards the process's peak memory, and a file that shrank would
end it with SIGBUS.
"""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import ModelError
from headrace.core.text_files import LFS_SIGNATURE, lfs_message


class Version(NamedTuple):
    """Changes when a file is written to or replaced. It has no inode number, which some network mounts do not keep."""

    num_bytes: int
    modified_ns: int
    changed_ns: int  # unlike the other time, no program can set this one back

    @classmethod
    def of(cls, file: Path | int) -> "Version":
        state = os.stat(file)
        return cls(state.st_size, state.st_mtime_ns, state.st_ctime_ns)


class StoredFile:
    """A file as it was when it was found. A read gives that version's bytes, or raises."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.real_path = Path(os.path.realpath(path))
        with self._explaining():
            self.version = Version.of(self.real_path)

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """What was read is sound only once the block has ended."""
        with self._explaining(), self.real_path.open("rb") as file:
            yield file
            if Version.of(file.fileno()) != self.version:
                raise changed(self.path)

    def check_unchanged(self) -> None:
        """For what has been read by other means, through either path."""
        with self._explaining():
            if {Version.of(self.path), Version.of(self.real_path)} != {self.version}:
                raise changed(self.path)

    def read_opening(self, num_bytes: int) -> bytes:
        """Up to `num_bytes` from the start."""
        with self.open() as file:
            opening = file.read(max(min(num_bytes, self.version.num_bytes), len(LFS_SIGNATURE)))
        if opening.startswith(LFS_SIGNATURE):
            raise ModelError(lfs_message(self.path))
        return opening[:num_bytes]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelError(
                f"Cannot read {self.path}: {error.strerror}. Check the file and its permissions."
            ) from None


@dataclass(frozen=True, eq=False)
class FileRows:
    """Reads a tensor whose rows lie one after another from `offset`."""

    file: StoredFile
    offset: int
    dtype: np.dtype[Any]
    row_shape: Sequence[int]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def __call__(self, first: int, count: int) -> NDArray[Any]:
        rows = np.empty((count, *self.row_shape), self.dtype)
        with self.file.open() as file:
            file.seek(self.offset + first * self.row_bytes)
            num_bytes = file.readinto(rows.reshape(-1).view(np.uint8).data)
        if num_bytes != rows.nbytes:
            raise changed(self.file.path)
        return rows


def changed(path: Path) -> ModelError:
    return ModelError(f"{path} changed while it was being read. Try again once nothing is writing or replacing it.")


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged: {reason}. Delete it and download it again.")
