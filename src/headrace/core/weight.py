"""A tensor that a program asks for, and where its values come from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

FloatFormat = Literal["float32", "float16", "bfloat16"]
Format = Literal["float32", "float16", "bfloat16", "int8", "int4"]
INTEGER_FORMATS = ("int8", "int4")


class Axis(NamedTuple):
    name: str  # such as "hidden", "ffn", "q_heads", "kv_heads" or "vocab"
    size: int


@dataclass(frozen=True)
class Weight:
    """Some rows of a checkpoint's tensor. A matrix is [outputs, inputs], or for experts [expert, outputs, inputs]."""

    name: str
    axes: tuple[Axis, ...]  # of the whole tensor
    rows: tuple[range, ...] = ()  # empty for all of them
    format: Format = "float32"  # as a back end holds it

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def is_matrix(self) -> bool:
        return len(self.axes) == 2 or self.axes[0].name == "experts"

    @property
    def row_ranges(self) -> tuple[range, ...]:
        return self.rows or (range(self.axes[0].size),)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(len, self.row_ranges)), *self.stored_shape[1:])

    def take(self, rows: Sequence[range]) -> "Weight":
        """These rows of the whole tensor, in this order."""
        return replace(self, rows=tuple(rows))


class WeightSource(Protocol):
    def stored_format(self, name: str) -> FloatFormat: ...

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        """Rows [first, first + count) of the whole tensor, in the stored format. The caller owns the result."""


def pieces(weight: Weight, max_rows: int) -> Iterator[list[range]]:
    """`weight`'s rows in runs of `max_rows`, each as ranges of the whole tensor."""
    piece: list[range] = []
    room = max_rows
    for rest in weight.row_ranges:
        while rest:
            piece.append(rest[:room])
            rest, room = rest[room:], room - len(piece[-1])
            if not room:
                yield piece
                piece, room = [], max_rows
    if piece:
        yield piece
