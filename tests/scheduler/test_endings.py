"""Endings and kept scores on a back end that checks every block it is given."""

import random
from collections import deque

import pytest
from support.scheduling import FakeBackend, audit, made_up_logprob, make_layout, make_scheduler

from headrace.core.request import Request
from headrace.scheduler.cache import scores
from headrace.scheduler.endings import EndingScorer
from headrace.scheduler.sequence import TokenSequence


def expected_likelihoods(request):
    prompt = request.prompt_token_ids
    return [
        sum(made_up_logprob([*prompt, *ending[:index]], token) for index, token in enumerate(ending))
        for ending in request.endings
    ]


def run(scheduler, backend, scorer=None):
    """The updates, and each step's number of rows."""
    updates, rows = [], []
    while scheduler.sequences:
        batch = scheduler.schedule()
        rows.append(sum(len(chunk.token_ids) for chunk in batch.chunks))
        news = scheduler.update(backend.step(batch))
        updates += scorer.join(news) if scorer else news
    return updates, rows


def add_scored(scheduler, prompts):
    for index, prompt in enumerate(prompts):
        scheduler.add(
            TokenSequence(Request(id=index, prompt_token_ids=prompt, max_tokens=0, num_prompt_logprobs=0), 999)
        )


@pytest.mark.parametrize("seed", range(90))
def test_random_endings(seed):
    rng, depth = random.Random(seed), 1 + seed % 3
    windows = rng.choice([(0,), (0,), (2,), (0, 17)])
    layout = make_layout(rng.choice([6, 9, 40]), rng.choice([1, 5, 50, 500]), rng.choice([0, 0, 1, 4, 30]), windows)
    scheduler = make_scheduler(layout, max_num_seqs=rng.choice([1, 3, 50]), caching=seed % 4 > 0, depth=depth)
    scorer, backend, results = EndingScorer(scheduler, scheduler.add), FakeBackend(layout), deque()
    stem = rng.choices(range(50), k=70)
    requests = [
        Request(
            id=index,
            prompt_token_ids=stem[: rng.randint(1, 70)],
            max_tokens=0,
            endings=tuple(tuple(rng.choices(range(4), k=rng.choice([1, 2, 3, 19]))) for _ in range(rng.choice([1, 5]))),
        )
        for index in range(8)
    ]
    for request in requests:
        scorer.add(request, caller=request.id % 2)
    found, cancelled = {}, set()
    while scheduler.sequences:
        if rng.random() < 0.004 and (victim := rng.randrange(8)) not in found:
            cancelled.add(victim)
            scorer.remove(victim)
        batch = scheduler.schedule()
        if rng.random() < 0.003:
            scheduler.restart()
            results.clear()
            continue
        results.extend([backend.step(batch)] if batch.chunks else [])
        if results and not (batch.chunks and len(results) < depth):
            for update in scorer.join(scheduler.update(results.popleft())):
                assert update.request_id not in found
                found[update.request_id] = update.likelihoods
            audit(scheduler, layout)
    assert found == {one.id: expected_likelihoods(one) for one in requests if one.id not in cancelled}
    assert (scheduler.cache.num_tokens_in_use, scorer._trees) == (0, {})


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("num_states", [0, 60])
def test_the_prompt_is_computed_once_and_the_endings_share_steps(caching, num_states):
    layout = make_layout(budget=500, num_states=num_states)
    scheduler = make_scheduler(layout, max_num_seqs=99, caching=caching)
    scorer = EndingScorer(scheduler, scheduler.add)
    endings = ((1,), (1, 2), (1, 2, 3), *((token, 0) for token in range(4, 44)))
    scorer.add(request := Request(id=0, prompt_token_ids=[9] * 27, max_tokens=0, endings=endings), 0)
    (update,), rows = run(scheduler, FakeBackend(layout), scorer)
    assert update.likelihoods == expected_likelihoods(request)
    assert rows == [*([16, 11] if num_states else [27]), 32, 10]
    assert (scheduler.num_prompt_tokens, scheduler.num_cached_tokens) == (27, 0)


def test_scored_endings_that_arrive_together_share_their_context_and_hold_up_nobody():
    layout = make_layout(budget=500)
    scheduler = make_scheduler(layout, max_num_seqs=99)
    prompts = [[context] * 70 + [ending] for context in range(3) for ending in (7, 8, 9)]
    add_scored(scheduler, prompts)
    updates, rows = run(scheduler, FakeBackend(layout))
    assert rows == [3 * 71, 6 * 7]
    for update in updates:
        wanted = list(enumerate(prompts[update.request_id]))[1:]
        assert [(score.logprob, score.token_id) for score in update.prompt_scores] == wanted


def test_kept_scores_stay_within_their_bound_and_a_prefix_goes_from_its_end(monkeypatch):
    monkeypatch.setattr(scores, "MAX_BYTES", 4000)
    layout = make_layout(budget=500)
    scheduler, backend = make_scheduler(layout), FakeBackend(layout)
    add_scored(scheduler, [[1] * 300])
    run(scheduler, backend)
    assert 3000 < scheduler.cache.scores.num_bytes <= 4000
    add_scored(scheduler, [[1] * 300])
    (update,), _ = run(scheduler, backend)
    assert 0 < update.num_cached_tokens < 150
    assert [score.logprob for score in update.prompt_scores] == list(range(1, 300))
