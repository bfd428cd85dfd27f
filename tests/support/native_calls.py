"""Random calls to the native module, which are sound except where an argument is spoiled on purpose."""

import dataclasses
import enum
import random

import gguf
import numpy as np

from headrace.backends.cpu import _native
from headrace.backends.cpu._native import Number, Offsets
from headrace.backends.cpu.layouts import prepare_block_type
from headrace.weights.tensor import dtype_of

REFUSALS = (ValueError, TypeError, AttributeError, MemoryError)
FLOATS = [Number.float32, Number.float16, Number.bfloat16]
INTEGERS = [Number.int8, Number.int6, Number.int5, Number.int4]
BLOCK_FORMATS = {
    "Q4_0": (Number.int4, Number.float16, 32, Offsets.none),
    "Q4_1": (Number.int4, Number.float16, 32, Offsets.minima),
    "Q5_0": (Number.int5, Number.float16, 32, Offsets.none),
    "Q5_1": (Number.int5, Number.float16, 32, Offsets.minima),
    "Q8_0": (Number.int8, Number.float16, 32, Offsets.none),
    "Q2_K": (Number.int4, Number.int8, 16, Offsets.minima),
    "Q3_K": (Number.int4, Number.int8, 16, Offsets.none),
    "Q4_K": (Number.int4, Number.int8, 32, Offsets.minima),
    "Q5_K": (Number.int5, Number.int8, 32, Offsets.minima),
    "Q6_K": (Number.int6, Number.int8, 16, Offsets.none),
    "IQ4_NL": (Number.int8, Number.float16, 32, Offsets.none),
    "IQ4_XS": (Number.int8, Number.int8, 32, Offsets.none),
    "MXFP4": (Number.int5, Number.bfloat16, 32, Offsets.none),
    "NVFP4": (Number.int5, Number.bfloat16, 16, Offsets.none),
    "TQ1_0": (Number.int4, Number.float16, 256, Offsets.none),
    "TQ2_0": (Number.int4, Number.float16, 256, Offsets.none),
    "IQ1_S": (Number.int5, Number.float32, 32, Offsets.none),
    "IQ1_M": (Number.int5, Number.float32, 16, Offsets.none),
    "IQ2_XXS": (Number.int8, Number.float32, 32, Offsets.none),
    "IQ2_XS": (Number.int8, Number.float32, 16, Offsets.none),
    "IQ2_S": (Number.int8, Number.float32, 16, Offsets.none),
    "IQ3_XXS": (Number.int6, Number.float32, 32, Offsets.none),
    "IQ3_S": (Number.int5, Number.float32, 32, Offsets.none),
}
CODED_TYPES = [name for name in BLOCK_FORMATS if name.startswith(("Q2", "Q3", "IQ2", "IQ3", "IQ4", "MX"))]
ODD_FLOATS = [0.0, -0.0, -1.0, 1e-45, 1e-30, 1e30, 3.4e38, -3.4e38, 1e300, np.inf, -np.inf, np.nan]
_ODD_INTEGERS = [0, -1, -2, 2**24, 2**24 + 1, 2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1, 2**64 - 1]


