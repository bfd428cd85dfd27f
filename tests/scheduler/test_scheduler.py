"""The scheduler under random workloads, with a back end that really reads the blocks it is given."""

import random
import zlib
from collections import Counter, deque

import pytest

from headrace.core.batch import BLOCK_TOKENS, Sample
from headrace.core.request import Request
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import SequenceState
from headrace.scheduler.speculation import Speculator, StepCost


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 50


class FakeBackend:
    """A slot holds a checksum of its token and all before it, so a block in the wrong place is noticed."""

    def __init__(self, recurrent=False):
        self.recurrent = recurrent
        self.slots, self.states = {}, {}

    def step(self, batch):
        contexts = []
        for chunk in (chunk for chunk in batch.chunks if chunk.token_source >= 0):
            chunk.token_ids = [self.samples[chunk.token_source].token_id]
        for chunk in (chunk for chunk in batch.chunks if chunk.start == 0 or chunk.state_source >= 0):
            self.states[chunk.state_slot] = self.states[chunk.state_source] if chunk.start else []
        for chunk in batch.chunks:
            slots = [(block, offset) for block in chunk.block_ids for offset in range(BLOCK_TOKENS)]
            tokens = []
            for slot in slots[: chunk.start]:
                tokens.append(self.slots[slot][0])
                assert self.slots[slot][1] == zlib.crc32(bytes(tokens))
            for token in chunk.token_ids:
                tokens = [*tokens, token]
                self.slots[slots[len(tokens) - 1]] = (token, zlib.crc32(bytes(tokens)))
                contexts.append(tokens)
            assert not self.recurrent or self.states[chunk.state_slot] == tokens[: chunk.start]
            self.states[chunk.state_slot] = self.states[chunk.state_snapshot] = tokens[: len(tokens) - chunk.num_drafts]
        self.samples = [
            Sample(next_token(contexts[r.row]) if r.sampling else r.target_id, len(contexts[r.row]), 1, [])
            for r in batch.readouts
        ]
        return list(self.samples)


class FakeDrafter:
    """Right four times in five."""

    cost = 0

    def __init__(self, rng):
        self.rng = rng

    def chances(self, sequence):
        return [0.9] * self.rng.randrange(20)

    def draft(self, sequences, lengths):
        drafts = [[] for _ in sequences]
        for sequence, length, tokens in zip(sequences, lengths, drafts, strict=True):
            while len(tokens) < length:
                tokens.append(next_token(sequence.token_ids + tokens) ^ (self.rng.random() < 0.2))
        return drafts

    def learn(self, sequence, drafts, num_accepted):
        assert sequence.token_ids[-1 - num_accepted : -1] == drafts[:num_accepted]


def make_scheduler(num_blocks=64, max_num_seqs=8, budget=32, caching=True, num_states=0, speculator=None, depth=1):
    return Scheduler(
        num_blocks=num_blocks,
        max_model_len=1000,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=budget,
        prefix_caching=caching,
        num_states=num_states,
        speculator=speculator,
        **{"overlaps": True} if depth == 2 else {"max_steps_in_flight": depth},
    )


def audit(scheduler):
    pool = scheduler.pool
    held = Counter(block for sequence in scheduler.sequences.values() for block in sequence.block_ids)
    assert held == pool._references
    assert sorted([*held, *pool._idle, *pool._empty]) == list(range(pool._num_touched))
    assert [*scheduler.running, *scheduler.waiting] == list(scheduler.sequences)
    if states := scheduler._states:
        slots = [*states._free, *states._snapshots.values(), *(one.state_slot for one in scheduler.running.values())]
        slots += [
            one.chunk.state_snapshot for step in scheduler._in_flight for one in step if one.chunk.state_snapshot >= 0
        ]
        assert sorted(slots) == list(range(states.num_slots))


def expected_output(request, max_length):
    tokens = list(request.prompt_token_ids)
    for _ in range(min(request.max_tokens, max_length - len(tokens))):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.end_ids:
            break
    return tokens[len(request.prompt_token_ids) :]


