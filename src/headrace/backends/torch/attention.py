"""The paged cache, and attention over it in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from headrace.backends.torch.elementwise import soft_cap
from headrace.backends.torch.step import TILE_ROWS, Step
from headrace.core.batch import BLOCK_TOKENS
from headrace.program import ops

SPAN_VALUES = 1 << 24  # of the keys or scores that are held at once
_STORAGE = {"float32": torch.float32, "float16": torch.float16, "int8": torch.int8, "float8": torch.uint8}


class CachePlane:
    """Keys or values: `data` is [slot, head, dim], and a block is 16 slots. What was never stored is arbitrary."""

    def __init__(
        self, format: ops.CacheFormat, num_blocks: int, num_heads: int, head_dim: int, device: torch.device
    ) -> None:
        self.format = format
        self.data = torch.empty(
            (num_blocks * BLOCK_TOKENS, num_heads, head_dim), dtype=_STORAGE[format.number], device=device
        )
        is_scaled = not self.data.is_floating_point()
        self.scales = self.data.new_empty((*self.data.shape[:2], 1), dtype=torch.float32) if is_scaled else None

    def blocks(self) -> list[torch.Tensor]:
        """Views of all that it stores, as [block, slot, ...]."""
        return [part.unflatten(0, (-1, BLOCK_TOKENS)) for part in (self.data, self.scales) if part is not None]

    def store(self, slots: torch.Tensor, rows: torch.Tensor) -> None:
        heads = rows.unflatten(1, self.data.shape[1:])
        if self.scales is None:
            self.data[slots] = heads.to(self.data.dtype)
            return
        heads, top = heads.float(), 127 if self.format.number == "int8" else 448
        scales = heads.abs().amax(-1, keepdim=True) / top
        scales = torch.where(scales.isfinite(), self.format.scale, scales) if self.format.scale > 0 else scales
        levels = (heads * torch.where(scales > 1e-30, 1 / scales, 0)).clamp(-top, top)
        self.data[slots] = (
            levels.round().to(torch.int8) if top == 127 else levels.to(torch.float8_e4m3fn).view(torch.uint8)
        )
        self.scales[slots] = scales

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        values = self.data[slots]
        values = (values.view(torch.float8_e4m3fn) if self.format.number == "float8" else values).float()
        return values if self.scales is None else values * self.scales[slots]


@dataclass(frozen=True)
class AttentionLayer:
    keys: CachePlane
    values: CachePlane
    head_dim: int
    scale: float
    causal: bool
    window: int  # the latest keys that a row sees, or 0 for all
    chunk_length: int  # of dual chunk attention, or 0
    # A plug-in gets a layer that has a cap, sinks, pools or key ranges only if its `attention_features` names them.
    cap: float = 0.0  # which turns each scaled score into cap * tanh(score / cap), or 0
    sinks: torch.Tensor | None = None  # float32 [query head]: one more score in the softmax, which has no value
    pool_length: int = 0  # of indexed attention
    # These three make key ranges.
    longest_span: int = 0
    first_key: int = 0
    num_keys: int = 0
    is_dealt: bool = False  # whether other ranks hold some of its blocks. No plug-in gets such a layer

    def key_ranges(self, step: Step) -> torch.Tensor | None:
        """[row, (first position, end)] of the keys that each row sees, or None if `causal` and `window` say it all."""
        spans = step.spans if self.longest_span else None
        if spans is None and not (self.first_key or self.num_keys):
            return None
        ends = step.positions + 1 if self.causal else step.ends[step.sequences]
        ends = torch.full_like(ends, self.num_keys) if self.num_keys else ends
        firsts = (
            (step.positions + 1 - self.window).clamp(min=0) if self.window else torch.full_like(ends, self.first_key)
        )
        if spans is not None:
            is_inside = spans[:, 1] > 0
            firsts = firsts if self.causal else torch.where(is_inside, spans[:, 0], firsts)
            ends = torch.where(is_inside, spans[:, 1], ends)
        return torch.stack([firsts, ends], 1)


def store(k: torch.Tensor, v: torch.Tensor, layer: AttentionLayer, step: Step) -> None:
    layer.keys.store(step.cache_slots, k)
    layer.values.store(step.cache_slots, v)


def by_tiles(
    function: Callable[[list[torch.Tensor], torch.Tensor, torch.Tensor], torch.Tensor],
    inputs: Sequence[torch.Tensor],
    step: Step,
    width: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Runs `function` on the streams, and then on the prompts' tiles. Rows that are padding come out as zeros.

    It gets `inputs` as [tile, row, width], their positions and each tile's sequence, and returns [tile, row, width].
    """
    padded = [torch.nn.functional.pad(one, (0, 0, 0, 1)) for one in inputs]
    out = padded[0].new_zeros((len(padded[0]), width), dtype=dtype)
    for tiles, size in ((step.decode_tiles, 1), (step.prefill_tiles, min(TILE_ROWS, step.shape.longest_chunk))):
        if len(tiles):
            offsets = torch.arange(size, device=out.device)
            rows = torch.where(offsets < tiles[:, 2:], tiles[:, 1:2] + offsets, len(out) - 1)
            positions = step.positions[rows.clamp(max=len(step.positions) - 1)]
            out[rows.flatten()] = (
                function([one[rows] for one in padded], positions, tiles[:, 0]).flatten(0, 1).to(dtype)
            )
    return out[:-1]


