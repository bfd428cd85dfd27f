"""Which replica a request goes to."""

import random

import pytest

from headrace.core.request import Request
from headrace.engine.replicas.ray_nodes import deal_nodes
from headrace.engine.replicas.router import MIN_IMBALANCE, Router


def open_router(count):
    router = Router(count)
    for replica in range(count):
        router.set_open(replica, True)
    return router


def text(seed, length):
    return random.Random(seed).choices(range(50_000), k=length)


def send(router, token_ids, *, stays=False, **fields):
    replica = router.route(Request(id=0, prompt_token_ids=token_ids, max_tokens=1, **fields))
    router.count(replica, stays)
    return replica


@pytest.mark.parametrize("count", [2, 5, 70])
def test_conversations_spread_out_and_each_stays_where_it_began(count):
    router, system = open_router(count), text(-1, 40)
    histories = [system + text(seed, 50 + 37 * seed % 900) for seed in range(2 * count)]
    homes = [send(router, history, stays=True) for history in histories]
    assert len(set(homes)) > count // 2
    for turn in range(1, 4):
        histories = [history + text(turn * len(history), 70) for history in histories]
        assert [send(router, history) for history in reversed(histories)] == homes[::-1]


def test_one_popular_prefix_never_makes_more_than_the_bound_of_imbalance():
    router, document = open_router(4), text(0, 4000)
    for seed in range(400):
        send(router, document + text(seed, 20), stays=True)
        least = min(router.loads)
        assert max(router.loads) <= least + MIN_IMBALANCE + least // 4
    assert max(router.loads) - min(router.loads) <= 1


def test_only_an_open_replica_that_still_has_the_prefix_is_preferred():
    router, prompt = open_router(3), text(0, 500)
    home = send(router, prompt, stays=True)
    assert send(router, prompt) == home
    assert send(router, prompt, cache_salt="another tenant") != home
    router.forget(home)
    other = send(router, prompt)
    assert other != home
    router.set_open(other, False)
    assert send(router, prompt) != other


@pytest.mark.parametrize(
    ("num_nodes", "num_replicas", "max_span", "expected"),
    [(1, 2, 4, [(1, 2)]), (2, 3, 1, [(1, 2), (1, 1)]), (3, 2, 1, [(1, 1)] * 2), (5, 2, 4, [(2, 1)] * 2)],
)
def test_a_replica_spans_nodes_only_if_each_can(num_nodes, num_replicas, max_span, expected):
    assert [tuple(map(len, home)) for home in deal_nodes(num_nodes, num_replicas, max_span)] == expected
