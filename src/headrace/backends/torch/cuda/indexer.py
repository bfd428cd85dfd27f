"""The choice of pools for indexed attention. A kernel scores the pools that each row can see, and torch sorts them."""

import torch
import triton
import triton.language as tl

from headrace.backends.torch.attention import SPAN_VALUES
from headrace.backends.torch.step import Step
from headrace.core.batch import BLOCK_TOKENS

_TILE_VALUES = 4096  # of the keys that a program holds
_MAX_ROWS = 1 << 15  # of a launch, since a grid's second axis ends at 65,535


@triton.jit(do_not_specialize=["table_stride", "first_row", "num_pools"])
def _score_pools(
    q: tl.tensor, q_stride: tl.tensor, keys: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    tables: tl.tensor, table_stride: tl.tensor, first_row: tl.tensor, scores: tl.tensor, num_pools: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, POOL: tl.constexpr, PAGE: tl.constexpr,
    POOLS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """A pool has POOL tokens, and a block PAGE pools. It leaves the scores of the pools that a row cannot see."""
    index, first_pool = tl.program_id(1).to(tl.int64), tl.program_id(0) * POOLS
    row = first_row + index
    num_whole = (tl.load(positions + row) + 1) // POOL
    if first_pool >= num_whole:
        return
    pools, dims = first_pool + tl.arange(0, POOLS), tl.arange(0, DIMS)[None, :]
    is_whole = pools < num_whole
    blocks = tl.load(tables + tl.load(sequences + row) * table_stride + pools // PAGE, is_whole, 0)
    own = tl.load(
        keys + (blocks * PAGE + pools % PAGE)[:, None] * WIDTH + dims, is_whole[:, None] & (dims < WIDTH), 0.0
    )
    total = tl.zeros([POOLS], tl.float32)
    for head in range(HEADS):
        query = tl.load(q + row * q_stride + head * WIDTH + dims, dims < WIDTH, 0.0).to(tl.float32)
        total += tl.maximum(tl.sum(own * query, 1), 0.0)
    tl.store(scores + index * num_pools + pools, total, is_whole)


def choose(q: torch.Tensor, keys: torch.Tensor, num_chosen: int, step: Step) -> torch.Tensor:
    _, pools_per_block, width = keys.shape
    num_pools, dims = max(num_chosen, step.shape.num_blocks * pools_per_block), triton.next_power_of_2(width)
    tile, count, pieces = max(1, _TILE_VALUES // dims), min(_MAX_ROWS, max(1, SPAN_VALUES // num_pools)), []
    for first in range(0, len(q), count):
        scores = keys.new_full((min(count, len(q) - first), num_pools), -torch.inf)
        _score_pools[triton.cdiv(num_pools, tile), len(scores)](
            q, q.stride(0), keys, step.positions, step.sequences, step.block_tables, step.block_tables.stride(0),
            first, scores, num_pools, HEADS=q.shape[1] // width, WIDTH=width,
            POOL=BLOCK_TOKENS // pools_per_block, PAGE=pools_per_block, POOLS=tile, DIMS=dims,
        )  # fmt: skip
        best_scores, best = (one[:, :num_chosen] for one in scores.sort(dim=1, descending=True, stable=True))
        pieces.append(best.masked_fill(best_scores == -torch.inf, num_pools))
    ascending = torch.cat(pieces).sort(1).values
    return ascending.masked_fill(ascending == num_pools, -1)
