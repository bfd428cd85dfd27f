"""The choice of pools for indexed attention, in plain torch."""

import torch

from headrace.backends.torch.attention import SPAN_VALUES, by_tiles
from headrace.backends.torch.collectives import Collective
from headrace.backends.torch.step import Step
from headrace.core.batch import BLOCK_TOKENS


def store(k: torch.Tensor, keys: torch.Tensor, step: Step) -> None:
    """`keys` is float32 [block, pool, width]. A row that ends no pool writes to the spare block."""
    pool_length, spare = BLOCK_TOKENS // keys.shape[1], (len(keys) - 2) * keys.shape[1]
    ends_pool = (step.cache_slots + 1) % pool_length == 0
    keys.flatten(0, 1)[torch.where(ends_pool, step.cache_slots // pool_length, spare)] = k.float()


def choose(
    q: torch.Tensor, keys: torch.Tensor, num_chosen: int, step: Step, holders: Collective | None = None
) -> torch.Tensor:
    """int64 [row, num_chosen]: the numbers of each row's best pools in order, and then -1."""
    _, pools_per_block, width = keys.shape
    num_pools = step.shape.num_blocks * pools_per_block

    def choose_in_tiles(inputs: list[torch.Tensor], positions: torch.Tensor, sequences: torch.Tensor) -> torch.Tensor:
        queries = inputs[0].float().unflatten(2, (-1, width))  # [tile, row, head, width]
        num_whole = (positions[..., None] + 1) // (BLOCK_TOKENS // pools_per_block)
        span = max(num_chosen, SPAN_VALUES // (len(queries) * max(width, queries.shape[1] * queries.shape[2])))
        # The sorts are stable, so earlier pools win ties, and these stand-ins beat the pools that a row cannot see.
        best_scores = queries.new_full((*positions.shape, num_chosen), -torch.inf)
        best = positions.new_full(best_scores.shape, num_pools)
        for pools in torch.arange(num_pools, device=q.device).split(span):
            blocks = step.block_tables[sequences[:, None], pools // pools_per_block]
            scores = torch.einsum("nthd,npd->nthp", queries, keys[blocks, pools % pools_per_block]).relu().sum(2)
            if holders:  # each reads the block of zeros in place of the others' blocks
                scores = holders.sum(scores)
            rivals = torch.cat([best_scores, scores.masked_fill(pools >= num_whole, -torch.inf)], 2)
            order = rivals.argsort(dim=2, descending=True, stable=True)[..., :num_chosen]
            best_scores, best = rivals.gather(2, order), torch.cat([best, pools.expand_as(scores)], 2).gather(2, order)
        ascending = best.sort(2).values
        return ascending.masked_fill(ascending == num_pools, -1)

    return by_tiles(choose_in_tiles, [q], step, num_chosen, torch.int64)