def block_sizes(block_type):
    """Its values and its bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[block_type]]


def number_of_panels(num_rows):
    return -(-num_rows // 16)


class Caller(random.Random):
    """The same seed makes the same calls, on any runtime. With `damages`, matrices may hold any bytes at all."""

    def __init__(self, seed, runtime, *, spoil_rate=0.0, damages=False):
        super().__init__(seed)
        self.runtime, self.spoil_rate, self.damages = runtime, spoil_rate, damages
        self.arrays = np.random.default_rng(seed)
        self.num_spoiled = self.num_refused = 0
        self._seen = []  # native objects, to be passed in each other's place

    def __call__(self, function, *arguments):
        """None if it is refused, which it may be only once something has been spoiled."""
        if arguments and self.chance(self.spoil_rate):
            self.num_spoiled += 1
            arguments = self._spoil_one(arguments)
        try:
            result = function(*arguments)
        except REFUSALS:
            if not self.num_spoiled:
                raise
            self.num_refused += 1
            return None
        if isinstance(function, type):
            self._seen.append(result)
        return result

    def chance(self, probability):
        return self.random() < probability

    def flag(self):
        return self.chance(0.5)

    def size(self, most):
        """Often beside the end of a vector, a group or a block."""
        edge = self.choice([1, 16, 32, 64, 128, 256]) + self.choice([-1, 0, 0, 1])
        return edge if 1 <= edge <= most and self.flag() else self.randint(1, most)

    def floats(self, *shape):
        values = self.arrays.standard_normal(shape, np.float32)
        if self.damages and values.size and self.chance(0.1):
            with np.errstate(over="ignore"):
                values.flat[self.randrange(values.size)] = self.choice(ODD_FLOATS)
        return values

    def noise(self, num_bytes, *, finite=True):
        """Under the mask, any float that the bytes make is small."""
        return self.arrays.integers(0, 256, num_bytes, np.uint8) & (0xB3 if finite else 0xFF)

    def layout(self):
        """The arguments of a Format that the kernels take."""
        kind, values = self.randrange(6), self.choice(INTEGERS)
        if kind == 0:
            return self.choice(FLOATS), Number.float16, 32, Offsets.none, False
        if kind == 1:
            return self.choice([Number.int8, Number.int4]), Number.float16, 32, Offsets.none, True
        if kind == 2:
            return *self.choice(list(BLOCK_FORMATS.values())), False
        if kind == 3:
            plain = self.choice([Number.float8, Number.int8])
            return plain, self.choice(FLOATS), self.choice([32, 96, 4096]), Offsets.none, False
        if kind == 4:
            return values, Number.int8, self.choice([16, 32, 64, 256]), self.choice(list(Offsets)), False
        return values, self.choice(FLOATS), self.choice([16, 32, 64, 96, 1024]), self.choice(list(Offsets)), False

    def empty_matrix(self, layout, num_outputs, num_inputs, order=()):
        """`layout` may be the name of a GGUF type."""
        if isinstance(layout, str):
            prepare_block_type(layout)
        format = self(_native.block_format, layout) if isinstance(layout, str) else self(_native.Format, *layout)
        sizes = format, num_outputs, num_inputs
        arena = self(_native.Arena, self(_native.Matrix.packed_bytes, *sizes))
        return self(_native.Matrix, arena, *sizes, list(order))

    def matrix(self, layout, num_outputs, num_inputs, order=()):
        """Filled as the weight cache fills one, with bytes that no packer has checked."""
        if layout[0] in INTEGERS and not layout[-1] and self.chance(0.3):
            layout = self.choice(
                [name for name in CODED_TYPES if num_inputs % 256 == 0 or name[:3] not in ("IQ2", "IQ3")]
            )
        if matrix := self.empty_matrix(layout, num_outputs, num_inputs, order):
            if len(packed := matrix.bytes()) > 1 << 24:  # a spoiled size
                return matrix
            if layout[0] in FLOATS and not self.num_spoiled:
                dtype = dtype_of(layout[0].name)
                with np.errstate(over="ignore"):
                    packed.view(dtype)[:] = self.floats(len(packed) // dtype.itemsize) / num_inputs**0.5
            else:
                packed[:] = self.noise(len(packed), finite=not (self.damages and self.chance(0.2)))
        return matrix

    def float_matrix(self, num_outputs, num_inputs):
        return self.matrix((self.choice(FLOATS), Number.float16, 32, Offsets.none, False), num_outputs, num_inputs)

    def _spoil_one(self, values):
        at = self.randrange(len(values))
        return [*values[:at], self._spoiled(values[at]), *values[at + 1 :]]

    def _spoiled(self, value):
        if self.chance(0.03):
            return self.choice([None, "x", -1.5, [None], *self._seen[-1:]])
        match value:
            case bool():
                return not value
            case enum.Enum():
                return self.choice([*type(value), 99])
            case int():
                near = [value + 1, value - 1, value + 16, value * 2, value // 2, self.randrange(20)]
                return self.choice(self.choice([near, near, _ODD_INTEGERS]))
            case float():
                return self.choice(ODD_FLOATS)
            case str():
                return self.choice(["", value + "\0", "é" * 200, *BLOCK_FORMATS])
            case bytes():
                return self.choice([b"", value[:-1], value[:-4], value + b"\0", value + bytes(4), b"\xff" * len(value)])
            case np.ndarray():
                unaligned = np.frombuffer(b"\0" + value.tobytes(), value.dtype, offset=1)
                return self.choice([value[:0], value[1:], value[::2], value[None], np.tile(value, 2), unaligned])
            case list() | tuple() if value and self.chance(0.7):
                return type(value)(self._spoil_one(value))
            case list() | tuple():
                return self.choice([[], value[:-1], value[::-1], [*value, *value], [*value, self.randrange(-1, 40)]])
            case _ if dataclasses.is_dataclass(value):
                name = self.choice(dataclasses.fields(value)).name
                return dataclasses.replace(value, **{name: self._spoiled(getattr(value, name))})
        return self.choice([one for one in self._seen if type(one) is type(value)] or [None, 0, 3])
