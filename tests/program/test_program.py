"""The passes and patterns, on a program that is small enough to check by eye."""

import pytest

from headrace.core.weight import Axis
from headrace.program import ops
from headrace.program.builder import Builder
from headrace.program.passes import take_rows_early
from headrace.program.patterns import junctions

VOCAB, HIDDEN, FFN = Axis("vocab", 11), Axis("hidden", 8), Axis("ffn", 12)


def build(*, adds_the_norm=False):
    """Two layers, each of a rotation and a gated MLP."""
    g = Builder()
    x = g.embed(g.weight("embed.weight", VOCAB, HIDDEN))
    for layer in g.layers(2):
        x = layer.rope(x, HIDDEN.size, ops.Rotation((1.0, 0.1)))
        normed = layer.norm(x, layer.weight("norm", HIDDEN), eps=1e-6)
        gate, up = (layer.linear(normed, layer.weight(name, FFN, HIDDEN)) for name in ("gate", "up"))
        down = layer.linear(layer.mul(layer.act(gate, "silu"), up), layer.weight("down", HIDDEN, FFN))
        x = layer.add(normed if adds_the_norm else x, down)
    return g.finish(x)


def test_layers_start_at_their_first_op():
    assert build().layer_starts == [1, 9]


def test_rows_are_taken_right_after_the_last_op_that_needs_them_all():
    program = take_rows_early(build())
    rope, take, *tail = program.ops[9:]
    assert (type(rope), type(take), take.x) == (ops.Rope, ops.TakeRows, rope.out)
    assert [type(op) for op in tail if take.out in op.inputs] == [ops.Norm, ops.Add]
    assert not any(rope.out in op.inputs for op in tail)


@pytest.mark.parametrize("adds_the_norm", [False, True])
def test_a_norm_is_a_junction_only_if_matrices_alone_read_it(adds_the_norm):
    found = {
        junction.maker.name: [reader.name for reader in junction.readers]
        for junction in junctions(build(adds_the_norm=adds_the_norm))
    }
    norms = {f"layers.{index}.norm": [f"layers.{index}.gate", f"layers.{index}.up"] for index in range(2)}
    ups = {f"layers.{index}.up": [f"layers.{index}.down"] for index in range(2)}
    assert found == (ups if adds_the_norm else ups | norms)
