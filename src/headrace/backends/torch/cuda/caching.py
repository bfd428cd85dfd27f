"""Stores keys and values in a cache of any format, alone or with their rotation. A program takes one head of a row."""

from typing import Any

import torch
import triton
import triton.language as tl

from headrace.backends.torch.attention import AttentionLayer
from headrace.backends.torch.cuda import float8


@triton.jit
def _rotated(
    head: tl.tensor, angles: tl.tensor, dims: tl.tensor,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    is_first, turns = dims < PAIRS, dims < 2 * PAIRS
    pairs = tl.where(is_first, dims, dims - PAIRS)
    partners = tl.load(head + tl.where(is_first, dims + PAIRS, pairs), turns, 0.0).to(tl.float32)
    own = tl.load(head + dims, dims < HEAD_DIM, 0.0).to(tl.float32) * tl.load(angles + pairs, turns, 1.0)
    return own + tl.where(is_first, -partners, partners) * tl.load(angles + PAIRS + pairs, turns, 0.0)


@triton.jit
def _store(
    head: tl.tensor, data: tl.tensor, scales: tl.tensor, given_scale: tl.tensor, place: tl.tensor, dims: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """As `CachePlane.store`. `head` is float32, with zeros beyond its end."""
    if scales is not None:
        top: tl.constexpr = 127.0 if data.dtype.element_ty == tl.int8 else 448.0
        scale = tl.where(given_scale > 0, given_scale, tl.div_rn(tl.max(tl.abs(head)), top))
        scale += tl.sum(head * 0.0)  # NaN unless the head is finite, which a GPU's maximum would hide
        tl.store(scales + place, scale)
        head = tl.minimum(tl.maximum(head * tl.div_rn(1.0, tl.where(scale > 1e-30, scale, float("inf"))), -top), top)
        # A sum with 1.5 * 2 ** 23 has no fraction, so it is rounded to the nearest level.
        head = (head + 12582912.0).to(tl.int32) - 12582912 if top == 127 else float8.encode(head)
    tl.store(data + place * HEAD_DIM + dims, head, dims < HEAD_DIM)


@triton.jit
def _cache(
    q: tl.tensor, q_stride: tl.tensor, angles: tl.tensor, out: tl.tensor,
    k: tl.tensor, k_stride: tl.tensor, keys: tl.tensor, key_scales: tl.tensor, key_scale: tl.tensor,
    v: tl.tensor, v_stride: tl.tensor, values: tl.tensor, value_scales: tl.tensor, value_scale: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    inside = dims < HEAD_DIM
    if q is not None:
        angles += row * 2 * PAIRS
        query = _rotated(q + row * q_stride + head * HEAD_DIM, angles, dims, HEAD_DIM, PAIRS)
        tl.store(out + (row * HEADS + head) * HEAD_DIM + dims, query, inside)
    if head < KV_HEADS:
        if q is None:
            key = tl.load(k + row * k_stride + head * HEAD_DIM + dims, inside, 0.0).to(tl.float32)
        else:
            key = _rotated(k + row * k_stride + head * HEAD_DIM, angles, dims, HEAD_DIM, PAIRS)
        value = tl.load(v + row * v_stride + head * HEAD_DIM + dims, inside, 0.0).to(tl.float32)
        place = tl.load(slots + row) * KV_HEADS + head
        _store(key, keys, key_scales, key_scale, place, dims, HEAD_DIM)
        _store(value, values, value_scales, value_scale, place, dims, HEAD_DIM)


def cache(k: torch.Tensor, v: torch.Tensor, layer: AttentionLayer, slots: torch.Tensor) -> None:
    _launch((None, 0, None, None), k, v, layer, slots, num_heads=k.shape[1] // layer.head_dim, num_pairs=0)


def rope_cache(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, angles: torch.Tensor, layer: AttentionLayer, slots: torch.Tensor
) -> torch.Tensor:
    out = q.new_empty(q.shape)
    rotation = q, q.stride(0), angles.contiguous(), out
    _launch(rotation, k, v, layer, slots, num_heads=q.shape[1] // layer.head_dim, num_pairs=angles.shape[1] // 2)
    return out


def _launch(
    rotation: tuple[Any, ...],
    k: torch.Tensor,
    v: torch.Tensor,
    layer: AttentionLayer,
    slots: torch.Tensor,
    *,
    num_heads: int,
    num_pairs: int,
) -> None:
    keys, values, size = layer.keys, layer.values, layer.head_dim
    _cache[len(k), num_heads](
        *rotation,
        k, k.stride(0), keys.data, keys.scales, float(keys.format.scale),
        v, v.stride(0), values.data, values.scales, float(values.format.scale), slots,
        HEADS=num_heads, KV_HEADS=k.shape[1] // size, HEAD_DIM=size, PAIRS=num_pairs,
        BLOCK=triton.next_power_of_2(size), num_warps=1,
    )  # fmt: skip
