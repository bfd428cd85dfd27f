"""The native boundary under random calls: sound ones work, and spoiled ones work or raise. None crashes or hangs.

`make sanitize` runs this too, which shows any access out of bounds.
"""

import functools
import os

import numpy as np
import pytest
from support.campaigns import NUM_ROUNDS
from support.hangs import _end_a_hang  # noqa: F401
from support.native_calls import BLOCK_FORMATS, CODED_TYPES, FLOATS, ODD_FLOATS, Caller, block_sizes
from support.native_plans import NUM_TABLES, RandomPlan, random_readout

from headrace.backends.cpu import _native
from headrace.core.batch import NO_CANDIDATE, NOT_FINITE, Chunk, Readout
from headrace.weights.tensor import dtype_of

ISAS = _native.supported_isas()
ROUNDS = pytest.mark.parametrize("round", range(NUM_ROUNDS))


@pytest.fixture(scope="module")
def runtime():
    return functools.cache(_native.Runtime)


def seeds(round, count):
    return range(round * count, (round + 1) * count)


def spoiling_callers(runtime, round, count, spoil_rate):
    """Afterwards, checks that spoiled calls were both refused and run."""
    num_spoiled = num_refused = 0
    for seed in seeds(round, count):
        isa = ISAS[seed // 8 % len(ISAS) if seed % 8 == 0 else 0]
        call = Caller(seed, runtime(isa, 1 + seed % 3), spoil_rate=spoil_rate, damages=True)
        yield call
        num_spoiled, num_refused = num_spoiled + bool(call.num_spoiled), num_refused + bool(call.num_refused)
    assert count / 10 < num_refused < num_spoiled


def check_samples(samples, vocab_size):
    for token_id, _, _, top, _ in filter(None, samples):
        assert token_id in (NOT_FINITE, NO_CANDIDATE) or 0 <= token_id < vocab_size
        assert len({token for token, _ in top}) == len(top) <= vocab_size


def run_plan(call):
    """What three steps give."""
    made, results = RandomPlan(call), []
    if not made.plan:
        return results
    made.build()
    steps = [made.chunks() for _ in range(3)]
    num_blocks, num_states = max(count for _, count in steps), max(len(chunks) for chunks, _ in steps)
    executor = call(_native.Executor, call.runtime, made.plan, [num_blocks] * NUM_TABLES, num_states, True)
    is_greedy = call.flag()
    call.spoil_rate *= 10  # few of the calls are steps
    for chunks, _ in steps if executor else ():
        executor.take_profile(call.flag())
        call(executor.copy_block, call.randrange(NUM_TABLES), call.randrange(num_blocks), call.randrange(num_blocks))
        call(executor.discard_block, call.randrange(NUM_TABLES), call.randrange(num_blocks))
        own = range(*call(executor.forward, chunks) or (0, 1))
        rows = call.choices(own, k=call.choice([1, 1, 3, 3, 70]) * bool(own))
        readouts = [random_readout(call, row, made.output_width, is_greedy=is_greedy) for row in rows]
        samples, _ = call(executor.read_out, readouts) or ([], None)
        mixed = [*readouts[:2], *(Readout(row, None, returns_row=True) for row in rows * 3)]
        more_samples, outputs = call(executor.read_out, mixed) or ([], None)
        results.append((samples + more_samples, outputs))
        check_samples(results[-1][0], executor.read_out([])[1].shape[1])
    return results


@ROUNDS
def test_a_sound_plan_gives_the_same_on_any_runtime(runtime, round):
    num_finite = 0
    for seed in seeds(round, 100):
        other = runtime(ISAS[seed // 8 % len(ISAS) if seed % 8 == 0 else 0], 2 + seed % 2)
        results = run_plan(Caller(seed, runtime(ISAS[0], 1)))
        for (samples, outputs), (expected_samples, expected) in zip(
            run_plan(Caller(seed, other)), results, strict=True
        ):
            assert repr(samples) == repr(expected_samples), f"seed {seed}"
            np.testing.assert_array_equal(outputs, expected, f"seed {seed}")
            num_finite += np.isfinite(outputs).all() and outputs.any()
    assert num_finite > 150


@ROUNDS
def test_spoiled_plans_and_batches(runtime, round):
    for call in spoiling_callers(runtime, round, 600, spoil_rate=0.02):
        run_plan(call)


@ROUNDS
def test_sampling_from_any_logits(runtime, round):
    for call in spoiling_callers(runtime, round, 600, spoil_rate=0.7):
        size, plan = call.size(call.choice([20, 1100])), _native.Plan(1, None, None)
        plan.input(0, size, given := plan.buffer(size, _native.Rounding.none))
        plan.begin_tail()
        plan.take_rows(given, taken := plan.buffer(size, _native.Rounding.none))
        plan.finish(taken)
        executor = _native.Executor(call.runtime, plan, [1], 0, False)
        odd = call.choices(call.sample(ODD_FLOATS[:8] * 3 + ODD_FLOATS[9:], 2), k=size)
        logits = np.where(call.floats(size) > call.choice([-9, 1, 9]), odd, call.floats(size)).astype(np.float32)
        executor.forward([Chunk([0], 0, [[0]], inputs=logits.tobytes())])
        for _ in range(3):
            samples, _ = call(executor.read_out, [random_readout(call, 0, size)]) or ([], None)
            check_samples(samples, size)
        edited = call(_native.sample_edited, ISAS[0], call.floats(size), logits, random_readout(call, 0, size))
        check_samples([edited], size)


@ROUNDS
def test_packing_floats_and_records(runtime, round):
    for call in spoiling_callers(runtime, round, 1000, spoil_rate=0.15):
        layout, num_outputs, num_inputs = call.layout(), call.size(70), call.size(300)
        values, scales, span, offsets, is_rotated = layout
        first = call.randrange(0, num_outputs, 16)
        if not (matrix := call.empty_matrix(layout, num_outputs, num_inputs)):
            continue
        if is_rotated or values in FLOATS:
            source = call.choice(FLOATS) if is_rotated else values
            fill, row_bytes = (
                (matrix.fill_floats, call.runtime, first, source),
                num_inputs * dtype_of(source.name).itemsize,
            )
        else:
            num_spans = -(-num_inputs // span)
            planes = num_spans * dtype_of(scales.name).itemsize + (scales.name == "int8") * 2 * -(-num_inputs // 256)
            planes += {"none": 0, "zero_points": num_spans, "minima": planes}[offsets.name]
            fill, row_bytes = (matrix.fill_records, call.runtime, first), planes + num_inputs
        is_finite = call.flag()
        fits = call(*fill, call.noise((num_outputs - first) * row_bytes, finite=is_finite))
        assert fits or call.num_spoiled or not is_finite


@ROUNDS
def test_packing_blocks_from_memory_and_from_files(runtime, round, tmp_path):
    for call in spoiling_callers(runtime, round, 600, spoil_rate=0.1):
        kind = call.choice(list(BLOCK_FORMATS))
        (num_values, num_bytes), num_blocks, num_rows = block_sizes(kind), call.randint(1, 3), call.size(70)
        sizes, offset = (num_rows, num_blocks * num_values), call.randrange(9)
        rows = call.noise(num_rows * num_blocks * num_bytes, finite=call.flag())
        (path := tmp_path / "rows").write_bytes(bytes(offset) + rows.tobytes())
        matrices = [call.empty_matrix(layout, *sizes) for layout in (kind, kind, (*BLOCK_FORMATS[kind], False))]
        if not all(matrices):
            continue
        run = call(_native.FileRun, matrices[0], 0, num_rows, kind, os.fsencode(path), offset)
        records = call(_native.blocks_to_records, kind, sizes[1], rows)
        fits = [
            call(_native.Matrix.fill_from_files, call.runtime, [run]),
            call(matrices[1].fill_blocks, call.runtime, 0, kind, rows),
            call(matrices[2].fill_records, call.runtime, 0, None if records is None else records.reshape(-1)),
        ]
        if not call.num_spoiled:
            assert len(set(fits)) == 1
            alike = matrices[:2] if kind in CODED_TYPES else matrices  # test_gguf_types.py compares codes with levels
            assert not fits[0] or len({matrix.bytes().tobytes() for matrix in alike}) == 1


@ROUNDS
def test_packing_floats_from_files(runtime, round, tmp_path):
    for call in spoiling_callers(runtime, round, 300, spoil_rate=0.1):
        number, sizes, offset = call.choice(FLOATS), (call.size(70), call.size(2000)), call.randrange(9)
        rows = call.noise(sizes[0] * sizes[1] * dtype_of(number.name).itemsize)
        (path := tmp_path / "rows").write_bytes(bytes(offset) + rows.tobytes())
        layout = number, _native.Number.float16, 32, _native.Offsets.none, False
        read, given = (call.empty_matrix(layout, *sizes) for _ in range(2))
        run = call(_native.FileRun, read, 0, sizes[0], "", os.fsencode(path), offset)
        fits = call(_native.Matrix.fill_from_files, call.runtime, [run])
        if not call.num_spoiled:
            assert (fits, given.fill_floats(call.runtime, 0, number, rows)) == (True, True)
            assert read.bytes().tobytes() == given.bytes().tobytes()
