"""Blocks that several families share."""

from dataclasses import dataclass

from headrace.core.weight import Axis, Weight
from headrace.models.config import Shape
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Value


@dataclass(frozen=True)
class Trunk:
    """A family's model up to its final norm, on which a task puts its head."""

    shape: Shape
    hidden: Value
    embedding: Weight
    head_name: str = "lm_head"


def linear(g: Builder, x: Value, outputs: Axis, inputs: Axis, *, bias: bool) -> Value:
    return g.linear(x, g.weight("weight", outputs, inputs), g.weight("bias", outputs) if bias else None)


def rms_norm(g: Builder, x: Value, axis: Axis, eps: float) -> Value:
    return g.norm(x, g.weight("weight", axis), eps=eps, centered=False)


def layer_norm(g: Builder, x: Value, axis: Axis, eps: float) -> Value:
    return g.norm(x, g.weight("weight", axis), g.weight("bias", axis), eps=eps, centered=True)


def gated_mlp(g: Builder, x: Value, hidden: Axis, ffn: Axis, activation: Activation, *, bias: bool) -> Value:
    gate = linear(g.at("gate_proj"), x, ffn, hidden, bias=bias)
    up = linear(g.at("up_proj"), x, ffn, hidden, bias=bias)
    return linear(g.at("down_proj"), g.mul(g.act(gate, activation), up), hidden, ffn, bias=bias)
