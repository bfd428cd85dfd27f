"""Each GGUF type is held at about its stored size, and multiplies with the bits of its plain levels."""

from dataclasses import replace

import numpy as np
import pytest
from support import seeded
from support.native_calls import CODED_TYPES
from support.programs import ISAS, Sketch, normal

from headrace import ModelError
from headrace.backends.cpu import _native
from headrace.backends.cpu.layouts import layout_of, prepare_block_type
from headrace.backends.protocol import read_outputs
from headrace.core.weight import Axis, Weight
from headrace.weights.gguf.blocks import BLOCK_TYPES, decode_blocks, grid_of
from headrace.weights.records import to_records
from headrace.weights.tensor import Tensor

KINDS = {kind.name: kind for kind in BLOCK_TYPES.values()}
REDUCED = [name for name in KINDS if name.startswith(("IQ1", "IQ2", "IQ3", "TQ", "MX", "NV"))]
SHAPE = (300, 512)  # 19 panels, the last of them not full


def awkward_blocks(name):
    """Random ones, and ones that repeat a byte, whose values often have a common factor. Scales have both signs."""
    rng, exponents = np.random.default_rng(0), list(seeded.GGUF_EXPONENTS[name])
    blocks = seeded.gguf_blocks(name, SHAPE, name).reshape(SHAPE[0], -1, KINDS[name].num_bytes)
    kept = blocks[..., exponents]
    blocks[:256, 1] = np.arange(256)[:, None]
    if name == "IQ3_S":
        indices = rng.choice(np.flatnonzero((grid_of(name).reshape(-1, 4) % 3 == 0).all(1)), (20, 64))
        blocks[270:290, 0, 2:66] = indices % 256
        blocks[270:290, 0, 66:74] = np.packbits(indices // 256, axis=1, bitorder="little")
    if "FP4" not in name:
        kept[..., 0] |= rng.choice(np.uint8([0, 128]), kept.shape[:2])
    blocks[..., exponents] = kept
    blocks[299] = 0
    return blocks.reshape(SHAPE[0], -1)


def records_by_divisor(kind, rows):
    """The slow twin: a span's scale is the greatest common divisor of the values that the gguf package decodes."""
    spans = decode_blocks(kind.name, rows).reshape(-1, kind.format.span)
    exponents = np.frexp(np.abs(spans).max(axis=1, keepdims=True))[1] - 31  # which makes each value an integer
    integers = np.ldexp(spans, -exponents).astype(np.int32)
    divisors = np.gcd.reduce(integers, axis=1, keepdims=True)
    levels = (integers // np.maximum(divisors, 1) + kind.format.middle).astype(np.uint8)
    scales = np.ldexp(divisors.astype(np.float32), exponents)
    return to_records(kind.format, levels.reshape(len(rows), -1), scales.reshape(len(rows), -1), None)


def records_of(name, rows):
    prepare_block_type(name)
    return _native.blocks_to_records(name, SHAPE[1], rows.reshape(-1))


def product(format, rows, num_rows, isa=ISAS[0], *, rounds_input=True):
    s = Sketch(normal(num_rows, SHAPE[1]))
    weight = s.stored(Tensor(format, SHAPE, lambda first, count: rows[first : first + count].copy()))
    backend = s.backend(s.g.linear(s.x, weight), isa, rounds_input=rounds_input, num_threads=1)
    return read_outputs(backend, [s.chunk()], range(num_rows)).tobytes()


@pytest.mark.parametrize("name", REDUCED)
def test_a_scale_is_its_spans_greatest_common_divisor(name):
    rows = awkward_blocks(name)
    if name == "MXFP4":
        rows[:3, 0] = [0, 1, 252]
    if name == "NVFP4":
        rows[:256, 0] = np.arange(256)
    np.testing.assert_array_equal(records_of(name, rows), records_by_divisor(KINDS[name], rows))


@pytest.mark.parametrize("name", CODED_TYPES)
def test_codes_multiply_with_the_bits_of_plain_levels(name):
    format, rows = KINDS[name].format, awkward_blocks(name)
    plain, records = replace(format, blocks=""), records_of(name, rows)
    for num_rows in (1, 2, 5, 21):
        assert {product(format, rows, num_rows, isa) for isa in ISAS} == {product(plain, records, num_rows)}
    assert product(format, rows, 3, rounds_input=False) == product(plain, records, 3, rounds_input=False)


@pytest.mark.parametrize("name", KINDS)
def test_the_size_in_memory(name):
    kind = KINDS[name]
    weight = Weight("w", (Axis("any", 16), Axis("any", 1024)), format=kind.format)
    ratio = layout_of(weight).num_bytes / (16 * 1024 // kind.num_values * kind.num_bytes)
    assert (ratio > (1.17 if name == "IQ2_XS" else 1.15)) == kind.is_widened


@pytest.mark.parametrize("name", [name for name in KINDS if name != "NVFP4"])  # whose every scale is finite
def test_a_scale_that_is_not_finite_is_refused(name):
    rows = seeded.gguf_blocks(name, SHAPE, name)
    rows[200, [53, 55] if name == "IQ1_M" else max(seeded.GGUF_EXPONENTS[name])] = 0xFF
    with pytest.raises(ModelError, match="not finite"):
        product(KINDS[name].format, rows, 1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("IQ2_XS", lambda grid: grid[1:], "each place in the grid, not 4095"),
        ("IQ2_XS", lambda grid: grid[::-1].copy(), "the same grid as before"),
        ("Q4_0", lambda grid: grid, "that has a grid, not Q4_0"),
    ],
)
def test_a_wrong_grid_is_refused(name, change, message):
    prepare_block_type("IQ2_XS")
    with pytest.raises(ValueError, match=message):
        _native.set_grid(name, change(grid_of("IQ2_XS").view(np.uint8)))
