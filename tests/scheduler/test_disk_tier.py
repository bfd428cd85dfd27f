"""The disk tier under the scheduler, with a back end that notices a block or a state in the wrong place."""

import os
import random
import shutil
import threading
from collections import deque

import numpy as np
import pytest
from support.scheduling import FakeBackend, audit, make_layout, make_scheduler, next_token

from headrace.core.adapters import AdapterRef
from headrace.core.batch import BLOCK_TOKENS
from headrace.core.request import Request
from headrace.scheduler.cache.adapter_slots import AdapterSlots
from headrace.scheduler.cache.disk import entry_format, saver
from headrace.scheduler.cache.disk.folder import PrefixFolder
from headrace.scheduler.sequence import TokenSequence

ENTRY_BYTES = 512
END = b"\xff"  # which is no token


class StoringBackend(FakeBackend):
    """An entry is the tokens up to its end."""

    def begin_read(self, group, indices):
        blocks = self._blocks(group) if group.has_blocks else None
        held = [self.states[index] if blocks is None else blocks[index][BLOCK_TOKENS - 1] for index in indices]
        data = b"".join(tokens.ljust(ENTRY_BYTES, END) for tokens in held)
        return lambda: [np.frombuffer(data, np.uint8).reshape(len(indices), 1, ENTRY_BYTES)]

    def write_cache(self, group, indices, planes, discards):
        for table, block in discards:
            self.caches[table].pop(block, None)
        for index, row in zip(indices, planes[0], strict=True):
            tokens = row.tobytes().rstrip(END)
            if group.has_blocks:
                first = len(tokens) - BLOCK_TOKENS
                self._blocks(group)[index] = {slot: tokens[: first + slot + 1] for slot in range(BLOCK_TOKENS)}
            else:
                self.states[index] = tokens

    def _blocks(self, group):
        return self.caches[list(self.layout.block_bytes).index(group)]


class Engine:
    def __init__(self, path, layout, *, max_bytes=1 << 30, **options):
        self.scheduler, self.backend = make_scheduler(layout, **options), StoringBackend(layout)
        self.folder = PrefixFolder(path, max_bytes, "0" * 64)
        self.scheduler.cache.add_disk(self.folder, self.backend)
        self.disk = self.scheduler.cache.disk
        self.num_cached, self._tokens, self._results = {}, {}, deque()

    def add(self, prompt, max_tokens=1, **fields):
        request = Request(id=len(self._tokens), prompt_token_ids=prompt, max_tokens=max_tokens, **fields)
        self._tokens[request.id] = list(prompt)
        sequence = TokenSequence(request, self.scheduler.max_length)
        sequence.caller = 1  # so that the audit lets requests pass each other
        self.scheduler.add(sequence)
        return request.id

    def step(self):
        scheduler = self.scheduler
        while len(self._results) < scheduler.max_steps_in_flight and (batch := scheduler.schedule()).chunks:
            self._results.append(self.backend.step(batch))
        for update in scheduler.update(self._results.popleft()) if self._results else ():
            tokens = self._tokens[update.request_id]
            self.num_cached[update.request_id] = update.num_cached_tokens
            for sample in update.samples:
                assert sample.token_id == next_token(tokens)
                tokens.append(sample.token_id)
        self.disk.exchange(len(self._results))
        audit(scheduler, self.backend.layout)

    def run(self, prompt):
        """Its count of cached tokens. Afterwards only the disk has it."""
        request_id = self.add(prompt)
        while self.scheduler.sequences:
            self.step()
        self.disk.flush()
        self.scheduler.cache.forget_prefixes()
        return self.num_cached[request_id]


def tokens(count, seed=0):
    return random.Random(seed).choices(range(50), k=count)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(entry_format, "PIECE_BYTES", 2 * ENTRY_BYTES)


@pytest.mark.parametrize("seed", range(60))
def test_random_workloads(tmp_path, seed):
    rng = random.Random(seed)
    windows = rng.choice([(0,), (0,), (2,), (40,), (0, 17), (16, 50)])
    layout = make_layout(rng.choice([7, 9, 40]), rng.choice([5, 50, 500]), rng.choice([0, 0, 2, 30]), windows)
    stems = [rng.choices(range(50), k=96) for _ in range(3)]
    max_bytes = rng.choice([40_000, 1 << 30])
    for _ in range(2):
        engine, num_left = Engine(tmp_path, layout, max_bytes=max_bytes, depth=1 + seed % 3), 10
        sequences = engine.scheduler.sequences
        while num_left or sequences:
            if num_left and rng.random() < 0.5:
                num_left -= 1
                engine.add(rng.choice(stems)[: rng.randint(1, 96)], rng.choice([1, 20]), is_beam=rng.random() < 0.1)
            if sequences and rng.random() < 0.01:
                engine.scheduler.remove(rng.choice(list(sequences)))
            engine.step()
        engine.disk.flush()
        assert engine.scheduler.cache.num_tokens_in_use == 0
        files = sorted(tmp_path.glob("*.prefix"))
        assert 0 < len(files) < max_bytes // 4096
        rng.choice(files).write_bytes(b"damaged")


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize(("windows", "num_states"), [((0,), 0), ((40,), 0), ((0, 17), 0), ((0,), 4), ((16, 50), 4)])
def test_a_prefix_outlives_eviction_and_a_restart(tmp_path, windows, num_states, depth):
    layout = make_layout(30, 32, num_states, windows)
    engine = Engine(tmp_path, layout, depth=depth)
    assert [engine.run(tokens(200)) for _ in range(2)] == [0, 192]
    assert Engine(tmp_path, layout, depth=depth).run(tokens(230)) == 192
    assert (engine.disk.num_queried_tokens, engine.disk.num_found_tokens) == (400, 192)


