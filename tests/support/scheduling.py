"""A scheduler with no model, a back end that really reads the blocks it is given, and an audit of the cache."""

import zlib
from collections import Counter
from copy import copy

import numpy as np

from headrace.core.batch import BLOCK_TOKENS, NO_BLOCK, Sample, count_blocks
from headrace.core.cache_groups import FULL_ATTENTION, RECURRENT, CacheGroup, CacheLayout
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.cache.recurrent import RecurrentCache
from headrace.scheduler.cost import Estimate, StepCost
from headrace.scheduler.policy import StepLimits
from headrace.scheduler.scheduler import Scheduler


def make_layout(num_blocks=64, budget=32, num_states=0, windows=(0,)):
    """A window of 0 is full attention. The groups' blocks differ in size, and each group could take all the bytes."""
    groups = [CacheGroup("window", window) if window else FULL_ATTENTION for window in windows]
    block_bytes = {group: 2 + index for index, group in enumerate(groups)}
    budget_bytes = num_blocks * sum(block_bytes.values())
    fitting = (
        length
        for length in range(400, 0, -BLOCK_TOKENS)
        if sum(group.most_blocks(length, budget) * size for group, size in block_bytes.items()) <= budget_bytes
    )
    sizes = {group: budget_bytes // size for group, size in block_bytes.items()}
    return CacheLayout(
        sizes=sizes | ({RECURRENT: num_states} if num_states else {}),
        block_bytes=block_bytes,
        budget_bytes=budget_bytes,
        max_rows=budget,
        num_tokens=num_blocks * BLOCK_TOKENS,
        max_length=max(num_blocks * BLOCK_TOKENS, next(fitting)),
    )


def make_cost(row_seconds=0.0):
    """Its clock stands still, so it keeps this estimate."""
    estimate = Estimate(layer_seconds=lambda num_rows: 0.01 + num_rows * row_seconds, head_seconds=lambda _: 0.0)
    return StepCost(estimate, clock=lambda: 0.0)


def make_scheduler(
    layout=None, *, max_num_seqs=8, caching=True, speculator=None, depth=1, adapters=None, cost=None, span=0, **limits
):
    """A `depth` of 2 overlaps steps, and a greater one is a pipeline. The layout's last rows are for a `span`."""
    layout = layout or make_layout()
    limits = StepLimits(
        max_rows=layout.max_rows - span, max_num_seqs=max_num_seqs, num_stages=1 if depth == 2 else depth, **limits
    )
    cache = CacheManager(layout, prefix_caching=caching, adapters=adapters)
    return Scheduler(
        cache, limits, cost or make_cost(), max_model_len=10_000, speculator=speculator, overlaps=depth == 2
    )


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 50


def made_up_logprob(tokens, token):
    return -float(zlib.crc32(bytes([*tokens, token])) % 1000)


class FakeBackend:
    """A slot holds its token and all before it, so a block in the wrong place is noticed. So is memory over budget."""

    def __init__(self, layout=None):
        self.layout = layout or make_layout()
        self.caches = [{} for _ in self.layout.block_bytes]  # the committed blocks of each table
        self.states = {}

    def step(self, batch):
        for table, source, target in batch.block_copies:
            self.caches[table][target] = dict(self.caches[table][source])
        for table, block in batch.block_discards:
            self.caches[table].pop(block, None)
        for chunk in (chunk for chunk in batch.chunks if chunk.token_source >= 0):
            chunk.token_ids = [self.samples[chunk.token_source].token_id]
        for chunk in (chunk for chunk in batch.chunks if chunk.start == 0 or chunk.state_source >= 0):
            self.states[chunk.state_slot] = self.states[chunk.state_source] if chunk.start else b""
        # As a real back end does, it stores all of a step's tokens before any of them attends.
        sequences = [self._store(chunk) for chunk in batch.chunks]
        contexts = []
        for chunk, tokens in zip(batch.chunks, sequences, strict=True):
            self._attend(chunk, tokens)
            contexts += [tokens[: end + 1] for end in range(chunk.start, len(tokens))]
            assert not self.layout.num_states or self.states[chunk.state_slot] == tokens[: chunk.start]
            self.states[chunk.state_slot] = self.states[chunk.state_snapshot] = tokens[: len(tokens) - chunk.num_drafts]
        committed = zip(self.caches, self.layout.block_bytes.values(), strict=True)
        assert sum(len(cache) * size for cache, size in committed) <= self.layout.budget_bytes
        self.samples = [
            Sample(
                next_token(contexts[r.row]) if r.sampling else r.target_id,
                len(contexts[r.row]),
                1,
                [],
                [(token, made_up_logprob(contexts[r.row], token), 1) for token in r.logprob_token_ids],
            )
            for r in batch.readouts
        ]
        return list(self.samples)

    def begin_read(self, group, indices):
        """A block or state is one object, which counts as 8 bytes."""
        plane = np.empty((len(indices), 1), object)
        for row, index in zip(plane, indices, strict=True):
            row[0] = copy(self._places(group)[index])
        return lambda: [plane]

    def write_cache(self, group, indices, planes, discards):
        for table, block in discards:
            self.caches[table].pop(block, None)
        self._places(group).update(zip(indices, planes[0][:, 0], strict=True))

    def _places(self, group):
        return self.caches[list(self.layout.block_bytes).index(group)] if group.has_blocks else self.states

    def _store(self, chunk):
        tokens = self._read(0, chunk, chunk.start - 1) if chunk.start else b""
        for position, token in enumerate(chunk.token_ids, chunk.start):
            tokens += bytes([token])
            for cache, table in zip(self.caches, chunk.block_tables, strict=True):
                block = table[position // BLOCK_TOKENS]
                assert block != NO_BLOCK
                cache.setdefault(block, {})[position % BLOCK_TOKENS] = tokens
        return tokens

    def _attend(self, chunk, tokens):
        for table, group in enumerate(self.layout.block_bytes):
            for position in range(max(0, chunk.start + 1 - group.window) if group.window else 0, len(tokens)):
                assert self._read(table, chunk, position) == tokens[: position + 1]

    def _read(self, table, chunk, position):
        return self.caches[table][chunk.block_tables[table][position // BLOCK_TOKENS]][position % BLOCK_TOKENS]


def blocks_held(sequence):
    """By table."""
    return [len(table) - table.count(NO_BLOCK) for table in sequence.block_tables]


def audit(scheduler, layout):
    """Every block and state is in exactly one place, and no sequence holds more than its groups need."""
    queues, budget = scheduler.queues, scheduler.cache.budget
    running, idle = queues.running.values(), [*queues.waiting(), *queues.paused.values()]
    if swap := scheduler.cache.swap:
        assert set(swap._copies) <= set(queues.waiting())
        assert swap.num_bytes == sum(one.num_bytes for one in swap._copies.values()) <= swap._max_bytes
    has_swapped = swap and swap.num_swaps
    if not (has_swapped or any(one.caller or one.epoch or one.priority for one in scheduler.sequences.values())):
        # A request that awaits another's prompt scores is passed over, and an ending's branch goes to the front.
        in_line = [one for one in scheduler.sequences.values() if one.request.id >= 0]
        in_line = [one for one in in_line if one.request.num_prompt_logprobs is None]
        assert [one for one in (*running, *idle) if one in in_line] == in_line
    assert sorted(one.request.id for one in (*running, *idle)) == sorted(scheduler.sequences)
    assert queues.num_waiting + len(queues.paused) == len(idle)
    assert dict(queues.num_running_by_caller) == Counter(one.caller for one in running)
    assert not any(sequence.block_tables for sequence in idle)
    assert scheduler._in_flight or not scheduler.cache.scores._awaited
    assert 0 <= budget.uncommitted_bytes <= budget.free_bytes
    for table, (group, pool) in enumerate(zip(layout.block_bytes, budget.pools, strict=True)):
        held = Counter(block for sequence in running for block in sequence.block_tables[table] if block != NO_BLOCK)
        assert held == pool._references
        assert sorted([*held, *pool._idle, *pool._empty, *pool._discarded]) == list(range(pool._num_touched))
        assert pool._num_touched <= layout.sizes[group]
        for sequence in running:
            assert len(sequence.block_tables[table]) <= count_blocks(sequence.max_length)
            assert blocks_held(sequence)[table] <= group.most_blocks(sequence.max_length, layout.max_rows)
    for states in (cache for cache in scheduler.cache._caches if isinstance(cache, RecurrentCache)):
        slots = [*states._free, *states._awaited, *states._snapshots.values(), *(one.state_slot for one in running)]
        assert sorted(slots) == list(range(layout.num_states))
        assert scheduler._in_flight or not states._awaited
