"""Where blocks lie when the cache is split along the sequence."""

import random
from collections import Counter

import pytest

from headrace.core.batch import NO_BLOCK
from headrace.scheduler.cache.block_pool import Budget
from headrace.scheduler.cache.dealt_pool import SPAN_BLOCKS, DealtPool


def extend(pool, table, count):
    for _ in range(count):
        table.append(pool.allocate(len(table), table[-1] if table else NO_BLOCK))
    return table


def holders(table, num_holders):
    spans = (table[first : first + SPAN_BLOCKS] for first in range(0, len(table), SPAN_BLOCKS))
    return [{block % num_holders for block in span} for span in spans]


def test_one_sequence_can_have_every_block_and_its_spans_take_turns():
    pool = DealtPool(Budget(99), 99, 1, 3)
    table = extend(pool, [], 99)
    assert sorted(table) == list(range(99))
    assert holders(table, 3)[:12] == [{0}, {1}, {2}] * 4


@pytest.mark.parametrize("num_pools", [1, 2])
def test_spans_stay_whole_in_a_budget_that_is_full_of_prefixes(num_pools):
    chance, budget, running = random.Random(0), Budget(2000), []
    pools = [DealtPool(budget, 2000, 1, 4) for _ in range(num_pools)]
    widths, spans_by_holder = Counter(), Counter()
    for number in range(400):
        pool = chance.choice(pools)
        running.append((pool, extend(pool, [], chance.randint(1, 90))))
        for pool, table in running:
            extend(pool, table, chance.randint(0, 1))
        assert budget.uncommitted_bytes >= 0
        if len(running) > 12:
            pool, table = running.pop(chance.randrange(12))
            for index, block in enumerate(table[:-1]):
                pool.publish(block, f"{number} {index}".encode())
            pool.release(reversed(table))
            widths.update(map(len, holders(table, 4)))
            spans_by_holder.update(map(min, holders(table, 4)))
    assert widths[1] > 0.99 * widths.total()
    assert max(spans_by_holder.values()) < 1.2 * min(spans_by_holder.values())
