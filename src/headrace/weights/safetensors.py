"""Reads safetensors files a few rows at a time.

The rows are read, not mapped: mapped pages would count towards the process's peak memory, and a file that shrank would
end it with SIGBUS.
"""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.text_files import LFS_SIGNATURE, lfs_message
from headrace.core.weight import FloatFormat
from headrace.weights.floats import DTYPES
from headrace.weights.tensor import Tensor

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FORMATS: dict[str, FloatFormat] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def read_file(path: Path) -> dict[str, Tensor]:
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(len(LFS_SIGNATURE))
            if opening == LFS_SIGNATURE:
                raise ModelError(lfs_message(path))
            header_bytes = int.from_bytes(opening[:8], "little")
            if header_bytes > min(file_bytes - 8, _MAX_HEADER_BYTES):
                raise _damaged(path, f"its {file_bytes} bytes do not begin with a whole safetensors header")
            file.seek(8)
            text = file.read(header_bytes)
    except OSError as error:
        raise _unreadable(path, error) from None
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise _damaged(path, "its header is not a JSON object")
    header.pop("__metadata__", None)
    return {name: _locate(path, name, entry, 8 + header_bytes, file_bytes) for name, entry in header.items()}


def _locate(path: Path, name: str, entry: object, data_offset: int, file_bytes: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if data_offset + end > file_bytes:
                raise _damaged(path, f"it has {file_bytes} bytes, but {show(name)} ends at byte {data_offset + end}")
            if dtype not in _FORMATS or end - begin == math.prod(shape) * DTYPES[_FORMATS[dtype]].itemsize:
                stored = _FORMATS.get(dtype, dtype)
                return Tensor(stored, tuple(shape), partial(_read_rows, path, data_offset + begin, stored, shape[1:]))
    raise _damaged(path, f"its entry for {show(name)} is inconsistent")


def _read_rows(path: Path, offset: int, dtype: str, row_shape: list[int], first: int, count: int) -> NDArray[Any]:
    rows = np.empty((count, *row_shape), DTYPES[dtype])
    try:
        with path.open("rb") as file:
            file.seek(offset + first * math.prod(row_shape) * rows.itemsize)
            num_bytes = file.readinto(rows.reshape(-1).view(np.uint8).data)
    except OSError as error:
        raise _unreadable(path, error) from None
    if num_bytes != rows.nbytes:
        raise _damaged(path, "it has shrunk while it was being read")
    return rows


def _damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged: {reason}. Delete it and download it again.")


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.")
