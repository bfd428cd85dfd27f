"""Reads a program's weights onto the device, and lets the plug-in place them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace.backends.protocol import Capacity
from headrace.backends.torch.adapters import AdapterTable
from headrace.backends.torch.matrices import Matrix, QuantizedMatrix, concatenate, load_matrix, to_tensor
from headrace.backends.torch.plugin import Role, TorchPlugin
from headrace.core.errors import ModelError
from headrace.core.weight import Weight, WeightSource
from headrace.program import ops
from headrace.program.program import Program
from headrace.weights.floats import Floats, read_floats


class WeightLoader:
    def __init__(
        self,
        plugin: TorchPlugin,
        program: Program,
        source: WeightSource,
        capacity: Capacity,
        on_loaded: Callable[[Weight], None],
    ) -> None:
        self._plugin, self._source, self._capacity, self._on_loaded = plugin, source, capacity, on_loaded
        self._num_uses = Counter(weight for op in program.ops for weight in op.weights)
        self._tied: dict[Weight, Matrix] = {}
        self._rope_tables: dict[ops.Rotation, Any] = {}
        self.adapter_tables: list[AdapterTable] = []

    def matrix(self, weights: Sequence[Weight], role: Role) -> Any:
        """Several are joined along their outputs."""
        matrices = list(map(self._read_matrix, weights))
        name = "+".join(dict.fromkeys(weight.name for weight in weights))
        return self._plugin.place(concatenate(matrices) if len(matrices) > 1 else matrices[0], role, name)

    def array(self, weight: Weight) -> Floats:
        self._on_loaded(weight)
        return read_floats(self._source, weight)

    def floats(self, weight: Weight) -> torch.Tensor:
        """On the host, in float32."""
        return to_tensor(self.array(weight))

    def vector(self, weight: Weight | None) -> torch.Tensor | None:
        """On the device, in float32. The plug-in does not place it, since it could not replace the op that reads it."""
        return self.floats(weight).to(self._plugin.device) if weight else None

    def place(self, values: torch.Tensor, role: Role, name: str) -> Any:
        dtype = self._plugin.dtype if role == "bias" else torch.float32
        return self._plugin.place(values.to(self._plugin.device, dtype).contiguous(), role, name)

    def rope_table(self, rotation: ops.Rotation) -> Any:
        if rotation not in self._rope_tables:
            positions = torch.arange(self._capacity.max_context)[:, None]
            table = angles(rotation, positions, torch.tensor(rotation.frequencies), torch.float64)
            self._rope_tables[rotation] = self.place(table, "rope_table", "rope")
        return self._rope_tables[rotation]

    def adapters(self, module: str, weight: Weight, *, is_table: bool = False) -> AdapterTable:
        device, dtype = self._plugin.device, self._plugin.dtype
        table = AdapterTable(
            module, weight, self._capacity.num_adapters, lambda one: one.to(device, dtype), is_table=is_table
        )
        self.adapter_tables.append(table)
        return table

    def _read_matrix(self, weight: Weight) -> Matrix:
        if weight in self._tied:
            return self._tied[weight]
        plugin = self._plugin
        matrix = load_matrix(self._source, weight, plugin.device, plugin.dtype, plugin.quantized_kinds)
        if isinstance(matrix, QuantizedMatrix) and matrix.kind not in plugin.quantized_kinds:
            raise ModelError(
                f"{weight.name} is {weight.format}, and {type(plugin).__name__} has no {matrix.kind} matrices. "
                "Use a float checkpoint without quantization, or backend='cpu'."
            )
        self._on_loaded(weight)
        if self._num_uses[weight] > 1:
            self._tied[weight] = matrix
        return matrix


def angles(
    rotation: ops.Rotation, positions: torch.Tensor, frequencies: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """[row, cosines and sines]. An angle is rounded to float32 first, as it was when the models were trained."""
    turned = ((positions % rotation.period + rotation.offset).clamp(max=rotation.cap).float() * frequencies).to(dtype)
    return torch.cat([turned.cos(), turned.sin()], 1) * rotation.magnitude
