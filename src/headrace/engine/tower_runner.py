"""Runs a tower's programs on back ends of their own, in the engine's process whatever the split."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from headrace.backends.protocol import Backend, Capacity, Factory, Pausable
from headrace.core.batch import BLOCK_TOKENS, Batch, Chunk, count_blocks
from headrace.core.errors import RequestError
from headrace.core.log import logger
from headrace.core.media import MediaItem
from headrace.core.resources import format_bytes
from headrace.loading.model import Model
from headrace.loading.towers import ModelTower
from headrace.models.towers.tower import Pass
from headrace.program import ops
from headrace.weights.floats import Floats

_STEP_ROWS = 2048  # short sequences share a step up to so many rows, which is plenty to fill the kernels' tiles

# It yields whenever its time is up.
Work = Generator[None, None, Floats]


class TowerRunner:
    def __init__(self, model: Model, factory: Factory, capacity: Capacity) -> None:
        """`capacity` has the threads, and the back end to share them with."""
        found = ModelTower(model)
        self._tower, prepared = found.tower, found.prepare()
        self._tables, limits = prepared.tables, factory.limits(0)
        self._most_rows = min(filter(None, (limits.max_rows, limits.max_context)), default=None)  # of static shapes
        self._step_rows = min(_STEP_ROWS, self._most_rows or _STEP_ROWS)
        self._backends: dict[str, Backend] = {}
        self._row_by_row: set[str] = set()
        for name, program in prepared.programs.items():
            if all(isinstance(op, ops.Input) for op in program.ops if isinstance(op, ops.POSITIONAL_OPS)):
                self._row_by_row.add(name)
            max_rows = _STEP_ROWS if name in self._row_by_row else max(_STEP_ROWS, self._tower.max_rows)
            num_blocks = dict.fromkeys(program.block_groups, count_blocks(max_rows))
            own = replace(capacity, max_rows=max_rows, max_context=max_rows, num_blocks=num_blocks)
            self._backends[name] = factory(program, prepared.source, own, lambda _: None)
            capacity = replace(capacity, beside=self._backends[name])
        model.check_unchanged()
        weights = [weight for program in prepared.programs.values() for weight in program.weights]
        self.num_weight_bytes = sum(map(factory.weight_bytes, weights))
        logger.info("Loaded the tower, which has %s of weights.", format_bytes(self.num_weight_bytes))

    def encode(self, item: MediaItem, seconds_left: Callable[[], float]) -> Work:
        encoding = self._tower.encode(item, self._tables)
        try:
            next_pass = next(encoding)
            while True:
                next_pass = encoding.send((yield from self._run(next_pass, seconds_left)))
        except StopIteration as end:
            rows: Floats = np.ascontiguousarray(end.value, np.float32)
        assert len(rows) == item.num_rows, f"the tower made {len(rows)} rows for {item.num_rows} tokens"
        return rows

    def _run(self, run: Pass, seconds_left: Callable[[], float]) -> Work:
        backend, total, results = self._backends[run.program], len(run.inputs), []
        ends = list(accumulate(run.lengths or [total], initial=0))
        if run.program in self._row_by_row:
            ends = [*range(0, total, self._step_rows), total]
        if self._most_rows and (longest := max(end - first for first, end in pairwise(ends))) > self._most_rows:
            raise RequestError(
                f"This medium needs {longest} rows in one step, but the back end takes up to {self._most_rows}. "
                "Send a smaller one, or use another back end."
            )
        for chunks in _steps(run, ends, self._step_rows):
            if isinstance(backend, Pausable):
                results.append((yield from backend.hidden_rows(chunks, seconds_left)))
            else:
                results.append(np.asarray(backend.step(Batch(chunks, returns_hidden=True))[-1]))
            if seconds_left() <= 0:
                yield
        return results[0] if len(results) == 1 else np.concatenate(results)


def _steps(run: Pass, ends: Sequence[int], max_rows: int) -> Iterator[list[Chunk]]:
    windows = list(pairwise(accumulate(run.windows, initial=0)))
    chunks: list[Chunk] = []
    num_blocks = 0
    for first, end in pairwise(ends):
        own_blocks = count_blocks(end - first)
        if chunks and num_blocks + own_blocks > max_rows // BLOCK_TOKENS:
            yield chunks
            chunks, num_blocks = [], 0
        chunk = Chunk([0] * (end - first), 0, [list(range(num_blocks, num_blocks + own_blocks))])
        chunk.inputs = run.inputs[first:end].astype(np.float32, copy=False).tobytes()
        chunk.spans = [(begin - first, stop - first) for begin, stop in windows if first <= begin < end]
        if run.coordinates is not None:
            chunk.coordinates = run.coordinates[first:end].ravel().tolist()
        chunks.append(chunk)
        num_blocks += own_blocks
    yield chunks
