"""Finds parts of a program whose channels can be rescaled without changing its result."""

from collections import defaultdict
from dataclasses import dataclass

from headrace.core.weight import Weight
from headrace.program import ops
from headrace.program.program import Program


@dataclass(frozen=True)
class GatedMlp:
    """Dividing a row of `up` and multiplying that column of `down` cancel out. The matrices may be experts'."""

    gate: Weight
    up: Weight
    down: Weight
    up_bias: Weight | None
    norm: ops.Norm | None  # which makes the input


def readers(program: Program) -> dict[ops.Value, list[ops.Op]]:
    found = defaultdict(list)
    for op in program.ops:
        for value in dict.fromkeys(op.inputs):
            found[value].append(op)
    return found


def gated_mlps(program: Program) -> list[GatedMlp]:
    producers, read_by = {op.out: op for op in program.ops}, readers(program)

    def norm_of(x: ops.Value) -> ops.Norm | None:
        return op if isinstance(op := producers[x], ops.Norm) and op.size == x.width else None

    found = []
    for op in program.ops:
        if isinstance(op, ops.Experts):
            found.append(GatedMlp(op.gate, op.up, op.down, None, norm_of(op.x)))
        elif isinstance(op, ops.Linear) and isinstance(product := producers[op.x], ops.Mul):
            act, up = producers[product.a], producers[product.b]
            if not (isinstance(act, ops.Act) and isinstance(gate := producers[act.x], ops.Linear)):
                continue
            if isinstance(up, ops.Linear) and not up.weight.rows and len(read_by[up.out] + read_by[product.out]) == 2:
                found.append(GatedMlp(gate.weight, up.weight, op.weight, up.bias, norm_of(up.x)))
    return found
