"""Failover and blame, with simulated replicas whose n-th token for any request is n."""

import random
from collections import defaultdict
from concurrent.futures import Future
from functools import partial

import pytest

from headrace.core.batch import Sample, Sampling
from headrace.core.request import Request, Update
from headrace.engine.link import Death
from headrace.engine.marks import BEING_PREPARED
from headrace.engine.replicas.dispatcher import Dispatcher
from headrace.engine.replicas.supervisor import next_delay

LENGTH = 30


class Replica:
    def __init__(self):
        self.lengths, self.paused, self.calls = {}, set(), []

    def add(self, requests, caller):
        for request in requests:
            assert request.id not in self.lengths
            assert request.output_token_ids == tuple(range(len(request.output_token_ids)))
            self.lengths[request.id] = len(request.output_token_ids)

    def set_paused(self, request_ids, is_paused):
        (self.paused.update if is_paused else self.paused.difference_update)(request_ids)

    def abort(self, request_ids):
        for request_id in request_ids:
            self.lengths.pop(request_id, None)

    def begin_call(self, name):
        self.calls.append(Future())
        return self.calls[-1]

    @property
    def running(self):
        return {request_id: length for request_id, length in self.lengths.items() if request_id not in self.paused}

    def step(self):
        while self.calls:
            self.calls.pop().set_result(None)
        for request_id, length in self.running.items():
            self.lengths[request_id] += 1
            if is_last := length + 1 == LENGTH:
                del self.lengths[request_id]
            yield Update(request_id, [Sample(length, 0.0, 0, [])], 0, 0.0, finish_reason="length" if is_last else None)


class Fleet:
    """`fate` says how a replica dies at a step, given its running requests. It is back three ticks later."""

    def __init__(self, count, fate=lambda running: None, window=100):
        self.now, self.fate, self.num_deaths = 0, fate, 0
        self.posted = []
        self.dispatcher = Dispatcher(
            count, window=window, by_prefix=True, clock=lambda: self.now, post=self.posted.append
        )
        self.up, self.due = {}, dict.fromkeys(range(count), 0)
        self.outputs, self.ends = defaultdict(list), {}

    def add(self, request_ids, n=1):
        new = partial(Request, prompt_token_ids=[0], max_tokens=LENGTH)
        self.dispatcher.add([new(id=one, sampling=Sampling(sample_index=one % n)) for one in request_ids])

    def tick(self):
        for index in [index for index, when in self.due.items() if when == self.now]:
            self.up[index] = Replica()
            self.dispatcher.note_start(index, self.up[index])
        self.now += 1
        while self.posted:
            self.posted.pop()()
        news = {index: self.fate(replica.running) or list(replica.step()) for index, replica in self.up.items()}
        for index, own in news.items():  # which the dispatcher hears of only after all have run
            if isinstance(own, Death):
                del self.up[index]
                self.due[index], self.num_deaths = self.now + 3, self.num_deaths + 1
                updates = self.dispatcher.note_death(index, own)
            else:
                updates = self.dispatcher.take_updates(index, own)
            for update in updates:
                assert update.request_id not in self.ends
                self.outputs[update.request_id] += [sample.token_id for sample in update.samples]
                if update.finish_reason:
                    self.ends[update.request_id] = update.finish_reason

    def failures(self, request_ids):
        """Once all have ended. The others must be whole."""
        while not self.ends.keys() >= set(request_ids):
            self.tick()
            assert self.now < 5000
        failed = {one for one in request_ids if self.ends[one] == "error"}
        assert all(self.outputs[one] == list(range(LENGTH)) for one in set(request_ids) - failed)
        assert not any(self.dispatcher.router.loads)
        return failed


