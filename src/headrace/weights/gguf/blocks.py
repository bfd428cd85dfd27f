"""GGUF's tensor types, and the kernel format that holds each without changing a value."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import Quantized
from headrace.weights.records import Bytes, to_records


@dataclass(frozen=True)
class BlockType:
    name: str
    num_values: int
    num_bytes: int
    format: Quantized
    is_widened: bool = True


def _unpacked(name: str, num_values: int, num_bytes: int, format: Quantized, *, is_widened: bool = False) -> BlockType:
    """A type that csrc/weights/gguf_blocks.cpp reads. The gguf package decodes the others."""
    return BlockType(name, num_values, num_bytes, replace(format, blocks=name), is_widened)


FLOAT_TYPES = {0: "float32", 1: "float16", 30: "bfloat16"}
BLOCK_TYPES = {
    2: _unpacked("Q4_0", 32, 18, Quantized("int4")),
    3: _unpacked("Q4_1", 32, 20, Quantized("int4", offsets="minima")),
    6: _unpacked("Q5_0", 32, 22, Quantized("int5")),
    7: _unpacked("Q5_1", 32, 24, Quantized("int5", offsets="minima")),
    8: _unpacked("Q8_0", 32, 34, Quantized("int8")),
    12: _unpacked("Q4_K", 256, 144, Quantized("int4", "int8", 32, "minima")),
    13: _unpacked("Q5_K", 256, 176, Quantized("int5", "int8", 32, "minima")),
    14: _unpacked("Q6_K", 256, 210, Quantized("int6", "int8", 16)),
    10: _unpacked("Q2_K", 256, 84, Quantized("int4", "int8", 16, "minima"), is_widened=True),
    11: _unpacked("Q3_K", 256, 110, Quantized("int4", "int8", 16), is_widened=True),
    20: _unpacked("IQ4_NL", 32, 18, Quantized("int8"), is_widened=True),
    23: _unpacked("IQ4_XS", 256, 136, Quantized("int8", "int8"), is_widened=True),
    16: BlockType("IQ2_XXS", 256, 66, Quantized("int8", "float32")),
    17: BlockType("IQ2_XS", 256, 74, Quantized("int8", "float32", 16)),
    22: BlockType("IQ2_S", 256, 82, Quantized("int8", "float32", 16)),
    18: BlockType("IQ3_XXS", 256, 98, Quantized("int6", "float32")),
    21: BlockType("IQ3_S", 256, 110, Quantized("int5", "float32")),
    19: BlockType("IQ1_S", 256, 50, Quantized("int5", "float32")),
    29: BlockType("IQ1_M", 256, 56, Quantized("int5", "float32", 16)),
    34: BlockType("TQ1_0", 256, 54, Quantized("int4", "float16", 256)),
    35: BlockType("TQ2_0", 256, 66, Quantized("int4", "float16", 256)),
    39: BlockType("MXFP4", 32, 17, Quantized("int5", "bfloat16")),
    40: BlockType("NVFP4", 64, 36, Quantized("int5", "bfloat16", 16)),
}


def type_name(number: int) -> str:
    import gguf

    return next((kind.name for kind in gguf.GGMLQuantizationType if kind == number), f"number {number}")


def decode_blocks(name: str, rows: Bytes) -> NDArray[np.float32]:
    import gguf

    with np.errstate(all="ignore"):
        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[name]), np.float32)


def widen_blocks(kind: BlockType, rows: Bytes) -> Bytes:
    """Blocks to records. A span's values are small multiples of one number, which is their greatest common divisor."""
    format = kind.format
    spans = decode_blocks(kind.name, rows).reshape(-1, format.span)
    with np.errstate(all="ignore"):
        peaks = np.abs(spans).max(axis=1, keepdims=True)
        exponents = np.frexp(peaks)[1] - 31  # which makes a 24-bit float that is over 1/128 of the peak an integer
        integers = np.ldexp(spans, -exponents).astype(np.int32)
        divisors = np.gcd.reduce(integers, axis=1, keepdims=True)
        scales = np.where(np.isfinite(peaks), np.ldexp(divisors.astype(np.float32), exponents), np.nan)
    levels = (integers // np.maximum(divisors, 1) + format.middle).astype(np.uint8)
    num_rows = rows.size // rows.shape[-1]
    records = to_records(format, levels.reshape(num_rows, -1), scales.reshape(num_rows, -1), None)
    return records.reshape(*rows.shape[:-1], -1)
