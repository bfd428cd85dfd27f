"""A stored tensor that is read a few rows at a time, and views that rearrange tensors without reading them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import Quantized

Order = NDArray[np.int32]

NUMBER_TYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "uint8", "int16", "int32", "int64")
MAX_NAME_CHARACTERS = 512
_MAX_AXES = 8
_PIECE_VALUES = 1 << 22
_MAX_EMPTY_VALUES = 1 << 24


@cache
def dtype_of(name: str) -> np.dtype[Any]:
    if name in ("bfloat16", "float8_e4m3fn"):
        import ml_dtypes  # which takes most of a second

        return cast(np.dtype[Any], np.dtype(getattr(ml_dtypes, name)))
    return np.dtype(name)


@dataclass(frozen=True)
class Tensor:
    dtype: str | Quantized  # one of NUMBER_TYPES, or whatever else the file calls it
    shape: tuple[int, ...]
    # `count` rows from `first`, as a new contiguous array. A quantised tensor's last axis is bytes.
    read: Callable[[int, int], NDArray[Any]]
    order: Order | None = None  # [columns], or [expert, columns]: the input that each stored column reads, or -1

    def whole(self) -> NDArray[Any]:
        return self.read(0, self.shape[0] if self.shape else 1)

    def pieces(self) -> Iterator[NDArray[Any]]:
        """All of it, in runs of rows that take little memory."""
        num_rows, step = (*self.shape, 1)[0], max(1, _PIECE_VALUES // max(1, math.prod(self.shape[1:])))
        return (self.read(first, min(step, num_rows - first)) for first in range(0, num_rows, step))

    def rows(self, first: int, count: int) -> "Tensor":
        return replace(self, shape=(count, *self.shape[1:]), read=lambda start, n: self.read(first + start, n))

    def take(self, indices: NDArray[np.integer]) -> "Tensor":
        """Rows that are shuffled within short distances."""

        def read(first: int, count: int) -> NDArray[Any]:
            wanted = indices[first : first + count]
            lowest = int(wanted.min())
            return self.read(lowest, int(wanted.max()) + 1 - lowest)[wanted - lowest]

        return replace(self, shape=(len(indices), *self.shape[1:]), read=read)

    def each_row(self, shape: tuple[int, ...], change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Tensor":
        """`change` takes a run of rows, and gives each of them `shape`."""
        return replace(
            self, shape=(self.shape[0], *shape), read=lambda *run: np.ascontiguousarray(change(self.read(*run)))
        )

    def as_one_row(self) -> "Tensor":
        return replace(self, shape=(1, *self.shape), read=lambda first, count: self.whole()[None])


Tensors = dict[str, Tensor]


def is_plausible(name: str, shape: Sequence[int]) -> bool:
    """A file's size bounds a tensor's sizes, unless one of them is 0."""
    is_short = len(name) <= MAX_NAME_CHARACTERS and len(shape) <= _MAX_AXES
    return is_short and (all(shape) or math.prod(filter(None, shape)) <= _MAX_EMPTY_VALUES)


def put(tensors: Tensors, name: str, tensor: Tensor) -> None:
    """For a tensor that has been renamed or assembled, and must not hide another."""
    if name in tensors:
        raise ModelError(f"The checkpoint holds {show(name)} twice, in two layouts. Save it again with one.")
    tensors[name] = tensor


def concatenate(name: str, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    head = parts[0]
    if (
        len({(part.dtype, part.shape[:axis], part.shape[axis + 1 :], len(part.shape) > axis) for part in parts}) > 1
        or len(head.shape) <= axis
    ):
        found = sorted({f"{part.dtype} {list(part.shape)}" for part in parts})
        raise ModelError(
            f"The parts of {show(name)} do not fit together: {show(found)}. Check that they are of one checkpoint."
        )
    starts = np.cumsum([0, *(part.shape[axis] for part in parts)]).tolist()

    def read(first: int, count: int) -> NDArray[Any]:
        if axis:
            return np.concatenate([part.read(first, count) for part in parts], axis)
        pieces = []
        for index in range(
            int(np.searchsorted(starts, first, "right")) - 1, int(np.searchsorted(starts, first + count))
        ):
            begin, end = max(first, starts[index]), min(first + count, starts[index + 1])
            pieces.append(parts[index].read(begin - starts[index], end - begin))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Tensor(head.dtype, (*head.shape[:axis], starts[-1], *head.shape[axis + 1 :]), read)
