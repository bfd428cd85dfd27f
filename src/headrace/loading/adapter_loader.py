"""Puts an adapter into a back end's slot, as the program's formats and scalings need it."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.protocol import Backend
from headrace.core.adapters import AdapterRef, Delta
from headrace.core.errors import ModelError
from headrace.core.weight import Weight, WeightSource
from headrace.loading.adapter_catalog import blaming
from headrace.loading.input_scales import adapter_factors
from headrace.loading.int4_rescale import Balanced, Scaling
from headrace.loading.model import Model
from headrace.loading.prepare import source_opener
from headrace.program.program import Program
from headrace.weights.adapters.folder import AdapterFiles
from headrace.weights.adapters.modules import Contents
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.floats import read_pieces
from headrace.weights.identity import digest_of_arrays
from headrace.weights.tensor import dtype_of

_RUN_VALUES = 1 << 21


class AdapterLoader:
    def __init__(self, model: Model, program: Program, source: WeightSource, backend: Backend) -> None:
        """It keeps no reference to `source`."""
        self._backend, self._targets, self._dtype = backend, model.adapter_targets, model.options.lora_dtype
        self._weights = {module: weight.take(()) for op in program.ops for module, weight in op.modules.items()}
        self._rounding = {module for op in program.ops if getattr(op, "rounds_input", False) for module in op.modules}
        self._scaling = source.scaling if isinstance(source, Balanced) else Scaling({})
        stored = source.source if isinstance(source, Balanced) else source
        self._input_factors = adapter_factors(stored) if isinstance(stored, Checkpoint) else {}
        self._open_base = source_opener(model, source) if model.has_weight_files else None
        self._base_identity = source.identity
        # Adapters often hold a copy of these. Their digests spare a running engine from reading the model's files.
        tables = {weight.name: weight for weight in self._weights.values() if weight.axes[0].name == "vocab"}
        self._table_digests = {
            name: _table_digest(model, source, weight) for name, weight in tables.items() if self._open_base
        }

    def __call__(self, slot: int, ref: AdapterRef) -> None:
        """Raises RequestError, with the slot holding nothing usable."""
        with blaming(ref.name):
            files = AdapterFiles.find(os.fsdecode(ref.folder))
            contents = files.read(self._targets)
            if files.version() != ref.version and files.digest() != ref.digest:
                raise ModelError("Its files have changed since it was loaded. Load it again.")
            self._settle_bases(contents)
            deltas = contents.deltas
            self._backend.set_adapter(
                slot, {module: self._fitted(module, deltas.pop(module)) for module in list(deltas)}
            )

    def _settle_bases(self, contents: Contents) -> None:
        """PEFT saves a copy of an adapted embedding or head. If it differs it counts, for both of a tied pair."""
        for module in sorted(contents.saved_bases):
            saved, base = contents.deltas[module].weight, self._weights[module]
            if saved is not None and self._is_unchanged(module, saved):
                contents.deltas[module] = replace(contents.deltas[module], weight=None, bias=None)
                continue
            for other in (other for other, weight in self._weights.items() if weight.name == base.name):
                if (delta := contents.deltas.get(other, Delta())).weight is None:
                    contents.deltas[other] = replace(delta, weight=saved)

    def _is_unchanged(self, module: str, saved: NDArray[np.float32]) -> bool:
        if not self._open_base or module in self._targets.biased:
            return False
        weight = self._weights[module]
        if (digest := self._table_digests.get(weight.name)) is None:
            if (base := self._open_base()).identity != self._base_identity:
                raise ModelError(
                    f"It holds a copy of {weight.name}, and the model's files, with which that is compared, have "
                    "changed since they were loaded. Save it without the base's weights, or load the model again."
                )
            digest = _digest_of_values(read_pieces(base, replace(weight, format="float32")))
        return digest == _digest_of_values(np.array_split(saved, 1 + saved.size // _RUN_VALUES))

    def _fitted(self, module: str, delta: Delta) -> Delta:
        name = self._weights[module].name
        columns, rows = self._input_factors.get(name) or self._scaling.of(name)
        down, up, weight, bias = delta.down, delta.up, delta.weight, delta.bias
        if columns is not None:
            down, weight = (None if one is None else one * columns[..., None, :] for one in (down, weight))
        if rows is not None:
            up, weight = (None if one is None else one / rows[..., None] for one in (up, weight))
            bias = None if bias is None else bias / rows
        # Beside 8-bit activations that loses little, halves the memory, and makes a step with 8 adapters 5% faster.
        dtype = self._dtype if self._dtype != "auto" else "bfloat16" if module in self._rounding else None
        down, up = _narrowed(down, dtype), _narrowed(up, dtype)
        if dtype == "float16" and any(half is not None and np.isinf(half).any() for half in (down, up)):
            raise ModelError(f"Its values for {module} are beyond float16's range. Use another lora_dtype.")
        return Delta(down, up, _narrowed(weight, None), bias)


def _table_digest(model: Model, source: WeightSource, weight: Weight) -> str:
    return model.digests.once(
        f"values of {weight.name} in {source.identity}",
        lambda: _digest_of_values(read_pieces(source, replace(weight, format="float32"))),
        4 * math.prod(weight.shape),
    )


def _digest_of_values(runs: Iterable[NDArray[np.float32]]) -> str:
    return digest_of_arrays(run + np.float32(0) for run in runs)  # the sum turns -0 into 0


def _narrowed(values: NDArray[Any] | None, dtype: str | None) -> NDArray[Any] | None:
    """Without `dtype`, in 16 bits if that changes no value."""
    if values is None:
        return None
    with np.errstate(over="ignore"):
        for name in [dtype] if dtype else ["bfloat16", "float16"]:
            first = values.flat[:64]
            if dtype or (first.astype(dtype_of(name)) == first).all():
                narrow = values.astype(dtype_of(name))
                if dtype or (narrow == values).all():
                    return narrow
    return values
