"""Reads safetensors checkpoints a few rows at a time.

The rows are read, not mapped: mapped pages would count towards the process's peak memory, and a file that shrank would
end it with SIGBUS.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.text_files import LFS_SIGNATURE, lfs_message
from headrace.core.weight import FloatFormat, Weight
from headrace.weights.files import ModelFiles
from headrace.weights.floats import DTYPES

_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FORMATS: dict[str, FloatFormat] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file


class Checkpoint:
    """The tensors of one file, or of all the shards that an index names."""

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        self.tensors: dict[str, StoredTensor] = {}
        for path in _shard_paths(files):
            for name, tensor in _read_header(path).items():
                if (other := self.tensors.setdefault(name, tensor)) is not tensor:
                    raise ModelError(
                        f"The tensor {show(name)} is in both {other.path} and {path}. Download them again."
                    )

    def stored_format(self, name: str) -> FloatFormat:
        dtype = self.tensors[name].dtype
        if dtype not in _FORMATS:
            raise ModelError(
                f"The tensor {name} of {self.name} is stored as {show(dtype)}. "
                "Use a float32, float16 or bfloat16 checkpoint; quantization='int8' or 'int4' quantises it on loading."
            )
        return _FORMATS[dtype]

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        tensor = self.tensors[weight.name]
        rows = np.empty((count, *tensor.shape[1:]), DTYPES[self.stored_format(weight.name)])
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset + first * rows.strides[0])
                num_bytes = file.readinto(rows.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise _unreadable(tensor.path, error) from None
        if num_bytes != rows.nbytes:
            raise _damaged(tensor.path, f"it ends inside {weight.name}")
        return rows


def _shard_paths(files: ModelFiles) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    if not files.find(_INDEX):
        files.refuse_missing(f"model.safetensors or {_INDEX} (pickled .bin weights can run code, so they are not read)")
    shards = files.json(_INDEX).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(isinstance(shard, str) for shard in shards.values())):
        raise _damaged(files.require(_INDEX), "it has no weight_map from tensors to files")
    return [files.require(shard) for shard in sorted(set(shards.values()))]


def _read_header(path: Path) -> dict[str, StoredTensor]:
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


def _locate(path: Path, name: str, entry: object, data_offset: int, file_bytes: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if data_offset + end > file_bytes:
                raise _damaged(path, f"it has {file_bytes} bytes, but {show(name)} ends at byte {data_offset + end}")
            if dtype not in _FORMATS or end - begin == math.prod(shape) * DTYPES[_FORMATS[dtype]].itemsize:
                return StoredTensor(path, dtype, tuple(shape), data_offset + begin)
    raise _damaged(path, f"its entry for {show(name)} is inconsistent")


def _damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged: {reason}. Delete it and download it again.")


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.")
