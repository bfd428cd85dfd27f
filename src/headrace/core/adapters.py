"""An adapter as the engine is told of it, and as a back end gets it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import Weight


@dataclass(frozen=True)
class AdapterRef:
    """An adapter that has been checked against the model."""

    name: str
    folder: bytes  # on this host
    version: str  # of its files when they had this content
    digest: str


@dataclass(frozen=True)
class Delta:
    """A module gives (x @ weight.T + bias, or else what its base does) + x @ down.T @ up.T.

    Experts' arrays have a leading axis. A table has x as one-hot, and its `weight` and `down` are stored [token, ...].
    """

    down: NDArray[Any] | None = None
    up: NDArray[Any] | None = None
    weight: NDArray[Any] | None = None
    bias: NDArray[Any] | None = None

    def part(self, base: Weight, *, is_table: bool) -> "Delta":
        """For the rows that `base` has of the whole module."""

        def take(array: NDArray[Any] | None, outputs: range | None = None) -> NDArray[Any] | None:
            if array is not None and base.rows:
                array = np.concatenate([array[rows.start : rows.stop] for rows in base.rows])
            return array if array is None or not outputs else array[:, outputs.start : outputs.stop]

        return Delta(
            take(self.down) if is_table or len(base.axes) == 3 else self.down,
            self.up if is_table else take(self.up, base.outputs),
            take(self.weight, base.outputs),
            take(self.bias),
        )
