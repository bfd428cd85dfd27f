"""Hand-built programs on the torch back end against the reference: eager, and padded to static shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.programs import NUM_BLOCKS, Sketch, normal

from headrace.backends.protocol import Capacity, read_outputs
from headrace.backends.reference.backend import ReferenceBackend
from headrace.backends.torch import attention, indexer
from headrace.backends.torch.backend import TorchBackend
from headrace.core.batch import Batch, Chunk, Readout
from headrace.plugins import AttentionLayer, TorchPlugin
from headrace.program import ops
from headrace.program.ops import Clamp, Rotation, Visibility
from headrace.program.passes import take_rows_early

NUM_TOKENS, INPUT_WIDTH = 80, 6
INPUTS = normal(NUM_TOKENS, INPUT_WIDTH)


class OlderPlugin(TorchPlugin):
    """It knows no cap, sink, pool or span, takes every unknown activation for ReLU, and has its own layout for keys."""

    def activation(self, x, kind):
        return super().activation(x, kind if kind in ("silu", "gelu", "gelu_tanh", "sigmoid") else "relu")

    def cache(self, k, v, layer, step):
        super().cache(-k, v, layer, step)

    def attention(self, queries, layer, step):
        known = AttentionLayer(*list(vars(layer).values())[:7])
        return super().attention([-query for query in queries], known, step)


class PaddedPlugin(TorchPlugin):
    row_buckets, context_buckets = (48,), (NUM_TOKENS,)


def table(s, width, seed):
    return s.g.lookup(s.weight(normal(NUM_TOKENS, width, seed=seed)), by="token")


def rows(s):
    g = s.g
    x = g.add(g.embed(s.weight(normal(NUM_TOKENS, 24, seed=1)), scale=3.0), table(s, 24, 2))
    x = g.add(x, g.lookup(s.weight(normal(NUM_TOKENS + 2, 24)), by="position", offset=2))
    x = g.add(x, g.lookup(s.weight(normal(2, 24)), by="segment"))
    x = g.norm(x, s.weight(normal(24)), s.weight(normal(24, seed=1)), eps=1e-5, centered=True, offset=1.0, size=8)
    x = g.soft_cap(g.scale(g.step_scale(x, 8, 0.5), 0.7, s.weight(normal(24))), 2.0)
    given = g._emit(ops.Input(g._value("input", 4), 1, INPUT_WIDTH))
    x = g.mul(g.act(x, "tanh"), g.rms(g.mul(x, g.act(given, "signed_sqrt")), 12, eps=0.1))
    x = g.rope(g.rope(x, 8, Rotation((0.3, 0.0), axes=(2, 1), lag=3)), 12, Rotation((1.0, 0.1, 0.01)))
    return g.add_parts(g.mul(g.repeat(g.columns(x, 3, 14), 3), g.sum_runs(x, 8)), 3)


def shared_caches(s):
    g, x, (k, v) = s.g, s.x, (table(s, 8, seed) for seed in (1, 2))
    sinks = s.weight([-200, -1, 0, 2, 5, 200])
    for visibility, scorings in {
        Visibility(): [{}, {"scale": 1.0}],
        Visibility(window=20): [{}, {"cap": 1.5}, {"sinks": sinks}],
    }.items():
        k = g.rope(k, 4, Rotation((0.5,)))
        for scoring in scorings:
            x = g.add(x, g.attention([x], k, v, head_dim=4, visibility=visibility, **scoring))
    return x


def indexed(s):
    """Small whole numbers make every score exact, and many of them equal."""
    index_q, index_k = (s.g.lookup(s.weight(normal(NUM_TOKENS, width).round()), by="token") for width in (10, 5))
    pools = s.g.indexer(index_q, index_k, pool_length=4, num_chosen=3)
    q, k = (s.g.rope(one, 4, Rotation((0.5,))) for one in (s.x, table(s, 8, 1)))
    return s.g.attention([q], k, table(s, 8, 2), head_dim=4, visibility=Visibility(pool_length=4), pools=pools)


def experts(s):
    shapes = {"gate": (5, 21, 24), "up": (5, 21, 24), "down": (5, 24, 21)}
    parts = {name: s.weight(normal(*shape, seed=len(name)) / 4, axis="experts") for name, shape in shapes.items()}
    biases = [s.weight(normal(*shape[:2], seed=len(name)), axis="experts") for name, shape in shapes.items()]
    logits, extras = table(s, 5, 1), {"biases": biases, "scales": s.weight(normal(5)), "clamp": Clamp(1.0, 1.7)}
    x = s.g.experts(s.x, logits, **parts, activation="silu", top_k=2, normalize=True, **extras)
    return s.g.experts(x, logits, **parts, activation="tanh", top_k=2, normalize=False)


def state_space(s):
    x = s.g.causal_conv(s.x, s.weight(normal(24, 1, 4) / 2), s.weight(normal(24)), dilation=3)
    c, b = (s.g.moving_mean(s.g.columns(s.x, first, 2 * 5), 4) for first in (0, 12))
    vectors = {"log_rates": [-3, -1, 0, 2], "gate_bias": normal(4), "skip": normal(4, seed=1)}
    weights = {name: s.weight(values) for name, values in vectors.items()}
    return s.g.state_space(c, b, x, s.g.columns(s.x, 20, 4), state_size=5, **weights)


def bidirectional(s):
    x = s.x
    for _ in range(2):
        k, v = (s.g.columns(x, first, 8) for first in (0, 8))
        x = s.g.add(x, s.g.attention([x], k, v, head_dim=4, visibility=Visibility(causal=False)))
    return x


def with_media(s):
    g, (k, v) = s.g, (table(s, 8, seed) for seed in (1, 2))
    x = g.act(g.clip(g.act(g.add_media(s.x, 30), "quick_gelu"), s.weight([0.01, 1.5])), "log")
    for visibility in (Visibility(longest_span=20), Visibility(window=5, longest_span=20)):
        k = g.rope(k, 4, Rotation((0.5,)))
        x = g.add(x, g.attention([x], k, v, head_dim=4, visibility=visibility))
    return x


def windowed_tower(s):
    k, v = (s.g.columns(s.x, first, 8) for first in (0, 8))
    return s.g.attention([s.x], k, v, head_dim=4, visibility=Visibility(causal=False, longest_span=20))


def cross_attention(s):
    """The first layer's two attentions share a cache, and the second's do not."""
    g = s.g
    x = g.add(s.x, g.lookup(s.weight(normal(NUM_TOKENS - 9, 24)), by="position", offset=-9))
    for width in (8, 12):
        k, v = (g.columns(x, first, 8) for first in (0, 8))
        x = g.add(x, g.attention([x], k, v, head_dim=4, visibility=Visibility(first_key=9)))
        encoded = g.encoded(54)
        k, v = (g.linear(encoded, s.weight(normal(width, 54, seed=seed) / 7)) for seed in (1, 2))
        x = g.add(x, g.attention([x], k, v, head_dim=4, visibility=Visibility(num_keys=9)))
    return x


def build(define, plugin):
    """The program, and its back ends on the plug-in and on the reference. Its hidden rows are those of `define`."""
    s = Sketch(normal(NUM_TOKENS, 24))
    s.g = replace(s.g, cache_type="float32")
    hidden = define(s)
    program = take_rows_early(replace(s.g.finish(s.g.scale(hidden, 2.0)), hidden=hidden))
    capacity = Capacity(
        max_rows=48,
        num_blocks=dict.fromkeys(program.block_groups, NUM_BLOCKS),
        max_context=NUM_TOKENS,
        num_threads=1,
        num_states=3,
    )
    arguments = program, s, capacity, lambda _: None
    return program, TorchBackend(plugin(torch.device("cpu"), None), *arguments), ReferenceBackend(*arguments)


def chunk(program, sequence, start, end, **fields):
    tables = [list(range(sequence, NUM_BLOCKS, 3))] * len(program.block_groups)
    ids = [(7 * position + sequence) % NUM_TOKENS for position in range(start, end)]
    inputs = INPUTS[ids].tobytes()
    spans = [(0, 9)] if program.num_encoded_rows else [(2, 5), (18, 36)] * bool(program.longest_span)
    spans = [span for span in spans if span[0] < end and span[1] > start]
    at = [position - start for span in spans for position in range(*span) if start <= position < end]
    fields |= {"spans": spans, "media_rows": at, "media": normal(len(at), 54, seed=sequence).tobytes()}
    return Chunk(ids, start, tables, inputs=inputs, pair_start=5 * sequence, state_slot=sequence, **fields)


@pytest.mark.parametrize(
    "define",
    [rows, shared_caches, indexed, experts, state_space, bidirectional, with_media, windowed_tower, cross_attention],
)
@pytest.mark.parametrize("plugin", [OlderPlugin, PaddedPlugin])
def test_against_the_reference(define, plugin, monkeypatch):
    if plugin is OlderPlugin:  # spans of keys and of pools as short as they can be
        monkeypatch.setattr(attention, "SPAN_VALUES", 1)
        monkeypatch.setattr(indexer, "SPAN_VALUES", 1)
    program, ours, theirs = build(define, plugin)
    for caches in ours._blocks:
        for blocks in caches:
            blocks[:-1] = torch.nan
    steps = [[(0, 0, 38), (1, 0, 7), (2, 0, 1)]]
    if program.is_causal:
        steps += [[(0, 38, 39), (1, 7, 42), (2, 1, 2)], [(0, 39, 70), (1, 42, 43), (2, 2, 6)]]
    for runs in steps:
        chunks = [chunk(program, *run) for run in runs]
        readouts = [Readout(row, None, returns_row=True) for row in (10, 15, 30)]
        results = (backend.step(Batch(chunks, readouts, returns_hidden=True)) for backend in (ours, theirs))
        for got, expected in zip(*results, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-4)


def test_coordinates_with_a_lag_and_rotations_of_two_widths():
    program, *backends = build(rows, TorchPlugin)
    chunks = [
        chunk(program, 0, 2, 7, coordinates=list(range(15)), earlier_coordinates=list(range(40, 46))),
        chunk(program, 1, 1, 6),
    ]
    np.testing.assert_allclose(*(read_outputs(one, chunks, range(10)) for one in backends), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("define", [shared_caches, indexed, state_space, bidirectional, cross_attention])
def test_the_planes_are_those_that_the_program_counts_and_carry_a_sequence(define):
    (program, first, _), (_, second, _) = build(define, TorchPlugin), build(define, TorchPlugin)
    read_outputs(first, [chunk(program, 0, 0, 42)], [])
    for group in program.cache_groups:
        indices = [0, 3, 6] if group.has_blocks else [0]
        planes = first.begin_read(group, indices)()
        assert len(planes) == len(program.ops_of(group))
        if group.has_blocks:
            assert sum(plane[0].nbytes for plane in planes) == 16 * program.group_bytes_per_token(group)
        second.write_cache(group, indices, planes, [])
    continued = (read_outputs(one, [chunk(program, 0, 42, 48)], range(6)) for one in (first, second))
    np.testing.assert_array_equal(*continued)
