"""Packs adapters into the native step's slots."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import _native
from headrace.backends.cpu.layouts import plain_layout, whole_panels
from headrace.core.adapters import Delta
from headrace.core.weight import Weight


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
        arena = _native.Arena(sum(plain_layout(array.dtype.name, array.shape).num_bytes for array in arrays))
        for table, delta in own:
            weight, down, up = (
                None if one is None else self._pack(arena, one) for one in (delta.weight, delta.down, delta.up)
            )
            table.set(self._runtime, slot, _native.Delta(weight, delta.bias, down, up))

    def _pack(self, arena: _native.Arena, array: NDArray[Any]) -> _native.Matrix:
        matrix = _native.Matrix(arena, *plain_layout(array.dtype.name, array.shape), [])
        if array.ndim == 3 and (padding := whole_panels(array.shape[1]) - array.shape[1]):
            array = np.pad(array, ((0, 0), (0, padding), (0, 0)))
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        matrix.fill_floats(self._runtime, 0, _native.Number[array.dtype.name], data)
        return matrix
