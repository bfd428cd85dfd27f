"""The factors that a file converted from NVFP4 keeps beside its matrices: one for a matrix, or one for each expert."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, Quantized
from headrace.weights.floats import Floats, as_floats
from headrace.weights.records import Bytes, to_records
from headrace.weights.tensor import Tensor, Tensors

_SCALED_NVFP4 = Quantized("int5", "float32", 16)


def fold_scales(tensors: Tensors) -> None:
    """Multiplies NAME.weight by NAME.scale. NAME.input_scale is for activations of 4 bits, which we do not make."""
    for name in list(tensors):
        stem, _, suffix = name.rpartition(".")
        matrix = tensors.get(f"{stem}.weight")
        if suffix not in ("scale", "input_scale") or matrix is None or len(matrix.shape) < 2:
            continue
        stored = tensors.pop(name)
        if suffix == "scale":
            tensors[f"{stem}.weight"] = _scaled(matrix, _factors(name, stored, matrix))


def _factors(name: str, stored: Tensor, matrix: Tensor) -> Floats:
    """[rows, 1], or [experts, 1, 1]."""
    count = matrix.shape[0] if len(matrix.shape) > 2 else 1
    if stored.dtype not in FLOAT_FORMATS or stored.shape not in ((1,), (count,)):
        raise ModelError(
            f"The tensor {show(name)} is {stored.dtype} {list(stored.shape)}, where its matrix needs {count} "
            "floats. Convert the model again."
        )
    if not np.isfinite(factors := stored.whole().astype(np.float32)).all():
        raise ModelError(f"The tensor {show(name)} is not finite. Download the file again.")
    return np.broadcast_to(factors, matrix.shape[:1]).reshape(-1, *[1] * (len(matrix.shape) - 1))


def _scaled(matrix: Tensor, factors: Floats) -> Tensor:
    def reader(source: Tensor, scale: Callable[[Any, Floats], NDArray[Any]]) -> Callable[[int, int], NDArray[Any]]:
        quietly = np.errstate(over="ignore")(scale)
        return lambda first, count: quietly(source.read(first, count), factors[first : first + count])

    if isinstance(matrix.dtype, Quantized) and matrix.dtype.blocks == "NVFP4":
        return Tensor(_SCALED_NVFP4, matrix.shape, reader(matrix, _nvfp4_records))
    return Tensor("float32", matrix.shape, reader(as_floats(matrix), np.multiply))


def _nvfp4_records(rows: Bytes, factors: Floats) -> Bytes:
    """A block is four scales, and then eight bytes for each, whose low nibbles come before their high ones."""
    from gguf.quants import NVFP4

    blocks, every_byte = rows.reshape(-1, 36), np.arange(256, dtype=np.uint8)
    level_of = (np.array(NVFP4.kvalues) + _SCALED_NVFP4.middle).astype(np.uint8)
    nibbles = blocks[:, 4:].tobytes()
    halves = [nibbles.translate(level_of[codes].tobytes()) for codes in (every_byte & 15, every_byte >> 4)]
    levels = np.stack([np.frombuffer(half, np.uint64) for half in halves], axis=1).view(np.uint8)
    scales = NVFP4.ue4m3_to_fp32(every_byte).astype(np.float32)[blocks[:, :4]].reshape(*rows.shape[:-1], -1) * factors
    num_rows = rows.size // rows.shape[-1]
    records = to_records(_SCALED_NVFP4, levels.reshape(num_rows, -1), scales.reshape(num_rows, -1), None)
    return records.reshape(*rows.shape[:-1], -1)
