"""Rewrites a program into the ops that the executor has. No fusion changes a bit of the result."""

from collections import Counter
from dataclasses import dataclass, replace

from headrace.program import ops
from headrace.program.ops import Op, Value
from headrace.program.program import Program


@dataclass(frozen=True)
class Product(Op):
    """activation(main(x)) * up(x) + residual. With `grouped`, the result is stored as 8-bit groups."""

    x: Value
    main: ops.Linear
    activation: ops.Activation | None = None
    up: ops.Linear | None = None
    residual: Value | None = None
    grouped: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.activation or self.up or self.residual)


@dataclass(frozen=True)
class Quantize(Op):
    """`x` as 8-bit groups."""

    x: Value


def fuse(program: Program) -> list[Op]:
    return _quantize_inputs(_fuse_products(program), program.output)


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
            if (
                not product.up
                and up.is_plain
                and up.out.width == op.out.width
                and (up.x, up.main.rounds_input) == (product.x, product.main.rounds_input)
            ):
                del fused[product.out], fused[up.out]
                op = replace(product, out=op.out, up=up.main)
        elif isinstance(op, ops.Add) and (product := private_product(op.b)):
            del fused[product.out]
            op = replace(product, out=op.out, residual=op.a)
        fused[op.out] = op
    return list(fused.values())


def _rounds_input(op: Op) -> bool:
    """Whether the op takes its first input as 8-bit groups."""
    return op.main.rounds_input if isinstance(op, Product) else isinstance(op, ops.Experts) and op.rounds_input


def _quantize_inputs(fused: list[Op], output: Value) -> list[Op]:
    """Rounds each input of integer products once, right where it is made."""
    rounded: set[Value] = set()
    exact = {output}
    for op in fused:
        inputs = op.inputs
        if _rounds_input(op):
            rounded.add(inputs.pop(0))
        exact.update(inputs)

    def groups_of(value: Value) -> Value:
        return Value(f"{value.name}:groups", value.width)

    result: list[Op] = []
    for op in fused:
        if isinstance(op, Product | ops.Experts) and _rounds_input(op):
            op = replace(op, x=groups_of(op.x))
        if op.out not in rounded:
            result.append(op)
        elif isinstance(op, Product) and op.out not in exact:
            result.append(replace(op, out=groups_of(op.out), grouped=True))
        else:
            result += [op, Quantize(groups_of(op.out), op.out)]
    return result