def test_a_hybrid_takes_a_snapshot_where_it_leaves_a_prompt_on_disk(tmp_path):
    engine = Engine(tmp_path, make_layout(num_states=4))
    assert [engine.run(tokens(100) + [end] * 50) for end in (1, 2, 3)] == [0, 0, 96]


def test_damage_ends_the_hit_and_is_mended(tmp_path):
    engine = Engine(tmp_path, make_layout(num_states=4))
    engine.run(tokens(50))
    sound = set(tmp_path.glob("*.prefix"))
    engine.run(tokens(200))
    for path in set(tmp_path.glob("*.prefix")) - sound:
        path.write_bytes(path.read_bytes()[::-1])
    assert [engine.run(tokens(200)) for _ in range(2)] == [48, 192]


def test_a_prefix_is_evicted_from_its_end_and_a_hit_in_memory_counts_as_a_use(tmp_path):
    engine = Engine(tmp_path, make_layout(), max_bytes=11 * 4096)
    assert [engine.run(tokens(300)) for _ in range(2)] == [0, 160]
    for seed in (1, 2, 1, 3):  # of four blocks each
        engine.add(tokens(65, seed))
        while engine.scheduler.sequences:
            engine.step()
    engine.disk.flush()
    engine.scheduler.cache.forget_prefixes()
    assert [engine.run(tokens(65, seed)) for seed in (1, 3, 2)] == [64, 64, 32]


def test_what_only_memory_still_has_is_saved_again(tmp_path):
    engine = Engine(tmp_path, make_layout())
    engine.add(tokens(100))
    while engine.scheduler.sequences:
        engine.step()
    engine.disk.clear()
    assert not list(tmp_path.glob("*.prefix"))
    assert [engine.run(tokens(100)) for _ in range(2)] == [96, 96]


def stall(monkeypatch, name):
    """Makes that method of the folder wait until the event is set."""
    may_go_on, original = threading.Event(), getattr(PrefixFolder, name)
    monkeypatch.setattr(PrefixFolder, name, lambda *arguments: may_go_on.wait(30) and original(*arguments))
    return may_go_on


def test_a_slow_read_holds_up_only_those_who_need_it(tmp_path, monkeypatch):
    engine = Engine(tmp_path, make_layout())
    engine.run(tokens(200))
    may_go_on = stall(monkeypatch, "read")
    readers, other = [engine.add(tokens(200)) for _ in range(3)], engine.add(tokens(40, 1), 10)
    for _ in range(11):
        engine.step()
    assert list(engine.scheduler.sequences) == readers
    may_go_on.set()
    while engine.scheduler.sequences:
        engine.step()
    assert engine.num_cached == {0: 0, other: 0} | dict.fromkeys(readers, 192)
    assert engine.disk.num_found_tokens == 192


def test_a_slow_writer_holds_up_nobody_and_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "_MAX_PENDING_BYTES", 3 * ENTRY_BYTES)
    may_go_on, engine = stall(monkeypatch, "write"), Engine(tmp_path, make_layout())
    copied, begin_read = [], engine.backend.begin_read
    engine.backend.begin_read = lambda group, indices: copied.extend(indices) or begin_read(group, indices)
    engine.add(tokens(300))
    while engine.scheduler.sequences:
        engine.step()
    assert len(copied) == 4
    may_go_on.set()
    engine.disk.flush()
    assert Engine(tmp_path, make_layout()).run(tokens(300)) == 288


def test_saving_keeps_up_with_steps_that_compute_more_than_a_piece(tmp_path, monkeypatch):
    """Each prompt evicts the one before from memory."""
    monkeypatch.setattr(saver, "PIECE_BYTES", ENTRY_BYTES)
    engine, prompts = Engine(tmp_path, make_layout(7, 500)), [tokens(100, seed) for seed in range(3)]
    for prompt in prompts:
        engine.add(prompt)
        engine.step()
    engine.disk.flush()
    assert [engine.run(prompt) for prompt in prompts] == [96] * 3


def test_a_folder_that_is_deleted_during_a_write_does_not_stop_the_next(tmp_path, monkeypatch, caplog):
    engine, replace = Engine(tmp_path / "cache", make_layout()), os.replace
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: shutil.rmtree(tmp_path / "cache") or replace(*paths))
        engine.run(tokens(40))
    assert [engine.run(tokens(40)) for _ in range(2)] == [0, 32]
    assert not caplog.text


def test_an_urgent_request_takes_no_adapters_slot_while_its_prefix_is_read(tmp_path, monkeypatch):
    engine = Engine(tmp_path, make_layout(), adapters=AdapterSlots(1, lambda *_: None))
    engine.run(tokens(40))
    may_read, read = threading.Event(), PrefixFolder.read
    monkeypatch.setattr(PrefixFolder, "read", lambda *arguments: may_read.wait(10) and read(*arguments))
    urgent = engine.add(tokens(40), adapter=AdapterRef("a", b"", "", "a"))
    engine.add(tokens(3, 1), 100, adapter=AdapterRef("b", b"", "", "b"), priority=1)
    for _ in range(5):
        engine.step()
    may_read.set()
    while engine.scheduler.sequences:
        engine.step()
    assert engine.num_cached[urgent] == 32
    assert engine.scheduler.num_preemptions <= 1
