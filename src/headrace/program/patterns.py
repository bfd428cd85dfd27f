"""Finds the places in a program where channels can be rescaled without changing its result."""

from collections import defaultdict
from dataclasses import dataclass

from headrace.core.weight import Weight
from headrace.program import ops
from headrace.program.program import Program


@dataclass(frozen=True)
class Junction:
    """Dividing a channel of `maker` and `bias`, and multiplying that column of all `readers`, cancel out.

    The maker is a norm's weight or a gated MLP's up projection. The matrices are whole tensors, and may be experts'.
    """

    maker: Weight
    bias: Weight | None
    readers: tuple[Weight, ...]
    value: ops.Value | None  # which they read, unless it is inside experts
    offset: float = 0.0  # a norm's
    gate: Weight | None = None  # an MLP's


def readers(program: Program) -> dict[ops.Value, list[ops.Op]]:
    found = defaultdict(list)
    for op in program.ops:
        for value in dict.fromkeys(op.inputs):
            found[value].append(op)
    return found


def junctions(program: Program, *, fused: bool = False) -> list[Junction]:
    """With `fused`, a maker may be some rows of a matrix that holds its gate too."""
    producers, read_by = {op.out: op for op in program.ops}, readers(program)
    found = []
    for op in program.ops:
        if isinstance(op, ops.Norm) and op.weight and op.size == op.out.width and op.out != program.output:
            if all(matrices := list(map(_input_matrices, read_by[op.out]))):
                whole = dict.fromkeys(matrix.take(()) for some in matrices for matrix in some)
                found.append(Junction(op.weight, op.bias, tuple(whole), op.out, op.offset))
        elif isinstance(op, ops.Experts) and not (op.clamp or op.up_bias):
            found.append(Junction(op.up, None, (op.down,), None, gate=op.gate))
        elif isinstance(op, ops.Linear) and isinstance(product := producers[op.x], ops.Mul):
            act, up = producers[product.a], producers[product.b]
            if not (isinstance(act, ops.Act) and isinstance(gate := producers[act.x], ops.Linear)):
                continue
            if (
                isinstance(up, ops.Linear)
                and up.out.width == product.out.width
                and (not up.weight.rows or (fused and not up.bias))
                and len(read_by[up.out] + read_by[product.out]) == 2
            ):
                found.append(Junction(up.weight, up.bias, (op.weight,), op.x, gate=gate.weight))
    return found


def _input_matrices(op: ops.Op) -> list[Weight]:
    return [op.weight] if isinstance(op, ops.Linear) else [op.gate, op.up] if isinstance(op, ops.Experts) else []
