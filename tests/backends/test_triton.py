"""The Triton kernels without a GPU: against the reference under the interpreter, and compiled ahead of time."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support.programs import Sketch, normal

from headrace.backends.protocol import read_outputs
from headrace.backends.torch.attention import CachePlane
from headrace.backends.torch.matrices import load_matrix, matrix_bytes
from headrace.core.adapters import Delta
from headrace.core.batch import Chunk
from headrace.core.weight import Axis, Quantized
from headrace.plugins import AttentionLayer, TorchPlugin
from headrace.program.ops import CacheFormat, Rotation, Visibility
from headrace.weights.floats import read_floats
from headrace.weights.gguf.blocks import BLOCK_TYPES
from headrace.weights.records import to_records
from headrace.weights.tensor import Tensor

interpreter = pytest.importorskip("triton.runtime.interpreter")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the kernels themselves")


@pytest.fixture(autouse=True, scope="module")
def quicker_interpreter():
    """It patches the whole language again at each call of a helper, and works out overflows that it never reports."""
    patch, modules = interpreter._patch_lang, set()

    def call(helper, *arguments, **keywords):
        if helper.fn.__module__ not in modules:
            modules.add(helper.fn.__module__)
            patch(helper.fn)
        return helper.rewrite()(*arguments, **keywords)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture
def plain_prompts(monkeypatch):
    """The interpreter takes a millisecond for each row of each head. Rows are cached alone, so short steps suffice."""
    from headrace.backends.torch.cuda.plugin import TritonPlugin

    def for_few_rows(kernel, plain):
        return lambda self, x, *rest: (kernel if len(x) < 9 else plain)(self, x, *rest)

    for name in ("cache", "rope_cache"):
        monkeypatch.setattr(TritonPlugin, name, for_few_rows(getattr(TritonPlugin, name), getattr(TorchPlugin, name)))


def check(s, output, *steps, tolerance=2e-5, adapters=()):
    """What was never stored is NaN, so that a read beyond a mask shows."""
    ours, theirs = (s.backend(output, name, num_adapters=len(adapters), num_states=4) for name in ("triton", "numpy"))
    for part in (part for planes in ours._planes.values() for parts in planes for part in parts):
        if part.is_floating_point():
            part[:-1] = torch.nan
    for slot, deltas in enumerate(adapters):
        for backend in (ours, theirs):
            backend.set_adapter(slot, deltas)
    for chunks in steps or [[s.chunk()]]:
        rows = range(sum(len(chunk.token_ids) for chunk in chunks))
        got, expected = (read_outputs(backend, chunks, rows) for backend in (ours, theirs))
        np.testing.assert_allclose(got, expected, atol=tolerance, rtol=tolerance, equal_nan=False)


@interpreted
@pytest.mark.parametrize("centered", [False, True])
def test_add_and_norm(centered):
    s = Sketch(normal(3, 72))
    total = s.g.add(s.x, s.g.linear(s.x, s.weight(normal(72, 72) / 8)))
    normed = s.g.norm(
        total, s.weight(normal(72)), s.weight(normal(72, seed=1)) if centered else None, eps=1e-5, centered=centered
    )
    check(s, s.g.add(s.g.norm(normed, s.weight(normal(24)), eps=1e-5), total))


@interpreted
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu", "sigmoid"])
def test_gated_activation(kind):
    s = Sketch(normal(3, 8))
    gate, up = (s.g.linear(s.x, s.weight(normal(1100, 8, seed=seed))) for seed in range(2))
    check(s, s.g.mul(s.g.act(gate, kind), up))


@interpreted
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "visibility", "cache_type"),
    [
        (6, 2, Visibility(), "float32"),
        (17, 1, Visibility(), "float16"),
        (2, 2, Visibility(window=70), "float32"),
        (2, 1, Visibility(causal=False), "float32"),
    ],
)
def test_rope_cache_and_attention(num_heads, num_kv_heads, visibility, cache_type, plain_prompts, monkeypatch):
    """A prompt of several tiles; another beside a token whose keys are split; three streams, which are padded."""
    from headrace.backends.torch.cuda import attention

    monkeypatch.setattr(attention, "_SPLIT_TOKENS", 32)
    monkeypatch.setattr(attention, "_MAX_SPLITS", 4 if num_heads == 6 else 2)  # of four, two have no keys
    length = 110 if visibility.window else 70
    s, size = Sketch(normal(length + 2, 16)), 20
    q, k, v = (
        s.g.linear(s.x, s.weight(normal(size * count, 16, seed=i) / 4))
        for i, count in enumerate([num_heads, *[num_kv_heads] * 2])
    )
    q, k = (s.g.rope(one, size, Rotation((1.0, 0.3, 0.01, 0.002))) for one in (q, k))
    out = replace(s.g, cache_type=cache_type).attention([q], k, v, head_dim=size, visibility=visibility)
    others = [Chunk([5, 6], 0, [[0]]), Chunk([8], 2, [[0]]), Chunk([9], 0, [[1]])]
    steps = [s.chunk(0, length)], [others[0], s.chunk(length, length + 1)], [s.chunk(length + 1), *others[1:]]
    check(s, out, *steps, tolerance=2e-5 if cache_type == "float32" else 5e-3)


@interpreted
def test_a_rotation_of_half_heads_is_not_fused():
    s = Sketch(normal(2, 16))
    q, k = (s.g.rope(s.x, 8, Rotation((1.0, 0.3))) for _ in "qk")
    check(s, replace(s.g, cache_type="float32").attention([q], k, s.x, head_dim=16, visibility=Visibility()))


@interpreted
def test_a_cap_and_sinks(plain_prompts):
    """The stream's keys are split, and its sinks must count once."""
    s = Sketch(normal(129, 32))
    k, v = (s.g.columns(s.x, first, 16) for first in (0, 16))
    g = replace(s.g, cache_type="float32")
    out = g.attention([s.x], k, v, head_dim=16, visibility=Visibility(), cap=1.5, sinks=s.weight([-200, 4]))
    check(s, out, [s.chunk(0, 128)], [s.chunk(128, 129)])


