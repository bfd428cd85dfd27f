"""The small arrays that back ends derive from an op's weights."""

from collections.abc import Callable

import numpy as np

from headrace.core.weight import Weight
from headrace.program import ops
from headrace.weights.floats import Floats

Read = Callable[[Weight], Floats]


def taps_of(op: ops.CausalConv, read: Read) -> Floats:
    """[channels, span], the oldest first, with zeros between a dilated kernel's own."""
    if not op.kernel:
        return np.full((op.x.width, op.span), 1 / op.span, np.float32)
    taps, num_own = np.zeros((op.x.width, op.span), np.float32), op.kernel.shape[2]
    taps[:, :: max(1, op.span - 1) // max(1, num_own - 1)] = read(op.kernel)[:, 0]
    return taps


def factors_of(op: ops.Affine, read: Read) -> Floats:
    """[width]"""
    return np.full(op.x.width, op.factor, np.float32) * (read(op.weight) if op.weight else np.float32(1))
