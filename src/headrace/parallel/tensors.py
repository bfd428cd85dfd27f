"""Tensor and expert parallelism: every product is split along its outputs, which are then gathered.

So each number is computed whole by one rank, as one process would, whatever the weight's format. A value stays split
for as long as ops work column by column or head by head, and is gathered where one needs the whole row.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from headrace.core.weight import GROUP_SIZE, Weight
from headrace.parallel.dealing import Deal, bounds, deal, deal_groups, scaled
from headrace.parallel.sequence import dealt_groups, head_bounds
from headrace.program import ops
from headrace.program.ops import Op, Value
from headrace.program.program import Program

_BY_COLUMN = ops.Act | ops.Add | ops.Mul | ops.Affine | ops.SoftCap | ops.TakeRows


class _Offer(NamedTuple):
    """How a value is best split."""

    columns: Deal
    by_heads: bool  # otherwise any other split would do


def _scales_runs(op: Op) -> bool:
    return isinstance(op, ops.Mul) and 1 < op.b.width < op.a.width


def _cuts_between(columns: Deal, size: int) -> bool:
    return not any(run.start % size or run.stop % size for run in columns)


class TensorSplit:
    def __init__(self, program: Program, num_ranks: int, *, deals_experts: bool, sequence_size: int = 1) -> None:
        self._program, self._num_ranks, self._deals_experts = program, num_ranks, deals_experts
        self._sequence_size, self._dealt = sequence_size, dealt_groups(program, num_ranks, sequence_size)
        offers: dict[Value, _Offer | None] = {}
        for op in program.ops:
            offers[op.out] = self._offer(op, [offers[value] for value in op.inputs])
        # The columns that each rank has of a value for its readers, and those that it makes. None is all of them.
        self._read: dict[Value, Deal | None] = {}
        self._made: dict[Value, Deal | None] = {}
        wanted: defaultdict[Value, set[Deal | None]] = defaultdict(set)
        for op in reversed(program.ops):
            offer = offers[op.out]
            read = wanted[op.out].pop() if len(wanted[op.out]) == 1 else None
            read = self._read[op.out] = read if read and self._can_make(op, read, offer) else None
            made = self._made[op.out] = read or (offer.columns if offer else None)
            for value, columns in zip(op.inputs, self._needs(op, made), strict=True):
                wanted[value].add(columns)

    def share(self, rank: int) -> Program:
        own = {own.out: own for op in self._program.ops for own in self._ops(op, rank)}  # readers may share a cut
        return replace(self._program, ops=tuple(own.values()))

    def cached_parts(self, op: Op, rank: int) -> slice | None:
        """The heads or channels that a rank keeps of this op's cache. None if it does not have the op."""
        made = self._made[op.out]
        if isinstance(op, ops.Attention):
            parts = self._key_heads(op)[rank]
        elif isinstance(op, ops.Recurrence):
            parts = self._heads(op)[rank]
        elif isinstance(op, ops.Indexer):
            parts = range(1)
        else:
            parts = made[rank] if made else range(op.out.width)
        return slice(parts.start, parts.stop) if parts else None

    def _evenly(self, width: int) -> Deal | None:
        """In whole groups where there are enough, so that activations travel already rounded."""
        unit = GROUP_SIZE if width >= GROUP_SIZE * self._num_ranks else 1
        return deal(width, self._num_ranks, unit) if width >= self._num_ranks else None

    @staticmethod
    def _grouping(op: ops.Attention | ops.Recurrence) -> tuple[int, int]:
        """The count of key heads, and of the output's heads that share each."""
        if isinstance(op, ops.Attention):
            return op.k.width // op.head_dim, op.q.width // op.k.width
        num_keys = op.k.width // op.key_dim
        return num_keys, op.decay_gates.width // num_keys

    def _heads(self, op: ops.Attention | ops.Recurrence) -> Deal:
        num_keys, group = self._grouping(op)
        return deal_groups([group] * num_keys, self._num_ranks)

    def _key_heads(self, op: ops.Attention | ops.Recurrence) -> Deal:
        """Ranks that share a group of heads each have its keys."""
        _, group = self._grouping(op)
        return tuple(range(run.start // group, -(-run.stop // group)) if run else run[:0] for run in self._heads(op))

    def _offer(self, op: Op, inputs: list[_Offer | None]) -> _Offer | None:
        match op:
            case ops.Attention() | ops.Recurrence():
                heads = self._heads(op)
                return _Offer(scaled(heads, op.out.width // heads[-1].stop), True)
            case ops.Linear() if op.weight.decides:
                return None
            case ops.Experts() if self._deals_experts:
                return None
            case ops.Linear() | ops.Experts():
                return _Offer(columns, False) if (columns := self._evenly(op.out.width)) else None
            case ops.Norm() if (x := inputs[0]) and x.by_heads and _cuts_between(x.columns, op.size):
                return x
            case _ if isinstance(op, _BY_COLUMN) and not _scales_runs(op):
                wide = [offer for value, offer in zip(op.inputs, inputs, strict=True) if value.width == op.out.width]
                return max(filter(None, wide), key=lambda offer: offer.by_heads) if all(wide) else None
        return None

    def _can_make(self, op: Op, columns: Deal, offer: _Offer | None) -> bool:
        """Whether the op can compute just these columns. Otherwise its readers cut them from the whole row."""
        match op:
            case ops.Norm():
                return _cuts_between(columns, op.size)
            case ops.Rope():
                return _cuts_between(columns, op.head_dim)
            case ops.Linear() | ops.LengthScale() | ops.CausalConv():
                return True
            case ops.Experts():
                return not self._deals_experts
        return bool(offer and offer.columns == columns) or (isinstance(op, _BY_COLUMN) and not _scales_runs(op))

    def _needs(self, op: Op, made: Deal | None) -> list[Deal | None]:
        if isinstance(op, ops.Attention):
            keys = scaled(self._key_heads(op), op.head_dim)
            return [keys if value in (op.k, op.v) else None if value == op.pools else made for value in op.inputs]
        if isinstance(op, ops.Recurrence):
            keys = scaled(self._key_heads(op), op.key_dim)
            return [keys, keys, made, *[self._heads(op)] * (len(op.inputs) - 3)]
        by_column = not isinstance(op, ops.Linear | ops.Experts)
        return [made if by_column and value.width == op.out.width else None for value in op.inputs]

    def _ops(self, op: Op, rank: int) -> Iterator[Op]:
        made = self._made[op.out]
        as_read = {op.out: replace(op.out, width=len(made[rank])) if made else op.out}
        for value, columns in zip(op.inputs, self._needs(op, made), strict=True):
            as_read[value] = replace(value, width=len(columns[rank])) if columns else value
            if columns and columns[rank] and not self._read[value]:
                first = columns[rank].start
                as_read[value] = replace(as_read[value], name=f"{value.name}:from{first}")
                yield ops.Columns(as_read[value], value, first)
        own = self._with_own_weights(op, rank, made[rank] if made else None).map(Value, as_read.__getitem__)
        if made and not self._read[op.out]:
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
            case ops.CausalConv() | ops.Norm() | ops.Affine() if columns:
                return op.map(
                    Weight, lambda weight: weight.part(columns) if weight.shape[0] == op.out.width else weight
                )
            case ops.Attention() | ops.Recurrence() if heads := self._heads(op)[rank]:
                if isinstance(op, ops.Attention) and op.cache_group in self._dealt:
                    op = replace(op, head_bounds=head_bounds(op, self._num_ranks, self._sequence_size, rank))
                return op.map(Weight, lambda weight: weight.part(heads))
            case ops.Experts() if self._deals_experts:
                experts = deal(op.logits.width, self._num_ranks)
                own = replace(op, expert_bounds=bounds(experts))
                return own.map(Weight, lambda weight: weight if weight == op.scales else weight.part(experts[rank]))
            case ops.Experts():
                inner = self._evenly(op.down.shape[2])
                outputs = {op.down: columns, op.down_bias: columns, op.scales: None}
                own = replace(op, inner_bounds=bounds(inner) if inner else ())
                return own.map(
                    Weight, lambda weight: replace(weight, outputs=outputs.get(weight, inner[rank] if inner else None))
                )
        return op
