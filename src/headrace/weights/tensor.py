"""A stored tensor that is read a few rows at a time, and views that rearrange tensors without reading them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import ModelError


@dataclass(frozen=True)
class Tensor:
    dtype: str  # a float format, or whatever else the file calls it
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]  # `count` rows from `first`, as a new contiguous array

    def rows(self, first: int, count: int) -> "Tensor":
        return Tensor(self.dtype, (count, *self.shape[1:]), lambda start, n: self.read(first + start, n))

    def each_row(self, shape: tuple[int, ...], change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Tensor":
        """`change` takes a run of rows, and gives each of them `shape`."""
        return Tensor(self.dtype, (self.shape[0], *shape), lambda *run: np.ascontiguousarray(change(self.read(*run))))


def concatenate(name: str, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    head = parts[0]
    if (
        len({(part.dtype, part.shape[:axis], part.shape[axis + 1 :], len(part.shape) > axis) for part in parts}) > 1
        or len(head.shape) <= axis
    ):
        found = sorted({f"{part.dtype} {list(part.shape)}" for part in parts})
        raise ModelError(
            f"The parts of {name} do not fit together: {', '.join(found)}. Check that they are of one checkpoint."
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


def stack(name: str, parts: Sequence[Tensor]) -> Tensor:
    def as_one_row(part: Tensor) -> Tensor:
        return Tensor(part.dtype, (1, *part.shape), lambda first, count: part.read(0, part.shape[0])[None])

    return concatenate(name, list(map(as_one_row, parts)))
