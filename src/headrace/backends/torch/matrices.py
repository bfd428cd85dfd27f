"""Matrices on the device: floats, or levels that stay quantised until they are multiplied."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.cpu import _native
from headrace.backends.cpu.layouts import prepare_block_type
from headrace.core.weight import GROUP_SIZE, Quantized, Weight, WeightSource
from headrace.weights.floats import read_pieces, unquantizable
from headrace.weights.records import split_records

_FLOAT4_SIZES = (0, 1, 2, 3, 4, 6, 8, 12)  # by a level's three low bits; its fourth is the sign


@dataclass(frozen=True)
class QuantizedMatrix:
    """[..., outputs, columns] of (level - zero) * scale + minimum, with one of each to `span` columns."""

    levels: torch.Tensor  # uint8: for 4 bits two to a byte, the low one first
    kind: str  # "int4", "int8", "float8", or "float4", whose levels are E2M1 and stand for twice their value
    scales: torch.Tensor
    span: int
    middle: int  # the zero, if there are no `zeros`
    zeros: torch.Tensor | None = None  # uint8
    minima: torch.Tensor | None = None
    order: torch.Tensor | None = None  # [..., columns]: the input that each column reads, or -1
    rotation: torch.Tensor | None = None  # which each 32 inputs are first multiplied by

    @property
    def num_columns(self) -> int:
        return int(self.levels.shape[-1]) * (2 if self.kind in ("int4", "float4") else 1)

    def inputs(self, x: torch.Tensor, groups: torch.Tensor | None = None) -> torch.Tensor:
        """`x` as the columns read it. `groups` has each row's expert."""
        if self.order is not None:
            order = (
                self.order.expand(len(x), -1) if groups is None else self.order[groups.clamp(max=len(self.order) - 1)]
            )
            x = x.gather(1, order.clamp(min=0)).masked_fill(order < 0, 0)
        if x.shape[1] < self.num_columns:
            x = torch.nn.functional.pad(x, (0, self.num_columns - x.shape[1]))
        return self.rotated(x)

    def rotated(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.rotation is None else (x.reshape(-1, GROUP_SIZE) @ self.rotation).view(x.shape)

    def decoded(self, index: Any, dtype: torch.dtype) -> torch.Tensor:
        """Those entries of the first axis."""

        def spread(plane: torch.Tensor) -> torch.Tensor:
            return plane[index].repeat_interleave(self.span, -1)[..., : self.num_columns]

        levels = self.levels[index]
        if self.kind in ("int4", "float4"):
            levels = torch.stack([levels & 15, levels >> 4], -1).flatten(-2)
        if self.kind == "float4":
            low = levels & 7
            levels = torch.where(low < 4, low, (2 + (low & 1)) * ((low & 6) - 2)) * torch.where(levels < 8, 1.0, -1.0)
        values = (levels.view(torch.float8_e4m3fn) if self.kind == "float8" else levels).float()
        values = (values - (self.middle if self.zeros is None else spread(self.zeros))) * spread(self.scales)
        return (values if self.minima is None else values + spread(self.minima)).to(dtype)


Matrix: TypeAlias = torch.Tensor | QuantizedMatrix


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    array = np.ascontiguousarray(array) if array.flags.writeable else array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _kind_of(format: Quantized, kinds: Collection[str]) -> str:
    """Unless the plug-in's `kinds` have float4, MXFP4's levels take a byte each."""
    if format.blocks == "MXFP4" and "float4" in kinds:
        return "float4"
    return format.values if format.values in ("int4", "float8") else "int8"


def matrix_bytes(weight: Weight, dtype: torch.dtype, kinds: Collection[str]) -> int:
    format, (*rows, inputs) = weight.format, weight.shape
    if weight.is_rotated:
        format = Quantized("int4" if format == "int4" else "int8")
    if not isinstance(format, Quantized):
        return int(math.prod(weight.shape) * dtype.itemsize)
    columns, scale_bytes = format.columns(inputs), _scale_dtype(format).itemsize
    span_bytes = scale_bytes + {"none": 0, "zero_points": 1, "minima": scale_bytes}[format.offsets]
    levels = -(-columns // GROUP_SIZE) * GROUP_SIZE // (2 if _kind_of(format, kinds) in ("int4", "float4") else 1)
    return int(math.prod(rows) * (levels + -(-columns // format.span) * span_bytes))


def load_matrix(
    source: WeightSource, weight: Weight, device: torch.device, dtype: torch.dtype, kinds: Collection[str]
) -> Matrix:
    """A piece at a time, so that the host never holds it whole."""
    format, planes, first = weight.format, list[torch.Tensor | None](), 0
    for piece in read_pieces(source, weight):
        if isinstance(format, Quantized):
            parts = _repacked(format, _kind_of(format, kinds), piece, weight.shape[-1])
        else:
            values = to_tensor(piece).to(device)
            parts = _quantized(values.float(), str(format)) if weight.is_rotated else [values.to(dtype)]
        if not planes:
            planes = [
                None if one is None else one.new_empty((weight.shape[0], *one.shape[1:]), device=device)
                for one in parts
            ]
        for plane, part in zip(planes, parts, strict=True):
            if plane is not None:
                plane[first : first + len(piece)] = part
        first += len(piece)
    if len(planes) == 1:
        return planes[0]
    levels, scales, zeros, minima = planes
    if not all(plane is None or plane.is_meta or plane.isfinite().all() for plane in (scales, minima)):
        raise unquantizable(weight)
    if not isinstance(format, Quantized):
        rotation = (_hadamard() / GROUP_SIZE).to(device, dtype)
        return QuantizedMatrix(
            levels, str(format), scales, GROUP_SIZE, 8 if format == "int4" else 128, rotation=rotation
        )
    kind = _kind_of(format, kinds)
    middle = 0 if kind in ("float4", "float8") or format.offsets == "minima" else format.middle
    matrix = QuantizedMatrix(levels, kind, scales, format.span, middle, zeros, minima)
    if (order := source.column_order(weight.name) if weight.is_reordered else None) is None:
        return matrix
    order = order if order.ndim == 1 else np.concatenate([order[rows.start : rows.stop] for rows in weight.row_ranges])
    return replace(matrix, order=to_tensor(order).to(device, torch.int64))


def concatenate(matrices: list[Matrix]) -> Matrix:
    """Of one format, along the outputs."""
    if not isinstance(first := matrices[0], QuantizedMatrix):
        return torch.cat(matrices)
    names = [name for name in ("levels", "scales", "zeros", "minima") if getattr(first, name) is not None]
    return replace(first, **{name: torch.cat([getattr(one, name) for one in matrices]) for name in names})


def _scale_dtype(format: Quantized) -> torch.dtype:
    """A K type's scale is the product of two, which only float32 holds exactly."""
    return torch.float32 if format.scales == "int8" else getattr(torch, format.scales)


def _repacked(format: Quantized, kind: str, rows: NDArray[np.uint8], num_inputs: int) -> list[torch.Tensor | None]:
    columns, shape = format.columns(num_inputs), rows.shape[:-1]
    if format.blocks:
        prepare_block_type(format.blocks)
        rows = _native.blocks_to_records(format.blocks, columns, rows.reshape(-1)).reshape(*shape, -1)
    stored, *planes = split_records(format, rows, columns)
    levels, (scales, zeros, minima) = to_tensor(stored), (None if one is None else to_tensor(one) for one in planes)
    scales, minima = (None if one is None else one.to(_scale_dtype(format)) for one in (scales, minima))
    if kind == "float4":
        sizes = torch.tensor(_FLOAT4_SIZES)
        codes = torch.zeros(2 * format.middle, dtype=torch.uint8)  # by level
        codes[format.middle - sizes], codes[format.middle + sizes] = torch.arange(16, dtype=torch.uint8).chunk(2)[::-1]
        levels = codes[levels.int()]
    return [_packed(levels, kind), scales, zeros, minima]


def _packed(levels: torch.Tensor, kind: str) -> torch.Tensor:
    if kind not in ("int4", "float4"):
        return levels
    levels = torch.nn.functional.pad(levels, (0, levels.shape[-1] % 2))
    return levels[..., ::2] | levels[..., 1::2] << 4


@cache
def _hadamard() -> torch.Tensor:
    return _rotate(torch.eye(GROUP_SIZE))


def _rotate(groups: torch.Tensor) -> torch.Tensor:
    """Along the first axis, adding in the order of weights/rotated.py."""
    for distance in (1, 2, 4, 8, 16):
        a, b = groups.reshape(-1, 2, distance, *groups.shape[1:]).unbind(1)
        groups = torch.stack([a + b, a - b], 1).reshape(groups.shape)
    return groups


def _quantized(rows: torch.Tensor, format: str) -> list[torch.Tensor | None]:
    """The levels and scales of weights/rotated.py, worked out on the device."""

    def inverse(values: torch.Tensor) -> torch.Tensor:
        return torch.where(values.abs() > 1e-30, 1 / values, 0)

    padded = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % GROUP_SIZE))
    groups = _rotate(padded.unflatten(-1, (-1, GROUP_SIZE)).movedim(-1, 0).contiguous())
    extremes = groups.gather(0, groups.abs().argmax(0, keepdim=True))[0]
    scales, low, high = extremes.abs() / 127, -127, 127
    if format == "int4":
        scales, low, high, best = 0 * extremes, -8, 7, torch.zeros_like(extremes)
        for tenths in range(68, 99, 2):
            levels = (
                (groups * (inverse(extremes) * float(np.float32(tenths) / np.float32(-10)))).clamp(low, high).round()
            )
            cross = sum((groups * levels).unbind(0), torch.zeros_like(extremes))
            tried = cross / (levels * levels).sum(0).clamp(min=1)
            scales, best = torch.where(tried * cross > best, tried, scales), torch.maximum(tried * cross, best)
    scales = scales.half()
    levels = (groups * inverse(scales.float())).clamp(low, high).round() + (8 if format == "int4" else 128)
    return [_packed(levels.movedim(0, -1).flatten(-2).to(torch.uint8), format), scales, None, None]
