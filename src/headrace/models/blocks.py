"""Blocks that several families share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from headrace.core.weight import Axis, Weight
from headrace.models.config import Shape
from headrace.models.rope import Rotary
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Clamp, Value


@dataclass(frozen=True)
class Trunk:
    """A family's model up to its final norm, on which a task puts its head."""

    shape: Shape
    rotary: Rotary
    hidden: Value
    embedding: Weight
    head_name: str = "lm_head"
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # a soft one, if it is not 0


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


def fused_gated_mlp(
    inward: Builder, outward: Builder, x: Value, hidden: Axis, ffn: Axis, activation: Activation
) -> Value:
    """The matrix of `inward` holds the gate's rows, and then the up projection's."""
    gate, up = linear_rows(inward, x, interleaved_rows(1, [ffn.size] * 2), hidden, bias=False)
    return linear(outward, inward.mul(inward.act(gate, activation), up), hidden, ffn, bias=False)


def router(g: Builder, x: Value, count: int, *, bias: bool = False) -> Value:
    return linear(g, x, Axis("gates", count), Axis("hidden", x.width), bias=bias)


def experts(
    g: Builder,
    x: Value,
    logits: Value,
    ffn: Axis,
    activation: Activation,
    *,
    top_k: int,
    normalize: bool = True,
    bias: bool = False,
    scales: Weight | None = None,
    clamp: Clamp | None = None,
) -> Value:
    """`logits` are a router's."""
    count, hidden = Axis("experts", logits.width), Axis("hidden", x.width)
    axes = {"gate": (ffn, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
    gate, up, down = (g.weight(f"experts.{name}_proj.weight", count, *matrix) for name, matrix in axes.items())
    return g.experts(
        x,
        logits,
        gate=gate,
        up=up,
        down=down,
        activation=activation,
        top_k=top_k,
        normalize=normalize,
        biases=[g.weight(f"experts.{name}_proj.bias", count, outputs) for name, (outputs, _) in axes.items() if bias],
        scales=scales,
        clamp=clamp,
    )
