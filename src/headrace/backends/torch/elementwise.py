"""The cheap ops on a row that no plug-in replaces. They compute in float32, and keep their input's dtype."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.program import ops

# A plug-in's methods are never given these kinds.
ACTIVATIONS: dict[ops.Activation, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "quick_gelu": lambda x: (x * (1.702 * x.float()).sigmoid()).to(x.dtype),
    "log": lambda x: x.float().clamp(min=1e-30).log().to(x.dtype),
    "signed_sqrt": lambda x: (x.sign() * x.float().abs().clamp(min=1e-6).sqrt()).to(x.dtype),
}


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """If `b` is narrower, each of its values multiplies a run of `a`."""
    if b.shape[1] in (1, a.shape[1]):
        return a * b
    return (a.unflatten(1, (b.shape[1], -1)) * b[..., None]).flatten(1)


def affine(x: Tensor, factors: Tensor, bias: Tensor | None) -> Tensor:
    return (x * factors if bias is None else x * factors + bias).to(x.dtype)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return (cap * (x.float() / cap).tanh()).to(x.dtype)


def clamped_gate(gate: Tensor, up: Tensor, clamp: ops.Clamp) -> Tensor:
    limited = gate.float().clamp(max=clamp.limit)
    factors = up.float().clamp(-clamp.limit, clamp.limit) + 1
    return (limited * (clamp.alpha * limited).sigmoid() * factors).to(gate.dtype)
