"""The int8 and int4 formats in NumPy: the twin of csrc/kernels/pack.h, choosing the same integers and scales.

A row is cut into groups of 32. A group is multiplied by the Hadamard matrix, which spreads an outlier over all 32
values, and is then stored as integers under one float16 scale. Activations are rotated alike, which preserves products.
"""

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import GROUP_SIZE

Floats = NDArray[np.float32]

_LEVELS = {"int8": (-127, 127), "int4": (-8, 7)}


def round_weights(rows: Floats, format: str) -> Floats:
    """The values that `rows` stand for once they are stored in `format`, with the padding of the last group."""
    with np.errstate(all="ignore"):
        groups = _rotate(_to_groups(rows))
        scales = _search_int4_scales(groups) if format == "int4" else np.abs(_extremes(groups)) / np.float32(127)
        scales = scales.astype(np.float16).astype(np.float32)
        levels = np.rint(np.clip(groups * _reciprocal_or_zero(scales), *_LEVELS[format]))
        return _from_groups(_rotate(levels) * scales)


def round_activations(rows: Floats, *, rotated: bool) -> Floats:
    """The values that an integer matrix sees in place of `rows`, padded likewise."""
    groups = _rotate(_to_groups(rows)) if rotated else _to_groups(rows)
    peaks = np.abs(groups).max(axis=0)
    levels = np.rint(groups * np.divide(np.float32(127), peaks, out=np.zeros_like(peaks), where=peaks > 1e-30))
    return _from_groups((_rotate(levels) if rotated else levels * GROUP_SIZE) * (peaks / np.float32(127)))


def _to_groups(rows: Floats) -> Floats:
    """[rows, width] to [32, rows, groups], padded with zeros."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % GROUP_SIZE)))
    return np.ascontiguousarray(padded.reshape(len(rows), -1, GROUP_SIZE).transpose(2, 0, 1))


def _from_groups(twice_rotated: Floats) -> Floats:
    rows = twice_rotated.transpose(1, 2, 0).reshape(twice_rotated.shape[1], -1)
    return rows / np.float32(GROUP_SIZE)


def _rotate(groups: Floats) -> Floats:
    for distance in (1, 2, 4, 8, 16):
        pairs = groups.reshape(-1, 2, distance, *groups.shape[1:])
        groups = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1).reshape(groups.shape)
    return groups


def _extremes(groups: Floats) -> Floats:
    extremes: Floats = np.take_along_axis(groups, np.abs(groups).argmax(axis=0)[None], axis=0)[0]
    return extremes


def _reciprocal_or_zero(values: Floats) -> Floats:
    return np.where(np.abs(values) > 1e-30, np.float32(1) / values, np.float32(0))


def _search_int4_scales(groups: Floats) -> Floats:
    unit = _reciprocal_or_zero(_extremes(groups))
    best_gains, best_scales = np.zeros_like(unit), np.zeros_like(unit)
    for tenths in range(68, 99, 2):
        levels = np.rint(np.clip(groups * (unit * (np.float32(tenths) / np.float32(-10))), -8, 7))
        cross = sum(groups * levels, np.zeros_like(unit))  # in order, as the kernel adds them
        scales = cross / np.maximum((levels * levels).sum(axis=0), 1)
        best_scales = np.where(scales * cross > best_gains, scales, best_scales)
        best_gains = np.maximum(scales * cross, best_gains)
    return best_scales
