"""The ops. backends/reference/ops.py defines what each computes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from headrace.core.weight import Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Part = TypeVar("Part")


@dataclass(frozen=True)
class Value:
    """[rows, width]. A name is unique within its program."""

    name: str
    width: int


@dataclass(frozen=True)
class Op:
    out: Value

    @property
    def inputs(self) -> list[Value]:
        return [part for name, part in vars(self).items() if isinstance(part, Value) and name != "out"]

    @property
    def weights(self) -> list[Weight]:
        return [part for part in vars(self).values() if isinstance(part, Weight)]

    def map(self, kind: type[Part], function: Callable[[Part], Part]) -> "Op":
        """A copy with `function` applied to each field of that kind."""
        return replace(self, **{name: function(part) for name, part in vars(self).items() if isinstance(part, kind)})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Embed(Op):
    table: Weight


@dataclass(frozen=True)
class Linear(Op):
    x: Value
    weight: Weight
    bias: Weight | None
    rounds_input: bool = False  # to 8 bits, which an integer weight allows


@dataclass(frozen=True)
class Norm(Op):
    """Normalises each run of values as long as `weight`: the whole row, or a head."""

    x: Value
    weight: Weight
    bias: Weight | None
    eps: float
    centered: bool  # layer norm, as against RMS norm


@dataclass(frozen=True)
class Act(Op):
    x: Value
    kind: Activation


@dataclass(frozen=True)
class Add(Op):
    a: Value
    b: Value


@dataclass(frozen=True)
class Mul(Op):
    a: Value
    b: Value


@dataclass(frozen=True)
class Rope(Op):
    """Rotates dimensions i and i + len(frequencies) of each head by the row's position times frequencies[i]."""

    x: Value
    head_dim: int
    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class Attention(Op):
    """Caches the row's key and value, and attends to its sequence so far."""

    q: Value
    k: Value
    v: Value
    head_dim: int
    scale: float
    cache_format: Literal["float16", "float32"]


@dataclass(frozen=True)
class TakeRows(Op):
    """The rows that the batch reads out."""

    x: Value


# These read a row's token, position or sequence; every other op sees nothing but its input row.
POSITIONAL_OPS = (Embed, Rope, Attention)
