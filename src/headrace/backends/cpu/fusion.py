"""Rewrites a program into the ops that the executor has. No fusion changes a bit of the result."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from headrace.core.weight import GROUP_SIZE
from headrace.program import ops
from headrace.program.ops import Op, Value
from headrace.program.program import Program

Rounding = Literal["none", "plain", "rotated"]


@dataclass(frozen=True)
class Product(Op):
    """activation(main(x)) * up(x) + residual. With a `rounding`, the result is stored as 8-bit groups."""

    x: Value
    main: ops.Linear
    activation: ops.Activation | None = None
    up: ops.Linear | None = None
    residual: Value | None = None
    rounding: Rounding = "none"

    @property
    def is_plain(self) -> bool:
        return not (self.activation or self.up or self.residual)


@dataclass(frozen=True)
class Quantize(Op):
    """`x` as 8-bit groups."""

    x: Value
    rounding: Rounding


@dataclass(frozen=True)
class GatherGroups(ops.GatherColumns):
    """Columns that their ranks have rounded already."""

    rounding: Rounding


def fuse(program: Program, *, keeps_floats: bool) -> list[Op]:
    """With `keeps_floats`, as adapters need, each product rounds its own input."""
    fused = _fuse_products(program)
    return fused if keeps_floats else _quantize_inputs(fused, program.output)


def _fuse_products(program: Program) -> list[Op]:
    """Folds each op into the product before it, where nothing else reads that product."""
    num_readers = Counter([program.output, *(value for op in program.ops for value in op.inputs)])
    fused: dict[Value, Op] = {}  # in order of execution

    def private_product(value: Value) -> Product | None:
        op = fused[value]
        return op if isinstance(op, Product) and num_readers[value] == 1 and not op.residual else None

    for op in program.ops:
        if isinstance(op, ops.Linear):
            op = Product(op.out, op.x, op)
        elif isinstance(op, ops.Act) and (product := private_product(op.x)) and product.is_plain:
            del fused[product.out]
            op = replace(product, out=op.out, activation=op.kind)
        elif isinstance(op, ops.Mul) and (product := private_product(op.a)) and (up := private_product(op.b)):
            if not product.up and up.is_plain and up.out.width == op.out.width and up.x == product.x:
                del fused[product.out], fused[up.out]
                op = replace(product, out=op.out, up=up.main)
        elif isinstance(op, ops.Add) and (product := private_product(op.b)):
            del fused[product.out]
            op = replace(product, out=op.out, residual=op.a)
        fused[op.out] = op
    return list(fused.values())


def _input_rounding(op: Op) -> Rounding:
    """How the op takes its first input. Where its matrices differ, or reorder it, it takes floats and rounds them."""
    if isinstance(op, GatherGroups):
        return op.rounding
    if isinstance(op, Product):
        matrices = [(linear.weight, linear.rounds_input) for linear in (op.main, op.up) if linear]
    elif isinstance(op, ops.Experts):
        matrices = [(op.gate, op.rounds_input), (op.up, op.rounds_input)]
    else:
        return "none"
    wanted: set[Rounding] = {
        "none"
        if not (rounds and weight.is_integer) or weight.is_reordered
        else "rotated"
        if weight.is_rotated
        else "plain"
        for weight, rounds in matrices
    }
    return wanted.pop() if len(wanted) == 1 else "none"


def _cuts_groups_whole(bounds: ops.Bounds) -> bool:
    return all(end % GROUP_SIZE == 0 or end == bounds[-1] for end in bounds)


def _quantize_inputs(fused: list[Op], output: Value) -> list[Op]:
    """Rounds each input of integer products once, right where it is made."""
    forms: defaultdict[Value, set[Rounding]] = defaultdict(set, {output: {"none"}})
    fused = list(fused)
    for at, op in reversed(list(enumerate(fused))):
        # Every rank has a share of each reader, so they all come to the same choice.
        if isinstance(op, ops.GatherColumns) and len(forms[op.out]) == 1 and _cuts_groups_whole(op.bounds):
            op = fused[at] = GatherGroups(op.out, op.x, op.bounds, *forms[op.out])
        for index, value in enumerate(op.inputs):
            forms[value].add("none" if index else _input_rounding(op))

    def form_of(value: Value, rounding: Rounding) -> Value:
        return value if rounding == "none" else Value(f"{value.name}:{rounding}", value.width)

    result: list[Op] = []
    for op in fused:
        if isinstance(op, Product | ops.Experts | GatherGroups) and op.x:
            op = replace(op, x=form_of(op.x, _input_rounding(op)))
        wanted = sorted(forms[op.out])
        if isinstance(op, Product | GatherGroups) and len(wanted) == 1:
            result.append(replace(op, out=form_of(op.out, wanted[0]), rounding=wanted[0]))
        else:
            result += [op, *(Quantize(form_of(op.out, form), op.out, form) for form in wanted if form != "none")]
    return result
