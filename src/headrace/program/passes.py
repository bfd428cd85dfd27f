"""Rewrites of a whole program."""

from collections.abc import Callable
from dataclasses import replace

from headrace.core.weight import Weight
from headrace.program.ops import POSITIONAL_OPS, Attention, Op, TakeRows, Value
from headrace.program.program import Program


def map_weights(program: Program, function: Callable[[Weight], Weight]) -> Program:
    return replace(program, ops=tuple(op.map(Weight, function) for op in program.ops))


def without_spans(program: Program) -> Program:
    """For a model that will get no media, and so needs no room for an image's rows in a step."""

    def plain(op: Op) -> Op:
        return replace(op, visibility=replace(op.visibility, longest_span=0)) if isinstance(op, Attention) else op

    return replace(program, ops=tuple(map(plain, program.ops)))


def take_rows_early(program: Program) -> Program:
    """Drops the rows that nobody reads once no op needs them: they skip the last MLP as well as the head."""
    cut = 1 + max(
        index for index, op in enumerate(program.ops) if isinstance(op, POSITIONAL_OPS) or op.out == program.hidden
    )
    body, tail = program.ops[:cut], program.ops[cut:]
    needed = {program.output, *(value for op in tail for value in op.inputs)}
    taken = {op.out: Value(f"{op.out.name}:taken", op.out.width) for op in body if op.out in needed}
    takes = (TakeRows(out, value) for value, out in taken.items())
    rest = (op.map(Value, lambda value: taken.get(value, value)) for op in tail)
    return replace(program, ops=(*body, *takes, *rest), output=taken.get(program.output, program.output))
