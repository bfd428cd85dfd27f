"""Media on a tower and a back end without a model. A row's one value takes the place of its token."""

import gc
import random
import threading
import weakref
from concurrent.futures import wait
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.scheduling import FakeBackend, audit, made_up_logprob, make_cost, make_layout, make_scheduler, next_token

from headrace.core.errors import ModelError, RequestError
from headrace.core.media import MediaItem
from headrace.core.request import Request
from headrace.engine import encoding
from headrace.engine.core import EngineCore
from headrace.engine.encoding import MediaEncoder

SLOT, BROKEN, SPAN = 50, 13, 24


def item(number, start=1, num_rows=20, is_span=False):
    digest = repr((number, num_rows, is_span)).encode()
    return MediaItem(
        modality="image", data=np.array(number), num_rows=num_rows, is_span=is_span, start=start, digest=digest
    )


def rows_of(item):
    return (item.data * 7 + np.arange(item.num_rows, dtype=np.float32)[:, None]) % 200


def request(id, *items, max_tokens=1, **settings):
    return Request(id=id, prompt_token_ids=[SLOT] * (items[-1].end + 1), max_tokens=max_tokens, media=items, **settings)


class FakeTower:
    num_weight_bytes = 0

    def __init__(self):
        self.encoded = []

    def encode(self, item, seconds_left):
        yield
        if item.data == BROKEN:
            raise RequestError("It is broken.")
        self.encoded.append(int(item.data))
        return rows_of(item).astype(np.float32)


class MediaBackend(FakeBackend):
    """A remote one, so that steps can overlap."""

    check = close = staticmethod(lambda: None)

    def begin_step(self, batch):
        assert sum(len(chunk.token_ids) for chunk in batch.chunks) <= self.layout.max_rows
        for chunk in batch.chunks:
            assert all(end <= chunk.start + len(chunk.token_ids) for _, end in chunk.spans)
            for index, value in zip(chunk.media_rows, np.frombuffer(chunk.media, np.float32), strict=True):
                chunk.token_ids[index] = int(value)
        return self.step(batch).copy


def make_engine(layout=None, *, load=None, cache_bytes=0, slice_seconds=0.0, loads_beside=False, **settings):
    """With slices of no time, each step does half of an item."""
    layout, tower = layout or make_layout(), FakeTower()
    scheduler = make_scheduler(layout, **settings)
    encoder = MediaEncoder(
        scheduler,
        load or (lambda: tower),
        cache_bytes=cache_bytes,
        slice_seconds=slice_seconds,
        loads_beside=loads_beside,
    )
    return EngineCore(MediaBackend(layout), SimpleNamespace(sample=None), scheduler, encoder, {}, "raw_logprobs"), tower


def run(core, after_step=lambda: None):
    updates = []
    for _ in range(20_000):
        if not core.has_requests:
            return updates
        updates += core.step()
        after_step()
    raise AssertionError("The engine makes no progress.")


def expected(request):
    tokens = list(request.prompt_token_ids)
    for one in request.media:
        tokens[one.start : one.end] = rows_of(one)[:, 0].astype(int).tolist()
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
    likelihoods = [
        sum(made_up_logprob([*tokens, *ending[:index]], token) for index, token in enumerate(ending))
        for ending in request.endings
    ]
    return likelihoods or tokens[len(request.prompt_token_ids) :]


def random_request(rng, id):
    tokens, items = [1] * rng.choice([0, 1, 9]), []
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        number = BROKEN if rng.random() < 0.03 else rng.randrange(3)
        items.append(item(number, len(tokens), rng.choice([3, SPAN]), is_span=number != 2))
        tokens += [SLOT] * items[-1].num_rows + [2] * rng.randrange(2)
    endings = ((1, 2), (3, 4, 5), (6,)) if rng.random() < 0.2 else ()
    return Request(
        id=id,
        prompt_token_ids=tokens or [3],
        max_tokens=0 if endings else rng.randint(1, 10),
        endings=endings,
        media=tuple(items),
        cache_salt=rng.choice(["", "", "other"]),
        priority=rng.choice([0, 0, 0, -1]),
        num_prompt_logprobs=rng.choice([None, None, None, None if endings else 0]),
    )


