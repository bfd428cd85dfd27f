"""Fills native matrices from a checkpoint, or from the cache of packed weights."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from headrace.backends.cpu import _native
from headrace.core.weight import GROUP_SIZE, Quantized, Weight, WeightSource
from headrace.weights.cache import WeightCache
from headrace.weights.floats import read_pieces, unquantizable


def packed_bytes(weight: Weight) -> int:
    return _native.Matrix.packed_bytes(*_layout(weight))


def pack_matrices(
    runtime: _native.Runtime,
    source: WeightSource,
    weights: Iterable[Weight],
    weight_cache: WeightCache | None,
    on_loaded: Callable[[Weight], None],
) -> dict[Weight, _native.Matrix]:
    slow = {weight: _is_slow_to_pack(weight) for weight in weights}
    cached = [weight for weight in slow if slow[weight]]
    entry = None
    if weight_cache and cached and source.identity:
        entry = weight_cache.entry(repr((build_id(), source.identity, cached)))
    arena, matrices = _native.Arena(sum(map(packed_bytes, slow))), {}
    for weight in slow:
        matrix = matrices[weight] = _new_matrix(arena, source, weight)
        if not (entry and slow[weight] and entry.read(matrix.bytes())):
            _fill(runtime, matrix, source, weight)
        on_loaded(weight)
    if entry:
        entry.keep([matrices[weight].bytes() for weight in cached])
    return matrices


def _is_slow_to_pack(weight: Weight) -> bool:
    """Floats and GGUF's blocks are packed about as fast as they are read."""
    return weight.is_rotated or (isinstance(weight.format, Quantized) and not weight.format.blocks)


@cache
def build_id() -> str:
    """Changes with any code that a packed byte depends on."""
    digest = xxhash.xxh3_128(Path(_native.__file__).read_bytes())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _layout(weight: Weight) -> tuple[_native.Format, int, int]:
    """Experts are stacked in one matrix, each from a panel's first row."""
    *experts, outputs, inputs = weight.shape
    outputs = experts[0] * _whole_panels(outputs) if experts else outputs
    number, format = _native.Number, weight.format
    if isinstance(format, Quantized):
        offsets = _native.Offsets[format.offsets]
        scaled = _native.Format(number[format.values], number[format.scales], format.span, offsets, False)
        return scaled, outputs, format.columns(inputs)
    plain = _native.Format(number[format], number.float16, GROUP_SIZE, _native.Offsets.none, weight.is_rotated)
    return plain, outputs, inputs


def _whole_panels(num_rows: int) -> int:
    return -(-num_rows // 16) * 16


def _new_matrix(arena: _native.Arena, source: WeightSource, weight: Weight) -> _native.Matrix:
    order = source.column_order(weight.name) if weight.is_reordered else None
    if order is not None and order.ndim == 2:
        order = np.concatenate([order[rows.start : rows.stop] for rows in weight.row_ranges])
    return _native.Matrix(arena, *_layout(weight), [] if order is None else order.reshape(-1).tolist())


def _fill(runtime: _native.Runtime, matrix: _native.Matrix, source: WeightSource, weight: Weight) -> None:
    format, first_row = weight.format, 0
    for rows in read_pieces(source, weight):
        data = rows.reshape(-1).view(np.uint8)
        if not isinstance(format, Quantized):
            fits = matrix.fill_floats(runtime, first_row, _native.Number[rows.dtype.name], data)
        elif format.blocks:
            fits = matrix.fill_blocks(runtime, first_row, format.blocks, data)
        else:
            fits = matrix.fill_records(runtime, first_row, data)
        if not fits:
            raise unquantizable(weight)
        first_row += _whole_panels(rows.size // rows.shape[-1])
