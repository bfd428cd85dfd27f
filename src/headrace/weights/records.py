"""Quantised rows between a checkpoint and a back end.

A record is one row's bytes: its scales, any zero points less the middle level, and a byte for each level or float8.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import GROUP_SIZE, Quantized
from headrace.weights.tensor import Order, Tensor, dtype_of

_BLOCK_SIZE = 256  # inputs whose int8 scales multiply one float16

Bytes = NDArray[np.uint8]
# Unsigned levels or float8 bytes [rows, inputs]; scales and unsigned zero points [rows, groups].
Parts = tuple[Bytes, NDArray[Any], Bytes | None]


def to_records(format: Quantized, levels: Bytes, scales: NDArray[Any], zero_points: Bytes | None) -> Bytes:
    planes = [np.ascontiguousarray(scales, dtype_of(format.scales)).view(np.uint8)]
    if zero_points is not None and format.offsets == "zero_points":
        planes.append(zero_points - np.uint8(format.middle))
    return np.concatenate([*planes, levels], axis=1)


def split_records(
    format: Quantized, records: Bytes, num_columns: int
) -> tuple[Bytes, NDArray[np.float32], Bytes | None, NDArray[np.float32] | None]:
    """[..., bytes] to the levels, and for each span its scale, unsigned zero point and minimum."""
    num_spans, rest = -(-num_columns // format.span), records

    def take(count: int, dtype: str) -> NDArray[Any]:
        nonlocal rest
        plane, rest = np.split(rest, [count * dtype_of(dtype).itemsize], axis=-1)
        return plane.copy().view(dtype_of(dtype))

    def factors() -> NDArray[np.float32]:
        values = take(num_spans, format.scales).astype(np.float32)
        if format.scales == "int8":
            values *= take(-(-num_columns // _BLOCK_SIZE), "float16")[
                ..., np.arange(num_spans) * format.span // _BLOCK_SIZE
            ]
        return values

    with np.errstate(all="ignore"):
        scales = factors()
        zeros = take(num_spans, "uint8") + np.uint8(format.middle) if format.offsets == "zero_points" else None
        return records[..., -num_columns:], scales, zeros, factors() if format.offsets == "minima" else None


def decode_records(format: Quantized, records: Bytes, num_columns: int) -> NDArray[np.float32]:
    """[..., bytes] to [..., num_columns]."""
    spans = np.arange(num_columns) // format.span
    levels, scales, zeros, _ = split_records(format, records, num_columns)  # only GGUF's blocks have minima
    if format.values == "float8":
        values = levels.view(dtype_of("float8_e4m3fn")).astype(np.float32)
    else:
        values = levels.astype(np.float32) - (np.float32(format.middle) if zeros is None else zeros[..., spans])
    with np.errstate(all="ignore"):
        return np.asarray(values * scales[..., spans])


def grouped_tensor(format: Quantized, num_outputs: int, groups: Order, read: Callable[[int, int], Parts]) -> Tensor:
    """A matrix whose input i has the scale numbered groups[i]. The span of `format` is chosen here.

    The kernels want each scale's inputs side by side, 16 or a multiple of 32 of them. Where they are not, as with
    GPTQ's act-order, the columns are sorted and padded, and the activations follow.
    """
    sizes = np.bincount(groups)
    widest = int(sizes.max())
    span = 16 if widest <= 16 and format.values != "float8" else -(-widest // GROUP_SIZE) * GROUP_SIZE
    format, shape = replace(format, span=span), (num_outputs, len(groups))
    if np.array_equal(groups, np.arange(len(groups)) // span):
        return Tensor(format, shape, lambda *rows: to_records(format, *read(*rows)))

    order = np.full(len(sizes) * span, -1, np.int32)
    order[(np.arange(span) < sizes[:, None]).reshape(-1)] = np.argsort(groups, kind="stable")

    def read_ordered(first: int, count: int) -> Bytes:
        levels, scales, zero_points = read(first, count)
        return to_records(format, levels.take(order, axis=1), scales, zero_points)

    return Tensor(replace(format, num_columns=len(order)), shape, read_ordered, order)
