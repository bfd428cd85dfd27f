"""One kernel for the products that a library lacks: quantised weights, and rows that each choose a matrix."""

import math

import torch
import triton
import triton.language as tl

from headrace.backends.torch.cuda import float8
from headrace.backends.torch.grouping import Grouping
from headrace.backends.torch.matrices import Matrix, QuantizedMatrix


@triton.jit
def _decoded(
    levels: tl.tensor, scales: tl.tensor, zeros: tl.tensor, minima: tl.tensor, outputs: tl.tensor, is_real: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr, KIND: tl.constexpr, SPAN: tl.constexpr, MIDDLE: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_N, BLOCK_K] in float32. UNIT columns, a power of two, lie in one span."""
    if KIND == "int4" or KIND == "float4":
        at = first // 2 + tl.arange(0, BLOCK_K // 2)
        pairs = tl.load(
            levels + outputs[:, None] * (COLUMNS // 2) + at[None, :], is_real & (at < COLUMNS // 2)[None, :], 0
        )
        nibbles = tl.interleave(pairs & 15, pairs >> 4).to(tl.int32)
        if KIND == "float4":  # the digits of the constant are the eight sizes
            nibbles = (0xC8643210 >> (4 * (nibbles & 7)).to(tl.uint32) & 15).to(tl.int32) * (1 - 2 * (nibbles >> 3))
        values = nibbles.to(tl.float32)
    else:
        at = first + tl.arange(0, BLOCK_K)
        stored = tl.load(levels + outputs[:, None] * COLUMNS + at[None, :], is_real & (at < COLUMNS)[None, :], 0)
        values = (float8.decode(stored) if KIND == "float8" else stored).to(tl.float32)
    units = first + UNIT * tl.arange(0, BLOCK_K // UNIT)
    spans, inside = (
        outputs[:, None] * ((COLUMNS + SPAN - 1) // SPAN) + (units // SPAN)[None, :],
        is_real & (units < COLUMNS)[None, :],
    )
    values = tl.reshape(values, [BLOCK_N, BLOCK_K // UNIT, UNIT])
    if zeros is None:
        values -= MIDDLE
    else:
        values -= tl.load(zeros + spans, inside, 0).to(tl.float32)[:, :, None]
    values *= tl.load(scales + spans, inside, 0.0).to(tl.float32)[:, :, None]
    if minima is not None:
        values += tl.load(minima + spans, inside, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(values, [BLOCK_N, BLOCK_K])


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor, x_stride: tl.tensor, num_rows: tl.tensor, tile_rows: tl.tensor, tile_groups: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor, minima: tl.tensor, bias: tl.tensor, out: tl.tensor,
    OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr, SPAN: tl.constexpr, MIDDLE: tl.constexpr,
    UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    rows, outputs = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    stacked, is_real = outputs.to(tl.int64), (outputs < OUTPUTS)[:, None]
    if tile_rows is not None:
        if tl.load(tile_rows + tile * BLOCK_M) >= num_rows:
            return
        rows = tl.load(tile_rows + rows)
        stacked += tl.load(tile_groups + tile) * OUTPUTS
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, COLUMNS, BLOCK_K):
        at = first + tl.arange(0, BLOCK_K)
        inputs = tl.load(
            x + rows[:, None] * x_stride + at[None, :], (rows < num_rows)[:, None] & (at < COLUMNS)[None, :], 0.0
        )
        if scales is None:
            block = tl.load(weights + stacked[:, None] * COLUMNS + at[None, :], is_real & (at < COLUMNS)[None, :], 0.0)
        else:
            block = _decoded(
                weights,
                scales,
                zeros,
                minima,
                stacked,
                is_real,
                first,
                COLUMNS,
                KIND,
                SPAN,
                MIDDLE,
                UNIT,
                BLOCK_N,
                BLOCK_K,
            )
        sums = tl.dot(inputs, tl.trans(block.to(inputs.dtype)), sums, input_precision="tf32x3")
    if bias is not None:
        sums += tl.load(bias + outputs, outputs < OUTPUTS, 0.0).to(tl.float32)[None, :]
    tl.store(
        out + rows[:, None] * OUTPUTS + outputs[None, :],
        sums,
        (rows < num_rows)[:, None] & (outputs < OUTPUTS)[None, :],
    )


def multiply(x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, groups: Grouping | None) -> torch.Tensor:
    """Few rows get narrow blocks of outputs, so that there are programs enough to keep the memory busy."""
    rows = groups.tile_rows.shape[1] if groups else 16 if len(x) <= 16 else 64
    outputs, depth = (32, 256) if rows == 16 else (128, 64)
    if isinstance(matrix, QuantizedMatrix):
        x, format = matrix.inputs(x, groups.groups if groups else None), (matrix.kind, matrix.span, matrix.middle)
        planes = matrix.levels, matrix.scales, matrix.zeros, matrix.minima
    else:
        planes, format = (matrix.contiguous(), None, None, None), ("float", depth, 0)
    num_outputs, depth = (
        planes[0].shape[-2],
        min(depth // (x.itemsize // 2), max(32, triton.next_power_of_2(x.shape[1]))),
    )
    out = (x.new_zeros if groups else x.new_empty)((len(x), num_outputs))
    tiles = (groups.tile_rows, groups.tile_groups) if groups else (None, None)
    _multiply[len(groups.tile_groups) if groups else triton.cdiv(len(x), rows), triton.cdiv(num_outputs, outputs)](
        x, x.stride(0), len(x), *tiles, *planes, bias, out,
        OUTPUTS=num_outputs, COLUMNS=x.shape[1], KIND=format[0], SPAN=format[1], MIDDLE=format[2],
        UNIT=math.gcd(format[1], depth), BLOCK_M=rows, BLOCK_N=outputs, BLOCK_K=depth, num_stages=3,
    )  # fmt: skip
    return out
