"""Fills native matrices from a checkpoint, or from the cache of packed weights."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from headrace.backends.cpu import _native
from headrace.backends.cpu.layouts import layout_of, whole_panels
from headrace.core.weight import Quantized, Weight, WeightSource
from headrace.weights.cache import WeightCache
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.floats import read_pieces, unquantizable
from headrace.weights.stored import FileRows

_BATCH_BYTES = 512 << 20  # between two chances for progress to show, and for Ctrl-C


@contextmanager
def packing(
    runtime: _native.Runtime,
    source: WeightSource,
    weights: Iterable[Weight],
    weight_cache: WeightCache | None,
    on_loaded: Callable[[Weight], None],
) -> Iterator[dict[Weight, _native.Matrix]]:
    """The matrices are full when the block ends. Those that need no Python are packed while it runs."""
    weights = list(weights)
    arena = _native.Arena(sum(layout_of(weight).num_bytes for weight in weights))
    matrices = {weight: _new_matrix(arena, source, weight) for weight in weights}
    runtime.place(list(matrices.values()))
    direct = {weight: runs for weight in weights if (runs := _file_runs(matrices[weight], source, weight))}
    thread = ThreadPoolExecutor(1)
    try:
        batches = [
            (
                batch,
                thread.submit(_native.Matrix.fill_from_files, runtime, [run for one in batch for run in direct[one]]),
            )
            for batch in _batches(direct)
        ]
        yield matrices
        for batch, filling in batches:
            is_sound = filling.result()
            for file in {rows.file for weight in batch if (rows := _file_rows(source, weight))}:
                file.check_unchanged()
            for weight in batch:
                if not is_sound:
                    _fill(runtime, matrices[weight], source, weight)  # which names the fault
                on_loaded(weight)
    finally:
        thread.shutdown(cancel_futures=True)
    cached = [weight for weight in weights if _is_slow_to_pack(weight)]
    entry = None
    if weight_cache and cached:
        entry = weight_cache.entry(repr((build_id(), source.identity, cached)))
    for weight in (weight for weight in weights if weight not in direct):
        if not (entry and _is_slow_to_pack(weight) and entry.read(matrices[weight].bytes())):
            _fill(runtime, matrices[weight], source, weight)
        on_loaded(weight)
    if entry:
        entry.keep([matrices[weight].bytes() for weight in cached])


def _batches(weights: Iterable[Weight]) -> list[list[Weight]]:
    batches: defaultdict[int, list[Weight]] = defaultdict(list)
    num_bytes = 0
    for weight in weights:
        batches[num_bytes // _BATCH_BYTES].append(weight)
        num_bytes += layout_of(weight).num_bytes
    return list(batches.values())


def _file_rows(source: WeightSource, weight: Weight) -> FileRows | None:
    """None unless the weight lies in a file as its matrix takes it."""
    tensor = source.tensors[weight.name] if isinstance(source, Checkpoint) else None
    return tensor.read if tensor and isinstance(tensor.read, FileRows) and tensor.dtype == weight.format else None


def _file_runs(matrix: _native.Matrix, source: WeightSource, weight: Weight) -> list[_native.FileRun]:
    if (stored := _file_rows(source, weight)) is None or len(weight.row_ranges) > 1:
        return []
    (rows,), blocks = weight.row_ranges, weight.format.blocks if isinstance(weight.format, Quantized) else ""
    starts, count = (rows[:1], len(rows)) if len(weight.axes) == 2 else (rows, weight.shape[1])
    path, offset = os.fsencode(stored.file.real_path), stored.offset
    if weight.outputs:
        offset += weight.outputs.start * stored.row_bytes // weight.stored_shape[1]
    return [
        _native.FileRun(matrix, index * whole_panels(count), count, blocks, path, offset + row * stored.row_bytes)
        for index, row in enumerate(starts)
    ]


def _is_slow_to_pack(weight: Weight) -> bool:
    """Floats and GGUF's blocks are packed about as fast as they are read."""
    return weight.is_rotated or (isinstance(weight.format, Quantized) and not weight.format.blocks)


@cache
def build_id() -> str:
    """Changes with the native module, which decides the packed layout."""
    return xxhash.xxh3_128_hexdigest(Path(_native.__file__).read_bytes())


def _new_matrix(arena: _native.Arena, source: WeightSource, weight: Weight) -> _native.Matrix:
    order = source.column_order(weight.name) if weight.is_reordered else None
    if order is not None and order.ndim == 2:
        order = np.concatenate([order[rows.start : rows.stop] for rows in weight.row_ranges])
    return _native.Matrix(arena, *layout_of(weight), [] if order is None else order.reshape(-1).tolist())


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
        first_row += whole_panels(rows.size // rows.shape[-1])
