"""Interprets a program op by op."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.protocol import Capacity
from headrace.backends.reference import ops as twins
from headrace.backends.reference.ops import Array
from headrace.backends.reference.sampler import read_logits
from headrace.core.batch import BLOCK_TOKENS, Batch, Chunk, Sample
from headrace.core.weight import INTEGER_FORMATS, Weight, WeightSource
from headrace.program import ops
from headrace.program.program import Program
from headrace.weights.floats import read_floats, unquantizable
from headrace.weights.quantize import round_activations, round_weights

Floats = NDArray[np.float32]


class ReferenceBackend:
    """Set `tap` to see every value of a step, under the name that `print(program)` shows."""

    isa = "numpy"

    def __init__(
        self, program: Program, source: WeightSource, capacity: Capacity, on_loaded: Callable[[Weight], None]
    ) -> None:
        self.program = program
        self.tap: Callable[[str, Floats], None] | None = None
        self._weights: dict[Weight, Floats] = {}
        for weight in program.weights:
            values = read_floats(source, weight)
            if weight.format in INTEGER_FORMATS:
                values = round_weights(values, weight.format)
                if not np.isfinite(values).all():
                    raise unquantizable(weight)
            self._weights[weight] = values
            on_loaded(weight)
        self._caches = {
            op.out: np.zeros((2, capacity.num_blocks * BLOCK_TOKENS, op.k.width), op.cache_format)
            for op in program.ops
            if isinstance(op, ops.Attention)
        }

    @staticmethod
    def weight_bytes(weight: Weight) -> int:
        return 4 * math.prod(weight.shape)

    def step(self, batch: Batch) -> list[Sample]:
        logits = self.outputs(batch.chunks, [readout.row for readout in batch.readouts])
        with np.errstate(all="ignore"):
            return [read_logits(row, readout) for row, readout in zip(logits, batch.readouts, strict=True)]

    def outputs(self, chunks: list[Chunk], rows: Sequence[int]) -> Floats:
        values: dict[ops.Value, Floats] = {}
        for op in self.program.ops:
            if isinstance(op, ops.TakeRows) and not rows:
                return np.empty((0, self.program.output.width), np.float32)
            with np.errstate(all="ignore"):  # NaN reaches the sampler, which reports it
                values[op.out] = self._evaluate(op, values, chunks, rows).astype(np.float32)
            if self.tap:
                self.tap(op.out.name, values[op.out])
        return values[self.program.output]

    def _evaluate(self, op: ops.Op, values: dict[ops.Value, Floats], chunks: list[Chunk], rows: Sequence[int]) -> Array:
        weights = self._weights
        match op:
            case ops.Embed():
                return weights[op.table][[token for chunk in chunks for token in chunk.token_ids], : op.out.width]
            case ops.Linear():
                x = round_activations(values[op.x]) if op.rounds_input else values[op.x]
                return twins.linear(x, weights[op.weight][:, : x.shape[1]], weights[op.bias] if op.bias else None)
            case ops.Norm():
                return twins.norm(op, values[op.x], weights[op.weight], weights[op.bias] if op.bias else None)
            case ops.Act():
                return twins.act(op.kind, values[op.x])
            case ops.Add():
                return values[op.a] + values[op.b]
            case ops.Mul():
                return values[op.a] * values[op.b]
            case ops.Rope():
                positions = np.concatenate([chunk.start + np.arange(len(chunk.token_ids)) for chunk in chunks])
                return twins.rope(op, values[op.x], positions)
            case ops.Attention():
                return self._attention(op, values, chunks)
            case ops.TakeRows():
                return values[op.x][list(rows)]
        raise NotImplementedError(f"The reference back end has no {type(op).__name__} op.")

    def _attention(self, op: ops.Attention, values: dict[ops.Value, Floats], chunks: list[Chunk]) -> Array:
        cached_keys, cached_values = self._caches[op.out]
        mixed: list[Array] = []
        for chunk in chunks:
            slots = (np.array(chunk.block_ids)[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).reshape(-1)
            for position in range(chunk.start, chunk.start + len(chunk.token_ids)):
                row, seen = len(mixed), slots[: position + 1]
                cached_keys[seen[-1]], cached_values[seen[-1]] = values[op.k][row], values[op.v][row]
                mixed.append(twins.attend(op, values[op.q][row], cached_keys[seen], cached_values[seen]))
        return np.stack(mixed)
