"""Kernels that take one row, or one head of it, to a program. They compute in float32."""

import torch
import triton
import triton.language as tl

from headrace.backends.torch.attention import AttentionLayer

_ELEMENTWISE_BLOCK = 1024


@triton.jit
def _norm(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor, total: tl.tensor,
    out: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, CENTERED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    columns, inside = tl.program_id(1) * SIZE + at, at < SIZE
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
        tl.store(total + row * WIDTH + columns, values, inside)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(weight + at, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + at, inside, 0.0)
    tl.store(out + row * WIDTH + columns, values, inside)


def norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    centered: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """x + residual, and its norm."""
    out, block = x.new_empty(x.shape), triton.next_power_of_2(len(weight))
    total, stride = (x, 0) if residual is None else (x.new_empty(x.shape), residual.stride(0))
    _norm[len(x), x.shape[1] // len(weight)](
        x, x.stride(0), residual, stride, total, out, weight, bias, eps,
        WIDTH=x.shape[1], SIZE=len(weight), CENTERED=centered, BLOCK=block, num_warps=min(8, max(1, block // 256)),
    )  # fmt: skip
    return total, out


@triton.jit
def _gated_activation(
    gate: tl.tensor, gate_stride: tl.tensor, up: tl.tensor, up_stride: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + row * gate_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= (1 + tl.erf(x * 0.70710678)) / 2
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        x *= tl.sigmoid(x * (1.595769122 + 0.07135481627 * x * x))
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    else:
        x = tl.where(x < 0, 0.0, x)
    x *= tl.load(up + row * up_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x, columns < WIDTH)


def gated_activation(gate: torch.Tensor, up: torch.Tensor, kind: str) -> torch.Tensor:
    out, grid = gate.new_empty(gate.shape), (len(gate), triton.cdiv(gate.shape[1], _ELEMENTWISE_BLOCK))
    _gated_activation[grid](
        gate, gate.stride(0), up, up.stride(0), out, WIDTH=gate.shape[1], KIND=kind, BLOCK=_ELEMENTWISE_BLOCK
    )
    return out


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
def _rope_cache(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    angles: tl.tensor, slots: tl.tensor, out: tl.tensor, keys: tl.tensor, values: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    inside, own_angles = dims < HEAD_DIM, angles + row * 2 * PAIRS
    query = _rotated(q + row * q_stride + head * HEAD_DIM, own_angles, dims, HEAD_DIM, PAIRS)
    tl.store(out + (row * HEADS + head) * HEAD_DIM + dims, query, inside)
    if head < KV_HEADS:
        cached = (tl.load(slots + row) * KV_HEADS + head) * HEAD_DIM + dims
        tl.store(
            keys + cached, _rotated(k + row * k_stride + head * HEAD_DIM, own_angles, dims, HEAD_DIM, PAIRS), inside
        )
        tl.store(values + cached, tl.load(v + row * v_stride + head * HEAD_DIM + dims, inside).to(tl.float32), inside)


def rope_cache(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, angles: torch.Tensor, layer: AttentionLayer, slots: torch.Tensor
) -> torch.Tensor:
    out, size = q.new_empty(q.shape), layer.head_dim
    _rope_cache[len(q), q.shape[1] // size](
        q, q.stride(0), k, k.stride(0), v, v.stride(0), angles.contiguous(), slots,
        out, layer.keys.data, layer.values.data,
        HEADS=q.shape[1] // size, KV_HEADS=k.shape[1] // size, HEAD_DIM=size, PAIRS=angles.shape[1] // 2,
        BLOCK=triton.next_power_of_2(size), num_warps=1,
    )  # fmt: skip
    return out