@pytest.mark.parametrize("seed", range(36))
def test_random_media(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(encoding, "_MAX_HELD_BYTES", rng.choice([0, 150, 10**6]))
    windows, num_states = rng.choice([(0,), (0, 17), (5,)]), rng.choice([0, 0, 0, 3])
    layout = make_layout(rng.choice([6, 9, 40]), SPAN + rng.choice([1, 5, 50]), num_states, windows)
    core, _ = make_engine(
        layout,
        cache_bytes=rng.choice([0, 100, 10**6]),
        span=SPAN,
        max_num_seqs=rng.choice([1, 3, 50]),
        caching=seed % 4 > 0,
        depth=1 + seed % 3,
        cost=make_cost(0.001),
        max_seconds=rng.choice([0.02, np.inf]),
    )
    requests = [random_request(rng, id) for id in range(12)]
    outputs, ends, aborted, paused, unsent = {}, {}, set(), set(), list(requests)
    for _ in range(20_000):
        if unsent and rng.random() < 0.4:
            core.add(unsent.pop(), caller=rng.randrange(3))
        if (victim := rng.randrange(len(unsent), 400)) < len(requests) and victim not in ends:
            if rng.random() < 0.2:
                aborted.add(victim)
                core.abort(victim)
            else:
                paused.add(victim)
                core.set_paused([victim], True)
        if paused and rng.random() < 0.1:
            core.set_paused([paused.pop()], False)
        if rng.random() < 0.02:
            core.reset_prefix_cache()
        for update in core.step():
            assert update.request_id not in ends
            outputs.setdefault(update.request_id, []).extend(update.likelihoods or (one[0] for one in update.samples))
            ends |= {update.request_id: update.error} if update.finish_reason else {}
        audit(core.scheduler, layout)
        if not (unsent or paused or core.has_requests):
            break
    for one in (one for one in requests if one.id not in aborted):
        if any(item.data == BROKEN for item in one.media):
            assert ends[one.id] == "It is broken."
        else:
            assert (ends[one.id], outputs[one.id]) == (None, expected(one))
    assert (core.scheduler.sequences, core._encoder.waiting, core.scheduler.cache.num_tokens_in_use) == ({}, {}, 0)


def test_an_item_is_encoded_once_for_each_salt():
    core, tower = make_engine(caching=False)
    for id in range(12):
        core.add(request(id, item(1), item(2, start=21), cache_salt="ab"[id % 2]))
    assert len(run(core)) == 12
    assert sorted(tower.encoded) == [1, 1, 2, 2]


@pytest.mark.parametrize("num_callers", [1, 40])
def test_rows_that_wait_stay_bounded(monkeypatch, num_callers):
    """Each item is asked about a second time much later, and every request needs several."""
    monkeypatch.setattr(encoding, "_MAX_HELD_BYTES", 400)
    core, _ = make_engine()
    for id in range(40):
        core.add(request(id, *(item(20 + id % 20 * 3 + at, 20 * at) for at in range(3))), caller=id % num_callers)
    held = []
    assert len(run(core, lambda: held.append(encoding._held_bytes(core.scheduler.sequences.values())))) == 40
    assert max(held) <= 2 * 400 + 80 + 240


def test_a_backlog_of_rows_does_not_shut_out_another_caller(monkeypatch):
    monkeypatch.setattr(encoding, "_MAX_HELD_BYTES", 400)
    core, tower = make_engine(max_num_seqs=1)
    for id in range(20):
        core.add(request(id, item(20 + id), max_tokens=200))
    for _ in range(30):
        core.step()
    core.add(request(99, item(99)), caller=1)
    for _ in range(3):
        core.step()
    assert tower.encoded == [*range(20, 27), 99]


def test_new_callers_do_not_starve_a_request_of_many_items():
    core, _ = make_engine()
    core.add(request(0, item(0), item(1, 21), item(2, 41)))
    finished = []
    for id in range(1, 20):
        core.add(request(id, item(20 + id)), caller=id)
        finished += [update.request_id for _ in range(2) for update in core.step()]
    assert 0 in finished


def test_a_callers_most_urgent_request_is_encoded_first():
    core, tower = make_engine()
    for id in range(10):
        core.add(request(id, item(id), priority=-id))
    run(core)
    assert tower.encoded == list(reversed(range(10)))


def test_endings_are_scored_while_their_prompt_is_still_cached():
    core, tower = make_engine(make_layout(6))
    for id in range(12):
        core.add(request(id, item(id), max_tokens=0, endings=((1, 2), (3, 4))))
    assert [update.request_id for update in run(core)] == list(range(12))
    assert tower.encoded == list(range(12))


@pytest.mark.parametrize("fails", [False, True])
def test_encoding_an_item_again_neither_stalls_nor_harms_a_stream(monkeypatch, fails):
    core, tower = make_engine(caching=False)
    core.add(first := request(0, item(1), max_tokens=5))
    core.add(replace(request(1, item(1), max_tokens=50), media=()))
    updates = [update for _ in range(3) for update in core.step()]
    core.set_paused([0], True)
    core.set_paused([0], False)
    if fails:
        monkeypatch.setitem(globals(), "BROKEN", 1)
    assert [update.request_id for _ in range(2) for update in core.step()] == [1, 1]
    assert tower.encoded == [1]
    updates += run(core)
    errors = {update.request_id: update.error for update in updates if update.finish_reason}
    assert errors == {0: "It is broken." if fails else None, 1: None}
    assert fails or [update.samples[0].token_id for update in updates if update.request_id == 0] == expected(first)


def test_a_tower_that_fails_to_load_is_tried_again_only_for_later_requests():
    attempts = []

    def load():
        attempts.append(FakeTower())
        if len(attempts) == 1:
            raise ModelError("A tensor is missing.")
        return attempts[-1]

    core, _ = make_engine(load=load)
    for id in range(10):
        core.add(request(id, item(id)))
    core.add(replace(request(10, item(0)), media=()))
    assert [update.error for update in run(core)] == ["A tensor is missing."] * 10 + [None]
    core.add(request(11, item(0)))
    assert ([update.error for update in run(core)], len(attempts)) == ([None], 2)


def test_text_goes_on_while_the_tower_loads():
    may_load = threading.Event()
    core, _ = make_engine(load=lambda: may_load.wait() and FakeTower(), loads_beside=True)
    core.add(request(0, item(0)))
    core.add(replace(request(1, item(0)), media=()))
    try:
        assert [update.request_id for update in core.step()] == [1]
    finally:
        may_load.set()
    wait([core._encoder._loading])
    assert [update.request_id for update in run(core)] == [0]


def test_an_engine_that_is_closed_while_it_encodes_needs_no_garbage_collector():
    core, tower = make_engine()
    core.add(request(0, item(0)))
    core.step()
    tower = weakref.ref(tower)
    gc.disable()
    try:
        core.close()
        del core
        assert tower() is None
    finally:
        gc.enable()
