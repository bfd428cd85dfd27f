"""The swap space's policy. test_scheduler.py's random workloads use it too."""

from collections import deque

import pytest
from support.scheduling import FakeBackend, audit, make_layout, make_scheduler, next_token

from headrace.core.request import Request
from headrace.scheduler.sequence import TokenSequence

PROMPT_TOKENS, MAX_TOKENS = 10, 60


class Run:
    """Three streams, of which the cache holds only one to its end."""

    def __init__(self, swap_bytes=1000, *, depth=1, caching=False, **layout):
        self.backend = FakeBackend(make_layout(6, 48, **layout))
        self.scheduler = make_scheduler(self.backend.layout, caching=caching, depth=depth)
        self.scheduler.cache.add_swap(swap_bytes, self.backend)
        self.swap, self.num_rows, self._results, self.sequences = self.scheduler.cache.swap, 0, deque(), []
        for index in range(3):
            self.add(Request(id=index, prompt_token_ids=[index] * PROMPT_TOKENS, max_tokens=MAX_TOKENS))

    def add(self, request):
        self.sequences.append(TokenSequence(request, self.scheduler.max_length))
        self.scheduler.add(self.sequences[-1])

    def until(self, is_done=lambda: False):
        scheduler = self.scheduler
        while scheduler.sequences and not is_done():
            while len(self._results) < scheduler.max_steps_in_flight and (batch := scheduler.schedule()).chunks:
                self.num_rows += sum(len(chunk.token_ids) for chunk in batch.chunks)
                self._results.append(self.backend.step(batch))
            scheduler.update(self._results.popleft())
            audit(scheduler, self.backend.layout)
        for one in self.sequences:
            tokens = one.token_ids
            assert all(tokens[at] == next_token(tokens[:at]) for at in range(one.num_prompt_tokens, len(tokens)))

    @property
    def num_recomputed(self):
        return self.num_rows - sum(len(one.token_ids) - 1 for one in self.sequences)


@pytest.mark.parametrize("depth", [1, 2, 3], ids=["plain", "overlapped", "pipelined"])
@pytest.mark.parametrize("layout", [{}, {"windows": (0, 33)}, {"num_states": 3}], ids=str)
@pytest.mark.parametrize("caching", [False, True])
def test_no_token_is_computed_twice(depth, layout, caching):
    run = Run(depth=depth, caching=caching, **layout)
    run.until()
    assert run.swap.num_swaps == run.scheduler.num_preemptions > 0
    assert run.num_recomputed == run.swap.num_bytes == 0


def test_a_sequence_that_finds_no_room_is_computed_again():
    run = Run(swap_bytes=2 * 8)
    run.until()
    assert 0 < run.swap.num_swaps < run.scheduler.num_preemptions
    assert run.num_recomputed > 0


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("event", ["abort", "pause", "forget_prefixes"])
def test_a_copy_goes_with_its_request_or_with_the_prefixes(event, depth):
    run = Run(depth=depth, num_states=3)
    run.until(lambda: run.swap.num_bytes)
    if event == "forget_prefixes":
        run.scheduler.forget_prefixes()
    else:
        (run.scheduler.remove if event == "abort" else run.scheduler.pause)(2)
        run.scheduler.resume(2)
    assert run.swap.num_bytes == 0
    run.until()
    assert event == "abort" or run.num_recomputed >= 32


def test_a_state_is_not_written_over_a_snapshot_that_the_same_step_copies():
    """The urgent request goes on from the only snapshot, whose slot is the only one left for the swapped one."""
    run = Run(caching=True, num_states=2)
    for index in range(3):
        run.scheduler.remove(index)
    run.add(Request(id=3, prompt_token_ids=[3] * 17, max_tokens=20, priority=1))
    run.until(lambda: len(run.sequences[3].token_ids) > 18)
    run.scheduler._preempt(run.sequences[3])
    run.add(Request(id=4, prompt_token_ids=[3] * 16 + [4], max_tokens=3))
    run.until()
    assert (run.sequences[4].num_cached_tokens, run.swap.num_swaps) == (16, 1)


def test_scores_that_a_step_in_flight_will_bring_are_not_also_taken_from_the_cache():
    earlier, run = Run(caching=True), Run(depth=2, caching=True)
    request = Request(id=3, prompt_token_ids=list(range(40)), max_tokens=1, num_prompt_logprobs=0)
    earlier.add(request)
    earlier.until()
    scheduler = run.scheduler
    for index in range(3):
        scheduler.remove(index)
    run.add(request)
    results = run.backend.step(scheduler.schedule())
    scheduler._preempt(run.sequences[3])
    scheduler.cache.scores._entries = earlier.scheduler.cache.scores._entries  # as if a request had overtaken it
    assert not scheduler.schedule().chunks
    [update] = scheduler.update(results)
    assert [score.token_id for score in update.prompt_scores] == list(range(1, 40))
