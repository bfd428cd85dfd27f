"""Multiplies a matrix's columns by factors, and divides whatever makes its inputs by them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from headrace.core.weight import Weight, WeightSource
from headrace.program import ops
from headrace.program.patterns import gated_mlps, readers
from headrace.program.program import Program
from headrace.quantizer.grid import GridSearch
from headrace.quantizer.statistics import Statistics
from headrace.weights.floats import Floats, read_floats
from headrace.weights.tensor import DTYPES

_MAX_FACTOR = 32
_PROBE_ROWS = 512  # of a matrix, on which AWQ's exponents are compared
_GPTQ_POWER = 0.3


@dataclass(frozen=True)
class Maker:
    """What makes a matrix's input: a norm's weight, or a projection's rows."""

    weight: Weight
    bias: Weight | None
    offset: float = 0.0

    def divide_vectors(self, source: WeightSource, factors: Floats) -> tuple[dict[str, Floats], Floats]:
        """The new vectors, and the factors that they have really taken: a norm's weight is rounded to its type."""
        vectors = {}
        if not self.weight.is_matrix:
            stored, dtype = read_floats(source, self.weight), DTYPES[str(source.stored_format(self.weight.name))]
            divided = ((stored + self.offset) / factors - self.offset).astype(dtype).astype(np.float32)
            usable = np.isfinite(divided) & (divided + self.offset != 0)
            vectors[self.weight.name] = np.where(usable, divided, stored)
            factors = np.divide(stored + self.offset, divided + self.offset, out=np.ones_like(stored), where=usable)
        if self.bias:
            vectors[self.bias.name] = read_floats(source, self.bias) / factors
        return vectors, factors


def find_makers(program: Program, wanted: Collection[Weight]) -> dict[Weight, Maker]:
    """Of the matrices whose input only `wanted` matrices read."""
    makers = {mlp.down: Maker(mlp.up, mlp.up_bias) for mlp in gated_mlps(program) if mlp.up in wanted}
    read_by = readers(program)
    for op in program.ops:
        if isinstance(op, ops.Norm) and op.weight and op.size == op.out.width:
            users = [one.weight.take(()) if isinstance(one, ops.Linear) else None for one in read_by[op.out]]
            if all(user in wanted for user in users):
                makers |= dict.fromkeys(filter(None, users), Maker(op.weight, op.bias, op.offset))
    return makers


def choose_factors(method: str, search: GridSearch, weight: Floats, inputs: Statistics) -> Floats:
    if method == "smoothquant":  # shares each channel's range evenly between the activations and the weights
        return _tamed(np.sqrt((inputs.peaks + 1e-8) / (np.abs(weight).max(axis=0) + 1e-8)))
    ratios = inputs.sizes / (np.sqrt(np.square(weight).mean(axis=0)) + 1e-8)
    if method == "gptq":
        return _tamed(ratios**_GPTQ_POWER)
    rows = weight[:: -(-len(weight) // _PROBE_ROWS)]

    def loss(factors: Floats) -> float:
        return float(np.square(inputs.probe @ (search.roughly(rows * factors) / factors - rows).T).sum())

    return min((_tamed(ratios**power) for power in np.linspace(0, 0.7, 8).tolist()), key=loss)


def _tamed(factors: Floats) -> Floats:
    return np.asarray(np.clip(factors / np.median(factors), 1 / _MAX_FACTOR, _MAX_FACTOR), np.float32)
