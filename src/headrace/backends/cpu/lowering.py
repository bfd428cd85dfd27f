"""Gives a program's values buffers, and appends its ops to a native plan."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from headrace.backends.constants import factors_of, taps_of
from headrace.backends.cpu import _native
from headrace.backends.cpu.adapters import AdapterTables
from headrace.backends.cpu.fusion import GatherGroups, Product, Quantize, fuse
from headrace.backends.protocol import Capacity, Group
from headrace.core.weight import Weight, WeightSource
from headrace.program import ops
from headrace.program.ops import Op, Value
from headrace.program.program import Program
from headrace.weights.floats import read_floats

_PRODUCT_KINDS = {
    ("out", "vocab"): "head",
    ("out", "ffn"): "MLP in",
    ("in", "ffn"): "MLP out",
    ("out", "hidden"): "attention out",
    ("out", "gates"): "routers",
}
_ROW_KIND = "norms, rope, rounding"
_OTHER_KINDS = {
    ops.Attention: "attention",
    ops.Experts: "experts",
    ops.CausalConv: "recurrence",
    ops.GatedDelta: "recurrence",
    ops.StateSpace: "recurrence",
    ops.Indexer: "indexer",
}


@dataclass(frozen=True)
class _Store(Op):
    """Only caches an attention's keys and values. Nothing reads `out`."""

    k: Value
    v: Value


def _kind_of(op: Op) -> str:
    """What a profile calls the stage that `op` begins."""
    if isinstance(op, Product):
        axes = op.main.weight.axes[0].name, op.main.weight.axes[1].name
        return next(
            (kind for pattern, kind in _PRODUCT_KINDS.items() if pattern in zip(("out", "in"), axes, strict=True)),
            "attention in",
        )
    return _OTHER_KINDS.get(type(op), _ROW_KIND)


def _last_reads(section: list[Op]) -> defaultdict[Value, list[Value]]:
    """By each op's result, the values that nothing needs after that op.

    One KV head may attend while another's projections still run, so their input lasts until the attention has ended.
    """
    last_readers: dict[Value, Op] = {}
    latest_input = None  # of a product
    for op in section:
        last_readers |= dict.fromkeys(op.inputs, op)
        if isinstance(op, Product):
            latest_input = op.x
        elif isinstance(op, ops.Attention) and latest_input:
            last_readers[latest_input] = op
    last_reads: defaultdict[Value, list[Value]] = defaultdict(list)
    for value, reader in last_readers.items():
        last_reads[reader.out].append(value)
    return last_reads


def _exchange(group: Group | None) -> _native.Exchange | None:
    def connect() -> _native.Exchange:
        assert group
        if group.carry:
            return _native.CarriedExchange(group.size, group.index, group.carry)
        return _native.SharedExchange(group.size, group.index, group.file)

    return group.connection(connect) if group else None


