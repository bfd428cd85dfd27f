"""Puts a program's ops into groups, each of which a plug-in runs as one."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.backends.torch import elementwise
from headrace.backends.torch.plugin import TorchPlugin, can_attend
from headrace.program import ops
from headrace.program.ops import Op
from headrace.program.patterns import readers
from headrace.program.program import Program


class Fused(NamedTuple):
    kind: str  # one of plugin.FUSIONS, or empty for a single op
    ops: Sequence[Op]


def fuse(program: Program, plugin: TorchPlugin) -> list[Fused]:
    read_by, made_by = readers(program), {op.out: op for op in program.ops}
    following = dict(zip((op.out for op in program.ops), program.ops[1:], strict=False))

    def private(value: ops.Value) -> Op | None:
        """Its maker, if it is read only once."""
        num_reads = sum(op.inputs.count(value) for op in read_by[value])
        return made_by[value] if num_reads == 1 and value not in (program.output, program.hidden) else None

    def is_alike(a: ops.Linear, b: Op) -> bool:
        return (
            isinstance(b, ops.Linear)
            and (a.weight.format, _projection_kind(a)) == (b.weight.format, _projection_kind(b))
            and not (b.weight.is_reordered or b.weight.decides)
        )

    groups: dict[ops.Value, Fused] = {}  # by the op in whose place it runs
    for op in program.ops:
        match op:
            case ops.Linear() if (
                len(alike := [one for one in read_by[op.x] if is_alike(op, one)]) > 1 and alike[0] is op
            ):
                groups[op.out] = Fused(_projection_kind(op), alike)
            case ops.Add() if (
                isinstance(norm := following.get(op.out), ops.Norm) and norm.x == op.out and norm.size == op.out.width
            ):
                groups[op.out] = Fused("add_norm", [op, norm])
            case ops.Mul() if isinstance(act := private(op.a), ops.Act) and op.a.width == op.b.width:
                if act.kind not in elementwise.ACTIVATIONS:
                    groups[op.out] = Fused("gated_activation", [act, op])
            case ops.Attention(q_previous=None, pools=None) if can_attend(plugin, op) and not op.visibility.num_keys:
                q, k = private(op.q), private(op.k)
                if isinstance(q, ops.Rope) and isinstance(k, ops.Rope) and _rotate_whole_heads(q, k, op.head_dim):
                    groups[op.out] = Fused("rope_cache", [q, k, op])
    groups = {value: group for value, group in groups.items() if group.kind not in plugin.declined_fusions}
    absorbed = {op.out for group in groups.values() for op in group.ops} - groups.keys()
    return [groups.get(op.out) or Fused("", [op]) for op in program.ops if op.out not in absorbed]


def _rotate_whole_heads(q: ops.Rope, k: ops.Rope, head_dim: int) -> bool:
    """In the same way, as `rope_cache` knows only one rotation and the attention's heads."""
    return q.rotation == k.rotation and q.head_dim == k.head_dim == head_dim


def _projection_kind(op: ops.Linear) -> str:
    return "gate_up" if op.weight.axes[0].name == "ffn" else "qkv"
