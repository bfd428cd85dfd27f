"""A pool of ranks behind the interface of one back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from headrace.backends.protocol import Capacity, Factory
from headrace.core.adapters import Delta
from headrace.core.batch import Batch, Result
from headrace.core.weight import WeightSource
from headrace.parallel.layout import Layout
from headrace.parallel.rank import Assignment, call
from headrace.parallel.worker_pool import WorkerPool
from headrace.program.program import Program

_ADAPTER_COPIES = 3  # that a rank holds before it packs one: the message, its buffer, and the arrays


class SplitBackend:
    """Steps run in the order in which they were begun, and each pipeline stage can have one."""

    def __init__(self, workers: WorkerPool, layout: Layout) -> None:
        self._workers, self._layout = workers, layout
        self.isa = ""
        self._modules: list[frozenset[str]] = []  # by rank

    def begin_loading(
        self,
        factory: Factory,
        shares: Sequence[Program],
        source: WeightSource,
        open_source: Callable[[], WeightSource],
        capacity: Capacity,
    ) -> Callable[[], None]:
        """Each rank reads from its own `open_source()`, which must be like `source`."""
        self._modules = [frozenset(module for op in share.ops for module in op.modules) for share in shares]
        assignments = (
            Assignment(
                factory,
                share,
                open_source,
                source.identity,
                replace(capacity, num_threads=num_threads, device_index=device),
            )
            for share, num_threads, device in zip(shares, self._workers.num_threads, self._workers.devices, strict=True)
        )
        ticket = self._workers.submit([call("load", assignment) for assignment in assignments])

        def finish() -> None:
            self.isa = "+".join(dict.fromkeys(self._workers.collect(ticket)))
            self._workers.is_loaded = True

        return finish

    def begin_step(self, batch: Batch) -> Callable[[], list[Result]]:
        ticket = self._workers.submit([call("step", batch)] * self._layout.num_ranks)

        def finish() -> list[Result]:
            answers, size = self._workers.collect(ticket)[-self._layout.stage_size :], self._layout.tensor_size
            turns = (
                turn for first in range(0, len(answers), size) for turn in zip_longest(*answers[first : first + size])
            )
            return [result for turn in turns for result in turn if result is not None]

        return finish

    def step(self, batch: Batch) -> list[Result]:
        return self.begin_step(batch)()

    def set_adapter(self, slot: int, deltas: Mapping[str, Delta]) -> None:
        """It raises MemoryError if a rank has no room, and the ranks go on."""
        calls = {
            own: call("set_adapter", slot, {module: deltas[module] for module in own & deltas.keys()})
            for own in set(self._modules)
        }
        messages = [calls[own] for own in self._modules]
        if not all(self._workers.ask([call("has_memory", _ADAPTER_COPIES * len(one)) for one in messages])):
            raise MemoryError
        if not all(self._workers.ask(messages)):
            self._workers.ask([call("set_adapter", slot, {})] * len(messages))  # frees what the others have taken
            raise MemoryError

    def check(self) -> None:
        self._workers.check()

    def close(self) -> None:
        self._workers.close()
