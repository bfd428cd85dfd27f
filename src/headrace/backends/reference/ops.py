"""What each op computes, in float64 from float32 inputs."""

import math

import numpy as np
from numpy.typing import NDArray

from headrace.program import ops

Array = NDArray[np.floating]

_erf = np.vectorize(math.erf, otypes=[float])


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    product: Array = x.astype(float) @ weight.T
    return product if bias is None else product + bias


def norm(op: ops.Norm, x: Array, weight: Array, bias: Array | None) -> Array:
    runs = x.astype(float).reshape(len(x), -1, len(weight))
    if op.centered:
        runs = runs - runs.mean(axis=-1, keepdims=True)
    scaled: Array = runs / np.sqrt((runs**2).mean(axis=-1, keepdims=True) + op.eps) * weight
    return (scaled if bias is None else scaled + bias).reshape(x.shape)


def act(kind: ops.Activation, x: Array) -> Array:
    x = x.astype(float)
    gate: Array
    match kind:
        case "silu":
            gate = (1 + np.tanh(x / 2)) / 2
        case "gelu":
            gate = (1 + _erf(x / math.sqrt(2))) / 2
        case "gelu_tanh":
            gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        case "relu":
            gate = (x > 0).astype(float)
    return x * gate


def rope(op: ops.Rope, x: Array, positions: NDArray[np.integer]) -> Array:
    half = len(op.frequencies)
    angles = np.outer(positions.astype(np.float32), np.array(op.frequencies, np.float32)).astype(float)[:, None]
    heads = x.reshape(len(x), -1, op.head_dim)
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).reshape(x.shape)


def attend(op: ops.Attention, query: Array, keys: Array, values: Array) -> Array:
    """One row's query against the [tokens, width] keys and values that it may see."""
    keys, values = (cached.astype(float).reshape(len(cached), -1, op.head_dim) for cached in (keys, values))
    queries = query.reshape(keys.shape[1], -1, op.head_dim)  # [KV head, its query heads, dim]
    scores = np.einsum("hgd,thd->hgt", queries, keys) * op.scale
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed: Array = np.einsum("hgt,thd->hgd", weights / weights.sum(axis=-1, keepdims=True), values)
    return mixed.reshape(-1)