@interpreted
@pytest.mark.parametrize("visibility", [{"window": 9}, {"causal": False}], ids=str)
def test_key_ranges(visibility, plain_prompts):
    s = Sketch(normal(70, 16))
    g = replace(s.g, cache_type="float32")
    out = g.attention([s.x], s.x, s.x, head_dim=16, visibility=Visibility(longest_span=40, **visibility))
    stream = Chunk([1], 0, [[0]], spans=[(0, 1)])
    check(s, out, [replace(s.chunk(0, 69), spans=[(3, 10), (20, 60)]), stream])


@interpreted
@pytest.mark.parametrize("cache_type", ["int8", "float8"])
def test_attention_over_an_8_bit_cache(cache_type, plain_prompts):
    """With a window and sinks. The tokens' scales differ widely."""
    s = Sketch(normal(36, 80) * np.geomspace(0.01, 1, 36)[:, None])
    q, k = (s.g.rope(s.g.columns(s.x, first, 40), 20, Rotation((1.0, 0.3))) for first in (0, 40))
    g, sinks = replace(s.g, cache_type=cache_type), s.weight([-1, 1])
    out = g.attention([q], k, s.g.columns(s.x, 20, 40), head_dim=20, visibility=Visibility(window=20), sinks=sinks)
    check(s, out, [s.chunk(0, 35)], [s.chunk(35, 36)], tolerance=2e-3)


@interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("number", ["int8", "float8"])
def test_an_8_bit_cache_gets_the_levels_that_plain_torch_gives(number):
    """Keys have a checkpoint's scale, and values their own. There are ties, subnormals, zeros, NaN and infinity."""
    from headrace.backends.torch.cuda import caching

    sizes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = torch.cat([(sizes[1:] + sizes[:-1]) / 2, torch.arange(126) + 0.5])
    rows = torch.stack([ties, -ties, ties * 1.01, -ties * 3, ties * 0, ties, ties])
    rows[5, 7], rows[6, 9] = torch.nan, torch.inf
    ours, theirs = (
        [CachePlane(CacheFormat(number, scale), 1, 1, len(ties), "cpu") for scale in (1.0, 0.0)] for _ in range(2)
    )
    slots = torch.arange(len(rows))
    caching.cache(rows, rows, AttentionLayer(*ours, len(ties), 1.0, True, 0, 0), slots)
    for got, expected in zip(ours, theirs, strict=True):
        expected.store(slots, rows)
        assert torch.equal(got.read(slots[:5]), expected.read(slots[:5]))
        assert not got.read(slots[5:]).isfinite().any()


