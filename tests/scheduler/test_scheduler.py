"""The scheduler under random workloads, with a back end that really reads the blocks it is given."""

import math
import random
from collections import deque
from dataclasses import replace

import pytest
from support.scheduling import FakeBackend, audit, blocks_held, make_cost, make_layout, make_scheduler, next_token

from headrace.core.request import Request
from headrace.scheduler.policy import StepLimits, share_among_streams
from headrace.scheduler.sequence import TokenSequence
from headrace.scheduler.speculation import Speculator


class FakeDrafter:
    """Right four times in five."""

    def __init__(self, rng):
        self.rng = rng

    def chances(self, sequence):
        return [0.9] * self.rng.randrange(20)

    def cost(self, sequence):
        return 0

    def draft(self, sequences, lengths):
        drafts = [[] for _ in sequences]
        for sequence, length, tokens in zip(sequences, lengths, drafts, strict=True):
            while len(tokens) < length:
                tokens.append(next_token(sequence.token_ids + tokens) ^ (self.rng.random() < 0.2))
        return drafts

    def learn(self, sequence, drafts, num_accepted):
        assert sequence.token_ids[-1 - num_accepted : -1] == drafts[:num_accepted]

    def remember(self, sequence):
        assert not sequence.block_tables


def add(scheduler, request, caller=0):
    sequence = TokenSequence(request, scheduler.max_length)
    sequence.caller = caller
    scheduler.add(sequence)


def run(scheduler, backend, *prompts, **settings):
    """Runs requests for one token each. Returns the rows of each step."""
    for index, prompt in enumerate(prompts):
        add(scheduler, Request(id=index, prompt_token_ids=prompt, max_tokens=1, **settings))
    rows = []
    while scheduler.sequences:
        batch = scheduler.schedule()
        rows.append(sum(len(chunk.token_ids) for chunk in batch.chunks))
        for update in scheduler.update(backend.step(batch)):
            assert update.samples[0].token_id == next_token(prompts[update.request_id])
        audit(scheduler, backend.layout)
    return rows


def expected_output(request, max_length):
    tokens = list(request.prompt_token_ids)
    for _ in range(min(request.max_tokens, max_length - len(tokens))):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.end_ids:
            break
    return tokens[len(request.prompt_token_ids) :]


@pytest.mark.parametrize("depth", [1, 2, 3], ids=["plain", "overlapped", "pipelined"])
@pytest.mark.parametrize("seed", [*range(120), *range(200, 224)])
def test_random_workloads(seed, depth):
    """The seeds from 200 on have a swap space, and so little cache that they use it."""
    swaps = seed >= 200
    rng = random.Random(seed)
    budget, max_num_seqs = rng.choice([1, 5, 16, 50, 500]), rng.choice([3, 20] if swaps else [1, 3, 20])
    num_states = rng.choice([0, 4, 30] if swaps else [0, 0, 1, 4, 30])
    speculator = (
        Speculator(FakeDrafter(rng), make_cost()) if seed % 200 >= (12 if swaps else 120) and depth != 2 else None
    )
    windows = rng.choice([(0,), (0,), (2,), (40,), (0, 17), (0, 33), (16, 50)])
    layout = make_layout(rng.choice([6, 9] if swaps else [6, 9, 40]), budget, num_states, windows)
    if seed % 5 == 0:  # the cache is split along the sequence
        layout = replace(layout, num_holders=dict.fromkeys(layout.block_bytes, 3))
    scheduler = make_scheduler(
        layout,
        max_num_seqs=max_num_seqs,
        caching=seed % 4 > 0,
        speculator=speculator,
        depth=depth,
        max_lead=seed % 3 or None,
        cost=make_cost(row_seconds=0.001),
        max_seconds=0.05 if seed % 7 < 3 else math.inf,
    )
    results = deque()
    backend = FakeBackend(layout)
    if swaps:
        scheduler.cache.add_swap(rng.choice([50, 10_000]), backend)
    stems = [rng.choices(range(50), k=96) for _ in range(3)]
    requests = [
        Request(
            id=index,
            prompt_token_ids=rng.choice(stems)[: rng.randint(1, 96)],
            max_tokens=rng.choice([0, 1, 20, 200]),
            end_ids=frozenset({7}),
            num_prompt_logprobs=rng.choice([None, None, 0]),
            priority=rng.randrange(3) if seed % 11 < 3 else 0,
            is_beam=seed % 3 == 0 and rng.random() < 0.7,
        )
        for index in range(20)
    ]
    arriving, outputs, scores, finished, cancelled = list(requests), {}, {}, set(), set()
    while arriving or scheduler.sequences:
        if arriving and rng.random() < 0.3:
            add(scheduler, arriving.pop(0), caller=rng.choice([0, 0, 0, 1, 2]) if seed % 2 else 0)
        if scheduler.sequences and seed % 5 == 0 and rng.random() < 0.05:
            scheduler.pause(rng.choice(list(scheduler.sequences)))
        if scheduler.queues.paused and rng.random() < 0.1:
            scheduler.resume(rng.choice(list(scheduler.queues.paused)))
        if scheduler.sequences and rng.random() < 0.005:
            cancelled.add(victim := rng.choice(list(scheduler.sequences)))
            scheduler.remove(victim)
        batch = scheduler.schedule()
        if rng.random() < 0.003:
            scheduler.restart()
            results.clear()
            continue
        assert batch.chunks or results or len(scheduler.sequences) == len(scheduler.queues.paused)
        assert sum(len(chunk.token_ids) for chunk in batch.chunks) <= budget
        assert len(batch.chunks) <= max_num_seqs
        results.extend([backend.step(batch)] if batch.chunks else [])
        if not results or (batch.chunks and len(results) < depth):
            continue
        for update in scheduler.update(results.popleft()):
            assert update.request_id not in finished
            outputs.setdefault(update.request_id, []).extend(sample.token_id for sample in update.samples)
            if update.prompt_scores is not None:
                scores[update.request_id] = [(score.logprob, score.token_id) for score in update.prompt_scores]
            if update.finish_reason:
                finished.add(update.request_id)
        audit(scheduler, layout)
    assert scheduler.cache.num_tokens_in_use == 0
    assert finished == set(range(20)) - cancelled
    for request in (requests[index] for index in finished):
        assert outputs[request.id] == expected_output(request, scheduler.max_length)
        wanted = None if request.num_prompt_logprobs is None else list(enumerate(request.prompt_token_ids))[1:]
        assert scores.get(request.id) == wanted


