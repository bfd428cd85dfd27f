"""Interprets a program op by op."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from headrace.backends.constants import factors_of, taps_of
from headrace.backends.encoder_rows import part_encoder_rows
from headrace.backends.ngrams import NgramReader
from headrace.backends.protocol import Capacity, Limits
from headrace.backends.reference import ops as twins
from headrace.backends.reference.ops import Array
from headrace.backends.reference.sampler import read_logits
from headrace.core.adapters import Delta
from headrace.core.batch import BLOCK_TOKENS, NO_BLOCK, Batch, Chunk, Readout, Result, Sample
from headrace.core.weight import FLOAT_FORMATS, Weight, WeightSource
from headrace.program import ops
from headrace.program.program import Program
from headrace.weights.floats import read_floats, unquantizable
from headrace.weights.rotated import round_activations, round_weights

Floats = NDArray[np.float32]
Slots = NDArray[np.integer]  # each row's adapter


class ReferenceBackend:
    """Set `tap` to see every value of a step, under the name that `print(program)` shows."""

    isa = "numpy"
    uses_gpus = False

    def __init__(
        self, program: Program, source: WeightSource, capacity: Capacity, on_loaded: Callable[[Weight], None]
    ) -> None:
        self.program = program
        self.tap: Callable[[str, Floats], None] | None = None
        self._weights: dict[Weight, Floats] = {}
        self._orders = {weight: source.column_order(weight.name) for weight in program.weights if weight.is_reordered}
        for weight in program.weights:
            values = read_floats(source, weight)
            if weight.is_rotated:
                rounded = round_weights(values.reshape(-1, weight.shape[-1]), str(weight.format))
                values = rounded.reshape(*weight.shape[:-1], -1)
            if weight.format not in FLOAT_FORMATS and not np.isfinite(values).all():
                raise unquantizable(weight)
            self._weights[weight] = values
            on_loaded(weight)
        self._adapters: dict[int, Mapping[str, Delta]] = {}  # by slot
        self._states: dict[int, dict[ops.Value, Floats]] = {}  # by slot
        self._ngrams = NgramReader(program, source)
        self._table_of = capacity.table_of
        self._caches = {  # [keys and values, block, token, width]
            op: np.zeros((2, capacity.num_blocks[op.cache_group], BLOCK_TOKENS, op.k.width), np.float32)
            for op in program.ops
            if isinstance(op, ops.Attention | ops.Indexer)
        }

    @staticmethod
    def limits(device_index: int) -> Limits:
        return Limits()

    @staticmethod
    def weight_bytes(weight: Weight) -> int:
        return 4 * math.prod(weight.shape)

    @staticmethod
    def sample(logits: Floats, edited: Floats, readout: Readout) -> Sample:
        return read_logits(logits, readout, edited)

    def set_adapter(self, slot: int, deltas: Mapping[str, Delta]) -> None:
        self._adapters[slot] = deltas

    def step(self, batch: Batch) -> list[Result]:
        self._ngrams.fill(batch.chunks)
        for table, source, target in batch.block_copies:
            for op, cache in self._caches.items():
                if self._table_of(op.cache_group) == table:
                    cache[:, target] = cache[:, source]
        encoded, batch = part_encoder_rows(batch, self.program.num_encoded_rows)
        if encoded:
            self._store_encoded(encoded)
        values = self._values(batch.chunks, [readout.row for readout in batch.readouts]) if batch.chunks else {}
        results: list[Result] = [
            row if readout.returns_row else read_logits(row, readout)
            for row, readout in zip(values[self.program.output] if batch.readouts else (), batch.readouts, strict=True)
        ]
        return [*results, values[self.program.hidden]] if batch.returns_hidden and self.program.hidden else results

    def _store_encoded(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            values: dict[ops.Value, Floats] = {}
            slots = np.full(len(chunk.token_ids), chunk.adapter_slot)
            for op in self.program.ops:
                if op.out in self.program.encoder_side:
                    inputs = [values[value] for value in op.inputs]
                    values[op.out] = self._evaluate(op, inputs, [chunk], (), slots).astype(np.float32)
                elif isinstance(op, ops.Attention) and op.k in values:
                    self._store_heads(op, chunk, values[op.k], values[op.v])

    def _values(self, chunks: list[Chunk], rows: Sequence[int]) -> dict[ops.Value, Floats]:
        for chunk in chunks:
            if chunk.start == 0 or chunk.state_source >= 0:
                self._states[chunk.state_slot] = copy.deepcopy(self._states[chunk.state_source]) if chunk.start else {}
        values: dict[ops.Value, Floats] = {}
        every_slot = slots = np.array([chunk.adapter_slot for chunk in chunks for _ in chunk.token_ids])
        for op in self.program.ops:
            if op.out in self.program.encoder_side:
                values[op.out] = np.empty((0, op.out.width), np.float32)
                continue
            if isinstance(op, ops.TakeRows):
                if not rows:
                    break
                slots = every_slot[list(rows)]
            with np.errstate(all="ignore"):  # NaN reaches the sampler, which reports it
                values[op.out] = self._evaluate(op, [values[value] for value in op.inputs], chunks, rows, slots).astype(
                    np.float32
                )
            if self.tap:
                self.tap(op.out.name, values[op.out])
        for chunk in (chunk for chunk in chunks if chunk.state_snapshot >= 0):
            self._states[chunk.state_snapshot] = copy.deepcopy(self._states[chunk.state_slot])
        return values

    def _evaluate(
        self, op: ops.Op, inputs: list[Floats], chunks: list[Chunk], rows: Sequence[int], slots: Slots
    ) -> Array:
        match op:
            case ops.Linear():
                return self._project(op, inputs[0], op.module, slots)
            case ops.Norm():
                return twins.norm(op, inputs[0], self._optional(op.weight), self._optional(op.bias))
            case ops.Act():
                return twins.act(op.kind, inputs[0])
            case ops.Add():
                return inputs[0] + inputs[1]
            case ops.Mul():
                return inputs[0] * inputs[1].repeat(op.a.width // op.b.width, axis=1)
            case ops.Affine():
                return inputs[0] * factors_of(op, self._weights.__getitem__) + (
                    self._weights[op.bias] if op.bias else 0
                )
            case ops.SoftCap():
                return twins.soft_cap(inputs[0], op.cap)
            case ops.Clip():
                return np.asarray(np.clip(inputs[0], *self._weights[op.bounds]))
            case ops.Columns():
                return inputs[0][:, op.first : op.first + op.out.width]
            case ops.Repeat():
                return np.tile(inputs[0], op.out.width // op.x.width)
            case ops.SumRuns():
                return np.asarray(inputs[0].reshape(len(inputs[0]), op.out.width, -1).sum(axis=2, dtype=float))
            case ops.AddParts():
                return np.asarray(inputs[0].reshape(len(inputs[0]), -1, op.out.width).sum(axis=1, dtype=float))
            case ops.Experts():
                return self._experts(op, inputs[0], inputs[1], slots)
            case ops.TakeRows():
                return inputs[0][list(rows)]
        ends = np.cumsum([len(chunk.token_ids) for chunk in chunks])
        shares = (
            [value[end - len(chunk.token_ids) : end] for value in inputs]
            for chunk, end in zip(chunks, ends, strict=True)
        )
        return np.concatenate(
            [self._evaluate_chunk(op, share, chunk) for share, chunk in zip(shares, chunks, strict=True)]
        )

    def _evaluate_chunk(self, op: ops.Op, inputs: list[Floats], chunk: Chunk) -> Array:
        weights = self._weights
        match op:
            case ops.Embed():
                given = np.frombuffer(chunk.embeddings, np.float32).reshape(-1, op.out.width)
                delta, tokens = (
                    self._delta(chunk.adapter_slot, op.module, op.table, is_table=True),
                    chunk.token_ids[len(given) :],
                )
                looked_up = (weights[op.table] if delta.weight is None else delta.weight)[tokens, : op.out.width]
                if delta.down is not None and delta.up is not None:
                    looked_up = looked_up + twins.linear(delta.down[tokens], delta.up, None)
                rows = np.concatenate([given, looked_up * np.float32(op.scale)])
                rows[list(chunk.media_rows)] = twins.media(chunk, 0, op.out.width)
                return rows
            case ops.AddMedia():
                rows = inputs[0].copy()
                rows[list(chunk.media_rows)] += twins.media(chunk, op.first_column, op.out.width)
                return rows
            case ops.Encoded():
                return twins.media(chunk, 0, op.out.width)
            case ops.Lookup():
                return weights[op.table][twins.lookup_keys(op, chunk), : op.out.width]
            case ops.Input():
                given = np.frombuffer(chunk.inputs, np.float32).reshape(-1, op.num_columns)
                return given[:, op.first_column : op.first_column + op.out.width]
            case ops.Rope():
                return twins.rope(op, inputs[0], chunk)
            case ops.LengthScale():
                return twins.length_scale(op, inputs[0], chunk)
            case ops.Attention():
                return self._attention(op, inputs, chunk)
            case ops.Indexer():
                return self._choose_pools(op, inputs[0], inputs[1], chunk)
            case ops.CausalConv():
                state, taps = self._state(op, chunk, op.span - 1, op.x.width), taps_of(op, weights.__getitem__)
                return _recur(lambda x, kept: twins.causal_conv(x[0], taps, kept), inputs, state, chunk)
            case ops.Recurrence():
                state = self._state(op, chunk, op.decay_gates.width, op.key_dim, op.v.width // op.decay_gates.width)
                vectors = [weights[weight] for weight in op.weights]
                return _recur(lambda x, kept: twins.recur(op, x, vectors, kept), inputs, state, chunk)
        raise NotImplementedError(f"The reference back end has no {type(op).__name__} op.")

    def _optional(self, weight: Weight | None) -> Floats | None:
        return self._weights[weight] if weight else None

    def _state(self, op: ops.Op, chunk: Chunk, *shape: int) -> Floats:
        return self._states[chunk.state_slot].setdefault(op.out, np.zeros(shape, np.float32))

    def _delta(self, slot: int, module: str, weight: Weight, *, is_table: bool = False) -> Delta:
        delta = self._adapters.get(slot, {}).get(module, Delta()).part(weight, is_table=is_table)
        return Delta(*(None if array is None else array.astype(np.float32) for array in vars(delta).values()))

    def _project(
        self, op: ops.Linear | ops.Experts, x: Floats, module: str, slots: Slots, expert: int | None = None
    ) -> Array:
        weight = op.modules[module]
        bias = self._optional(op.bias if isinstance(op, ops.Linear) else op.biases[module])
        result = self._project_base(op, x, weight, expert)
        if bias is not None:
            result += bias if expert is None else bias[expert]
        for slot in set(slots.tolist()) - {-1}:
            delta, own, index = self._delta(slot, module, weight), slots == slot, () if expert is None else expert
            if delta.weight is not None:
                result[own] = twins.linear(x[own], delta.weight, delta.bias)
            if delta.down is not None and delta.up is not None:
                result[own] += x[own].astype(float) @ delta.down[index].T @ delta.up[index].T
        return result

    def _project_base(self, op: ops.Linear | ops.Experts, x: Floats, weight: Weight, expert: int | None) -> Array:
        matrix, order = self._weights[weight], self._orders.get(weight)
        if expert is not None:
            matrix, order = matrix[expert], None if order is None else order[expert]
        if order is not None:
            x, matrix = np.where(order < 0, np.float32(0), x[:, order]), matrix[:, order]
        if op.rounds_input and weight.is_integer:
            x = round_activations(x, rotated=weight.is_rotated)
        width = min(x.shape[1], matrix.shape[1])  # either may be padded to whole groups
        return twins.linear(x[:, :width], matrix[:, :width], None)

    def _experts(self, op: ops.Experts, x: Floats, logits: Floats, slots: Slots) -> Array:
        def project(slot: Slots, row: Array, name: str, expert: int) -> Array:
            return self._project(op, row.astype(np.float32)[None], f"{op.module}.{name}_proj", slot, expert).ravel()

        rows, scales = zip(x, logits, slots[:, None], strict=True), self._optional(op.scales)
        return np.stack([twins.experts(op, row, scores, scales, partial(project, slot)) for row, scores, slot in rows])

    def _store(self, op: ops.Attention | ops.Indexer, chunk: Chunk, *parts: Array) -> Floats:
        """Adds the chunk's keys, and any values, to the cache. Returns the sequence's, as [part, token, width]."""
        positions = np.arange(chunk.start + len(chunk.token_ids))
        table = np.array(chunk.block_tables[self._table_of(op.cache_group)])
        blocks, offsets = table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        cache, new = self._caches[op], slice(chunk.start, None)
        for index, part in enumerate(parts):
            cache[index, blocks[new], offsets[new]] = part
        return np.where(blocks[:, None] == NO_BLOCK, np.float32(np.nan), cache[:, blocks, offsets])

    def _store_heads(self, op: ops.Attention, chunk: Chunk, k: Floats, v: Floats) -> Floats:
        return self._store(op, chunk, twins.cached(op.keys, k, op.head_dim), twins.cached(op.values, v, op.head_dim))

    def _attention(self, op: ops.Attention, inputs: list[Floats], chunk: Chunk) -> Array:
        q, k, v, *others = inputs
        keys, values = self._store(op, chunk) if op.visibility.num_keys else self._store_heads(op, chunk, k, v)
        sinks = self._optional(op.sinks)
        rows = enumerate(zip(q, *others, strict=True), chunk.start)
        return np.stack([twins.attend(op, row, position, keys, values, sinks, chunk.spans) for position, row in rows])

    def _choose_pools(self, op: ops.Indexer, q: Floats, k: Floats, chunk: Chunk) -> Array:
        keys, length = self._store(op, chunk, k)[0], op.pool_length
        rows = enumerate(q, chunk.start)
        return np.stack(
            [twins.choose_pools(op, row, keys[length - 1 : position + 1 : length]) for position, row in rows]
        )


def _recur(run: Callable[[list[Floats], Floats], Array], inputs: list[Floats], state: Floats, chunk: Chunk) -> Array:
    """The drafts go on from a copy of the state."""
    cut = len(chunk.token_ids) - chunk.num_drafts
    certain = [run([x[:cut] for x in inputs], state)] if cut else []
    drafted = [run([x[cut:] for x in inputs], state.copy())] if chunk.num_drafts else []
    return np.concatenate(certain + drafted)