@pytest.mark.parametrize("depth", [1, 2, 3], ids=["plain", "overlapped", "pipelined"])
@pytest.mark.parametrize("seed", range(200))
def test_random_workloads(seed, depth):
    rng = random.Random(seed)
    budget, max_num_seqs = rng.choice([1, 5, 16, 50, 500]), rng.choice([1, 3, 20])
    num_states = rng.choice([0, 0, 1, 4, 30])
    speculator = Speculator(FakeDrafter(rng), StepCost(1000, 1)) if seed >= 120 and depth != 2 else None
    scheduler = make_scheduler(
        rng.choice([6, 9, 40]), max_num_seqs, budget, seed % 4 > 0, num_states, speculator, depth
    )
    results = deque()
    backend = FakeBackend(recurrent=num_states > 0)
    stems = [rng.choices(range(50), k=96) for _ in range(3)]
    requests = [
        Request(
            id=index,
            prompt_token_ids=rng.choice(stems)[: rng.randint(1, 96)],
            max_tokens=rng.choice([0, 1, 20, 200]),
            end_ids=frozenset({7}),
            num_prompt_logprobs=rng.choice([None, None, 0]),
        )
        for index in range(20)
    ]
    arriving, outputs, scores, finished, cancelled = list(requests), {}, {}, set(), set()
    while arriving or scheduler.sequences:
        if arriving and rng.random() < 0.3:
            scheduler.add(SequenceState(arriving.pop(0), scheduler.max_length))
        if scheduler.sequences and rng.random() < 0.005:
            cancelled.add(victim := rng.choice(list(scheduler.sequences)))
            scheduler.remove(victim)
        batch = scheduler.schedule()
        if rng.random() < 0.003:
            scheduler.restart()
            results.clear()
            continue
        assert batch.chunks or results or not scheduler.sequences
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
        audit(scheduler)
    assert scheduler.pool.num_used == 0
    assert finished == set(range(20)) - cancelled
    for request in (requests[index] for index in finished):
        assert outputs[request.id] == expected_output(request, scheduler.max_length)
        wanted = None if request.num_prompt_logprobs is None else list(enumerate(request.prompt_token_ids))[1:]
        assert scores.get(request.id) == wanted


def test_a_long_prompt_does_not_stall_a_stream():
    scheduler, backend = make_scheduler(), FakeBackend()
    scheduler.add(SequenceState(Request(id=0, prompt_token_ids=[1], max_tokens=99), scheduler.max_length))
    scheduler.add(SequenceState(Request(id=1, prompt_token_ids=[2] * 400, max_tokens=1), scheduler.max_length))
    for _ in range(12):
        assert [update.request_id for update in scheduler.update(backend.step(scheduler.schedule()))] == [0]


def test_a_pipeline_shares_streams_and_a_long_prompt_between_its_steps():
    scheduler = make_scheduler(depth=3)
    for index in range(6):
        scheduler.add(SequenceState(Request(id=index, prompt_token_ids=[index], max_tokens=9), scheduler.max_length))
    assert [len(scheduler.schedule().chunks) for _ in range(4)] == [2, 2, 2, 0]
    scheduler = make_scheduler(depth=3)
    scheduler.add(SequenceState(Request(id=0, prompt_token_ids=[1] * 99, max_tokens=1), scheduler.max_length))
    assert [scheduler.schedule().chunks[0].start for _ in range(2)] == [0, 32]


def test_requests_of_one_step_share_their_prefix():
    scheduler = make_scheduler(budget=500)
    for index in range(3):
        scheduler.add(SequenceState(Request(id=index, prompt_token_ids=[3] * 70, max_tokens=1), scheduler.max_length))
    assert [len(chunk.token_ids) for chunk in scheduler.schedule().chunks] == [70, 6, 6]


def test_a_cancelled_prefill_keeps_what_it_finished():
    scheduler, backend = make_scheduler(), FakeBackend()
    scheduler.add(SequenceState(Request(id=0, prompt_token_ids=[3] * 100, max_tokens=1), scheduler.max_length))
    scheduler.update(backend.step(scheduler.schedule()))
    scheduler.remove(0)
    scheduler.add(SequenceState(Request(id=1, prompt_token_ids=[3] * 100, max_tokens=1), scheduler.max_length))
    assert scheduler.schedule().chunks[0].start == 32
