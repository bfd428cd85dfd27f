"""Tensor and expert parallelism: every product is split along its outputs, which are then gathered.

So each number is computed whole by one rank, as one process would, whatever the weight's format. A value stays split
for as long as ops work column by column or head by head, and is gathered where one needs the whole row.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from headrace.core.weight import GROUP_SIZE
from headrace.parallel.dealing import Deal, bounds, deal, deal_groups, scaled
from headrace.program import ops
from headrace.program.ops import Op, Value
from headrace.program.program import Program


class _Offer(NamedTuple):
    """How a value is best split."""

    columns: Deal
    by_heads: bool  # otherwise any other split would do


class TensorSplit:
    def __init__(self, program: Program, num_ranks: int, *, deals_experts: bool) -> None:
        self._program, self._num_ranks, self._deals_experts = program, num_ranks, deals_experts
        offers: dict[Value, _Offer | None] = {}
        for op in program.ops:
            offers[op.out] = self._offer(op, [offers[value] for value in op.inputs])
        # The columns that each rank reads of a value, and those that it makes. None is all of them.
        self._read: dict[Value, Deal | None] = {}
        self._made: dict[Value, Deal | None] = {}
        for op in reversed(program.ops):
            offer = offers[op.out]
            made = self._made[op.out] = self._read.get(op.out) or (offer.columns if offer else None)
            for value, columns in zip(op.inputs, self._needs(op, made), strict=True):
                if self._read.setdefault(value, columns) != columns:
                    raise NotImplementedError(f"{value.name} is read in two ways, so it cannot be split.")

    def share(self, rank: int) -> Program:
        return replace(self._program, ops=tuple(own for op in self._program.ops for own in self._ops(op, rank)))

    def cached_parts(self, op: Op, rank: int) -> slice | None:
        """The heads or channels that a rank keeps of this op's cache. None if it does not have the op."""
        made = self._made[op.out]
        if isinstance(op, ops.Attention):
            parts = self._key_heads(op)[rank]
        elif isinstance(op, ops.GatedDelta):
            parts = self._by_key_heads(op, op.decay_gates)[rank]
        else:
            parts = made[rank] if made else range(op.out.width)
        return slice(parts.start, parts.stop) if parts else None

    def _evenly(self, width: int) -> Deal | None:
        """In whole groups where there are enough, so that activations travel already rounded."""
        unit = GROUP_SIZE if width >= GROUP_SIZE * self._num_ranks else 1
        return deal(width, self._num_ranks, unit) if width >= self._num_ranks else None

    def _query_heads(self, op: ops.Attention) -> Deal:
        return deal_groups([op.q.width // op.k.width] * (op.k.width // op.head_dim), self._num_ranks)

    def _key_heads(self, op: ops.Attention) -> Deal:
        """Ranks that share a group of query heads each keep its keys and values."""
        group = op.q.width // op.k.width
        return tuple(range(run.start // group, -(-run.stop // group)) for run in self._query_heads(op))

    def _by_key_heads(self, op: ops.GatedDelta, value: Value) -> Deal:
        num_keys = op.k.width // op.key_dim
        return scaled(deal(num_keys, self._num_ranks), value.width // num_keys)

    def _offer(self, op: Op, inputs: list[_Offer | None]) -> _Offer | None:
        match op:
            case ops.Attention():
                return _Offer(scaled(self._query_heads(op), op.head_dim), True)
            case ops.GatedDelta():
                return _Offer(self._by_key_heads(op, op.out), True)
            case ops.Linear() if op.weight.decides:
                return None
            case ops.Experts() if self._deals_experts:
                return None
            case ops.Linear() | ops.Experts():
                return _Offer(columns, False) if (columns := self._evenly(op.out.width)) else None
            case ops.Norm() if (x := inputs[0]) and x.by_heads and not any(run.stop % op.size for run in x.columns):
                return x
            case ops.Act() | ops.Add() | ops.Mul() | ops.TakeRows():
                wide = [offer for value, offer in zip(op.inputs, inputs, strict=True) if value.width == op.out.width]
                return max(filter(None, wide), key=lambda offer: offer.by_heads) if all(wide) else None
        return None

    def _needs(self, op: Op, made: Deal | None) -> list[Deal | None]:
        if isinstance(op, ops.Attention):
            return [scaled(self._key_heads(op), op.head_dim) if value in (op.k, op.v) else made for value in op.inputs]
        if isinstance(op, ops.GatedDelta):
            return [self._by_key_heads(op, value) for value in op.inputs]
        by_column = not isinstance(op, ops.Linear | ops.Experts)
        return [made if by_column and value.width == op.out.width else None for value in op.inputs]

    def _ops(self, op: Op, rank: int) -> Iterator[Op]:
        def as_read(value: Value) -> Value:
            return replace(value, width=len(columns[rank])) if (columns := self._read.get(value)) else value

        made = self._made[op.out]
        own = self._with_own_weights(op, rank, made[rank] if made else None).map(Value, as_read)
        if made and not self._read.get(op.out):
            share = Value(f"{op.out.name}:share", len(made[rank]))
            yield from [replace(own, out=share)] if share.width else []
            yield ops.GatherColumns(op.out, share if share.width else None, bounds(made))
        elif own.out.width:
            yield own

    def _with_own_weights(self, op: Op, rank: int, columns: range | None) -> Op:
        match op:
            case ops.Embed() if tokens := self._evenly(op.table.shape[0]):  # as the head, so that a tie still holds
                return replace(op, table=op.table.part(tokens[rank]), token_bounds=bounds(tokens))
            case ops.Linear() if columns:
                return replace(op, weight=op.weight.part(columns), bias=op.bias and op.bias.part(columns))
            case ops.CausalConv() if columns:
                return replace(op, kernel=op.kernel.part(columns))
            case ops.GatedDelta() if heads := self._by_key_heads(op, op.decay_gates)[rank]:
                return replace(op, log_rates=op.log_rates.part(heads), gate_bias=op.gate_bias.part(heads))
            case ops.Experts() if self._deals_experts:
                experts = deal(op.logits.width, self._num_ranks)
                gate, up, down = (weight.part(experts[rank]) for weight in op.weights)
                return replace(op, gate=gate, up=up, down=down, expert_bounds=bounds(experts))
            case ops.Experts():
                op = replace(op, down=replace(op.down, outputs=columns))
                if inner := self._evenly(op.down.shape[2]):
                    gate, up = (replace(weight, outputs=inner[rank]) for weight in (op.gate, op.up))
                    return replace(op, gate=gate, up=up, inner_bounds=bounds(inner))
        return op