@interpreted
def test_dual_chunks(plain_prompts):
    """Tiles lie across the chunks' borders, and so do the stream's splits."""
    s = Sketch(normal(71, 96))
    queries, k = [s.g.columns(s.x, first, 32) for first in (0, 32, 64)], s.g.columns(s.x, 8, 16)
    g = replace(s.g, cache_type="float32")
    out = g.attention(queries, k, k, head_dim=16, visibility=Visibility(chunk_length=20))
    check(s, out, [s.chunk(0, 70)], [s.chunk(70, 71)])


@interpreted
def test_indexed_attention(plain_prompts, monkeypatch):
    """Whole numbers make many scores equal. Rows are scored a few at a time, and three streams are padded."""
    from headrace.backends.torch.cuda import attention, indexer

    monkeypatch.setattr(indexer, "SPAN_VALUES", 60)
    monkeypatch.setattr(indexer, "_TILE_VALUES", 32)
    monkeypatch.setattr(attention, "_SPLIT_TOKENS", 6)
    s = Sketch(normal(24, 40).round())
    pools = s.g.indexer(s.g.columns(s.x, 0, 10), s.g.columns(s.x, 10, 5), pool_length=4, num_chosen=3)
    q, k = (s.g.rope(s.g.columns(s.x, first, width), 8, Rotation((0.5,))) for first, width in ((0, 16), (16, 8)))
    g = replace(s.g, cache_type="float32")
    out = g.attention([q], k, s.g.columns(s.x, 30, 8), head_dim=8, visibility=Visibility(pool_length=4), pools=pools)
    backend = s.backend

    def with_one_small_bucket(*arguments, **options):
        made = backend(*arguments, **options)
        made._block_buckets = [2]
        return made

    monkeypatch.setattr(s, "backend", with_one_small_bucket)
    check(s, out, [s.chunk(0, 23), Chunk([1, 2], 0, [[0]])], [s.chunk(23), Chunk([3], 2, [[0]]), Chunk([4], 0, [[1]])])


@interpreted
@pytest.mark.parametrize("kind", ["convolution", "gated delta", "state space"])
def test_recurrent_layers(kind, monkeypatch):
    """Prompts beside streams, chunks shorter than the kernel, drafts, snapshots, a reused slot, and padding."""
    from headrace.backends.torch.cuda import recurrent

    monkeypatch.setattr(recurrent, "_CHANNELS", 16)
    monkeypatch.setattr(recurrent, "_TILE_VALUES", 32)
    s = Sketch(normal(12, 48))
    g, gates = s.g, [s.g.columns(s.x, first, 4) for first in (0, 4)]
    q, k, v = g.columns(s.x, 0, 10), g.scale(g.columns(s.x, 10, 10), 0.4), g.columns(s.x, 20, 24)
    weights = {"log_rates": s.weight([-3, -1, 0, 1]), "gate_bias": s.weight(normal(4))}
    if kind == "convolution":
        out = g.causal_conv(g.causal_conv(v, s.weight(normal(24, 1, 4))), s.weight(normal(24, 1, 1)))
    elif kind == "gated delta":
        out = g.gated_delta(q, k, v, *gates, key_dim=5, **weights)
    else:
        out = g.state_space(q, k, v, gates[0], state_size=5, skip=s.weight(normal(4)), **weights)

    def chunk(start, end, slot, **fields):
        return replace(s.chunk(start, end), state_slot=slot, **fields)

    check(
        s,
        out,
        [chunk(0, 5, 0, state_snapshot=2), chunk(0, 1, 1, state_snapshot=3)],
        # The snapshot in slot 2 is read by the first chunk, and replaced by the second.
        [chunk(5, 9, 1, state_source=2, num_drafts=2), chunk(1, 2, 2, state_source=3)],
        [chunk(5, 6, 0), chunk(7, 8, 1), chunk(2, 3, 2)],
    )


