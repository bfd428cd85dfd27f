"""The format and size of the native matrix that holds a weight."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from headrace.backends.cpu import _native
from headrace.core.weight import GROUP_SIZE, Quantized, Weight
from headrace.weights.gguf.blocks import grid_of

_PANEL_ROWS = 16


class Layout(NamedTuple):
    format: _native.Format
    num_outputs: int
    num_inputs: int

    @property
    def num_bytes(self) -> int:
        return _native.Matrix.packed_bytes(*self)


def whole_panels(num_rows: int) -> int:
    return -(-num_rows // _PANEL_ROWS) * _PANEL_ROWS


def plain_layout(number: str, shape: Sequence[int], *, is_rotated: bool = False) -> Layout:
    """Of floats, or of the integers that we make from them."""
    numbers = _native.Number
    format = _native.Format(numbers[number], numbers.float16, GROUP_SIZE, _native.Offsets.none, is_rotated)
    return Layout(format, _stacked_rows(shape), shape[-1])


def layout_of(weight: Weight) -> Layout:
    numbers, stored = _native.Number, weight.format
    if not isinstance(stored, Quantized):
        return plain_layout(stored, weight.shape, is_rotated=weight.is_rotated)
    if stored.blocks:
        prepare_block_type(stored.blocks)
        format = _native.block_format(stored.blocks)
    else:
        offsets = _native.Offsets[stored.offsets]
        format = _native.Format(numbers[stored.values], numbers[stored.scales], stored.span, offsets, False)
    return Layout(format, _stacked_rows(weight.shape), stored.columns(weight.shape[-1]))


@cache
def prepare_block_type(name: str) -> None:
    """Gives the native module this GGUF type's grid, if it has one."""
    if (grid := grid_of(name)) is not None:
        _native.set_grid(name, grid.view(np.uint8))


def _stacked_rows(shape: Sequence[int]) -> int:
    """Experts are stacked in one matrix, each from a panel's first row."""
    *experts, num_outputs, _ = shape
    return experts[0] * whole_panels(num_outputs) if experts else num_outputs
