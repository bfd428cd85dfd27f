"""Misuse of the native module that random arguments do not reach: lifetimes, locks, files and limits."""

import os
import threading
from dataclasses import replace

import numpy as np
import pytest
from support.hangs import _end_a_hang  # noqa: F401

from headrace.backends.cpu import _native
from headrace.backends.cpu._native import Number, Offsets, Rounding
from headrace.core.batch import Chunk, Readout, Sampling

CHUNK = Chunk([1], 0, [[0]])


@pytest.fixture
def runtime():
    return _native.Runtime(_native.supported_isas()[0], 2)


def zeros(num_outputs, num_inputs):
    sizes = _native.Format(Number.float32, Number.float16, 32, Offsets.none, False), num_outputs, num_inputs
    return _native.Matrix(_native.Arena(_native.Matrix.packed_bytes(*sizes)), *sizes, [])


def embedding_plan(*, deltas=None, exchange=None):
    """Four tokens of width 8, whose rows pass through the exchange."""
    plan = _native.Plan(2, None, None)
    plan.embed(zeros(4, 8), deltas, [], x := plan.buffer(8, Rounding.none))
    if exchange:
        plan.hand_over(exchange, x)
    plan.begin_tail()
    plan.take_rows(x, taken := plan.buffer(8, Rounding.none))
    plan.finish(taken)
    return plan


def carrying(runtime, carry):
    return _native.Executor(runtime, embedding_plan(exchange=_native.CarriedExchange(2, 0, carry)), [1], 0, False)


def test_slots_outlive_a_failed_exchange(runtime):
    pending = []

    def carry(slots):
        pending.extend(slots)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        carrying(runtime, carry).forward([CHUNK])
    pending[0][:] = 7
    assert pending[0].tolist() == [7] * 128


def test_a_call_from_inside_an_exchange_is_refused(runtime):
    executor = carrying(runtime, lambda _: runtime.measure_peaks(1))
    with pytest.raises(ValueError, match="from inside"):
        executor.forward([CHUNK])


@pytest.mark.parametrize("method", ["take_profile", "set"])
def test_waiting_for_the_runtime_leaves_an_exchange_the_gil(runtime, method):
    deltas, is_calling = _native.Deltas(1, 1, 4, 8, True), threading.Event()

    def wait():
        is_calling.set()
        return executor.take_profile(False) if method == "take_profile" else deltas.set(runtime, 0, None)

    def carry(_):
        waiter.start()
        is_calling.wait()
        waiter.join(0.05)

    executor, waiter = carrying(runtime, carry), threading.Thread(target=wait)
    assert executor.forward([CHUNK]) == (0, 1)
    waiter.join()


def test_a_list_may_be_emptied_while_it_is_read(runtime):
    class Emptying:
        def __getattr__(self, name):
            chunks.clear()
            return getattr(CHUNK, name)

    chunks = [Emptying(), Emptying()]
    assert _native.Executor(runtime, embedding_plan(), [1], 0, False).forward(chunks) == (0, 2)


def test_a_plan_has_one_executor(runtime):
    _native.Executor(runtime, plan := embedding_plan(), [1], 0, False)
    with pytest.raises(ValueError, match="no other executor"):
        _native.Executor(runtime, plan, [1], 0, False)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"token_ids": [4]}, "token ids from 0 to 3, not 4"),
        ({"block_tables": [[1]]}, "cache blocks from 0 to 0, not 1"),
        ({"block_tables": [[0], [0]]}, "a block table for each cache group, not 2"),
        ({"adapter_slot": 2}, "slots from -1 to 1, not 2"),
        ({"embeddings": bytes(33)}, "whole floats, not 33"),
        ({"embeddings": "é"}, r"embeddings of the type .* not '\\xe9'"),
        ({"start": 1 << 40}, "start of the type .* not 1099511627776"),
    ],
)
def test_a_bad_chunk_is_refused_by_value(runtime, fields, message):
    executor = _native.Executor(runtime, embedding_plan(deltas=_native.Deltas(2, 1, 4, 8, True)), [1], 0, False)
    with pytest.raises(ValueError, match=message):
        executor.forward([replace(CHUNK, **fields)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: _native.Runtime("portable", 4097), "threads from 1 to 4096, not 4097"),
        (lambda _: _native.Deltas(1 << 24, 1, 1, 1, False), "adapters from 1 to 65536"),
        (lambda _: _native.CarriedExchange(2, 2, print), "members of an exchange from 0 to 1, not 2"),
        (lambda _: _native.blocks_to_records("Q8_0", 32, np.zeros(35, np.uint8)), "whole rows, not 35"),
        (lambda runtime: runtime.measure_peaks(0), "bytes to measure with, not 0"),
        (lambda runtime: runtime.measure_peaks(1 << 40), "bytes to measure with"),
    ],
)
def test_limits(runtime, call, message):
    with pytest.raises(ValueError, match=message):
        call(runtime)


