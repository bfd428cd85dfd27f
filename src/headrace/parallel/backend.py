"""A pool of ranks behind the interface of one back end."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.backends.protocol import Capacity, Factory
from headrace.core import heartbeat
from headrace.core.adapters import Delta
from headrace.core.batch import Batch, Result
from headrace.core.cache_groups import CacheGroup, Planes
from headrace.core.topology import Threads
from headrace.core.weight import WeightSource
from headrace.parallel.layout import Layout
from headrace.parallel.rank import Assignment, call
from headrace.parallel.shares import cached_parts
from headrace.parallel.worker_pool import WorkerPool
from headrace.program.program import Program

if TYPE_CHECKING:
    from headrace.weights.snapshot import Snapshot

_ADAPTER_COPIES = 3  # that a rank holds before it packs one: the message, its buffer, and the arrays


class SplitBackend:
    """Steps run in the order in which they were begun, and each pipeline stage can have one."""

    def __init__(self, workers: WorkerPool, layout: Layout, program: Program) -> None:
        self._workers, self._layout = workers, layout
        self._cached_parts = cache(partial(cached_parts, program, layout))
        self._num_holders = layout.num_holders(program)
        self._uncollected: deque[tuple[int, list[Any]]] = deque()  # tickets, each with a list for its answers
        self.isa = ""
        self._modules: list[frozenset[str]] = []  # by rank

    def share(self, snapshot: "Snapshot") -> list["Snapshot"]:
        """Sends its file to the hosts that cannot read it. Returns it as each rank can read it."""
        workers, ranks = self._workers, range(self._layout.num_ranks)
        can_read = workers.ask([call("can_read", snapshot)] * len(ranks))
        receivers = {rank: host.ranks[0] for host in workers.hosts for rank in host.ranks if not can_read[rank]}
        paths = []
        for piece in snapshot.pieces() if receivers else ():
            calls = call("receive", b""), call("receive", piece)
            paths = workers.ask([calls[rank in receivers.values()] for rank in ranks])
            heartbeat.beat()
        return [replace(snapshot, path=paths[receivers[rank]]) if rank in receivers else snapshot for rank in ranks]

    def begin_loading(
        self,
        factory: Factory,
        shares: Sequence[Program],
        source: WeightSource,
        openers: Sequence[Callable[[], WeightSource]],
        capacity: Capacity,
    ) -> Callable[[], None]:
        """Each rank reads from what its own opener gives, which must be like `source`."""
        self._modules = [frozenset(module for op in share.ops for module in op.modules) for share in shares]
        assignments = (
            Assignment(
                factory,
                share,
                open_source,
                source.identity,
                replace(capacity, num_threads=num_threads, num_decode_threads=0, device_index=device),
            )
            for share, open_source, num_threads, device in zip(
                shares, openers, self._workers.num_threads, self._workers.devices, strict=True
            )
        )
        ticket = self._workers.submit([call("load", assignment) for assignment in assignments])

        def finish() -> None:
            self.isa = "+".join(dict.fromkeys(self._workers.collect(ticket)))
            self._workers.is_loaded = True

        return finish

    def begin_step(self, batch: Batch) -> Callable[[], list[Result]]:
        layout, size = self._layout, self._layout.tensor_size
        calls = [call("step", replace(batch, returns_hidden=False))] * layout.num_ranks
        # A stage's tensor ranks all have the same hidden rows, so only the first of them sends any.
        senders = range(0, layout.stage_size, size) if batch.returns_hidden else ()
        for index in senders:
            calls[index - layout.stage_size] = call("step", batch)
        collect = self._begin(calls)

        def finish() -> list[Result]:
            answers = collect()[-layout.stage_size :]
            hidden = [answers[index].pop() for index in senders]
            turns = (
                turn for first in range(0, len(answers), size) for turn in zip_longest(*answers[first : first + size])
            )
            results = [result for turn in turns for result in turn if result is not None]
            return [*results, np.concatenate(hidden)] if hidden else results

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

    def begin_read(self, group: CacheGroup, indices: Sequence[int]) -> Callable[[], Planes]:
        """Context ranks keep the same, so only the first of them sends anything."""
        layout, parts_by_rank = self._layout, self._cached_parts(group)
        held = [self._held(group, indices, rank) for rank in range(layout.num_ranks)]
        senders = [rank for rank in range(layout.num_ranks) if not layout.place(rank).context]
        collect = self._begin(
            [call("read_cache", group, places if rank in senders else []) for rank, (_, places) in enumerate(held)]
        )

        def finish() -> Planes:
            answers = collect()
            pieces: dict[int, dict[int, Any]] = {}  # by op and first head, since several ranks may keep one head
            for rank in senders:
                for (number, parts), plane in zip(parts_by_rank[rank].items(), answers[rank], strict=True):
                    own = pieces.setdefault(number, {})
                    if parts.start not in own:
                        own[parts.start] = np.empty((len(indices), *plane.shape[1:]), plane.dtype)
                    own[parts.start][held[rank][0]] = plane
            return [np.concatenate(list(pieces[number].values()), axis=1) for number in sorted(pieces)]

        return finish

    def write_cache(
        self, group: CacheGroup, indices: Sequence[int], planes: Planes, discards: Sequence[tuple[int, int]]
    ) -> None:
        calls = []
        for rank, own in enumerate(self._cached_parts(group)):
            rows, places = self._held(group, indices, rank)
            share = [planes[number][rows, parts] for number, parts in own.items()]
            calls.append(call("write_cache", group, places, share, discards))
        self._begin(calls)()

    def set_threads(self, threads: Threads) -> None:
        """They are the first rank's. The others use the same part of theirs."""
        counts = self._workers.num_threads
        self._begin([call("set_threads", max(1, own * threads.prefill // counts[0])) for own in counts])()

    def release_cache(self) -> None:
        self._begin([call("release_cache")] * self._layout.num_ranks)()

    def check(self) -> None:
        self._workers.check()

    def close(self) -> None:
        self._workers.close()

    def _held(self, group: CacheGroup, indices: Sequence[int], rank: int) -> tuple[list[int], list[int]]:
        """Which of `indices` a rank holds, and their places in its memory, by which it reads and writes them."""
        count = self._num_holders.get(group, 1)
        own = self._layout.place(rank).tensor % count
        rows = [row for row, index in enumerate(indices) if index % count == own]
        return rows, [indices[row] // count for row in rows]

    def _begin(self, calls: Sequence[bytes]) -> Callable[[], list[Any]]:
        """Returns a function that waits for the ranks' answers. Such functions may be called in any order."""
        ticket = self._workers.submit(calls)
        answers: list[Any] = []
        self._uncollected.append((ticket, answers))

        def collect() -> list[Any]:
            while not answers:
                earliest, its_answers = self._uncollected.popleft()
                its_answers += self._workers.collect(earliest)
            return answers

        return collect
