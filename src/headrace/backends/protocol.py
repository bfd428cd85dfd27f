"""What the engine needs from a back end."""

import datetime
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from headrace.core.adapters import Delta
from headrace.core.batch import Batch, Chunk, Readout, Result, Sample
from headrace.core.cache_groups import CacheGroup
from headrace.core.topology import Threads
from headrace.core.weight import Weight, WeightSource
from headrace.program.program import Program
from headrace.weights.cache import WeightCache

T = TypeVar("T")

EXCHANGE_TIMEOUT = datetime.timedelta(hours=6)  # a stage waits for whole steps; a dead peer is noticed by the pings


@dataclass(frozen=True)
class Group:
    """Ranks that exchange values: through an empty file that they all have open, or else through `carry`."""

    size: int
    index: int  # this rank's
    file: int = -1
    carry: Callable[[list[NDArray[np.uint8]]], None] | None = None  # sends its own array, and fills the others'
    store: Callable[[], Any] | None = None  # beside `carry`: a torch.distributed store that only they share
    _connections: list[Any] = field(default_factory=list, init=False, compare=False, repr=False)

    def connection(self, connect: Callable[[], T]) -> T:
        """It is made once. The ranks cannot meet anew, so the back end that a rank loads next takes it over."""
        if not self._connections:
            self._connections.append(connect())
        return cast(T, self._connections[0])


@dataclass(frozen=True)
class Links:
    tensor: Group | None = None
    context: Group | None = None
    sequence: Group | None = None  # the tensor ranks that hold a cache's blocks in turn, unless that is all of them
    # Pairs of pipeline stages, the earlier one first.
    previous: Group | None = None
    next: Group | None = None


@dataclass(frozen=True, kw_only=True)
class Capacity:
    max_rows: int  # in one step
    num_blocks: Mapping[CacheGroup, int]  # of the whole program's groups, in the order of a chunk's block tables
    num_threads: int
    num_decode_threads: int = 0  # of those, for steps of a few rows; 0 is all
    max_context: int = 0  # the most tokens of one sequence
    device_index: int = 0  # among those of its host
    num_states: int = 0  # slots of recurrent state
    num_adapters: int = 0  # slots
    may_screen_head: bool = False  # whether it may keep a smaller copy of the head
    warms_up: bool = True  # whether a device should run the largest step while loading, to show a lack of memory
    weight_cache: WeightCache | None = None
    beside: "Backend | None" = None  # which never runs at the same time, and whose threads it may therefore use
    shares_weights: bool = False  # whether the embedding and the output matrix are those of `beside`
    links: Links = field(default_factory=Links)

    def table_of(self, group: CacheGroup) -> int:
        """The index of its block table in a chunk."""
        return list(self.num_blocks).index(group)


class Backend(Protocol):
    """Owns the weights and the cache, and frees them when it is collected.

    One call at a time. Rows are read out in ascending order.

    A rank of the last stage answers for its context rank's rows, and of those for every nth, n being the tensor size.
    """

    isa: str

    def step(self, batch: Batch) -> list[Result]:
        """One result for each readout.

        A chunk may attend to blocks that an earlier chunk of the same batch writes.
        """

    def set_adapter(self, slot: int, deltas: Mapping[str, Delta]) -> None:
        """By module, for the steps that begin from now on. It takes the rows that it has of each."""


def read_outputs(backend: Backend, chunks: list[Chunk], rows: Iterable[int]) -> NDArray[np.float32]:
    """Runs a step, and returns the program's output for `rows`."""
    return np.array(backend.step(Batch(chunks, [Readout(row, None, returns_row=True) for row in rows])), np.float32)


@dataclass(frozen=True)
class Limits:
    device_bytes: int | None = None  # that it may use, unless it uses the host's memory
    max_rows: int | None = None
    max_context: int | None = None
    discards_blocks: bool = False  # whether it gives back the memory of a batch's `block_discards`


class Factory(Protocol):
    """Makes one kind of back end. It can be pickled."""

    def __call__(
        self, program: Program, source: WeightSource, capacity: Capacity, on_loaded: Callable[[Weight], None]
    ) -> Backend:
        """Reads every weight, and keeps no reference to `source`."""

    @property
    def uses_gpus(self) -> bool: ...

    def weight_bytes(self, weight: Weight) -> int:
        """The memory that `weight` will take."""

    def limits(self, device_index: int) -> Limits: ...

    def sample(self, logits: NDArray[np.float32], edited: NDArray[np.float32], readout: Readout) -> Sample:
        """Its back ends' sampler, for a row that a logits processor has `edited`.

        It runs on the host and in the caller's process, so it waits for no step that is in flight.
        """


@runtime_checkable
class Remote(Protocol):
    """A back end whose steps go on elsewhere."""

    def begin_step(self, batch: Batch) -> Callable[[], list[Result]]:
        """Returns a function that waits for the results."""

    def check(self) -> None:
        """About once a second while it is idle. It raises if it could not run a step."""

    def close(self) -> None: ...


@runtime_checkable
class Threaded(Protocol):
    """A back end whose steps can leave some of its threads idle."""

    def set_threads(self, threads: Threads) -> None: ...


class Releasable(Protocol):
    """A back end that can give back its cache's memory, and keep its weights."""

    def release_cache(self) -> None:
        """The blocks and states then hold arbitrary values."""


@runtime_checkable
class Pausable(Protocol):
    """A back end that can leave its threads to another in the middle of a step."""

    def hidden_rows(
        self, chunks: list[Chunk], seconds_left: Callable[[], float]
    ) -> Generator[None, None, NDArray[np.float32]]:
        """The program's `hidden` for every row. It yields between two ops whenever it has used up `seconds_left()`."""
