"""From one program to each rank's."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from headrace.parallel.layout import Layout
from headrace.parallel.tensors import TensorSplit
from headrace.program import ops
from headrace.program.ops import Op, Value
from headrace.program.program import Program, multiply_adds


def split(program: Program, layout: Layout) -> list[Program]:
    """By rank."""
    if layout.num_ranks == 1:
        return [program]
    shares = [program]
    if layout.tensor_size > 1:
        tensors = TensorSplit(program, layout.tensor_size, deals_experts=layout.deals_experts)
        shares = list(map(tensors.share, range(layout.tensor_size)))
    if layout.context_size > 1:
        shares = [replace(share, ops=tuple(_with_shared_rows(share))) for share in shares]
    stages = [[_stage(share, layers) for share in shares] for layers in stage_layers(program, layout)]
    return [share for stage in stages for share in stage * layout.context_size]


def stage_layers(program: Program, layout: Layout) -> list[range]:
    """Unless the layout says, they are balanced by a generated token's arithmetic, the head's too."""
    if layout.stage_layers:
        return [range(*ends) for ends in pairwise(accumulate(layout.stage_layers, initial=0))]
    starts = [*program.layer_starts, len(program.ops)]
    before = list(accumulate((multiply_adds(program.ops[a:b]) for a, b in pairwise(starts)), initial=0))
    cuts, num_layers = [0], len(program.layers)
    for num_left in range(layout.num_stages, 1, -1):
        target = before[cuts[-1]] + (before[-1] - before[cuts[-1]]) / num_left
        cuts.append(min(range(cuts[-1] + 1, num_layers - num_left + 2), key=lambda cut: abs(before[cut] - target)))
    return [range(*ends) for ends in pairwise([*cuts, num_layers])]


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
    for op in program.ops:
        needed = op.inputs if isinstance(op, ops.CausalConv | ops.GatedDelta) else []
        needed = [op.k, op.v] if isinstance(op, ops.Attention) else needed
        whole = {value: Value(f"{value.name}:all", value.width) for value in needed}
        yield from (ops.GatherRows(out, value) for value, out in whole.items())
        yield op.map(Value, lambda value, whole=whole: whole.get(value, value))  # type: ignore[misc]
