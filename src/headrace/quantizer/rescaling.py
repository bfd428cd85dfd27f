"""Multiplies a matrix's columns by factors, and divides whatever makes its inputs by them."""

import numpy as np

from headrace.core.weight import WeightSource
from headrace.program.patterns import Junction
from headrace.quantizer.grid import GridSearch
from headrace.quantizer.statistics import Statistics
from headrace.weights.floats import Floats, read_floats
from headrace.weights.tensor import dtype_of

_MAX_FACTOR = 32
_PROBE_ROWS = 512  # of a matrix, on which AWQ's exponents are compared
_GPTQ_POWER = 0.3


def divide_vectors(junction: Junction, source: WeightSource, factors: Floats) -> tuple[dict[str, Floats], Floats]:
    """The new vectors, and the factors that they have really taken: a norm's weight is rounded to its type."""
    vectors, maker, offset = {}, junction.maker, junction.offset
    if not maker.is_matrix:
        stored, dtype = read_floats(source, maker), dtype_of(str(source.stored_format(maker.name)))
        divided = ((stored + offset) / factors - offset).astype(dtype).astype(np.float32)
        usable = np.isfinite(divided) & (divided + offset != 0)
        vectors[maker.name] = np.where(usable, divided, stored)
        factors = np.divide(stored + offset, divided + offset, out=np.ones_like(stored), where=usable)
    if junction.bias:
        vectors[junction.bias.name] = read_floats(source, junction.bias) / factors
    return vectors, factors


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