class Lowering:
    def __init__(
        self,
        matrices: Mapping[Weight, _native.Matrix],
        source: WeightSource,
        capacity: Capacity,
        adapters: AdapterTables,
        on_loaded: Callable[[Weight], None],
    ) -> None:
        self._matrices = matrices
        self._source = source
        self._on_loaded = on_loaded
        self._adapters, self._is_adaptable = adapters, capacity.num_adapters > 0
        self._table_of = capacity.table_of
        links = capacity.links
        tensor = _exchange(links.tensor)
        self._plan = _native.Plan(capacity.max_rows, tensor, _exchange(links.context))
        self._holders = _exchange(links.sequence) or tensor
        self._previous, self._next = _exchange(links.previous), _exchange(links.next)
        self._angle_buffers: dict[ops.Rotation, int] = {}
        self._buffers: dict[Value, int] = {}
        self._cache_owners: Mapping[Value, ops.Attention] = {}
        self._caches: dict[Value, int] = {}  # by their owners' `k`
        self._stored_keys: set[Value] = set()

    def plan(self, program: Program) -> _native.Plan:
        self._cache_owners = program.cache_owners
        for group in program.num_holders:
            assert self._holders
            self._plan.deal_blocks(self._table_of(group), self._holders)
        fused = fuse(program, keeps_floats=self._is_adaptable)
        if program.num_encoded_rows:
            fused = self._append_prelude(replace(program, ops=tuple(fused)))
        cut = next((index for index, op in enumerate(fused) if isinstance(op, ops.TakeRows)), len(fused))
        body, tail = fused[:cut], fused[cut:]
        for op in body:
            if isinstance(op, ops.Rope):
                self._append_angles(op.rotation)
        self._append_section(body, kept={value for op in tail for value in op.inputs})
        if tail:
            self._plan.begin_tail()
            self._append_section(tail, kept={program.output})
        self._plan.finish(self._buffers[program.output] if tail else None)
        return self._plan

    def _append_prelude(self, fused: Program) -> list[Op]:
        """Appends the ops on an encoder's rows, and returns the others."""
        prelude: list[Op] = []
        for op in fused.ops:
            if op.out in fused.encoder_side:
                prelude.append(op)
            elif isinstance(op, ops.Attention):
                self._cache_of(op.k)  # so that the caches are in the order of their owners
                prelude += [_Store(Value(f"{op.k.name}:stored", 1), op.k, op.v)] * (op.k in fused.encoder_side)
        self._append_section(prelude, kept=set())
        self._plan.end_prelude()
        return [op for op in fused.ops if op.out not in fused.encoder_side]

    def buffer_of(self, value: Value | None) -> int | None:
        """Once the plan is made. The buffer of a value that the tail takes is given to no other."""
        return self._buffers.get(value) if value else None

    def _append_section(self, section: list[Op], kept: set[Value]) -> None:
        """A value's buffer goes to a later value of its kind, so a model needs about as many as one layer."""
        last_reads = _last_reads(section)
        free: defaultdict[tuple[int, _native.Rounding], list[int]] = defaultdict(list)
        kinds: dict[Value, tuple[int, _native.Rounding]] = {}
        for op in section:
            rounding = op.rounding if isinstance(op, Quantize | Product | GatherGroups) else "none"
            kind = kinds[op.out] = (op.out.width, _native.Rounding[rounding])
            self._buffers[op.out] = free[kind].pop() if free[kind] else self._plan.buffer(*kind)
            self._plan.name(_kind_of(op))
            self._append(op)
            for value in last_reads[op.out]:
                if value in kinds and value not in kept:
                    free[kinds[value]].append(self._buffers[value])

    def _append(self, op: Op) -> None:
        plan, at, out = self._plan, self._buffers, self._buffers[op.out]
        match op:
            case ops.Embed():
                deltas = self._adapters.new(op.module, op.table, is_table=True)
                plan.embed(self._matrices[op.table], deltas, op.token_bounds, out, op.scale)
            case ops.Lookup():
                plan.lookup(self._matrices[op.table], _native.LookupKey[op.by], op.offset, out)
            case ops.Input():
                plan.input(op.first_column, op.num_columns, out)
            case ops.AddMedia():
                plan.add_media(at[op.x], op.first_column, out)
            case ops.Encoded():
                plan.add_media(None, 0, out)
            case _Store():
                self._store(op.k, op.v)
            case ops.Clip():
                low, high = self._list(op.bounds)
                plan.clip(at[op.x], low, high, out)
            case Product():
                activation = _native.Activation[op.activation] if op.activation else None
                main, up = self._linear(op.main), self._linear(op.up) if op.up else None
                plan.linear(at[op.x], main, activation, up, at[op.residual] if op.residual else None, out)
            case Quantize():
                plan.quantize(at[op.x], out)
            case ops.Norm():
                weight = self._vector(op.weight) if op.weight else np.zeros(op.size, np.float32)
                bias = self._vector(op.bias) if op.bias else None
                with np.errstate(all="ignore"):  # NaN reaches the sampler, which reports it
                    weight = weight + np.float32(op.offset)
                plan.norm(at[op.x], op.size, weight, bias, op.eps, op.centered, out)
            case ops.Act():
                plan.activate(at[op.x], _native.Activation[op.kind], out)
            case ops.Add():
                plan.add(at[op.a], at[op.b], out)
            case ops.Mul():
                plan.mul(at[op.a], at[op.b], out)
            case ops.Affine():
                plan.affine(at[op.x], factors_of(op, self._vector), self._vector(op.bias) if op.bias else None, out)
            case ops.SoftCap():
                plan.soft_cap(at[op.x], op.cap, out)
            case ops.Columns():
                plan.columns(at[op.x], op.first, out)
            case ops.Repeat():
                plan.repeat(at[op.x], out)
            case ops.SumRuns():
                plan.sum_runs(at[op.x], out)
            case ops.AddParts():
                plan.add_parts(at[op.x], out)
            case ops.Rope():
                plan.rope(at[op.x], self._angle_buffers[op.rotation], op.head_dim, out)
            case ops.LengthScale():
                plan.length_scale(at[op.x], op.trained_length, op.dual_chunk, op.beta, out)
            case ops.Attention():
                self._append_attention(op)
            case ops.Indexer():
                plan.indexer(at[op.q], at[op.k], op.pool_length, self._table_of(op.cache_group), out)
            case ops.Experts():
                self._append_experts(op)
            case ops.CausalConv():
                plan.convolve(at[op.x], taps_of(op, self._vector).T.ravel().tolist(), out)
            case ops.Recurrence():
                self._append_recurrence(op)
            case ops.TakeRows():
                plan.take_rows(at[op.x], out)
            case ops.GatherColumns():
                plan.gather_columns(at[op.x] if op.x else None, op.bounds, out)
            case ops.GatherRows():
                plan.gather_rows(at[op.x], out)
            case ops.Send() if self._next:
                plan.hand_over(self._next, at[op.x])
            case ops.Receive() if self._previous:
                plan.hand_over(self._previous, out)
            case _:
                raise NotImplementedError(f"The CPU back end has no {type(op).__name__} op.")

    def _cache_of(self, k: Value) -> int:
        op = self._cache_owners[k]
        if op.k not in self._caches:
            keys, values = (_native.CacheFormat(_native.Number[of.number], of.scale) for of in (op.keys, op.values))
            table = self._table_of(op.cache_group)
            self._caches[op.k] = self._plan.key_cache(op.k.width // op.head_dim, op.head_dim, keys, values, table)
        return self._caches[op.k]

    def _store(self, k: Value, v: Value) -> None:
        if k not in self._stored_keys:
            self._stored_keys.add(k)
            self._plan.store(self._buffers[k], self._buffers[v], self._cache_of(k))

    def _append_attention(self, op: ops.Attention) -> None:
        plan, at = self._plan, self._buffers
        self._store(op.k, op.v)
        queries = [at[query] for query in (op.q, op.q_previous, op.q_older) if query]
        visibility = _native.Visibility(*astuple(op.visibility))
        scoring = _native.Scoring(op.scale, op.cap, self._list(op.sinks))
        pools = at[op.pools] if op.pools else None
        plan.attention(queries, pools, self._cache_of(op.k), visibility, scoring, at[op.out], op.head_bounds)

    def _append_experts(self, op: ops.Experts) -> None:
        at = self._buffers
        gate, up, down = (
            self._projection(module, weight, op.biases[module], op.rounds_input)
            for module, weight in op.modules.items()
        )
        routing = _native.Routing(op.top_k, op.normalize, self._list(op.scales))
        activation, clamp = _native.Activation[op.activation], _native.Clamp(*astuple(op.clamp)) if op.clamp else None
        sizes = op.down.shape[2], op.inner_bounds, op.expert_bounds
        self._plan.experts(at[op.x], at[op.logits], routing, gate, up, down, activation, clamp, *sizes, at[op.out])

    def _append_recurrence(self, op: ops.Recurrence) -> None:
        at = self._buffers
        write_gates = at[op.write_gates] if isinstance(op, ops.GatedDelta) else None
        skip = op.skip if isinstance(op, ops.StateSpace) else None
        weights = _native.RecurrenceWeights(self._list(op.log_rates), self._list(op.gate_bias), self._list(skip))
        inputs = at[op.q], at[op.k], at[op.v], at[op.decay_gates], write_gates
        self._plan.recurrence(*inputs, op.key_dim, weights, at[op.out])

    def _append_angles(self, rotation: ops.Rotation) -> None:
        """Computed once a step, for all the layers that share them."""
        if rotation not in self._angle_buffers:
            frequencies, axes, *rest = astuple(rotation)
            self._angle_buffers[rotation] = self._plan.buffer(2 * len(frequencies), _native.Rounding.none)
            self._plan.name(_ROW_KIND)
            self._plan.angles(
                _native.Rotation(frequencies, axes or [0] * len(frequencies), *rest), self._angle_buffers[rotation]
            )

    def _projection(self, module: str, weight: Weight, bias: Weight | None, rounds_input: bool) -> _native.Projection:
        offsets = self._vector(bias).ravel() if bias else None
        return _native.Projection(self._matrices[weight], offsets, rounds_input, self._adapters.new(module, weight))

    def _linear(self, op: ops.Linear) -> _native.Projection:
        return self._projection(op.module, op.weight, op.bias, op.rounds_input)

    def _list(self, weight: Weight | None) -> list[float]:
        return list(map(float, self._vector(weight))) if weight else []

    def _vector(self, weight: Weight) -> NDArray[np.float32]:
        self._on_loaded(weight)
        return read_floats(self._source, weight)
