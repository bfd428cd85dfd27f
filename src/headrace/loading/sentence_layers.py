"""What sentence-transformers applies to a pooled vector. No product here uses BLAS, whose sums vary by processor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import ModelError
from headrace.weights.floats import Floats

Vector = NDArray[np.float64]


def sigmoid(values: Vector) -> Vector:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


def softmax(values: Vector) -> Vector:
    weights = np.exp(values - values.max())
    return np.asarray(weights / math.fsum(weights))


def unit(values: Vector) -> Vector:
    return values / max(math.sqrt(math.fsum((values * values).tolist())), 1e-12)


# By the name of PyTorch's class.
ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "Softmax": softmax,
    "ReLU": lambda values: np.maximum(values, 0),
    "SiLU": lambda values: values * sigmoid(values),
    "GELU": lambda values: values * (1 + np.array(list(map(math.erf, values / math.sqrt(2))))) / 2,
}


class Layer:
    def __call__(self, values: Vector) -> Vector:
        raise NotImplementedError

    def width_after(self, width: int) -> int:
        return width


class Normalize(Layer):
    def __call__(self, values: Vector) -> Vector:
        return unit(values)


@dataclass(frozen=True, eq=False)
class Dense(Layer):
    origin: str
    weight: Floats  # [outputs, inputs]
    bias: Floats | None
    activation: str
    has_residual: bool
    residual_weight: Floats | None  # if the residual has another width

    def __call__(self, values: Vector) -> Vector:
        product = _product(self.weight, values)
        result = ACTIVATIONS[self.activation](product if self.bias is None else product + self.bias)
        if self.has_residual:
            return result + (values if self.residual_weight is None else _product(self.residual_weight, values))
        return result

    def width_after(self, width: int) -> int:
        _check_width(self.origin, self.weight.shape[1], width)
        return len(self.weight)


@dataclass(frozen=True, eq=False)
class LayerNorm(Layer):
    origin: str
    weight: Floats
    bias: Floats

    def __call__(self, values: Vector) -> Vector:
        centered = values - math.fsum(values) / len(values)
        return centered / math.sqrt(math.fsum(centered * centered) / len(values) + 1e-5) * self.weight + self.bias

    def width_after(self, width: int) -> int:
        _check_width(self.origin, len(self.weight), width)
        return width


def _product(matrix: Floats, values: Vector) -> Vector:
    return np.asarray((matrix * values.astype(np.float32)).sum(axis=1), np.float64)


def _check_width(origin: str, expected: int, width: int) -> None:
    if width != expected:
        raise ModelError(
            f"{origin} is for vectors of {expected} values, but would get {width}. "
            "Leave pooling_type out of pooler_config, or download the model again."
        )
