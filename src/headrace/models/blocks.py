"""Blocks that several families share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from headrace.core.weight import Axis, Weight
from headrace.models.config import Shape
from headrace.models.rope import Rotary
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Value


@dataclass(frozen=True)
class Trunk:
    """A family's model up to its final norm, on which a task puts its head."""

    shape: Shape
    rotary: Rotary
    hidden: Value
    embedding: Weight
    head_name: str = "lm_head"


def linear(g: Builder, x: Value, outputs: Axis, inputs: Axis, *, bias: bool) -> Value:
    return g.linear(x, g.weight("weight", outputs, inputs), g.weight("bias", outputs) if bias else None)


def interleaved_rows(num_groups: int, sizes: Sequence[int]) -> list[list[range]]:
    """The rows of each part of a fused matrix, in which every group holds a run of each part in turn."""
    starts = list(accumulate(sizes, initial=0))
    groups = range(0, num_groups * starts[-1], starts[-1])
    return [[range(group + first, group + end) for group in groups] for first, end in pairwise(starts)]


def linear_rows(
    g: Builder, x: Value, parts: Sequence[Sequence[range]], inputs: Axis, *, bias: bool, axis: str = "fused"
) -> list[Value]:
    """One projection for each part of a fused matrix."""
    outputs = Axis(axis, sum(len(rows) for part in parts for rows in part))
    weight, offsets = g.weight("weight", outputs, inputs), g.weight("bias", outputs)
    return [g.linear(x, weight.take(part), offsets.take(part) if bias else None) for part in parts]


def layer_norm(g: Builder, x: Value, axis: Axis, eps: float) -> Value:
    return g.norm(x, g.weight("weight", axis), g.weight("bias", axis), eps=eps, centered=True)


def gated_mlp(g: Builder, x: Value, hidden: Axis, ffn: Axis, activation: Activation, *, bias: bool) -> Value:
    gate = linear(g.at("gate_proj"), x, ffn, hidden, bias=bias)
    up = linear(g.at("up_proj"), x, ffn, hidden, bias=bias)
    return linear(g.at("down_proj"), g.mul(g.act(gate, activation), up), hidden, ffn, bias=bias)
