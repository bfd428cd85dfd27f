"""From one program to each rank's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from headrace.core.cache_groups import CacheGroup
from headrace.core.weight import Quantized, Weight
from headrace.parallel.layout import Layout
from headrace.parallel.tensors import TensorSplit
from headrace.program import ops
from headrace.program.ops import Op, Value
from headrace.program.program import Program, multiply_adds

_WIDE_COST = 1.4  # of 8-bit weights or floats over 4-bit ones, measured on a small model's head with AVX2


def split(program: Program, layout: Layout) -> list[Program]:
    """By rank."""
    if layout.num_ranks == 1:
        return [program]
    shares = [program]
    if layout.tensor_size > 1:
        tensors = TensorSplit(
            program, layout.tensor_size, deals_experts=layout.deals_experts, sequence_size=layout.sequence_size
        )
        shares = list(map(tensors.share, range(layout.tensor_size)))
    stages = [[_stage(share, layers) for share in shares] for layers in stage_layers(program, layout)]
    if layout.context_size > 1:
        stages = [[replace(share, ops=tuple(_with_shared_rows(share))) for share in stage] for stage in stages]
    return [share for stage in stages for share in stage * layout.context_size]


def cached_parts(program: Program, layout: Layout, group: CacheGroup) -> list[dict[int, slice]]:
    """By rank, the heads or channels that it keeps of each of the group's ops, which are numbered in order."""
    tensors = TensorSplit(program, layout.tensor_size, deals_experts=layout.deals_experts)
    numbers = {_cached(op): number for number, op in enumerate(program.ops_of(group))}
    stages = [_stage(program, layers).ops_of(group) for layers in stage_layers(program, layout)]
    places = map(layout.place, range(layout.num_ranks))
    return [
        {numbers[_cached(op)]: parts for op in stages[place.stage] if (parts := tensors.cached_parts(op, place.tensor))}
        for place in places
    ]


def _cached(op: Op) -> Value:
    """A stage that reads an earlier stage's keys keeps its own copy of them."""
    return op.k if isinstance(op, ops.Attention) else op.out


def stage_layers(program: Program, layout: Layout) -> list[range]:
    """Unless the layout says, they are balanced by a generated token's arithmetic, the head's too."""
    if layout.stage_layers:
        return [range(*ends) for ends in pairwise(accumulate(layout.stage_layers, initial=0))]
    starts = [*program.layer_starts, len(program.ops)]
    before = list(accumulate((work_of(program.ops[a:b]) for a, b in pairwise(starts)), initial=0))
    cuts, num_layers = [0], len(program.layers)
    for num_left in range(layout.num_stages, 1, -1):
        target = before[cuts[-1]] + (before[-1] - before[cuts[-1]]) / num_left
        cuts.append(min(range(cuts[-1] + 1, num_layers - num_left + 2), key=lambda cut: abs(before[cut] - target)))
    return [range(*ends) for ends in pairwise([*cuts, num_layers])]


def work_of(some: Sequence[Op]) -> float:
    return sum(multiply_adds([op]) * (_WIDE_COST if any(map(_is_wide, op.weights[:1])) else 1) for op in some)


def _is_wide(weight: Weight) -> bool:
    values = weight.format.values if isinstance(weight.format, Quantized) else weight.format
    return values not in ("int4", "int5", "int6")


def _stage(program: Program, layers: range) -> Program:
    starts = [0, *program.layer_starts[1:], len(program.ops)]
    first, end = starts[layers.start], starts[layers.stop]

    def crossing(cut: int) -> list[Value]:
        later = {value for op in program.ops[cut:] for value in op.inputs}
        return [op.out for op in program.ops[:cut] if op.out in later]

    sends = [ops.Send(Value(f"{value.name}:sent", value.width), value) for value in crossing(end)]
    return replace(
        program,
        ops=(*map(ops.Receive, crossing(first)), *program.ops[first:end], *sends),
        output=sends[-1].out if sends else program.output,
        layers=program.layers[layers.start : layers.stop],
    )


def _with_shared_rows(program: Program) -> Iterator[Op]:
    """Each context rank computes some of a step's rows, and keeps the keys, values and states of all."""
    gathered: set[Value] = set()
    for op in program.ops:
        whole = {value: Value(f"{value.name}:all", value.width) for value in _kept_inputs(op)}
        yield from (ops.GatherRows(out, value) for value, out in whole.items() if value not in gathered)
        gathered.update(whole)
        yield op.map(Value, lambda value, whole=whole: whole.get(value, value))  # type: ignore[misc]


def _kept_inputs(op: Op) -> list[Value]:
    match op:
        case ops.Attention():
            return [op.k, op.v]
        case ops.Indexer():
            return [op.k]
    return op.inputs if isinstance(op, ops.CausalConv | ops.Recurrence) else []
