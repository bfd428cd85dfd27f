"""Paged attention with float32 scores. A program takes some tokens, times some query heads of one KV head.

A prompt's tile runs over all its keys. A decoding token's keys are split among programs, whose results are merged.
Under indexed attention every token goes the second way, and reads only the keys of its chosen pools.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from headrace.backends.torch.attention import AttentionLayer
from headrace.backends.torch.cuda import float8
from headrace.backends.torch.cuda.limits import operand_bytes
from headrace.backends.torch.step import TILE_ROWS, Step
from headrace.core.batch import BLOCK_TOKENS

_PROGRAMS = 512  # a few for each of a large GPU's multiprocessors
_MAX_SPLITS = 64
_SPLIT_TOKENS = 64
_MIN_DOT = 16


@triton.jit
def _levels(stored: tl.tensor) -> tl.tensor:
    """Of an 8-bit cache, in float16, which holds each exactly."""
    return float8.decode(stored) if stored.dtype == tl.uint8 else stored.to(tl.float16)


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    q: tl.tensor, q_stride: tl.tensor, keys: tl.tensor, key_scales: tl.tensor, values: tl.tensor,
    value_scales: tl.tensor, tiles: tl.tensor, positions: tl.tensor, ends: tl.tensor, tables: tl.tensor,
    table_stride: tl.tensor, out: tl.tensor, log_totals: tl.tensor, scale: tl.tensor, sinks: tl.tensor,
    ranges: tl.tensor, pools: tl.tensor, CAP: tl.constexpr, CHUNK: tl.constexpr, POOL: tl.constexpr,
    CHOSEN: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, DIMS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Under dual chunks, a row of `q` has its three queries side by side."""
    tile, split, num_splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    sequence, first_row = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
    count = tl.load(tiles + 3 * tile + 2).to(tl.int32)
    if count == 0:
        return
    kv_head, lanes, dims = tl.program_id(1) % KV_HEADS, tl.arange(0, TOKENS * HEADS), tl.arange(0, DIMS)
    tokens, members = lanes // HEADS, tl.program_id(1) // KV_HEADS * HEADS + lanes % HEADS
    heads, is_real = kv_head * GROUP + members, (tokens < count) & (members < GROUP)
    wanted = is_real[:, None] & (dims < HEAD_DIM)[None, :]

    # The tile reads the keys from `begin` to `end`. Those are positions, or else places among the chosen keys.
    position = tl.load(positions + first_row).to(tl.int32)
    begin, end = position * 0, tl.load(ends + sequence).to(tl.int32)
    if CAUSAL:
        end = position + count
    if WINDOW > 0:
        begin = tl.maximum(position + 1 - WINDOW, 0)
    if ranges is not None:
        firsts = tl.load(ranges + 2 * (first_row + tokens), tokens < count, 1 << 30).to(tl.int32)
        stops = tl.load(ranges + 2 * (first_row + tokens) + 1, tokens < count, 0).to(tl.int32)
        begin, end = tl.min(firsts), tl.max(stops)
    if pools is not None:
        unfinished = end // POOL
        num_chosen = tl.minimum(unfinished, CHOSEN)
        end = num_chosen * POOL + end % POOL
    share = tl.cdiv(tl.cdiv(end - begin, num_splits), KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    peak, total = tl.full([TOKENS * HEADS], -1e30, tl.float32), tl.zeros([TOKENS * HEADS], tl.float32)
    if sinks is not None:  # only the first split counts them
        peak = tl.where(split == 0, tl.load(sinks + heads, is_real, 0.0), peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([TOKENS * HEADS, DIMS], tl.float32)
    for lag in range(3 if CHUNK > 0 else 1):  # in dual chunks. Each query has its turn, so that only one is held
        starts = (first_row + tokens) * q_stride + (lag * KV_HEADS * GROUP + heads) * HEAD_DIM
        queries = tl.load(q + starts[:, None] + dims[None, :], wanted, 0.0).to(tl.float32)
        queries = queries.to(keys.dtype.element_ty if key_scales is None else tl.float16)
        low, high = begin, end
        if CHUNK > 0:
            low = tl.maximum(begin, tl.where(lag < 2, position // CHUNK - lag, 0) * CHUNK)
            high = tl.minimum(end, ((position + count - 1) // CHUNK - lag + 1) * CHUNK)
        for first in range(low, high, KEYS):
            at = first + tl.arange(0, KEYS)
            inside = at < high
            if pools is not None:
                is_chosen = at // POOL < num_chosen
                chosen = tl.load(pools + first_row * CHOSEN + at // POOL, inside & is_chosen, 0).to(tl.int32)
                at = tl.where(is_chosen, chosen, unfinished) * POOL + at % POOL
            slots = tl.load(tables + sequence * table_stride + at // PAGE, inside, 0) * PAGE + at % PAGE
            places = slots * KV_HEADS + kv_head
            cached, known = (places * HEAD_DIM)[:, None] + dims[None, :], inside[:, None] & (dims < HEAD_DIM)[None, :]
            own_keys = tl.load(keys + cached, known, 0)
            if key_scales is None:
                scores = tl.dot(queries, tl.trans(own_keys), input_precision="tf32x3") * scale
            else:
                factors = tl.load(key_scales + places, inside, 0.0) * scale
                scores = tl.dot(queries, tl.trans(_levels(own_keys))) * factors[None, :]
            if CAP > 0:  # tanh(z) is 2 * sigmoid(2z) - 1
                scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
            ages, seen = (position + tokens)[:, None] - at[None, :], inside[None, :]
            if CAUSAL:
                seen &= ages >= 0
            if WINDOW > 0:
                seen &= ages < WINDOW
            if CHUNK > 0:
                seen &= tl.minimum(((position + tokens) // CHUNK)[:, None] - (at // CHUNK)[None, :], 2) == lag
            if ranges is not None:
                seen &= (at[None, :] >= firsts[:, None]) & (at[None, :] < stops[:, None])
            scores = tl.where(seen, scores, -float("inf"))
            highest = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp(scores - highest[:, None]), tl.exp(peak - highest)
            peak, total = highest, total * fading + tl.sum(weights, 1)
            own_values = tl.load(values + cached, known, 0)
            if value_scales is not None:  # folded into the weights instead, small scales would underflow float16
                own_values = (_levels(own_values) * tl.load(value_scales + places, inside, 0.0)[:, None]).to(tl.float16)
            mixed = tl.dot(weights.to(own_values.dtype), own_values, mixed * fading[:, None], input_precision="tf32x3")

    total = tl.where(total == 0, 1.0, total)  # a split may have no keys, and then its peak makes it count for nothing
    if log_totals is None:
        targets = (first_row + tokens) * KV_HEADS * GROUP + heads
    else:
        targets = (tile * KV_HEADS * GROUP + heads) * num_splits + split
        tl.store(log_totals + targets, peak + tl.log(total), is_real)
    tl.store(out + (targets * HEAD_DIM)[:, None] + dims[None, :], mixed / total[:, None], wanted)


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


def attend(inputs: Sequence[torch.Tensor], layer: AttentionLayer, step: Step) -> torch.Tensor:
    out, size, keys, values = inputs[0].new_zeros(inputs[0].shape), layer.head_dim, layer.keys, layer.values
    q = torch.cat(list(inputs), 1) if layer.chunk_length else inputs[0]
    num_heads, num_kv_heads = out.shape[1] // size, keys.data.shape[1]
    group, dims = num_heads // num_kv_heads, max(_MIN_DOT, triton.next_power_of_2(size))
    row_bytes, ranges = dims * operand_bytes(keys.format, values.format), layer.key_ranges(step)
    causal, window = (layer.causal, layer.window) if ranges is None else (False, 0)
    prefill_tiles, decode_tiles, pools, num_chosen = step.prefill_tiles, step.decode_tiles, None, 0
    context = step.shape.num_blocks * BLOCK_TOKENS
    most_keys = layer.window or layer.num_keys or context
    if layer.pool_length:
        pools, num_chosen = inputs[1].contiguous(), inputs[1].shape[1]
        prefill_tiles, decode_tiles, most_keys = prefill_tiles[:0], _row_tiles(step), num_chosen * layer.pool_length

    def launch(
        tiles: torch.Tensor, tokens: int, heads: int, num_splits: int, to: torch.Tensor, logs: torch.Tensor | None
    ) -> None:
        _attend[len(tiles), num_kv_heads * triton.cdiv(group, heads), num_splits](
            q, q.stride(0), keys.data, keys.scales, values.data, values.scales, tiles, step.positions, step.ends,
            step.block_tables, step.block_tables.stride(0), to, logs, layer.scale, layer.sinks, ranges, pools,
            CAP=layer.cap, CHUNK=layer.chunk_length, POOL=layer.pool_length, CHOSEN=num_chosen,
            KV_HEADS=num_kv_heads, GROUP=group, HEAD_DIM=size, CAUSAL=causal, WINDOW=window,
            PAGE=BLOCK_TOKENS, TOKENS=tokens, HEADS=heads, DIMS=dims, KEYS=max(_MIN_DOT, min(64, 16384 // row_bytes)),
            num_warps=8 if tokens * heads > 64 else 4, num_stages=2 if row_bytes < 1024 else 1,
        )  # fmt: skip

    if len(prefill_tiles):  # wide rows leave shared memory for fewer of them
        launch(prefill_tiles, TILE_ROWS, min(triton.next_power_of_2(group), 4 if row_bytes <= 256 else 1), 1, out, None)
    if count := len(decode_tiles):
        wanted = min(_MAX_SPLITS, _PROGRAMS // (count * num_kv_heads), min(context, most_keys) // _SPLIT_TOKENS)
        num_splits = triton.next_power_of_2(max(1, wanted))
        partials = q.new_empty((count, num_heads, num_splits, size), dtype=torch.float32)
        logs = q.new_empty(partials.shape[:3], dtype=torch.float32)
        launch(decode_tiles, 1, _MIN_DOT, num_splits, partials, logs)
        _merge[count, num_heads](
            partials, logs, decode_tiles, out, HEADS=num_heads, HEAD_DIM=size, SPLITS=num_splits, DIMS=dims
        )
    return out


def _row_tiles(step: Step) -> torch.Tensor:
    """A tile for each row, which is empty if the row is padding."""
    sequences = step.sequences
    rows = torch.arange(len(sequences), device=sequences.device)
    return torch.stack([sequences, rows, (sequences < step.shape.num_sequences).long()], 1)
