"""Packs adapters into the native step's slots."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import _native
from headrace.core.adapters import Delta
from headrace.core.weight import GROUP_SIZE, Weight


class AdapterTables:
    def __init__(self, runtime: _native.Runtime, num_slots: int) -> None:
        self._runtime, self._num_slots = runtime, num_slots
        self._tables: list[tuple[str, Weight, bool, _native.Deltas]] = []

    def new(self, module: str, weight: Weight, *, is_table: bool = False) -> _native.Deltas | None:
        """For one use of a module's matrix, or of some of its rows. None if there are no slots."""
        if not self._num_slots:
            return None
        num_experts, outputs, inputs = (1, *weight.shape)[-3:]
        self._tables.append(
            (module, weight, is_table, _native.Deltas(self._num_slots, num_experts, outputs, inputs, is_table))
        )
        return self._tables[-1][-1]

    def set(self, slot: int, deltas: Mapping[str, Delta]) -> None:
        """An adapter has one arena, which goes back to the system when another takes its slot."""
        for *_, table in self._tables:
            table.set(self._runtime, slot, None)
        own = [
            (table, deltas[module].part(weight, is_table=is_table))
            for module, weight, is_table, table in self._tables
            if module in deltas
        ]
        arrays = [array for _, delta in own for array in (delta.weight, delta.down, delta.up) if array is not None]
        arena = _native.Arena(sum(_native.Matrix.packed_bytes(*_layout(array)) for array in arrays))
        for table, delta in own:
            weight, down, up = (
                None if one is None else self._pack(arena, one) for one in (delta.weight, delta.down, delta.up)
            )
            table.set(self._runtime, slot, _native.Delta(weight, delta.bias, down, up))

    def _pack(self, arena: _native.Arena, array: NDArray[Any]) -> _native.Matrix:
        format, num_rows, num_inputs = _layout(array)
        matrix = _native.Matrix(arena, format, num_rows, num_inputs, [])
        if array.ndim == 3 and array.shape[1] % 16:
            array = np.pad(array, ((0, 0), (0, -array.shape[1] % 16), (0, 0)))
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        matrix.fill_floats(self._runtime, 0, _native.Number[array.dtype.name], data)
        return matrix


def _layout(array: NDArray[Any]) -> tuple[_native.Format, int, int]:
    """Experts are stacked, each from a panel's first row."""
    number = _native.Number
    format = _native.Format(number[array.dtype.name], number.float16, GROUP_SIZE, _native.Offsets.none, False)
    return format, len(array) * (-(-array.shape[1] // 16) * 16 if array.ndim == 3 else 1), array.shape[-1]
