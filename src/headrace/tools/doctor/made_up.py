"""Models that need no files. Their weights come from a hash by exact operations, so they are alike on every machine."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.protocol import Capacity
from headrace.core.options import EngineOptions
from headrace.core.weight import Quantized, StoredFormat, Weight
from headrace.loading.precision import apply_precision
from headrace.models.registry import build_program, language_fields
from headrace.program.passes import take_rows_early
from headrace.weights.dummy import DummyWeights
from headrace.weights.records import to_records
from headrace.weights.tensor import dtype_of

_NUM_DISTINCT_ROWS = 61  # which a large matrix repeats; a prime, so that no two panels near each other are alike


def _hashed(name: str, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    stream = hashlib.shake_128(name.encode()).digest(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(stream, dtype).reshape(shape)


def _uniform(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """In [-1, 1)."""
    return np.asarray(_hashed(name, shape, "<i4") >> 8, np.float32) / np.float32(1 << 23)


class _HashedWeights(DummyWeights):
    def __init__(self, formats: Mapping[str, StoredFormat]) -> None:
        super().__init__("float32")
        self._formats = formats
        self._rows: dict[tuple[StoredFormat, int], NDArray[Any]] = {}

    def stored_format(self, name: str) -> StoredFormat:
        return self._formats.get(name, "float32")

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        shape = weight.stored_shape
        if len(shape) == 1:
            values = _uniform(weight.name, shape) / 4 + np.float32(weight.name.endswith("weight"))
            return values[first : first + count]
        kind, per_row = (self.stored_format(weight.name), shape[-1]), math.prod(shape[1:-1])
        if kind not in self._rows:
            self._rows[kind] = _distinct_rows(*kind)
        numbers = np.arange(first * per_row, (first + count) * per_row) + int(_hashed(weight.name, (), "u1"))
        return self._rows[kind][numbers % _NUM_DISTINCT_ROWS].reshape(count, *shape[1:-1], -1)


def _distinct_rows(format: StoredFormat, width: int) -> NDArray[Any]:
    shape, size = (_NUM_DISTINCT_ROWS, width), np.float32(1 / math.sqrt(width))
    if not isinstance(format, Quantized):
        return (_uniform("floats", shape) * size).astype(dtype_of(format))
    # The mask keeps a float8 below 2.
    mask, peak = (0xBF, 2) if format.values == "float8" else (2 * format.middle - 1, format.middle)
    spans = _NUM_DISTINCT_ROWS, -(-width // format.span)
    scales = (_uniform("scales", spans) / 4 + 1) * size / peak
    zero_points = _hashed("zero points", spans, "u1") % 3 + np.uint8(peak - 1)
    return to_records(format, _hashed("levels", shape, "u1") & np.uint8(mask), scales, zero_points)


def made_up_backend(
    config: Mapping[str, Any],
    format: StoredFormat,
    *,
    isa: str,
    num_threads: int,
    max_rows: int,
    num_blocks: int,
    **options: Any,
) -> CpuBackend:
    """Its matrices are stored in `format`, but for routers and gates. `options` are an engine's."""
    program = build_program(language_fields(dict(config), "a made-up model"))[0]
    source = _HashedWeights({one.name: format for one in program.weights if one.is_matrix and not one.decides})
    program = take_rows_early(apply_precision(program, source, EngineOptions(model="made-up", **options)))
    capacity = Capacity(
        max_rows=max_rows,
        num_blocks=dict.fromkeys(program.block_groups, num_blocks),
        num_threads=num_threads,
        num_states=1,
    )
    return CpuBackend(program, source, capacity, lambda _: None, isa=isa)
