"""A weight's values as NumPy arrays."""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import ModelError
from headrace.core.weight import Weight, WeightSource, pieces

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
_PIECE_VALUES = 1 << 21  # loading holds one piece beside the packed weights


def read_pieces(source: WeightSource, weight: Weight) -> Iterator[NDArray[Any]]:
    """`weight`'s rows in order, a multiple of 16 or one expert at a time: in its float format, or else as stored."""
    max_rows = 16 * max(1, _PIECE_VALUES // 16 // math.prod(weight.shape[1:]))
    if weight.axes[0].name == "experts":
        max_rows = 1
    for ranges in pieces(weight, max_rows):
        parts = [source.read_rows(weight, rows.start, len(rows)) for rows in ranges]
        stored = parts[0] if len(parts) == 1 else np.concatenate(parts)
        with np.errstate(over="ignore"):
            values = stored.astype(DTYPES.get(weight.format, stored.dtype), copy=False)
        if values is not stored and weight.format == "float16" and np.isinf(values).any():
            raise ModelError(f"{weight.name} has values beyond float16's range. Use dtype='auto' or 'bfloat16'.")
        yield values


def read_floats(source: WeightSource, weight: Weight) -> NDArray[np.float32]:
    return np.concatenate([piece.astype(np.float32) for piece in read_pieces(source, weight)])


def unquantizable(weight: Weight) -> ModelError:
    return ModelError(
        f"{weight.name} has values that are not finite, or too large for {weight.format}. "
        "The checkpoint is probably damaged: download it again, or load it without quantization."
    )
