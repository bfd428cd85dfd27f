"""Every op, on every instruction set, against the reference, at awkward sizes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.programs import ISAS, NUM_BLOCKS, Sketch, normal

from headrace.backends.cpu import _native
from headrace.backends.protocol import read_outputs
from headrace.core.batch import Batch, Chunk, Readout, Sampling
from headrace.core.weight import Quantized
from headrace.program.ops import CacheFormat, Clamp, Rotation, Visibility
from headrace.weights.records import grouped_tensor

FORMATS = ["float32", "float16", "bfloat16", "int8", "int4"]


@pytest.mark.parametrize("format", FORMATS)
@given(rows=st.integers(1, 70), outputs=st.integers(1, 200), inputs=st.integers(1, 130), rounds=st.booleans())
def test_linear(format, rows, outputs, inputs, rounds):
    s = Sketch(normal(rows, inputs))
    y = s.g.linear(s.x, s.weight(normal(outputs, inputs, seed=1) / inputs**0.5, format), s.weight(normal(outputs)))
    s.check(y, rounds_input=rounds and format.startswith("int"))


@pytest.mark.parametrize("format", FORMATS)
def test_embedding_rows_come_from_the_packed_table(format):
    s = Sketch(normal(37, 1))
    table = normal(37, 45) * np.logspace(-7, 2, 37)[:, None]
    table[3] = 0
    np.testing.assert_array_equal(s.check(s.g.embed(s.weight(table, format), scale=3.0), tolerance=0)[3], 0)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_integer_sums_do_not_overflow_at_their_extremes(format):
    spikes = np.kron([[1], [-1]], np.eye(64)[[0, 5, 32]])  # rotated, a spike fills its group with the largest level
    s = Sketch(spikes)
    s.check(s.g.linear(s.x, s.weight(spikes, format)), rounds_input=True)


@pytest.mark.parametrize("format", ["float16", "int4"])
@pytest.mark.parametrize("rows", [1, 150])
def test_fused_mlp(format, rows):
    s = Sketch(normal(rows, 40))
    gate, up = (s.g.linear(s.x, s.weight(normal(75, 40, seed=seed) / 6, format)) for seed in (1, 2))
    down = s.g.linear(s.g.mul(s.g.act(gate, "silu"), up), s.weight(normal(40, 75) / 9, format))
    y = s.g.rope(s.g.add(s.x, down), 40, Rotation((0.1,)))  # keeps the MLP in the body, with all its rows
    s.check(y, tolerance=2e-5 if format == "float16" else 0.02, rounds_input=format == "int4")


@pytest.mark.parametrize("values", ["int4", "int5", "int6", "int8", "float8"])
@given(
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 80), st.integers(1, 200)),
    span=st.sampled_from([5, 16, 32, 48, 64, 999]),
    scales=st.sampled_from(["float32", "float16", "bfloat16"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
)
def test_linear_on_a_checkpoints_own_quantisation(values, sizes, span, scales, flags):
    (rows, outputs, inputs), (has_zeros, shuffled, extreme, rounds) = sizes, flags
    format = Quantized(values, scales, offsets="zero_points" if has_zeros and values != "float8" else "none")
    rng, top = np.random.default_rng(sizes), 2 * format.middle - 1
    groups = (rng.permutation(inputs) if shuffled else np.arange(inputs)) // span
    levels = (
        rng.choice([0, top], (outputs, 1)).repeat(inputs, 1) if extreme else rng.integers(0, top, (outputs, inputs))
    )
    if values == "float8":
        levels[levels % 128 == 127] -= 1  # NaN
    grid = (outputs, groups.max() + 1)
    factors = normal(*grid) / (448 if values == "float8" else top) / inputs**0.5
    parts = levels.astype(np.uint8), factors, rng.integers(0, top, grid, np.uint8)
    tensor = grouped_tensor(format, outputs, groups, lambda first, n: [part[first : first + n] for part in parts])
    s = Sketch(np.sign(normal(rows, 1)).repeat(inputs, 1) if extreme else normal(rows, inputs))
    s.check(s.g.linear(s.x, s.stored(tensor)), rounds_input=rounds)


def test_a_product_with_two_readers_is_not_fused_away():
    s = Sketch(normal(5, 20))
    y = s.g.linear(s.x, s.weight(normal(20, 20)))
    s.check(s.g.add(s.g.mul(s.g.act(y, "relu"), y), y))


@pytest.mark.parametrize(
    "kind", ["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "quick_gelu", "log", "signed_sqrt"]
)
def test_activations(kind):
    s = Sketch(np.concatenate([np.linspace(-12, 12, 995), [-1e4, -90, 0, 90, 1e4, 1e-30]]).reshape(13, 77))
    s.check(s.g.act(s.x, kind), tolerance=1e-6)


@given(size=st.integers(2, 70), runs=st.integers(1, 3), centered=st.booleans())
def test_norm(size, runs, centered):
    s = Sketch(3 * normal(5, size * runs) + 1)
    bias = s.weight(normal(size, seed=1)) if centered else None
    s.check(s.g.norm(s.x, s.weight(normal(size)), bias, eps=1e-5, centered=centered))


def test_norm_with_a_weight_for_every_run():
    s = Sketch(normal(5, 60))
    s.check(s.g.rms(s.g.norm(s.x, s.weight(normal(60)), eps=1e-5, offset=1.0, size=20), 12, eps=0.1))


@pytest.mark.parametrize("width", [1, 77])
def test_scales_and_caps(width):
    s = Sketch(np.concatenate([np.linspace(-99, 99, 995), [-1e9, -1e-3, 0, 1e-3, 1e9, 1e-30]]).reshape(13, 77))
    s.check(s.g.soft_cap(s.g.scale(s.x, 0.3, s.weight(normal(width))), 30))


def test_ops_on_the_parts_of_a_row():
    s = Sketch(normal(5, 57))
    gates = s.g.sum_runs(s.x, 19)
    gated = s.g.mul(s.g.repeat(s.g.columns(s.x, 7, 21), 3), gates)
    s.check(s.g.add(s.g.add_parts(gated, 3), s.g.columns(gated, 42, 21)))


def test_tables_by_token_position_and_segment():
    s = Sketch(normal(20, 1))
    tables = normal(20, 9), normal(22, 9), normal(2, 9)
    keys = zip(tables, ("token", "position", "segment"), (0, 2, 0), strict=True)
    a, b, c = (s.g.lookup(s.weight(table), by=by, offset=offset) for table, by, offset in keys)
    y, ids = s.g.add(s.g.add(a, b), c), [5, 3, 19, 0]
    for isa in ("numpy", *ISAS):
        for pair_start, segments in ((0, [0, 0, 0, 0]), (17, [0, 1, 1, 1])):
            rows = read_outputs(s.backend(y, isa), [Chunk(ids, 16, [[0, 1]], pair_start=pair_start)], range(4))
            np.testing.assert_array_equal(rows, tables[0][ids] + tables[1][18:] + tables[2][segments])
    with pytest.raises(ValueError, match="rows of a table"):
        s.backend(y, ISAS[0]).step(Batch([Chunk([1], 20, [[0, 1]])]))


def test_media_replace_embeddings_and_add_to_later_rows():
    s, media = Sketch(normal(6, 5)), normal(2, 12)
    y = s.g.clip(s.g.add_media(s.x, 7), s.weight([-1, 0.5]))
    expected = normal(6, 5)
    expected[[1, 4]] = media[:, :5] + media[:, 7:]
    for isa in ("numpy", *ISAS):
        chunk = replace(s.chunk(), media_rows=[1, 4], media=media.tobytes())
        np.testing.assert_array_equal(read_outputs(s.backend(y, isa), [chunk], range(6)), expected.clip(-1, 0.5))


@pytest.mark.parametrize("visibility", [{}, {"window": 20}, {"causal": False}], ids=str)
def test_spans_attend_both_ways(visibility):
    s, y = attention_sketch(300, 2, 2, 24, True, longest_span=150, **visibility)
    plain = s.check(y)
    chunk = s.chunk
    s.chunk = lambda: replace(chunk(), spans=[(3, 10), (10, 11), (100, 250)])
    changed = (s.check(y) != plain).any(axis=1)
    assert changed[[3, 100, 248]].all()
    assert not changed[[0, 2, 11, 99, 250, 299]].any()


def test_cross_attention_to_the_rows_that_a_sequence_begins_with():
    s, encoded = Sketch(normal(170, 32)), normal(150, 20)
    g = replace(s.g, cache_type="float32")
    x = g.add(s.x, g.lookup(s.weight(normal(20, 32)), by="position", offset=-150))
    x = g.attention([x], x, g.act(x, "relu"), head_dim=16, visibility=Visibility(first_key=150))
    k, v = (g.linear(g.encoded(20), s.weight(normal(32, 20, seed=seed) / 4)) for seed in (1, 2))
    y = g.attention([x], k, v, head_dim=16, visibility=Visibility(num_keys=150))
    assert g.finish(y).cache_bytes_per_token == 2 * 4 * 32

    def run(isa, *ends):
        backend, rows = s.backend(y, isa), []
        for start, end in zip((0, *ends), ends, strict=False):
            media = encoded[start:end]
            chunk = replace(s.chunk(start, end), media_rows=range(len(media)), media=media.tobytes())
            rows += list(read_outputs(backend, [chunk], range(len(media), end - start)))
        return np.array(rows)

    np.testing.assert_allclose(whole := run(ISAS[0], 170), run("numpy", 70, 170), atol=2e-5)
    assert all(run(isa, 40, 149, 153, 154, 170).tobytes() == whole.tobytes() for isa in ISAS)


def test_queries_scaled_in_steps():
    s = Sketch(normal(50, 7))
    s.check(s.g.step_scale(s.x, 8, 0.1))


@given(pairs=st.integers(1, 20), rest=st.integers(0, 9))
def test_rope(pairs, rest):
    s = Sketch(normal(200, 3 * (2 * pairs + rest)))
    s.check(s.g.rope(s.x, 2 * pairs + rest, Rotation(tuple(np.geomspace(5000, 1e-5, pairs)))), tolerance=1e-6)


def test_rope_by_an_earlier_tokens_coordinates():
    s, coordinates = Sketch(normal(9, 6)), np.random.default_rng(0).integers(0, 50, 27).tolist()
    y = s.g.rope(s.x, 6, Rotation((1.0, 0.3, 0.1), axes=(0, 1, 2), lag=3))
    by_position, chunk = s.check(y), s.chunk
    s.chunk = lambda: replace(chunk(), coordinates=coordinates)
    whole = s.check(y)
    assert (whole != by_position).any(axis=1).tolist() == [False] * 3 + [True] * 6
    for isa in ("numpy", *ISAS):
        last = replace(chunk(7), coordinates=coordinates[21:], earlier_coordinates=coordinates[9:21])
        np.testing.assert_allclose(read_outputs(s.backend(y, isa), [last], range(2)), whole[7:], atol=1e-6)


def attention_sketch(rows, kv_heads, group, head_dim, wide, **visibility):
    s = Sketch(normal(rows, kv_heads * group * head_dim))
    k, v = (s.g.embed(s.weight(normal(rows, kv_heads * head_dim, seed=seed))) for seed in (1, 2))
    queries = [s.x, s.g.act(s.x, "relu"), s.g.act(s.x, "gelu")] if "chunk_length" in visibility else [s.x]
    g = replace(s.g, cache_type="float32" if wide else "float16")
    return s, g.attention(queries, k, v, head_dim=head_dim, visibility=Visibility(**visibility))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 2), (17, 2, 7, 64), (129, 3, 1, 40), (600, 1, 2, 24)])
@pytest.mark.parametrize(
    "visibility", [{}, {"window": 1}, {"window": 20}, {"window": 200}, {"chunk_length": 75}], ids=str
)
def test_attention(sizes, wide, visibility):
    s, y = attention_sketch(*sizes, wide, **visibility)
    check_row_by_row(s, y)


def check_row_by_row(s, y):
    whole, backend = s.check(y), s.backend(y, ISAS[0])
    for row in range(s.num_rows):
        assert read_outputs(backend, [s.chunk(row, row + 1)], [0]).tobytes() == whole[row].tobytes()
    return whole


@pytest.mark.parametrize("window", [0, 20])
def test_attention_with_a_cap_and_sinks_on_an_earlier_layers_cache(window):
    s, first = attention_sketch(150, 2, 3, 24, True, window=window)
    op, sinks = s.g._tape.emitted[-1], s.weight([-200, -1, 0, 2, 5, 200])
    g = replace(s.g, cache_type="float32")
    y = g.attention([first], op.k, op.v, head_dim=24, visibility=op.visibility, scale=1.0, cap=3.0, sinks=sinks)
    check_row_by_row(s, y)
    assert s.g.finish(y).cache_bytes_per_token == 2 * 4 * op.k.width


@pytest.mark.parametrize(("pool_length", "num_chosen"), [(1, 70), (4, 3), (4, 40), (16, 2)])
def test_indexed_attention(pool_length, num_chosen):
    """Small whole numbers make every score exact, and many of them equal."""
    s = Sketch(normal(400, 4 * 24))
    k, v = (s.g.embed(s.weight(normal(400, 2 * 24, seed=seed))) for seed in (1, 2))
    index_q, index_k = (s.g.embed(s.weight(normal(400, width).round())) for width in (10, 5))
    pools = s.g.indexer(index_q, index_k, pool_length=pool_length, num_chosen=num_chosen)
    s.check(pools, tolerance=0)
    check_row_by_row(
        s, s.g.attention([s.x], k, v, head_dim=24, visibility=Visibility(pool_length=pool_length), pools=pools)
    )


@pytest.mark.parametrize("sizes", [(17, 2, 7, 64), (140, 3, 1, 40)])
@pytest.mark.parametrize(
    "formats",
    [
        {"keys": CacheFormat("int8"), "values": CacheFormat("int8")},
        {"keys": CacheFormat("float8"), "values": CacheFormat("float8")},
        {"keys": CacheFormat("float8", 2.0), "values": CacheFormat("float8", 0.002)},  # subnormal, and clipped
        {"keys": CacheFormat("float32"), "values": CacheFormat("int8", 0.01)},
    ],
)
def test_attention_on_an_8_bit_cache(sizes, formats):
    s, y = attention_sketch(*sizes, False)
    s.g._tape.emitted[-1] = replace(s.g._tape.emitted[-1], **formats)
    s.check(y)


@pytest.mark.parametrize("isa", ISAS)
def test_attention_is_untouched_by_later_and_stale_tokens(isa):
    s, y = attention_sketch(40, 1, 2, 16, False)
    clean = read_outputs(s.backend(y, isa), [s.chunk()], range(20))
    s.arrays["w1"][20:] = s.arrays["w2"][20:] = np.nan
    backend = s.backend(y, isa)
    assert read_outputs(backend, [s.chunk()], range(20)).tobytes() == clean.tobytes()
    assert read_outputs(backend, [s.chunk(0, 20)], range(20)).tobytes() == clean.tobytes()


@pytest.mark.parametrize("isa", ISAS)
def test_nan_survives_rounding_to_8_bits(isa):
    inputs = normal(2, 40)
    inputs[1, 7] = np.nan
    s = Sketch(inputs)
    backend = s.backend(s.g.linear(s.x, s.weight(normal(5, 40), "int4")), isa, rounds_input=True)
    assert np.isnan(read_outputs(backend, [s.chunk()], [0, 1])).tolist() == [[False] * 5, [True] * 5]


@pytest.mark.parametrize(
    "batch",
    [
        Batch([Chunk([20], 0, [[0]])]),
        Batch([Chunk([-1], 0, [[0]])]),
        Batch([Chunk([1 << 40], 0, [[0]])]),
        Batch([Chunk([], 0, [[0]])]),
        Batch([Chunk([1], 0, [[0]], coordinates=[1, 2])]),
        Batch([Chunk([1], 0, [[0]], embeddings=bytes(8))]),
        Batch([Chunk([1] * 21, 0, [[0, 1]])]),
        Batch([Chunk([1], 16, [[0]])]),
        Batch([Chunk([1], -1, [[0]])]),
        Batch([Chunk([1], 0, [[NUM_BLOCKS]])]),
        Batch([Chunk([1], 0, [[0]])], [Readout(1, 0)]),
        Batch([Chunk([1], 0, [[0]])], [Readout(0, 0, target_id=32)]),
        Batch([Chunk([1], 0, [[0]])], [Readout(0, 0, sampling=Sampling(logit_bias=((32, 1.0),)))]),
        Batch([Chunk([1], 0, [[0]])], [Readout(0, 0, sampling=Sampling(), banned_ids=[-1])]),
        Batch([Chunk([1], 0, [[0]])], [Readout(0, 0, sampling=Sampling(), history=[1], num_prompt_tokens=2)]),
        Batch([Chunk([1], 0, [[0]])], [Readout(0, 0, sampling=Sampling(temperature=float("nan")))]),
    ],
)
def test_the_native_boundary_refuses_bad_indices(batch):
    s, y = attention_sketch(20, 1, 2, 16, False)
    backend = s.backend(y, ISAS[0])
    with pytest.raises(ValueError, match="CPU back end"):
        backend.step(batch)
    assert np.isfinite(read_outputs(backend, [s.chunk()], [19])).all()


def test_bidirectional_attention():
    s, y = attention_sketch(150, 2, 2, 20, True, causal=False)
    k, v = (s.g.columns(y, first, 40) for first in (0, 40))
    y = replace(s.g, cache_type="float32").attention([y], k, v, head_dim=20, visibility=Visibility(causal=False))
    s.check(y)
    assert s.g.finish(y).cache_bytes_per_token == 2 * 4 * 40


@pytest.mark.parametrize("format", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize(("rows", "top_k", "normalize"), [(1, 5, False), (90, 2, True)])
@pytest.mark.parametrize("is_plain", [True, False])
def test_experts(format, rows, top_k, normalize, is_plain):
    s = Sketch(normal(rows, 40))
    logits = s.g.embed(s.weight(normal(rows, 5).round()))  # with ties, which go to the lower id
    shapes = {"gate": (5, 21, 40), "up": (5, 21, 40), "down": (5, 40, 21)}
    matrices = {name: s.weight(normal(*shape, seed=len(name)) / 6, format, "experts") for name, shape in shapes.items()}
    biases = [s.weight(normal(*shape[:2], seed=len(name)), axis="experts") for name, shape in shapes.items()]
    extras = {} if is_plain else {"biases": biases, "scales": s.weight(normal(5) / 2), "clamp": Clamp(1.0, 1.7)}
    y = s.g.experts(s.x, logits, **matrices, activation="silu", top_k=top_k, normalize=normalize, **extras)
    s.check(y, tolerance=2e-5 if format == "bfloat16" else 0.02, rounds_input=format != "bfloat16")


@pytest.mark.parametrize(("taps", "key_dim", "value_dim"), [(1, 3, 5), (4, 32, 140)])
def test_recurrent_layers(taps, key_dim, value_dim):
    s = Sketch(normal(150, 4 * value_dim))
    v = s.g.causal_conv(s.x, s.weight(normal(4 * value_dim, 1, taps)))
    q, k = (s.g.l2_norm(s.g.embed(s.weight(normal(150, 2 * key_dim, seed=seed))), key_dim, length=1) for seed in (1, 2))
    a, b = (s.g.embed(s.weight(30 * normal(150, 4, seed=seed) ** 3)) for seed in (3, 4))
    y = s.g.gated_delta(
        q, k, v, a, b, key_dim=key_dim, log_rates=s.weight([-6, -3, 0, 2]), gate_bias=s.weight(normal(4))
    )
    whole, backend = s.check(y), s.backend(y, ISAS[0])
    for start, end in ((0, 1), (1, 3), (3, 80), (80, 150)):
        assert read_outputs(backend, [s.chunk(start, end)], range(end - start)).tobytes() == whole[start:end].tobytes()
    with pytest.raises(ValueError, match="state slots"):
        backend.step(Batch([Chunk([1], 0, [[0]], state_snapshot=1)]))


def test_state_space_on_dilated_and_averaged_inputs():
    s = Sketch(normal(150, 4 * 70))
    x = s.g.causal_conv(s.x, s.weight(normal(280, 1, 4) / 2), s.weight(normal(280)), dilation=3)
    c, b = (s.g.moving_mean(s.g.columns(s.x, first, 2 * 9), 4) for first in (0, 50))
    vectors = {"log_rates": [-3, -1, 0, 2], "gate_bias": normal(4), "skip": normal(4, seed=1)}
    weights = {name: s.weight(values) for name, values in vectors.items()}
    check_row_by_row(s, s.g.state_space(c, b, x, s.g.columns(s.x, 100, 4), state_size=9, **weights))


def test_a_plan_refuses_mismatched_buffers():
    plan = _native.Plan(4, None, None)
    narrow, wide = (plan.buffer(width, _native.Rounding.none) for width in (8, 16))
    for bad in ((narrow, narrow, wide), (narrow, narrow, 99)):
        with pytest.raises(ValueError, match="CPU back end"):
            plan.add(*bad)