def test_a_long_prompt_does_not_stall_a_stream():
    scheduler, backend = make_scheduler(), FakeBackend()
    add(scheduler, Request(id=0, prompt_token_ids=[1], max_tokens=99))
    add(scheduler, Request(id=1, prompt_token_ids=[2] * 400, max_tokens=1))
    for _ in range(12):
        assert [update.request_id for update in scheduler.update(backend.step(scheduler.schedule()))] == [0]


@pytest.mark.parametrize("short_of", ["seats", "rows", "blocks", "nothing"])
def test_a_caller_with_thousands_of_sequences_does_not_shut_out_another(short_of):
    layout = make_layout(num_blocks=6 if short_of == "blocks" else 4000, budget=12 if short_of == "rows" else 500)
    scheduler = make_scheduler(layout, max_num_seqs=8 if short_of == "seats" else 999, max_lead=16)
    backend = FakeBackend(layout)
    for index in range(2000):
        add(scheduler, Request(id=index, prompt_token_ids=[1, 1][: 1 + (short_of == "nothing")], max_tokens=14))
    scheduler.update(backend.step(scheduler.schedule()))
    add(scheduler, Request(id=-1, prompt_token_ids=[2], max_tokens=5), caller=1)
    sizes = []
    while -1 in scheduler.sequences:
        batch = scheduler.schedule()
        sizes.append(len(batch.chunks))
        scheduler.update(backend.step(batch))
        audit(scheduler, layout)
    assert len(sizes) == (5 if short_of == "nothing" else 6)
    assert max(sizes[1:]) <= 18


@pytest.mark.parametrize(("max_num_seqs", "num_steps"), [(8, 7), (1, 52)])
def test_a_caller_waits_out_a_queue_once_unless_that_would_shut_it(max_num_seqs, num_steps):
    """Its ten sequences come before 400 callers of one. With one place, the callers take turns strictly."""
    scheduler, backend = make_scheduler(max_num_seqs=max_num_seqs), FakeBackend()
    for index in range(410):
        length = 1 if index < 10 else 9 if max_num_seqs > 1 else 1
        add(scheduler, Request(id=index, prompt_token_ids=[1], max_tokens=length), caller=max(9, index))
    for _ in range(num_steps):
        scheduler.update(backend.step(scheduler.schedule()))
    assert sum(index not in scheduler.sequences for index in range(10)) == (7 if max_num_seqs > 1 else 1)


