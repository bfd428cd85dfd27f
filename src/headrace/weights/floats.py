"""A weight's values as NumPy arrays."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import ModelError
from headrace.core.weight import Quantized, Weight, WeightSource, pieces
from headrace.weights.gguf.blocks import decode_blocks
from headrace.weights.records import decode_records
from headrace.weights.tensor import Order, Tensor, dtype_of

Floats = NDArray[np.float32]

_PIECE_VALUES = 1 << 21  # loading holds one piece beside the packed weights


def read_pieces(source: WeightSource, weight: Weight) -> Iterator[NDArray[Any]]:
    """`weight`'s rows in order, a multiple of 16 or one expert at a time: in its float format, or else as stored."""
    max_rows = 16 * max(1, _PIECE_VALUES // 16 // math.prod(weight.shape[1:]))
    if weight.axes[0].name == "experts":
        max_rows = 1
    stored_format = source.stored_format(weight.name)
    for ranges in pieces(weight, max_rows):
        parts = [source.read_rows(weight, rows.start, len(rows)) for rows in ranges]
        stored = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if weight.outputs:
            stored = np.ascontiguousarray(stored[:, weight.outputs.start : weight.outputs.stop])
        if weight.format == stored_format or weight.is_rotated:
            yield stored
            continue
        if isinstance(stored_format, Quantized):
            order = source.column_order(weight.name)
            stored = _decode(stored_format, stored, weight.shape[-1], _of_rows(order, ranges[0].start, len(stored)))
        with np.errstate(over="ignore"):
            values = stored.astype(dtype_of(str(weight.format)), copy=False)
        if weight.format == "float16" and np.isinf(values).any():
            raise ModelError(f"{weight.name} has values beyond float16's range. Use dtype='auto' or 'bfloat16'.")
        yield values


def read_floats(source: WeightSource, weight: Weight) -> Floats:
    """Quantised values are decoded, and those that are to be quantised on loading are not yet."""
    floats = replace(weight, format="float32") if isinstance(weight.format, Quantized) else weight
    return np.concatenate([piece.astype(np.float32, copy=False) for piece in read_pieces(source, floats)])


def as_floats(tensor: Tensor) -> Tensor:
    def read(first: int, count: int) -> Floats:
        rows = tensor.read(first, count)
        if isinstance(tensor.dtype, Quantized):
            return _decode(tensor.dtype, rows, tensor.shape[-1], _of_rows(tensor.order, first, count))
        return rows.astype(np.float32)

    return Tensor("float32", tensor.shape, read)


def _of_rows(order: Order | None, first: int, count: int) -> Order | None:
    """Experts have an order each."""
    return order if order is None or order.ndim == 1 else order[first : first + count, None]


def _decode(format: Quantized, rows: NDArray[np.uint8], width: int, order: Order | None) -> Floats:
    columns = (
        decode_blocks(format.blocks, rows) if format.blocks else decode_records(format, rows, format.columns(width))
    )
    if order is None:
        return columns
    values = np.empty((*columns.shape[:-1], width + 1), np.float32)  # the last column takes the padding
    np.put_along_axis(values, np.broadcast_to(order, columns.shape), columns, axis=-1)
    return values[..., :width].copy()


def unquantizable(weight: Weight) -> ModelError:
    if isinstance(weight.format, Quantized):
        return ModelError(f"{weight.name} has scales or values that are not finite. Download the checkpoint again.")
    return ModelError(
        f"{weight.name} has values that are not finite, or too large for {weight.format}. "
        "The checkpoint is probably damaged: download it again, or load it without quantization."
    )
