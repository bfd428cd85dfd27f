"""What the engine needs from a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import Batch, Chunk, Sample
from headrace.core.weight import Weight, WeightSource
from headrace.program.program import Program
from headrace.weights.cache import WeightCache


@dataclass(frozen=True, kw_only=True)
class Capacity:
    max_rows: int  # in one step
    num_blocks: int
    num_threads: int
    num_states: int = 0  # slots of recurrent state
    may_screen_head: bool = False  # whether it may keep a smaller copy of the head
    weight_cache: WeightCache | None = None
    beside: "Backend | None" = None  # which never runs at the same time, and whose threads it may therefore use


class Backend(Protocol):
    """Owns the weights and the cache, and frees them when it is collected. One call at a time."""

    isa: str

    def __init__(
        self, program: Program, source: WeightSource, capacity: Capacity, on_loaded: Callable[[Weight], None]
    ) -> None:
        """Reads every weight, and keeps no reference to `source`."""

    @staticmethod
    def weight_bytes(weight: Weight) -> int:
        """The memory that `weight` will take."""

    def step(self, batch: Batch) -> list[Sample]:
        """One result for each readout.

        A chunk may attend to blocks that an earlier chunk of the same batch writes.
        """

    def outputs(self, chunks: list[Chunk], rows: Sequence[int]) -> NDArray[np.float32]:
        """A step that returns the program's output for `rows`, in place of samples."""
