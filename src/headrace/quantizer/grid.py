"""Chooses each group's scale and zero point, and rounds to them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.weights.floats import Floats
from headrace.weights.tensor import dtype_of

_FLOAT8_TOP = 448
_SMALLEST_SCALE = 2.0**-24  # of float16
_SEARCH_VALUES = 1 << 16  # at a time, which stay in the cache
_SHRINKS = np.linspace(1.06, 0.8, 16, dtype=np.float32)  # shares of a group's range to try covering


@dataclass(frozen=True)
class Levels:
    """The signed numbers that a weight may become."""

    bits: int
    symmetric: bool
    is_float: bool

    @property
    def range(self) -> tuple[int, int]:
        return (-_FLOAT8_TOP, _FLOAT8_TOP) if self.is_float else (-(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1)

    def round(self, values: Floats, scales: Floats, zeros: Floats) -> Floats:
        levels: Floats = values / scales
        levels += zeros
        levels.clip(*self.range, out=levels)
        return (
            levels.astype(dtype_of("float8_e4m3fn")).astype(np.float32)
            if self.is_float
            else np.rint(levels, out=levels)
        )

    def nearest(self, values: Floats, scales: Floats, zeros: Floats) -> Floats:
        rounded = self.round(values, scales, zeros)
        rounded -= zeros
        rounded *= scales
        return rounded


@dataclass(frozen=True)
class Grid:
    """weight = scale * (level - zero). Both are [outputs, groups], and the scales are exact in their stored type."""

    levels: Levels
    scales: Floats
    zeros: Floats

    def round(self, weight: Floats) -> Floats:
        groups = weight.reshape(*self.scales.shape, -1)
        return self.levels.round(groups, self.scales[..., None], self.zeros[..., None]).reshape(weight.shape)


@dataclass(frozen=True)
class GridSearch:
    levels: Levels
    span: int
    scale_type: np.dtype[Any]

    def candidates(self, values: Floats, *, quick: bool = False) -> tuple[Floats, Floats]:
        """Scales and zero points [candidate, ...] for groups [input, ...]. Clipping pays only with few levels."""
        (bottom, top), low, high = self.levels.range, np.minimum(values.min(0), 0), np.maximum(values.max(0), 0)
        full = np.maximum(low / bottom, high / top) if self.levels.symmetric else (high - low) / (top - bottom)
        scales = full[None] if quick or self.levels.bits > 4 else np.multiply.outer(_SHRINKS, full)
        scales = np.maximum(scales, _SMALLEST_SCALE).astype(self.scale_type).astype(np.float32)
        if self.levels.symmetric:
            return scales, np.zeros_like(scales)
        return scales, np.rint(np.clip((top + bottom - (high + low) / scales) / 2, bottom, top))

    def roughly(self, weight: Floats) -> Floats:
        """`weight` once it is rounded without a search."""
        values = self._by_input(weight)
        return (
            self.levels.nearest(values, *self.candidates(values, quick=True)).transpose(1, 2, 0).reshape(weight.shape)
        )

    def fit(self, weight: Floats, importance: Floats | None = None) -> Grid:
        """The least squared error, each input's weighted by its importance."""
        num_rows = max(1, _SEARCH_VALUES // weight.shape[1])
        costs = np.float32(1) if importance is None else self._by_input(importance[None])
        parts = []
        for first in range(0, len(weight), num_rows):
            values = self._by_input(weight[first : first + num_rows])
            candidates = self.candidates(values)
            losses = [
                (np.square(self.levels.nearest(values, *one) - values) * costs).sum(0)
                for one in zip(*candidates, strict=True)
            ]
            parts.append([np.take_along_axis(part, np.argmin(losses, axis=0)[None], 0)[0] for part in candidates])
        return Grid(self.levels, *map(np.concatenate, zip(*parts, strict=True)))

    def _by_input(self, rows: Floats) -> Floats:
        """[input within its group, row, group], so that sums over a group add whole planes."""
        return np.ascontiguousarray(rows.reshape(len(rows), -1, self.span).transpose(2, 0, 1))
