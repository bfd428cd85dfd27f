"""Families, formats and adapters under the torch back end's splits. The ranks are threads, which import nothing."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.checkpoints import COMMON, CONFIGS
from support.models import loader

from headrace.backends.protocol import Capacity, Group, Links
from headrace.backends.reference.backend import ReferenceBackend
from headrace.backends.torch.backend import TorchBackend
from headrace.core.batch import Batch, Chunk, Readout
from headrace.core.options import EngineOptions
from headrace.loading.model import Model
from headrace.loading.precision import apply_precision
from headrace.loading.prepare import prepare
from headrace.models.registry import build_program, language_fields
from headrace.parallel.layout import Layout
from headrace.parallel.shares import split
from headrace.plugins import TorchPlugin
from headrace.program.passes import take_rows_early
from headrace.tools.conformance import RandomWeights, _random_adapter

NUM_BLOCKS = 12


class PaddedPlugin(TorchPlugin):
    row_buckets = (4, 80)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("name", ["qwen4-moe", "granite-hybrid", "gemma2", "gemma4", "gemma4-moe", "gpt-oss"])
@pytest.mark.parametrize(
    ("layout", "plugin"),
    [(Layout(2, 1, 3), TorchPlugin), (Layout(1, 2, 2, deals_experts=True), PaddedPlugin)],
    ids=["p2 t3", "c2 t2 e"],
)
def test_the_newer_families(name, layout, plugin):
    model_type, fields = CONFIGS[name]
    program = build_program(language_fields(COMMON | fields | {"model_type": model_type}, name))[0]
    source = RandomWeights(program, None)
    program = take_rows_early(apply_precision(program, source, EngineOptions(model="-", dtype="float32")))
    check(program, source, layout, plugin)


@pytest.mark.parametrize(
    ("name", "format", "layout"),
    [
        ("qwen2", None, Layout(1, 1, 3)),
        ("qwen2-moe", "int4", Layout(2, 1, 2)),
        ("qwen3-moe", "gptq", Layout(1, 1, 2, deals_experts=True)),
        ("qwen3.5", None, Layout(1, 1, 3)),
        ("qwen3.5", None, Layout(1, 2, 1)),
    ],
)
def test_checkpoints_with_an_adapter(tmp_path, name, format, layout):
    load = loader(tmp_path, name, format)
    options = EngineOptions(model=load.args[0], backend="torch", dtype="float32", num_threads=1, **load.keywords)
    program, source = prepare(Model(options))
    check(program, source, layout, TorchPlugin, _random_adapter(program, rank=3))


def check(program, source, layout, plugin, adapter=None):
    """Against the reference. The first of two sequences has the adapter."""
    blocks, slots = dict.fromkeys(program.block_groups, NUM_BLOCKS), [0 if adapter else -1, -1]
    capacity = Capacity(
        max_rows=80, num_blocks=blocks, max_context=96, num_threads=1, num_states=2, num_adapters=1 if adapter else 0
    )
    whole, shares = ReferenceBackend(program, source, capacity, lambda _: None), split(program, layout)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(layout.num_ranks) as threads:
        meetings = {members for rank in range(layout.num_ranks) for members in layout.groups(rank).values()}
        files = {members: stack.enter_context(tempfile.TemporaryFile()).fileno() for members in meetings}

        def load(rank):
            groups = layout.groups(rank).items()
            links = Links(**{role: Group(len(some), some.index(rank), files[some]) for role, some in groups})
            own = replace(capacity, links=links)
            return TorchBackend(plugin(torch.device("cpu"), None), shares[rank], source, own, lambda _: None)

        ranks = list(threads.map(load, range(layout.num_ranks)))
        for backend in (whole, *ranks) if adapter else ():
            backend.set_adapter(0, adapter)
        tables = [[range(index, NUM_BLOCKS, 2)] * len(blocks) for index in range(2)]
        for runs in ([(0, 75), (0, 2)], [(75, 76), (2, 3)]):  # beyond the windows and the indexer's budget
            chunks = [
                Chunk(list(range(*run)), run[0], tables[index], state_slot=index, adapter_slot=slots[index])
                for index, run in enumerate(runs)
            ]
            rows = range(sum(end - start for start, end in runs))
            batch = Batch(chunks, [Readout(row, None, returns_row=True) for row in rows])
            answers = list(threads.map(TorchBackend.step, ranks, [batch] * len(ranks)))[-layout.stage_size :]
            expected, size = np.array(whole.step(batch)), layout.tensor_size
            for first in range(0, len(answers), size):  # tensor ranks take their context rank's rows in turn
                count = sum(map(len, answers[first : first + size]))
                for turn, answer in enumerate(answers[first : first + size]):
                    own = expected[turn:count:size]
                    np.testing.assert_allclose(np.reshape(answer, own.shape), own, atol=0.001)
                expected = expected[count:]
            assert not len(expected)
