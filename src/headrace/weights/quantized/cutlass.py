"""Integer matrices as TensorRT-LLM's converters lay them out for CUTLASS's mixed products.

A matrix has the shape [inputs, packed outputs], but its bytes run along each output's inputs. The rest depends on the
GPU that did the conversion, which the checkpoint does not record:

- sm90 adds the middle level and shuffles each 32 inputs.
- sm80 also has 2 or 4 neighbouring outputs take turns, 64 inputs at a time.
- sm100 does neither, and its levels are two's complement.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from headrace.weights.quantized.modules import unpack
from headrace.weights.records import Bytes
from headrace.weights.tensor import Order, Tensor, dtype_of

LAYOUTS = ("sm80", "sm90", "sm100")
TILE_INPUTS = 64
TILE_OUTPUTS = 4
_SAMPLED_OUTPUTS = 1024  # of each matrix
_DEVIATIONS = 5  # by which one layout must fit better than the other


@dataclass(frozen=True)
class PackedMatrix:
    stored: Tensor
    bits: int
    num_outputs: int
    span: int  # inputs to a scale

    def levels(self, first: int, count: int, layout: str) -> Bytes:
        """Unsigned, [count, inputs]."""
        num_inputs, skipped = self.stored.shape[0], first % TILE_OUTPUTS
        num_read = -(-(skipped + count) // TILE_OUTPUTS) * TILE_OUTPUTS
        output_bytes = num_inputs * self.bits // 8
        levels = unpack(self._bytes((first - skipped) * output_bytes, num_read * output_bytes), self.bits)
        if layout == "sm80":
            levels = levels.reshape(-1, num_inputs // TILE_INPUTS, 16 // self.bits, TILE_INPUTS).swapaxes(1, 2)
        if layout == "sm100":
            levels = levels ^ np.uint8(1 << self.bits - 1)
        else:
            levels = levels.reshape(-1, 32).take(_places(self.bits), axis=1)
        return levels.reshape(num_read, num_inputs)[skipped : skipped + count]

    def _bytes(self, start: int, count: int) -> Bytes:
        row_bytes = self.stored.shape[1] * dtype_of(str(self.stored.dtype)).itemsize
        first, skipped = divmod(start, row_bytes)
        rows = self.stored.read(first, -(-(skipped + count) // row_bytes))
        return rows.reshape(-1).view(np.uint8)[skipped : skipped + count]


def _places(bits: int) -> Order:
    """Where each of 32 inputs is stored. A word has its even places first, and takes its pairs from 8 inputs apart."""
    per_word = 32 // bits
    word, place = np.divmod(np.arange(32), per_word)
    odd, pair = np.divmod(place, per_word // 2)
    return np.argsort(word // 4 * 4 * per_word + 8 * pair + 2 * (word % 4) + odd).astype(np.int32)


def infer_layout(matrices: Iterable[PackedMatrix]) -> str | None:
    """None if the levels do not show it.

    Most levels lie near the middle. A quantiser also makes each scale's levels reach an end of the range, and under a
    wrong layout some do not, since they are then taken from several scales.
    """
    num_short = {"sm80": 0, "sm90": 0}
    for matrix in matrices:
        middle, count = 1 << matrix.bits - 1, min(matrix.num_outputs, _SAMPLED_OUTPUTS)
        for layout in num_short:
            sizes = abs(matrix.levels(0, count, layout).astype(np.int16) - middle)
            if sizes.mean() > 0.6 * middle:
                return "sm100"
            num_short[layout] += int((sizes.reshape(-1, matrix.span).max(axis=1) < middle - 1).sum())
        fewer, more = sorted(num_short.values())
        if more - fewer > _DEVIATIONS * math.sqrt(more + fewer):
            return min(num_short, key=num_short.__getitem__)
    return None