@pytest.mark.parametrize(
    ("window", "start", "table", "message"),
    [
        (17, 32, [-1, 0, 1], None),
        (18, 32, [-1, 0, 1], "from 0 to 1, not -1"),
        (17, 31, [-1, 0, 1], "from 0 to 1, not -1"),
        (0, 32, [-1, 0, 1], "from 0 to 1, not -1"),
        (1, 32, [-1, -1, -1], "from 0 to 1, not -1"),
        (17, 32, [-2, 0, 1], "from -1 to 1, not -2"),
    ],
)
def test_a_table_has_holes_only_behind_its_window(runtime, window, start, table, message):
    plan, cache = _native.Plan(1, None, None), _native.CacheFormat(Number.float16, 0)
    x, y = (plan.buffer(8, Rounding.none) for _ in range(2))
    plan.embed(zeros(4, 8), None, [], x)
    plan.store(x, x, keys := plan.key_cache(1, 8, cache, cache, 0))
    plan.attention([x], None, keys, _native.Visibility(True, window, 0, 0, 0, 0, 0), _native.Scoring(1, 0, []), y)
    plan.finish(None)
    executor, chunks = _native.Executor(runtime, plan, [2], 0, False), [Chunk([1], start, [table])]
    if message:
        with pytest.raises(ValueError, match=message):
            executor.forward(chunks)
    else:
        assert executor.forward(chunks) == (0, 1)


@pytest.mark.parametrize(
    ("num_kv_heads", "head_bounds", "block", "message"),
    [
        (1, [0, 1, 3], 4, None),
        (1, [0, 1, 3], 5, "cache blocks from 0 to 4, not 5"),
        (1, [0, 2, 3], 0, "this rank's run of its query heads"),
        (2, [0, 1, 2], 0, "one KV head"),
        (1, [0, 2], 0, "a run for each rank"),
        (1, [0, 4, 3], 0, "a run for each rank"),
        (1, [0, 1 << 16, (1 << 16) + 2], 0, "groups of query heads"),
    ],
)
def test_dealt_blocks_and_heads(runtime, num_kv_heads, head_bounds, block, message):
    """This is the second of two holders. It has two query heads, and three places for its blocks."""

    def run():
        plan, cache = _native.Plan(1, None, None), _native.CacheFormat(Number.float16, 0)
        plan.deal_blocks(0, _native.CarriedExchange(2, 1, lambda _: None))
        x, k, y = (plan.buffer(width, Rounding.none) for width in (8, 4 * num_kv_heads, 8))
        plan.embed(zeros(4, 8), None, [], x)
        plan.columns(x, 0, k)
        plan.store(k, k, keys := plan.key_cache(num_kv_heads, 4, cache, cache, 0))
        sight, scoring = _native.Visibility(True, 0, 0, 0, 0, 0, 0), _native.Scoring(1, 0, [])
        plan.attention([x], None, keys, sight, scoring, y, head_bounds)
        plan.finish(None)
        return _native.Executor(runtime, plan, [5], 0, False).forward([Chunk([1], 0, [[block]])])

    if message:
        with pytest.raises(ValueError, match=message):
            run()
    else:
        assert run() == (0, 1)


def test_a_screened_share_of_a_head_ignores_its_padding(runtime):
    """This rank has tokens [0, 257) of a matrix with 272 rows, so token 271 is the other rank's."""
    plan = _native.Plan(1, _native.CarriedExchange(2, 0, lambda _: None), None)
    plan.embed(zeros(4, 8), None, [], x := plan.buffer(8, Rounding.none))
    plan.begin_tail()
    taken, own, logits = (plan.buffer(width, Rounding.none) for width in (8, 257, 300))
    plan.take_rows(x, taken)
    plan.linear(taken, _native.Projection(zeros(272, 8), None, False, None), None, None, None, own)
    plan.gather_columns(own, [0, 257, 300], logits)
    plan.finish(logits)
    executor = _native.Executor(runtime, plan, [1], 0, True)
    executor.forward([CHUNK])
    for _ in range(2):  # the first step makes no copy
        assert executor.read_out([Readout(0, None, sampling=Sampling(logit_bias=((271, 1.0),)))])[0][0][0] == 271


def test_a_file_that_holds_no_rows_fails_without_waiting(runtime, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "short").write_bytes(bytes(4 * 8 * 4 - 1))
    for name in ("pipe", "short", "missing", "."):
        run = _native.FileRun(zeros(4, 8), 0, 4, "", os.fsencode(tmp_path / name), 0)
        assert not _native.Matrix.fill_from_files(runtime, [run])


def test_shared_memory_needs_a_writable_file_and_never_shrinks_it(tmp_path):
    with (tmp_path / "shared").open("w+b") as file:
        _native.SharedExchange(3, 0, file.fileno())
        size = os.fstat(file.fileno()).st_size
        _native.SharedExchange(2, 1, file.fileno())
        assert os.fstat(file.fileno()).st_size == size
    with (tmp_path / "shared").open("rb") as file:
        for descriptor in (-1, file.fileno()):
            with pytest.raises(RuntimeError, match="shared memory"):
                _native.SharedExchange(2, 0, descriptor)
