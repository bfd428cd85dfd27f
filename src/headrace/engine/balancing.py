"""Rescales the channels inside each gated MLP before it is rounded to 4 bits, using nothing but its weights.

A group's rounding error is spread over its 32 inputs, so it does least harm when they are of one size. A channel's size
is about the product of its gate and up rows' lengths. The up row takes the inverse factor for free: it has its own
scales. On SmolLM2-360M this cuts the KL divergence from float32 by a quarter to a third.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import StoredFormat, Weight, WeightSource
from headrace.program.patterns import GatedMlp
from headrace.weights.floats import Floats, read_floats, read_pieces

_MAX_FACTOR = 16  # keeps the scales inside float16


class Balanced:
    """A source with those weights changed. The program's result in floats is the same."""

    def __init__(self, source: WeightSource, mlps: Iterable[GatedMlp]) -> None:
        self._source = source
        self.identity = source.identity
        self._mlps = {weight.name: mlp for mlp in mlps for weight in (mlp.up, mlp.up_bias, mlp.down) if weight}
        self._factors = lru_cache(maxsize=1)(lambda mlp: _factors(source, mlp))

    def stored_format(self, name: str) -> StoredFormat:
        return "float32" if name in self._mlps else self._source.stored_format(name)

    def column_order(self, name: str) -> NDArray[np.int32] | None:
        return self._source.column_order(name)

    def sample(self, weight: Weight) -> bytes:
        return self._source.sample(weight)

    def cache_scale(self, scope: str, part: str, format: str) -> float:
        return self._source.cache_scale(scope, part, format)

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        rows = self._source.read_rows(weight, first, count)
        if (mlp := self._mlps.get(weight.name)) is None:
            return rows
        factors, rows = self._factors(mlp), rows.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            if weight.name != mlp.down.name:
                rows /= (
                    factors[first : first + count, ..., None] if weight.is_matrix else factors[first : first + count]
                )
            else:
                rows *= factors[first : first + count, None] if rows.ndim == 3 else factors
        return rows


def _factors(source: WeightSource, mlp: GatedMlp) -> Floats:
    """[channel] or [expert, channel]. Sums are float64 and the result is coarse, so their order cannot show."""

    def squares(weight: Weight, axis: int, gains: Floats | None = None) -> NDArray[np.float64]:
        sums = []
        for piece in read_pieces(source, replace(weight, rows=(), format="float32")):
            piece *= piece if gains is None else piece * gains
            sums.append(piece.sum(axis, np.float64))
        return np.sum(sums, axis=0) if axis == -2 and len(weight.axes) == 2 else np.concatenate(sums)

    with np.errstate(all="ignore"):
        gains = None
        if mlp.norm and mlp.norm.weight:
            gains = np.square(read_floats(source, mlp.norm.weight) + np.float32(mlp.norm.offset))
        ratios = np.sqrt(np.sqrt(squares(mlp.gate, -1, gains) * squares(mlp.up, -1, gains) / squares(mlp.down, -2)))
        ratios /= np.median(np.nan_to_num(ratios), axis=-1, keepdims=True)
    factors = np.clip(np.nan_to_num(ratios, nan=1), 1 / _MAX_FACTOR, _MAX_FACTOR)
    return np.asarray(factors.astype(ml_dtypes.bfloat16), np.float32)
