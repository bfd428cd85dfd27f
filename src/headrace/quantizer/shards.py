"""Writes safetensors files a piece at a time. The safetensors library needs all of a file's tensors in memory."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.weights.safetensors import DTYPE_NAMES

_SHARD_BYTES = 4 << 30
_CODES = {name: code for code, name in DTYPE_NAMES.items()}


class Shards:
    def __init__(self, folder: Path, header_bytes: int) -> None:
        """`header_bytes` is room for any shard's header, which is written last and padded with spaces."""
        self._folder, self._header_bytes = folder, -(-header_bytes // 8) * 8
        self._headers: list[dict[str, Any]] = []
        self._sizes: list[int] = []

    def add(self, name: str, values: NDArray[Any]) -> None:
        self.add_pieces(name, values.dtype, values.shape, [values])

    def add_pieces(self, name: str, dtype: np.dtype[Any], shape: Sequence[int], pieces: Iterable[NDArray[Any]]) -> None:
        num_bytes = math.prod(shape) * dtype.itemsize
        if not self._sizes or self._sizes[-1] + num_bytes > _SHARD_BYTES:
            self._headers.append({})
            self._sizes.append(0)
            self._path(len(self._sizes)).write_bytes(bytes(8 + self._header_bytes))
        offsets = [self._sizes[-1], self._sizes[-1] + num_bytes]
        self._headers[-1][name] = {"dtype": _CODES[dtype.name], "shape": list(shape), "data_offsets": offsets}
        self._sizes[-1] += num_bytes
        with self._path(len(self._sizes)).open("ab") as file:
            file.writelines(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data for piece in pieces)

    def finish(self) -> None:
        count = len(self._headers)
        files: dict[str, str] = {}
        for number, header in enumerate(self._headers, 1):
            text = json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":")).encode()
            assert len(text) <= self._header_bytes
            with self._path(number).open("r+b") as file:
                file.write(self._header_bytes.to_bytes(8, "little") + text.ljust(self._header_bytes))
                file.flush()
                os.fsync(file.fileno())
            filename = "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            self._path(number).rename(self._folder / filename)
            files |= dict.fromkeys(header, filename)
        if count > 1:
            index = {"metadata": {"total_size": sum(self._sizes)}, "weight_map": files}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _path(self, number: int) -> Path:
        return self._folder / f"shard-{number}"