def attend(inputs: Sequence[torch.Tensor], layer: AttentionLayer, step: Step) -> torch.Tensor:
    """`inputs` are the queries, and under indexed attention then each row's chosen pools."""
    ranges = layer.key_ranges(step)
    function = partial(attend_tiles, layer, step, has_ranges=ranges is not None)
    return by_tiles(
        function, inputs if ranges is None else [*inputs, ranges], step, inputs[0].shape[1], inputs[0].dtype
    )


def attend_tiles(
    layer: AttentionLayer,
    step: Step,
    inputs: list[torch.Tensor],
    positions: torch.Tensor,
    sequences: torch.Tensor,
    *,
    has_ranges: bool,
) -> torch.Tensor:
    """Scores are float32. The loop is over spans of positions, for all sequences at once.

    Of a dealt layer, each head's result is not yet divided, and is followed by its highest score and its sum.
    """
    ranges = inputs.pop()[:, None, None] if has_ranges else None
    pools, queries = inputs.pop() if layer.pool_length else None, inputs
    (num_tiles, size, width), (_, num_heads, head_dim) = queries[0].shape, layer.keys.data.shape
    queries = [query.float().view(num_tiles, size, num_heads, -1, head_dim) * layer.scale for query in queries]
    positions = positions[:, None, None, :, None]  # as the scores are
    span = max(BLOCK_TOKENS, SPAN_VALUES // (num_tiles * max(num_heads * head_dim, size * width // head_dim)))
    peak = queries[0].new_full((num_tiles, num_heads, queries[0].shape[3], size, 1), torch.finfo(torch.float32).min)
    total, mixed = torch.zeros_like(peak), torch.zeros_like(peak)
    if layer.sinks is not None:
        peak, total = torch.maximum(peak, layer.sinks.view(num_heads, -1, 1, 1)), total + 1
    for at in torch.arange(step.shape.num_blocks * BLOCK_TOKENS, device=positions.device).split(span):
        slots = step.block_tables[sequences[:, None], at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS
        known = at < step.ends[sequences, None]
        if layer.is_dealt:  # the last block, of zeros, stands in for the other ranks'
            known = known & (slots < len(layer.keys.data) - BLOCK_TOKENS)
        if layer.first_key or layer.num_keys:  # the other slots may never have been stored
            known = known & (at < layer.num_keys if layer.num_keys else at >= layer.first_key)
        keys, values = layer.keys.read(slots), layer.values.read(slots).masked_fill(~known[..., None, None], 0)
        scores, *older = (torch.einsum("ntkgd,nlkd->nkgtl", query, keys) for query in queries)
        for age, other in enumerate(older, 1):
            scores = torch.where(positions // layer.chunk_length - at // layer.chunk_length >= age, other, scores)
        scores = soft_cap(scores, layer.cap) if layer.cap else scores
        seen = known[:, None, None, None]
        if ranges is None:
            seen = seen & (at <= positions) if layer.causal else seen
            seen = seen & (at > positions - layer.window) if layer.window else seen
        else:
            seen = seen & (at >= ranges[..., :1]) & (at < ranges[..., 1:])
        if pools is not None:
            is_unfinished = at // layer.pool_length == (positions + 1) // layer.pool_length
            seen = seen & (is_unfinished | _are_chosen(at // layer.pool_length, pools)[:, None, None])
        scores = scores.masked_fill(~seen, -torch.inf)
        highest = torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, fading, peak = (scores - highest).exp(), (peak - highest).exp(), highest
        total = total * fading + weights.sum(-1, keepdim=True)
        mixed = mixed * fading + torch.einsum("nkgtl,nlkd->nkgtd", weights, values)
    heads = torch.cat([mixed, peak, total], -1) if layer.is_dealt else mixed / total
    return heads.permute(0, 3, 1, 2, 4).flatten(2)


def _are_chosen(pools: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """[tile, row, key], from the pool of each of some consecutive keys and the [tile, row, pool] that were chosen."""
    count, places = len(pools), chosen - pools[:1]
    places = torch.where((places >= 0) & (places < count), places, count)
    marks = chosen.new_zeros((*chosen.shape[:2], count + 1), dtype=torch.bool).scatter(2, places, True)
    return marks[..., pools - pools[:1]]