@pytest.mark.parametrize("seed", range(30))
def test_kills_pauses_and_aborts_in_any_order_lose_and_repeat_nothing(seed):
    rng = random.Random(seed)
    fleet = Fleet(rng.randint(2, 4), lambda _: rng.random() < 0.04 and Death("Killed."), window=rng.randint(1, 6))
    wanted = set()
    for first in range(0, 200, 5):
        fleet.add(new := range(first, first + rng.randint(1, 5)))
        wanted.update(new)
        fleet.dispatcher.set_paused(rng.choices(sorted(wanted), k=3), rng.random() < 0.5)
        if rng.random() < 0.3:
            fleet.dispatcher.abort([left := rng.choice(sorted(wanted))])
            wanted.remove(left)
        fleet.tick()
    fleet.dispatcher.set_paused(wanted, False)
    assert not fleet.failures(wanted)
    assert fleet.num_deaths


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("at", [0, 9])
@pytest.mark.parametrize(("is_crash", "is_marked"), [(True, True), (True, False), (False, True)])
def test_a_request_fails_at_its_second_replica_and_its_batch_mates_go_on(count, at, is_crash, is_marked):
    fleet = Fleet(count, lambda running: running.get(7) == at and Death("", is_crash, {7: at} if is_marked else {}))
    fleet.add(range(12))
    assert (fleet.failures(range(12)), fleet.num_deaths) == ({7}, 2)


@pytest.mark.parametrize("count", [2, 3], ids=["on two replicas at once", "on one"])
def test_two_such_requests_both_fail_and_no_other(count):
    fleet = Fleet(count, lambda running: 5 in (running.get(4), running.get(7)) and Death("", is_crash=True))
    fleet.add(range(12))
    assert fleet.failures(range(12)) == {4, 7}


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_grammar_that_is_compiled_meanwhile_is_not_blamed(is_marked):
    def fate(running):
        marks = {1: 0} if is_marked else {}
        return 1 in running and Death("", True, marks | ({4: BEING_PREPARED} if 4 in running else {}))

    fleet = Fleet(3, fate)
    fleet.tick()
    fleet.add(range(6))
    assert (fleet.failures(range(6)), fleet.num_deaths) == ({1}, 2)


def test_a_grammar_that_ends_two_replicas_fails_alone():
    fleet = Fleet(2, lambda running: 3 in running and Death("", True, {3: BEING_PREPARED}))
    fleet.add(range(6))
    assert (fleet.failures(range(6)), fleet.num_deaths) == ({3}, 2)


def test_the_completions_of_one_prompt_end_two_replicas_between_them():
    def fate(running):
        return next((Death("", True, {one: 3}) for one in range(6, 12) if running.get(one) == 3), None)

    fleet = Fleet(2, fate)
    fleet.add(range(18), n=6)
    assert (fleet.failures(range(18)), fleet.num_deaths) == (set(range(6, 12)), 2)


def test_one_whose_deaths_look_like_kills_is_stopped_in_the_end():
    fleet = Fleet(2, lambda running: 7 in running and Death("Killed."))
    fleet.add(range(12))
    assert (fleet.failures(range(12)), fleet.num_deaths) == ({7}, 5)


def test_a_crash_that_needs_a_crowd_is_nobodys_fault():
    fleet = Fleet(2, lambda running: len(running) > 1 and fleet.num_deaths < 4 and Death("", is_crash=True))
    fleet.add(range(6))
    assert (fleet.failures(range(6)), fleet.num_deaths) == (set(), 4)


def test_a_slow_processor_is_not_blamed_for_kills():
    fleet = Fleet(2, lambda running: running.get(0) == 5 * fleet.num_deaths and Death("", marks={0: running[0]}))
    fleet.add([0])
    assert not fleet.failures([0])
    assert fleet.num_deaths == LENGTH // 5


def test_restarts_back_off_until_a_replica_has_lasted():
    delays = [0]
    for seconds_served in (99, 0, 1, 0, 0, 0, 0, 0, 10):
        delays.append(next_delay(delays[-1], seconds_served))
    assert delays[1:] == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5]
