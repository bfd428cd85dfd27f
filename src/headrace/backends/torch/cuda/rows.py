"""Kernels that take one row, or a part of it, to a program. They compute in float32."""

import torch
import triton
import triton.language as tl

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
