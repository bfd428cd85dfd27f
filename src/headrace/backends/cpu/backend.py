"""Runs each step in two native calls: the layers, then the head and the sampler."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import _native
from headrace.backends.cpu.adapters import AdapterTables
from headrace.backends.cpu.instruction_sets import choose_isa
from headrace.backends.cpu.layouts import layout_of
from headrace.backends.cpu.lowering import Lowering
from headrace.backends.cpu.packing import packing
from headrace.backends.encoder_rows import part_encoder_rows
from headrace.backends.ngrams import NgramReader
from headrace.backends.protocol import Capacity, Limits
from headrace.core import heartbeat, resources
from headrace.core.adapters import Delta
from headrace.core.batch import Batch, Chunk, Readout, Result, Sample
from headrace.core.cache_groups import CacheGroup, Planes
from headrace.core.errors import OptionError
from headrace.core.heap import discard_pages
from headrace.core.topology import Threads, Topology
from headrace.core.weight import Weight, WeightSource
from headrace.program.program import Program


def _new_runtime(isa: str, capacity: Capacity) -> _native.Runtime:
    nodes = [_native.Node(*node) for node in Topology.read().nodes_for(capacity.num_threads)]
    try:
        return _native.Runtime(isa, capacity.num_threads, capacity.num_decode_threads, nodes)
    except RuntimeError as error:
        raise OptionError(f"Cannot start {capacity.num_threads} threads ({error}). Lower num_threads.") from None


heartbeat.watch(_native.num_tasks_run)


class CpuBackend:
    uses_gpus = False

    def __init__(
        self,
        program: Program,
        source: WeightSource,
        capacity: Capacity,
        on_loaded: Callable[[Weight], None],
        *,
        isa: str = "",
    ) -> None:
        self.isa = isa or choose_isa()
        beside = capacity.beside
        runtime = beside._runtime if isinstance(beside, CpuBackend) else _new_runtime(self.isa, capacity)
        self._is_last, self._has_all_rows = not capacity.links.next, not capacity.links.context
        self._runtime: _native.Runtime = runtime
        self._tables = {group: table for table, group in enumerate(capacity.num_blocks)}
        self._num_encoded_rows = program.num_encoded_rows
        self._ngrams = NgramReader(program, source)
        self._adapters = AdapterTables(runtime, capacity.num_adapters)
        shared = beside._vocabulary if isinstance(beside, CpuBackend) and capacity.shares_weights else {}
        weights = [weight for weight in program.weights if weight.is_matrix and weight not in shared]
        with packing(runtime, source, weights, capacity.weight_cache, on_loaded) as matrices:
            lowering = Lowering(shared | matrices, source, capacity, self._adapters, on_loaded)
            plan = lowering.plan(program)
        self._vocabulary: dict[Weight, _native.Matrix] = {
            weight: matrix for weight, matrix in matrices.items() if weight.axes[0].name == "vocab"
        }
        self._hidden_buffer = lowering.buffer_of(program.hidden) if self._is_last else None
        self._executor = _native.Executor(
            runtime, plan, list(capacity.num_blocks.values()), capacity.num_states, capacity.may_screen_head
        )

    @staticmethod
    def limits(device_index: int) -> Limits:
        return Limits(discards_blocks=True)

    @staticmethod
    def weight_bytes(weight: Weight) -> int:
        return layout_of(weight).num_bytes if weight.is_matrix else 4 * math.prod(weight.shape)

    @staticmethod
    def sample(logits: NDArray[np.float32], edited: NDArray[np.float32], readout: Readout) -> Sample:
        return Sample(*_native.sample_edited(choose_isa(), logits, edited, readout))

    def take_profile(self, *, enabled: bool) -> dict[str, _native.Work]:
        """The work by kind of op since the last call, which must have enabled it."""
        return self._executor.take_profile(enabled)

    def set_threads(self, threads: Threads) -> None:
        """Of those that it was started with."""
        self._runtime.set_threads(threads.prefill, threads.decode)

    def measure_peaks(self) -> _native.Work:
        """The most that the threads can do in a second, on more memory than any cache holds."""
        return self._runtime.measure_peaks(min(1 << 30, resources.available_memory() // 4))

    def step(self, batch: Batch) -> list[Result]:
        self._ngrams.fill(batch.chunks)
        for table, source, target in batch.block_copies:
            self._executor.copy_block(table, source, target)
        for table, block in batch.block_discards:
            self._executor.discard_block(table, block)
        if self._num_encoded_rows:
            encoded, batch = part_encoder_rows(batch, self._num_encoded_rows)
            self._executor.begin(encoded, True)
            self._executor.resume(math.inf)
        own = self._forward(batch.chunks)
        readouts = batch.readouts if own is None else [readout for readout in batch.readouts if readout.row in own]
        samples, outputs = self._executor.read_out(readouts)
        rows = iter(outputs)
        results: list[Result] = [next(rows) if sample is None else Sample(*sample) for sample in samples]
        if batch.returns_hidden and self._hidden_buffer is not None:
            results.append(self._executor.body_rows(self._hidden_buffer))
        return results

    def hidden_rows(
        self, chunks: list[Chunk], seconds_left: Callable[[], float]
    ) -> Generator[None, None, NDArray[np.float32]]:
        assert self._hidden_buffer is not None
        self._executor.begin(chunks, False)
        while not self._executor.resume(seconds_left()):
            yield
        return self._executor.body_rows(self._hidden_buffer)

    def set_adapter(self, slot: int, deltas: Mapping[str, Delta]) -> None:
        self._adapters.set(slot, deltas)

    def begin_read(self, group: CacheGroup, indices: Sequence[int]) -> Callable[[], Planes]:
        copies = [plane[list(indices)] for plane in self._executor.cache_planes(self._tables.get(group))]
        return lambda: copies

    def write_cache(
        self, group: CacheGroup, indices: Sequence[int], planes: Planes, discards: Sequence[tuple[int, int]]
    ) -> None:
        for table, block in discards:
            self._executor.discard_block(table, block)
        for plane, given in zip(self._executor.cache_planes(self._tables.get(group)), planes, strict=True):
            plane[list(indices)] = given

    def release_cache(self) -> None:
        for table in (*self._tables.values(), None):
            discard_pages(self._executor.cache_planes(table))

    def _forward(self, chunks: list[Chunk]) -> range | None:
        """The rows that this rank can read out, if not all."""
        own = range(*self._executor.forward(chunks))
        return range(0) if not self._is_last else None if self._has_all_rows else own
