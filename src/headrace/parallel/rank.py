"""What a worker does, wherever it runs. Its messages are pickles, from and to the process that started it."""

import gc
import mmap
import os
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from headrace.backends.protocol import Backend, Capacity, Factory, Limits, Links, Releasable, Threaded
from headrace.core import heartbeat, resources
from headrace.core.adapters import Delta
from headrace.core.batch import Batch, Result
from headrace.core.cache_groups import CacheAccess, CacheGroup, Planes
from headrace.core.errors import HeadraceError, ModelError
from headrace.core.heap import give_back_freed
from headrace.core.topology import Threads
from headrace.core.weight import WeightSource
from headrace.program.program import Program

if TYPE_CHECKING:
    from headrace.weights.snapshot import Snapshot

PROGRESS = b"!"  # a local rank's answer to a ping, if it has made any


@dataclass(frozen=True)
class Assignment:
    factory: Factory
    program: Program
    open_source: Callable[[], WeightSource]
    identity: str  # of the source where the program was made
    capacity: Capacity


@dataclass(frozen=True)
class Failure:
    """In place of a result. A fault of the user's keeps its class."""

    kind: type[Exception]
    message: str


class Progress:
    """Whether this rank's kernels have got further since it was last asked, which it tells when it is pinged."""

    def __init__(self) -> None:
        self._count = 0

    def is_new(self) -> bool:
        earlier, self._count = self._count, heartbeat.count()
        return self._count != earlier


def call(method: str, *arguments: object) -> bytes:
    """`method` is one of `Rank`'s."""
    return pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)


class Rank:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._backend: Backend
        self._received: tuple[IO[bytes], Path] | None = None  # a snapshot's file, for all the ranks of this host

    def answer(self, message: bytes) -> bytes:
        result: Any
        try:
            method, arguments = pickle.loads(message)
            result = getattr(self, method)(*arguments)
        except HeadraceError as error:
            result = Failure(type(error), str(error))
        except MemoryError:
            result = Failure(MemoryError, "it has run out of memory")
        except ConnectionError as error:
            result = Failure(ConnectionError, str(error))
        except Exception as error:
            traceback.print_exc()
            result = Failure(RuntimeError, repr(error))
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)

    def limits(self, factory: Factory, device_index: int) -> Limits:
        return factory.limits(device_index)

    def step(self, batch: Batch) -> list[Result]:
        return self._backend.step(batch)

    def read_cache(self, group: CacheGroup, indices: Sequence[int]) -> Planes:
        return cast(CacheAccess, self._backend).begin_read(group, indices)()

    def write_cache(
        self, group: CacheGroup, indices: Sequence[int], planes: Planes, discards: Sequence[tuple[int, int]]
    ) -> None:
        cast(CacheAccess, self._backend).write_cache(group, indices, planes, discards)

    def has_memory(self, num_bytes: int) -> bool:
        """Asked before a large call is sent, since running out in the middle of a message would end this rank."""
        try:
            mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANON).close()
        except (OSError, MemoryError):
            return False
        return num_bytes < resources.available_memory()

    def set_adapter(self, slot: int, deltas: Mapping[str, Delta]) -> bool:
        """Whether it has fitted."""
        try:
            self._backend.set_adapter(slot, deltas)
        except MemoryError:
            return False
        return True

    def load(self, assignment: Assignment) -> str:
        source = assignment.open_source()
        if source.identity != assignment.identity:
            raise ModelError("Its copy of the model differs. Give every host the same files, and let none change.")
        capacity = replace(assignment.capacity, links=self._links)
        self._backend = assignment.factory(assignment.program, source, capacity, lambda _: None)
        return self._backend.isa

    def unload(self) -> None:
        del self._backend
        if self._received:
            self._received[0].close()
            self._received = None
        gc.collect()
        give_back_freed()

    def set_threads(self, count: int) -> None:
        if isinstance(self._backend, Threaded):
            self._backend.set_threads(Threads(count, count))

    def release_cache(self) -> None:
        cast(Releasable, self._backend).release_cache()
        give_back_freed()

    def can_read(self, snapshot: "Snapshot") -> bool:
        return snapshot.is_in_reach

    def receive(self, piece: bytes) -> Path | None:
        """The next part of a snapshot's file. Returns where that file is on this host."""
        from headrace.weights.snapshot import append, new_file

        if piece:
            self._received = self._received or new_file()
            append(self._received[0], piece)
        return self._received[1] if self._received else None


def bind_to(cpus: Sequence[int]) -> None:
    """All of this process's threads. Memory that they touch from now on is of these cores' NUMA node."""
    for thread in os.listdir("/proc/self/task") if cpus else ():
        try:
            os.sched_setaffinity(int(thread), cpus)
        except ProcessLookupError:
            continue
