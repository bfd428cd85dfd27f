"""The newer families under the torch back end's splits. The ranks are threads, so that none has to import torch."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.checkpoints import COMMON, CONFIGS

from headrace.backends.protocol import Capacity, Group, Links
from headrace.backends.reference.backend import ReferenceBackend
from headrace.backends.torch.backend import TorchBackend
from headrace.core.batch import Batch, Chunk, Readout
from headrace.core.options import EngineOptions
from headrace.loading.precision import apply_precision
from headrace.models.registry import build_program, language_fields
from headrace.parallel.layout import Layout
from headrace.parallel.shares import split
from headrace.plugins import TorchPlugin
from headrace.program.passes import take_rows_early
from headrace.tools.conformance import RandomWeights

NUM_BLOCKS = 12


class PaddedPlugin(TorchPlugin):
    row_buckets = (4, 80)


@pytest.mark.parametrize("name", ["qwen4-moe", "granite-hybrid", "gemma2", "gemma4", "gemma4-moe", "gpt-oss"])
@pytest.mark.parametrize(
    ("layout", "plugin"),
    [(Layout(2, 1, 3), TorchPlugin), (Layout(1, 2, 2, deals_experts=True), PaddedPlugin)],
    ids=["p2 t3", "c2 t2 e"],
)
def test_against_the_reference(name, layout, plugin, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model_type, fields = CONFIGS[name]
    program = build_program(language_fields(COMMON | fields | {"model_type": model_type}, name))[0]
    source = RandomWeights(program, None)
    program = take_rows_early(apply_precision(program, source, EngineOptions(model="-", dtype="float32")))
    blocks = dict.fromkeys(program.block_groups, NUM_BLOCKS)
    capacity = Capacity(max_rows=80, num_blocks=blocks, max_context=96, num_threads=1, num_states=2)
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
        for runs in ([(0, 75), (0, 2)], [(75, 76), (2, 3)]):  # beyond the windows and the indexer's budget
            chunks = [
                Chunk(list(range(*run)), run[0], [range(index, NUM_BLOCKS, 2)] * len(blocks), state_slot=index)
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