def random_records(format, *shape):
    rng, rows = np.random.default_rng(0), int(np.prod(shape[:-1]))
    if kind := next((kind for kind in BLOCK_TYPES.values() if kind.format == format and format.blocks), None):
        data = rng.integers(0, 256, (rows, shape[-1] // kind.num_values, kind.num_bytes), np.uint8)
        # The high bytes of float16 scales, or else the exponent.
        places, value = {"Q4_K": ([1, 3], 0x10), "Q6_K": ([209], 0x10), "MXFP4": ([0], 120)}[format.blocks]
        data[..., places] = value
    else:
        levels = rng.integers(0, 127 if format.values == "float8" else 2 * format.middle, (rows, shape[-1]), np.uint8)
        levels[:, ::2] |= 128 * (format.values == "float8")
        spans = rows, -(-shape[-1] // format.span)
        data = to_records(format, levels, rng.uniform(1e-3, 2e-3, spans), rng.integers(0, 16, spans, np.uint8))
    return Tensor(format, shape, lambda first, count: data.reshape(*shape[:-1], -1)[first : first + count])


@interpreted
@pytest.mark.parametrize("num_rows", [3, 70])
@pytest.mark.parametrize(
    "format",
    [
        "int4",
        "int8",
        Quantized("int4", span=96, offsets="zero_points"),
        Quantized("int8", "bfloat16", 16),
        Quantized("float8", "float32", 128),
        BLOCK_TYPES[12].format,
        BLOCK_TYPES[14].format,
        BLOCK_TYPES[39].format,
    ],
    ids=str,
)
def test_quantized_products(format, num_rows):
    width = 512 if getattr(format, "blocks", "") else 300
    s = Sketch(normal(num_rows, width))
    weight = (
        s.weight(normal(40, width) / 16, format)
        if isinstance(format, str)
        else s.stored(random_records(format, 40, width))
    )
    check(s, s.g.linear(s.x, weight, s.weight(normal(40))), tolerance=1e-4)


def test_mxfp4_keeps_its_four_bits_where_a_plugin_takes_them():
    s = Sketch(normal(1, 64))
    weight = s.stored(random_records(BLOCK_TYPES[39].format, 40, 64))
    for kinds, num_bytes in (({"float4"}, 18), ({"int8"}, 34)):
        matrix = load_matrix(s, weight, torch.device("cpu"), torch.float32, kinds)
        np.testing.assert_array_equal(matrix.decoded(slice(None), torch.float32), read_floats(s, weight))
        assert matrix.levels.nbytes + matrix.scales.nbytes == matrix_bytes(weight, None, kinds) == 80 * num_bytes


@interpreted
@pytest.mark.parametrize("format", ["float32", "int4"])
def test_grouped_experts_and_adapters(format):
    s, sizes = Sketch(normal(21, 40)), {"gate": (24, 40), "up": (24, 40), "down": (40, 24)}
    weights = {}
    for seed, (name, shape) in enumerate(sizes.items()):
        weight = s.weight(normal(4, *shape, seed=seed) / 6, format)
        s.arrays[f"moe.{name}_proj.weight"] = s.arrays[weight.name]
        weights[name] = replace(weight, name=f"moe.{name}_proj.weight", axes=(Axis("experts", 4), *weight.axes[1:]))
    out = s.g.experts(
        s.x, s.g.linear(s.x, router := s.weight(normal(4, 40))), **weights, activation="silu", top_k=2, normalize=True
    )
    adapters = [
        {
            "moe.down_proj": Delta(normal(4, 3, 24) / 6, normal(4, 40, 3)),
            router.name: Delta(normal(3, 40), normal(4, 3)),
        },
        {
            "moe.down_proj": Delta(normal(4, 17, 24) / 6, normal(4, 40, 17) / 6),
            "w0": Delta(normal(21, 2), normal(40, 2)),
        },
    ]
    chunks = [Chunk(list(range(7 * index, 7 * index + 7)), 0, [[index]], adapter_slot=index - 1) for index in range(3)]
    check(s, out, chunks, tolerance=1e-4, adapters=adapters)


def test_they_compile_for_sm_80_and_sm_90(tmp_path):
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "DISABLE_PTXAS_OPT": "1",  # the assembler still checks each kernel, whose shared memory is settled before it
        "TRITON_DISABLE_LINE_INFO": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-m", "support.ahead_of_time", "80", "90"]
    compiled = [line.split() for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    names = ["_norm", "_gated_activation", "_multiply", "_convolve", "_keep_inputs", "_scan"]
    names += ["_cache", "_attend", "_merge", "_score_pools"]
    expected = {(name, capability, "True") for name in names for capability in command[-2:]}
    assert {(name, capability, is_for_it) for name, capability, _, is_for_it in compiled} == expected
