"""Attention over a cache whose blocks are dealt among ranks, in plain torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from headrace.backends.torch.attention import AttentionLayer, attend_tiles, by_tiles
from headrace.backends.torch.collectives import Collective
from headrace.backends.torch.step import Step


def attend(
    inputs: Sequence[torch.Tensor],
    layer: AttentionLayer,
    step: Step,
    holders: Collective,
    head_bounds: Sequence[int],
) -> torch.Tensor:
    """Each holder attends to its own blocks for all the holders' heads, and then merges the results for its own."""
    dim, sinks, ranges = layer.head_dim, layer.sinks, layer.key_ranges(step)
    queries, pools = (inputs[:-1], inputs[-1:]) if layer.pool_length else (inputs, ())
    shared = [*(holders.gather_columns(query, [dim * end for end in head_bounds]) for query in queries), *pools]
    function = partial(attend_tiles, replace(layer, sinks=None), step, has_ranges=ranges is not None)
    width = head_bounds[-1] * (dim + 2)
    own = by_tiles(function, shared if ranges is None else [*shared, ranges], step, width, torch.float32)
    heads = slice(head_bounds[holders.index], head_bounds[holders.index + 1])
    parts = torch.stack([part.unflatten(1, (-1, dim + 2))[:, heads] for part in holders.gather(own)])
    mixed, peaks, totals = parts.split([dim, 1, 1], -1)
    peak = peaks.amax(0) if sinks is None else torch.maximum(peaks.amax(0), sinks[:, None])
    fading = (peaks - peak).exp()
    total = (totals * fading).sum(0) + (0 if sinks is None else (sinks[:, None] - peak).exp())
    # A row that is padding has a total of zero.
    return ((mixed * fading).sum(0) / total.where(total != 0, 1)).flatten(1).to(queries[0].dtype)


def copy_block(planes: Sequence[torch.Tensor], source: int, target: int, holders: Collective) -> None:
    """Every holder must call it."""
    (source_place, sender), (target_place, receiver) = divmod(source, holders.size), divmod(target, holders.size)
    for blocks in planes:
        block = blocks[source_place] if sender == receiver else holders.gather(blocks[source_place])[sender]
        if holders.index == receiver:
            blocks[target_place] = block
