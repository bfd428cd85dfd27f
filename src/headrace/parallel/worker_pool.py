"""The workers of a split model, as the process that leads them sees them."""

import os
import pickle
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from headrace.backends.protocol import Factory, Limits
from headrace.core import resources
from headrace.core.errors import GenerationError, HeadraceError, ModelError, OptionError, RankLostError
from headrace.parallel.dealing import deal_groups
from headrace.parallel.rank import Failure, call

# A step may take minutes, so the deadline is on answers to pings. It counts ticks, which stop while we are suspended.
TICK_SECONDS = 1.0
SILENT_TICKS = 20
STARTING_TICKS = 120


@dataclass(frozen=True)
class Host:
    ranks: range
    available_memory: int
    name: str = ""  # empty for this one


def share_cores(num_ranks: int, num_threads: int | None = None) -> list[tuple[list[int], int]]:
    """Each rank's processors, within one NUMA node where there are enough ranks, and its count of threads.

    Together they have all that one process would, so two engines on a host crowd each other no more than before.
    A rank that is given more threads than processors gets none to be bound to.
    """
    nodes, usable = resources.cores_by_node(), resources.usable_cores()
    cores = [core for node in nodes for core in node]
    runs = deal_groups(list(map(len, nodes)), num_ranks) if nodes else ()
    if not (runs and all(runs)):
        return [([], num_threads or max(1, usable // num_ranks))] * num_ranks
    shares = [
        ([cpu for at in run for cpu in cores[at]], num_threads or max(1, len(run) * usable // len(cores)))
        for run in runs
    ]
    return [(cpus if count <= len(cpus) else [], count) for cpus, count in shares]


class WorkerPool(ABC):
    """Every rank gets every call, and answers in order. Any failure ends them all, since they wait for each other."""

    hosts: list[Host]
    num_threads: list[int]  # by rank
    devices: list[int]  # likewise: an index among those that its process sees

    def __init__(self, num_ranks: int, end_workers: Callable[[], None]) -> None:
        """`end_workers` must not refer to the pool."""
        self.is_loaded = False
        self._answers: list[deque[Any]] = [deque() for _ in range(num_ranks)]
        self._silence = [SILENT_TICKS - STARTING_TICKS] * num_ranks
        self._num_submitted = self._num_collected = 0
        self._failure = ""
        self._process = os.getpid()
        self._end = weakref.finalize(self, _unless_forked, self._process, end_workers)

    def submit(self, calls: Sequence[bytes]) -> int:
        """One for each rank. Returns a ticket for `collect`."""
        with self._talking():
            self._send(calls)
            self._num_submitted += 1
            return self._num_submitted

    def collect(self, ticket: int) -> list[Any]:
        """By rank. The answers to earlier calls are dropped."""
        with self._talking():
            self._wait_for(ticket)
            count, self._num_collected = ticket - self._num_collected, ticket
            return [[answers.popleft() for _ in range(count)][-1] for answers in self._answers]

    def ask(self, calls: Sequence[bytes]) -> list[Any]:
        """Submits, and waits for the answers. Those to earlier calls can still be collected."""
        ticket = self.submit(calls)
        with self._talking():
            self._wait_for(ticket)
            return [answers[-1] for answers in self._answers]

    def limits(self, factory: Factory) -> list[Limits]:
        return self.ask([call("limits", factory, device) for device in self.devices])

    def unload(self) -> None:
        """The ranks free their back ends, and can then load others."""
        self.collect(self.submit([call("unload")] * len(self.devices)))
        self.is_loaded = False

    def check(self) -> None:
        """For an idle pool, about once a tick. It raises if a rank has been lost."""
        with self._talking():
            self._listen(0)
            self._tick()

    def close(self) -> None:
        self._failure = self._failure or "The ranks have been closed. Load the model again."
        self._end()

    @abstractmethod
    def _send(self, calls: Sequence[bytes]) -> None:
        """Does not wait."""

    @abstractmethod
    def _ping(self) -> None:
        """Asks each rank for a sign of life, which it gives even in the middle of a call."""

    @abstractmethod
    def _receive(self, seconds: float) -> Iterator[tuple[int, bytes | None]]:
        """Ranks and their answers, or None for a sign of life. It waits so long for the first."""

    def _name(self, rank: int) -> str:
        return f"Rank {rank}"

    def _lose(self, rank: int, how: str, *, is_crash: bool = False) -> NoReturn:
        kind = ModelError if not self.is_loaded else GenerationError if is_crash else RankLostError
        remedy = "" if resources.allotment else " Load the model again."  # a replica is started again by itself
        self._fail(kind, f"{self._name(rank)} {how}.{remedy}")

    def _accept(self, rank: int, answer: Any) -> None:
        if not isinstance(answer, Failure):
            self._answers[rank].append(answer)
        elif issubclass(answer.kind, ModelError | OptionError):
            self._fail(answer.kind, f"{self._name(rank)}: {answer.message}")
        elif answer.kind is MemoryError and not self.is_loaded:
            raise MemoryError
        else:
            self._lose(rank, f"has failed: {answer.message}", is_crash=True)

    def _wait_for(self, ticket: int) -> None:
        due = time.monotonic() + TICK_SECONDS
        while any(len(answers) < ticket - self._num_collected for answers in self._answers):
            self._listen(TICK_SECONDS)
            if time.monotonic() >= due:
                due = time.monotonic() + TICK_SECONDS
                self._tick()

    def _tick(self) -> None:
        for rank in range(len(self._silence)):
            self._silence[rank] += 1
            if self._silence[rank] > SILENT_TICKS:
                self._lose(rank, "has stopped answering, so its process is stuck or its host is cut off")
        self._ping()

    def _fail(self, kind: type[HeadraceError], message: str) -> NoReturn:
        self._failure = message
        self._end()
        raise kind(message) from None

    def _listen(self, seconds: float) -> None:
        for rank, message in self._receive(seconds):
            self._silence[rank] = 0
            if message is not None:
                self._accept(rank, pickle.loads(message))

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if os.getpid() != self._process:  # its requests would write over the parent's cache
            raise GenerationError("A split model cannot be used from a forked process. Load one in that process.")
        if self._failure:
            raise GenerationError(self._failure)
        try:
            yield
        except BaseException as error:  # such as a signal handler's, after which a message may be half sent or read
            self._failure = self._failure or f"A step was cut short by {type(error).__name__}. Load the model again."
            self._end()
            raise


def _unless_forked(process: int, end_workers: Callable[[], None]) -> None:
    if os.getpid() == process:
        end_workers()
