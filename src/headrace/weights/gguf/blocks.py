"""GGUF's tensor types, and the levels and scales that give each one's values exactly.

csrc/weights/gguf_blocks.cpp reads the blocks. The CPU back end holds many of them as codes, in fewer bits than these.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import Quantized
from headrace.weights.records import Bytes


@dataclass(frozen=True)
class BlockType:
    name: str
    num_values: int
    num_bytes: int
    format: Quantized
    is_widened: bool  # whether the CPU back end, too, holds it as `format` has it, which is more than the file's size


def _type(name: str, num_values: int, num_bytes: int, format: Quantized, *, is_widened: bool = False) -> BlockType:
    return BlockType(name, num_values, num_bytes, replace(format, blocks=name), is_widened)


FLOAT_TYPES = {0: "float32", 1: "float16", 30: "bfloat16"}
BLOCK_TYPES = {
    2: _type("Q4_0", 32, 18, Quantized("int4")),
    3: _type("Q4_1", 32, 20, Quantized("int4", offsets="minima")),
    6: _type("Q5_0", 32, 22, Quantized("int5")),
    7: _type("Q5_1", 32, 24, Quantized("int5", offsets="minima")),
    8: _type("Q8_0", 32, 34, Quantized("int8")),
    10: _type("Q2_K", 256, 84, Quantized("int4", "int8", 16, "minima")),
    11: _type("Q3_K", 256, 110, Quantized("int4", "int8", 16)),
    12: _type("Q4_K", 256, 144, Quantized("int4", "int8", 32, "minima")),
    13: _type("Q5_K", 256, 176, Quantized("int5", "int8", 32, "minima")),
    14: _type("Q6_K", 256, 210, Quantized("int6", "int8", 16)),
    16: _type("IQ2_XXS", 256, 66, Quantized("int8", "float32")),
    17: _type("IQ2_XS", 256, 74, Quantized("int8", "float32", 16)),
    22: _type("IQ2_S", 256, 82, Quantized("int8", "float32", 16)),
    18: _type("IQ3_XXS", 256, 98, Quantized("int6", "float32")),
    21: _type("IQ3_S", 256, 110, Quantized("int5", "float32")),
    20: _type("IQ4_NL", 32, 18, Quantized("int8")),
    23: _type("IQ4_XS", 256, 136, Quantized("int8", "int8")),
    39: _type("MXFP4", 32, 17, Quantized("int5", "bfloat16")),
    19: _type("IQ1_S", 256, 50, Quantized("int5", "float32"), is_widened=True),
    29: _type("IQ1_M", 256, 56, Quantized("int5", "float32", 16), is_widened=True),
    34: _type("TQ1_0", 256, 54, Quantized("int4", "float16", 256), is_widened=True),
    35: _type("TQ2_0", 256, 66, Quantized("int4", "float16", 256), is_widened=True),
    40: _type("NVFP4", 64, 36, Quantized("int5", "bfloat16", 16), is_widened=True),
}


def type_name(number: int) -> str:
    import gguf

    return next((kind.name for kind in gguf.GGMLQuantizationType if kind == number), f"number {number}")


def decode_blocks(name: str, rows: Bytes) -> NDArray[np.float32]:
    import gguf

    with np.errstate(all="ignore"):
        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[name]), np.float32)


def grid_of(name: str) -> NDArray[np.int8] | None:
    """The runs of values that an IQ1, IQ2 or IQ3 type's indices choose from, end to end."""
    if not name.startswith(("IQ1", "IQ2", "IQ3")):
        return None
    import gguf

    decoder = getattr(gguf.quants, name)
    decoder.init_grid()
    return np.asarray(decoder.grid, np.int8).reshape(-1)
