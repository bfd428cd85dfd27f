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
from headrace.backends.torch.matrices import load_matrix, matrix_bytes
from headrace.core.adapters import Delta
from headrace.core.batch import Chunk
from headrace.core.weight import Axis, Quantized
from headrace.plugins import TorchPlugin
from headrace.program.ops import Rotation, Visibility
from headrace.weights.floats import read_floats
from headrace.weights.gguf.blocks import BLOCK_TYPES
from headrace.weights.records import to_records
from headrace.weights.tensor import Tensor

pytest.importorskip("triton")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the kernels themselves")


def check(s, output, *steps, tolerance=2e-5, adapters=()):
    ours, theirs = (s.backend(output, name, num_adapters=len(adapters)) for name in ("triton", "numpy"))
    for slot, deltas in enumerate(adapters):
        for backend in (ours, theirs):
            backend.set_adapter(slot, deltas)
    for chunks in steps or [[s.chunk()]]:
        rows = range(sum(len(chunk.token_ids) for chunk in chunks))
        np.testing.assert_allclose(
            read_outputs(ours, chunks, rows), read_outputs(theirs, chunks, rows), atol=tolerance, rtol=tolerance
        )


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
    ("num_heads", "num_kv_heads", "visibility", "wide"),
    [
        (6, 2, Visibility(), True),
        (18, 1, Visibility(), False),
        (2, 2, Visibility(window=37), True),
        (2, 1, Visibility(causal=False), True),
    ],
)
def test_rope_cache_and_attention(num_heads, num_kv_heads, visibility, wide, monkeypatch):
    """A prompt of several tiles; another beside a token whose keys are split; three streams, which are padded."""
    from headrace.backends.torch.cuda.plugin import TritonPlugin

    # The interpreter takes milliseconds for each row of each head. Rows are rotated alone, so the later steps' suffice.
    kernel = TritonPlugin.rope_cache
    monkeypatch.setattr(
        TritonPlugin,
        "rope_cache",
        lambda self, q, *rest: (kernel if len(q) < 9 else TorchPlugin.rope_cache)(self, q, *rest),
    )
    s, size = Sketch(normal(150, 16)), 20
    q, k, v = (
        s.g.linear(s.x, s.weight(normal(size * count, 16, seed=i) / 4))
        for i, count in enumerate([num_heads, *[num_kv_heads] * 2])
    )
    q, k = (s.g.rope(one, size, Rotation((1.0, 0.3, 0.01, 0.002))) for one in (q, k))
    g = replace(s.g, cache_type="float32" if wide else "float16")
    out = g.attention([q], k, v, head_dim=size, visibility=visibility)
    others = [Chunk([5, 6, 7], 0, [[0]]), Chunk([8], 3, [[0]]), Chunk([9], 0, [[1]])]
    steps = [s.chunk(0, 140)], [others[0], s.chunk(140, 141)], [s.chunk(141, 142), *others[1:]]
    check(s, out, *steps, tolerance=2e-5 if wide else 5e-3)


@interpreted
def test_a_cap_and_sinks():
    """The stream's keys are split, and its sinks must count once."""
    s = Sketch(normal(129, 32))
    k, v = (s.g.columns(s.x, first, 16) for first in (0, 16))
    g = replace(s.g, cache_type="float32")
    out = g.attention([s.x], k, v, head_dim=16, visibility=Visibility(), cap=1.5, sinks=s.weight([-200, 4]))
    check(s, out, [s.chunk(0, 128)], [s.chunk(128, 129)])


@interpreted
@pytest.mark.parametrize("visibility", [{"window": 9}, {"causal": False}], ids=str)
def test_key_ranges(visibility):
    s = Sketch(normal(70, 16))
    g = replace(s.g, cache_type="float32")
    out = g.attention([s.x], s.x, s.x, head_dim=16, visibility=Visibility(longest_span=40, **visibility))
    stream = Chunk([1], 0, [[0]], spans=[(0, 1)])
    check(s, out, [replace(s.chunk(0, 69), spans=[(3, 10), (20, 60)]), stream])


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
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-m", "support.ahead_of_time", "80", "90"]
    compiled = [line.split() for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    names = ("_norm", "_gated_activation", "_rope_cache", "_attend", "_merge", "_multiply")
    expected = {(name, capability, "True") for name in names for capability in command[-2:]}
    assert {(name, capability, is_for_it) for name, capability, _, is_for_it in compiled} == expected
