"""Random weights, for measuring speed without a download. They depend on nothing but the tensor's name and shape."""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import FloatFormat, StoredFormat, Weight
from headrace.weights.tensor import dtype_of

_NUM_OFFSETS = 1 << 20


class DummyWeights:
    """Each row is a window on one stretch of noise, which is far quicker than drawing billions of numbers."""

    def __init__(self, stored_format: FloatFormat) -> None:
        self.identity = f"dummy {stored_format}"
        self._format = stored_format
        self._noise: NDArray[Any] = np.empty(0)

    def stored_format(self, name: str) -> StoredFormat:
        return self._format

    def column_order(self, name: str) -> None:
        return None

    def cache_scale(self, scope: str, part: str, format: str) -> float:
        return 0.0

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        shape = (count, *weight.stored_shape[1:])
        width, per_row = shape[-1] if len(shape) > 1 else 1, math.prod(shape[1:-1])
        if len(self._noise) < _NUM_OFFSETS + width:
            noise = 0.02 * np.random.default_rng(0).standard_normal(_NUM_OFFSETS + width, np.float32)
            self._noise = noise.astype(dtype_of(self._format))
        # An odd stride visits every offset before it repeats one.
        windows = np.arange(first * per_row, (first + count) * per_row)
        offsets = (zlib.crc32(weight.name.encode()) + 648_055 * windows) % _NUM_OFFSETS
        rows: NDArray[Any] = np.lib.stride_tricks.sliding_window_view(self._noise, width)[offsets].reshape(shape)
        is_norm = len(shape) == 1 and weight.name.endswith("weight")
        return (rows.astype(np.float32) + 1).astype(rows.dtype) if is_norm else rows
