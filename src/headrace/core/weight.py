"""A tensor that a program asks for, and where its values come from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

FloatFormat = Literal["float32", "float16", "bfloat16"]
FLOAT_FORMATS = ("float32", "float16", "bfloat16")
ROTATED_FORMATS = ("int8", "int4")  # made from floats while loading
GROUP_SIZE = 32  # inputs that are packed, and activations that are rounded, together


@dataclass(frozen=True)
class Quantized:
    """How a checkpoint has quantised a matrix. csrc/kernels/formats.h defines what each choice means."""

    values: Literal["int4", "int5", "int6", "int8", "float8"]
    scales: FloatFormat | Literal["int8"] = "float16"
    span: int = GROUP_SIZE  # inputs to a scale
    offsets: Literal["none", "zero_points", "minima"] = "none"
    blocks: str = ""  # the GGUF type of the rows that a source gives, if they are not records
    num_columns: int = 0  # if they are not simply the inputs: see WeightSource.column_order

    @property
    def middle(self) -> int:
        """The level that stands for zero, but for any offset."""
        return 1 << (int(self.values[-1]) - 1)

    def columns(self, num_inputs: int) -> int:
        return self.num_columns or num_inputs

    def __str__(self) -> str:
        return self.blocks or f"{self.values}/{self.span}"


StoredFormat = FloatFormat | Quantized
Format = StoredFormat | Literal["int8", "int4"]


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
    outputs: range | None = None  # of each expert, if not all

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def is_matrix(self) -> bool:
        return len(self.axes) == 2 + (self.axes[0].name == "experts")

    @property
    def decides(self) -> bool:
        """Whether this is a router, a gate, a score or a table of positions: tiny, and every error shows."""
        axis = self.axes[0].name
        return axis in ("gates", "labels", "positions", "segments") or (axis == "vocab" and bool(self.rows))

    @property
    def is_rotated(self) -> bool:
        return self.format in ROTATED_FORMATS

    @property
    def is_integer(self) -> bool:
        return self.is_rotated or (isinstance(self.format, Quantized) and self.format.values != "float8")

    @property
    def is_reordered(self) -> bool:
        return isinstance(self.format, Quantized) and self.format.num_columns > 0

    @property
    def row_ranges(self) -> tuple[range, ...]:
        return self.rows or (range(self.axes[0].size),)

    @property
    def shape(self) -> tuple[int, ...]:
        rest = self.stored_shape[1:]
        return (sum(map(len, self.row_ranges)), *((len(self.outputs), *rest[1:]) if self.outputs else rest))

    def part(self, run: range) -> "Weight":
        """A run of this weight's own rows."""
        taken, first = [], 0
        for rows in self.row_ranges:
            taken.append(rows[max(0, run.start - first) : max(0, run.stop - first)])
            first += len(rows)
        return self.take([rows for rows in taken if rows])

    def take(self, rows: Sequence[range]) -> "Weight":
        """These rows of the whole tensor, in this order."""
        return replace(self, rows=tuple(rows))


class WeightSource(Protocol):
    @property
    def identity(self) -> str:
        """The same only for the same tensors, on any host and in any release. Finding it may read all of them."""

    def stored_format(self, name: str) -> StoredFormat: ...

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        """Rows [first, first + count) of the whole tensor, in the stored format. The caller owns the result."""

    def column_order(self, name: str) -> NDArray[np.int32] | None:
        """The input that each stored column reads, or -1 for none: [columns], or [expert, columns]."""

    def cache_scale(self, scope: str, part: str, format: str) -> float:
        """The scale for an attention's "k" or "v" in that cache format, or 0 if the checkpoint has none."""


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