def test_waiting_for_a_snapshot_displaces_nobody():
    layout = make_layout(budget=500, num_states=30)
    scheduler, backend = make_scheduler(layout), FakeBackend(layout)
    for index in range(6):
        prompt, caller = ([index], 0) if index < 4 else ([9] * 70, 1)
        add(scheduler, Request(id=index, prompt_token_ids=prompt, max_tokens=5), caller)
        if index == 3:
            scheduler.update(backend.step(scheduler.schedule()))
    while scheduler.sequences:
        scheduler.update(backend.step(scheduler.schedule()))
    assert (scheduler.num_preemptions, scheduler.num_cached_tokens) == (0, 64)


def test_a_pipeline_shares_streams_and_a_long_prompt_between_its_steps():
    scheduler = make_scheduler(depth=3)
    for index in range(6):
        add(scheduler, Request(id=index, prompt_token_ids=[index], max_tokens=9))
    assert [len(scheduler.schedule().chunks) for _ in range(4)] == [2, 2, 2, 0]
    scheduler = make_scheduler(depth=3)
    add(scheduler, Request(id=0, prompt_token_ids=[1] * 99, max_tokens=1))
    assert [scheduler.schedule().chunks[0].start for _ in range(2)] == [0, 32]


def test_requests_of_one_step_share_their_prefix():
    scheduler = make_scheduler(make_layout(budget=500))
    for index in range(3):
        add(scheduler, Request(id=index, prompt_token_ids=[3] * 70, max_tokens=1))
    assert [len(chunk.token_ids) for chunk in scheduler.schedule().chunks] == [70, 6, 6]


def test_a_cancelled_prefill_keeps_what_it_finished():
    scheduler, backend = make_scheduler(), FakeBackend()
    add(scheduler, Request(id=0, prompt_token_ids=[3] * 100, max_tokens=1))
    scheduler.update(backend.step(scheduler.schedule()))
    scheduler.remove(0)
    add(scheduler, Request(id=1, prompt_token_ids=[3] * 100, max_tokens=1))
    assert scheduler.schedule().chunks[0].start == 32


def test_rows_go_to_the_oldest_first():
    limits = StepLimits(max_rows=10, max_num_seqs=4)
    assert share_among_streams(limits, 4, [1, 0, 30, 1]) == [1, 0, 9, 0]
    assert share_among_streams(limits, 2, [1, 0, 1, 1]) == [1, 0, 1, 0]


def test_at_ten_times_its_window_a_group_holds_the_window_and_one_step():
    layout = make_layout(num_blocks=60, budget=32, windows=(0, 64))
    scheduler, backend = make_scheduler(layout), FakeBackend(layout)
    add(scheduler, Request(id=0, prompt_token_ids=[1, 2, 3] * 200, max_tokens=100))
    sequence, held = scheduler.sequences[0], []
    while scheduler.sequences:
        batch = scheduler.schedule()
        held.append(blocks_held(sequence))
        scheduler.update(backend.step(batch))
    assert max(window for _, window in held) == (64 + 32) // 16
    assert max(window for _, window in held[19:]) == 64 // 16 + 1
    assert held[-1][0] == 44


def test_a_hit_needs_only_the_window_before_it():
    layout = make_layout(num_blocks=5, budget=16, windows=(32,))
    scheduler, backend, prompt = make_scheduler(layout), FakeBackend(layout), [4, 5, 6] * 110
    assert sum(run(scheduler, backend, prompt)) == 330
    assert run(scheduler, backend, prompt) == [10]
    assert sum(run(scheduler, backend, prompt[:100])) == 100  # whose window has been evicted


def test_one_group_takes_the_bytes_that_another_can_spare():
    layout = make_layout(num_blocks=12, budget=16, windows=(0, 16))
    scheduler, backend = make_scheduler(layout), FakeBackend(layout)
    committed = []
    for prompts in ([[1] * 399], [[index] * 31 for index in range(2, 20)]):
        run(scheduler, backend, *prompts)
        committed.append([len(cache) for cache in backend.caches])
    assert committed[0] == [25, 3]
    assert committed[1][0] <= 13
    assert committed[1][1] >= 11


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(("windows", "num_states"), [((0,), 0), ((0, 20), 0), ((0,), 9)])
def test_a_beam_computes_only_its_last_token(caching, windows, num_states):
    layout = make_layout(num_states=num_states, windows=windows)
    scheduler, backend, rng = make_scheduler(layout, caching=caching), FakeBackend(layout), random.Random(0)
    beams = [[7] * 21]
    run(scheduler, backend, *beams, is_beam=True)
    for _ in range(40):
        beams = [[*rng.choice(beams), token] for token in range(3)]
        assert run(scheduler, backend, *beams, is_beam=True) == [3]
