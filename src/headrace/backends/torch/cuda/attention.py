"""Paged attention with float32 scores. A program takes some tokens, times some query heads of one KV head.

A prompt's tile runs over all its keys. A decoding token's keys are split among programs, whose results are merged.
"""

import torch
import triton
import triton.language as tl

from headrace.backends.torch.attention import AttentionLayer
from headrace.backends.torch.step import TILE_ROWS, Step
from headrace.core.batch import BLOCK_TOKENS

_PROGRAMS = 512  # a few for each of a large GPU's multiprocessors
_MAX_SPLITS = 64
_SPLIT_TOKENS = 64
_MIN_DOT = 16


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    q: tl.tensor, q_stride: tl.tensor, keys: tl.tensor, values: tl.tensor, tiles: tl.tensor, positions: tl.tensor,
    ends: tl.tensor, tables: tl.tensor, table_stride: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    scale: tl.tensor, sinks: tl.tensor, ranges: tl.tensor, CAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    PAGE: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, DIMS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    tile, split, num_splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    sequence, first_row, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    if count == 0:
        return
    kv_head, lanes, dims = tl.program_id(1) % KV_HEADS, tl.arange(0, TOKENS * HEADS), tl.arange(0, DIMS)
    tokens, members = lanes // HEADS, tl.program_id(1) // KV_HEADS * HEADS + lanes % HEADS
    heads, is_real = kv_head * GROUP + members, (tokens < count) & (members < GROUP)
    wanted = is_real[:, None] & (dims < HEAD_DIM)[None, :]
    queries = tl.load(q + ((first_row + tokens) * q_stride + heads * HEAD_DIM)[:, None] + dims[None, :], wanted, 0.0)
    queries = queries.to(tl.float32).to(keys.dtype.element_ty)

    position = tl.load(positions + first_row).to(tl.int32)
    begin, end = position * 0, tl.load(ends + sequence).to(tl.int32)
    if CAUSAL:
        end = position + count.to(tl.int32)
    if WINDOW > 0:
        begin = tl.maximum(position + 1 - WINDOW, 0)
    if ranges is not None:
        firsts = tl.load(ranges + 2 * (first_row + tokens), tokens < count, 1 << 30).to(tl.int32)
        stops = tl.load(ranges + 2 * (first_row + tokens) + 1, tokens < count, 0).to(tl.int32)
        begin, end = tl.min(firsts), tl.max(stops)
    share = tl.cdiv(tl.cdiv(end - begin, num_splits), KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    peak, total = tl.full([TOKENS * HEADS], -1e30, tl.float32), tl.zeros([TOKENS * HEADS], tl.float32)
    if sinks is not None:  # only the first split counts them
        peak = tl.where(split == 0, tl.load(sinks + heads, is_real, 0.0), peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([TOKENS * HEADS, DIMS], tl.float32)
    for first in range(begin, end, KEYS):
        at = first + tl.arange(0, KEYS)
        slots = tl.load(tables + sequence * table_stride + at // PAGE, at < end, 0) * PAGE + at % PAGE
        cached = ((slots * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dims[None, :]
        known = (at < end)[:, None] & (dims < HEAD_DIM)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys + cached, known, 0.0)), input_precision="tf32x3") * scale
        if CAP > 0:  # tanh(z) is 2 * sigmoid(2z) - 1
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        ages = (position + tokens)[:, None] - at[None, :]
        scores = tl.where((at < end)[None, :], scores, -float("inf"))
        if CAUSAL:
            scores = tl.where(ages >= 0, scores, -float("inf"))
        if WINDOW > 0:
            scores = tl.where(ages < WINDOW, scores, -float("inf"))
        if ranges is not None:
            scores = tl.where((at[None, :] >= firsts[:, None]) & (at[None, :] < stops[:, None]), scores, -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - highest[:, None]), tl.exp(peak - highest)
        peak, total = highest, total * fading + tl.sum(weights, 1)
        own_values = tl.load(values + cached, known, 0.0)
        mixed = tl.dot(weights.to(own_values.dtype), own_values, mixed * fading[:, None], input_precision="tf32x3")

    total = tl.where(total == 0, 1.0, total)  # a split may have no keys, and then its peak makes it count for nothing
    if log_totals is None:
        places = (first_row + tokens) * KV_HEADS * GROUP + heads
    else:
        places = (tile * KV_HEADS * GROUP + heads) * num_splits + split
        tl.store(log_totals + places, peak + tl.log(total), is_real)
    tl.store(out + (places * HEAD_DIM)[:, None] + dims[None, :], mixed / total[:, None], wanted)


@triton.jit
def _merge(
    partials: tl.tensor, log_totals: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    tile, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIMS)
    if tl.load(tiles + 3 * tile + 2) == 0:
        return
    places = (tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + places)
    shares = tl.exp(logs - tl.max(logs))
    mixed = tl.load(partials + (places * HEAD_DIM)[:, None] + dims[None, :], (dims < HEAD_DIM)[None, :], 0.0)
    merged = tl.sum(mixed * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + (tl.load(tiles + 3 * tile + 1) * HEADS + head) * HEAD_DIM + dims, merged, dims < HEAD_DIM)


def attend(q: torch.Tensor, layer: AttentionLayer, step: Step) -> torch.Tensor:
    out, size, num_kv_heads = q.new_zeros(q.shape), layer.head_dim, layer.keys.data.shape[1]
    num_heads, dims = q.shape[1] // size, max(_MIN_DOT, triton.next_power_of_2(size))
    group, row_bytes = num_heads // num_kv_heads, dims * layer.keys.data.itemsize
    ranges = layer.key_ranges(step)
    causal, window = (layer.causal, layer.window) if ranges is None else (False, 0)

    def launch(
        tiles: torch.Tensor, tokens: int, heads: int, num_splits: int, to: torch.Tensor, logs: torch.Tensor | None
    ) -> None:
        _attend[len(tiles), num_kv_heads * triton.cdiv(group, heads), num_splits](
            q, q.stride(0), layer.keys.data, layer.values.data, tiles, step.positions, step.ends,
            step.block_tables, step.block_tables.stride(0), to, logs, layer.scale, layer.sinks, ranges, CAP=layer.cap,
            KV_HEADS=num_kv_heads, GROUP=group, HEAD_DIM=size, CAUSAL=causal, WINDOW=window,
            PAGE=BLOCK_TOKENS, TOKENS=tokens, HEADS=heads, DIMS=dims, KEYS=max(_MIN_DOT, min(64, 16384 // row_bytes)),
            num_warps=8 if tokens * heads > 64 else 4, num_stages=2 if row_bytes < 1024 else 1,
        )  # fmt: skip

    if len(step.prefill_tiles):  # wide rows leave shared memory for fewer of them
        launch(
            step.prefill_tiles,
            TILE_ROWS,
            min(triton.next_power_of_2(group), 4 if row_bytes <= 256 else 1),
            1,
            out,
            None,
        )
    if count := len(step.decode_tiles):
        wanted = min(
            _MAX_SPLITS, _PROGRAMS // (count * num_kv_heads), step.shape.num_blocks * BLOCK_TOKENS // _SPLIT_TOKENS
        )
        num_splits = triton.next_power_of_2(max(1, wanted))
        partials = q.new_empty((count, num_heads, num_splits, size), dtype=torch.float32)
        logs = q.new_empty(partials.shape[:3], dtype=torch.float32)
        launch(step.decode_tiles, 1, _MIN_DOT, num_splits, partials, logs)
        _merge[count, num_heads](
            partials, logs, step.decode_tiles, out, HEADS=num_heads, HEAD_DIM=size, SPLITS=num_splits, DIMS=dims
        )
    return out
