"""What each op computes, in float64 from float32 inputs."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import Chunk
from headrace.program import ops
from headrace.weights.tensor import dtype_of

Array = NDArray[np.floating]

_erf = np.vectorize(math.erf, otypes=[float])


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    product: Array = x.astype(float) @ weight.T
    return product if bias is None else product + bias


def norm(op: ops.Norm, x: Array, weight: Array | None, bias: Array | None) -> Array:
    runs = x.astype(float).reshape(len(x), -1, op.size)
    factors = op.offset + (0 if weight is None else weight.reshape(-1, op.size))
    if op.centered:
        runs = runs - runs.mean(axis=-1, keepdims=True)
    scaled: Array = runs / np.sqrt((runs**2).mean(axis=-1, keepdims=True) + op.eps) * factors
    return (scaled if bias is None else scaled + bias.reshape(-1, op.size)).reshape(x.shape)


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
        case "sigmoid":
            return np.asarray((1 + np.tanh(x / 2)) / 2)
        case "relu":
            gate = (x > 0).astype(float)
        case "quick_gelu":
            gate = (1 + np.tanh(1.702 * x / 2)) / 2
        case "log":
            return np.asarray(np.log(np.maximum(x, 1e-30)))
        case "tanh":
            return np.asarray(np.tanh(x))
        case "signed_sqrt":
            return np.asarray(np.sign(x) * np.sqrt(np.maximum(abs(x), 1e-6)))
    return x * gate


def soft_cap(x: Array, cap: float) -> Array:
    return np.asarray(cap * np.tanh(x.astype(float) / cap))


def media(chunk: Chunk, first_column: int, width: int) -> Array:
    """Of the tokens that have some."""
    rows = np.frombuffer(chunk.media, np.float32).reshape(
        len(chunk.media_rows), -1 if chunk.media else first_column + width
    )
    return rows[:, first_column : first_column + width]


def lookup_keys(op: ops.Lookup, chunk: Chunk) -> NDArray[np.integer]:
    positions = _positions(chunk)
    is_second = (positions >= chunk.pair_start) * bool(chunk.pair_start)
    keys = {"token": np.array(chunk.token_ids), "position": positions, "segment": is_second}
    return np.asarray(keys[op.by] + op.offset)


def rope(op: ops.Rope, x: Array, chunk: Chunk) -> Array:
    rotation, half = op.rotation, len(op.rotation.frequencies)
    if chunk.coordinates:
        history = np.reshape([*[0] * 3 * rotation.lag, *chunk.earlier_coordinates, *chunk.coordinates], (-1, 3))
        coordinates = history[: len(history) - rotation.lag][-len(x) :]
    else:
        coordinates = np.stack([np.maximum(_positions(chunk) - rotation.lag, 0)] * 3, 1)
    positions = np.minimum(
        coordinates[:, rotation.axes or [0] * half] % rotation.period + rotation.offset, rotation.cap
    )
    frequencies = np.array(chunk.frequencies or rotation.frequencies, np.float32)
    angles = (positions.astype(np.float32) * frequencies).astype(float)[:, None]
    heads = x.reshape(len(x), -1, op.head_dim)
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    cos, sin = rotation.magnitude * np.cos(angles), rotation.magnitude * np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).reshape(x.shape)


def length_scale(op: ops.LengthScale, x: Array, chunk: Chunk) -> Array:
    if op.beta:
        return np.asarray(x * (1 + op.beta * np.log1p(_positions(chunk) // op.trained_length))[:, None])
    lengths = np.maximum(_positions(chunk) + 1, chunk.prompt_length if op.dual_chunk else 0)
    factors = (
        1 + np.log(lengths / op.trained_length) / 10 if op.dual_chunk else np.log(lengths) / math.log(op.trained_length)
    )
    return np.asarray(x * np.maximum(factors, 1)[:, None])


def cached(format: ops.CacheFormat, x: Array, head_dim: int) -> Array:
    """Keys or values as they come back from the cache."""
    if format.number in ("float32", "float16"):
        return x.astype(format.number)
    heads, top = x.reshape(len(x), -1, head_dim), np.float32(127 if format.number == "int8" else 448)
    peaks = np.abs(heads).max(axis=-1, keepdims=True)
    scales = np.where(np.isfinite(peaks) & (format.scale > 0), np.float32(format.scale), peaks / top)
    scaled = np.clip(heads * np.where(scales > 1e-30, 1 / scales, np.float32(0)), -top, top)
    rounded = (
        np.rint(scaled) if format.number == "int8" else scaled.astype(dtype_of("float8_e4m3fn")).astype(np.float32)
    )
    return np.asarray(rounded * scales).reshape(x.shape)


def attend(
    op: ops.Attention,
    inputs: Sequence[Array],
    position: int,
    keys: Array,
    values: Array,
    sinks: Array | None,
    spans: Sequence[tuple[int, int]],
) -> Array:
    """One row's queries, and any chosen pools, against its sequence's [tokens, width] keys and values."""
    visibility, queries = op.visibility, inputs[:1] if op.pools else inputs
    first = max(0, position + 1 - visibility.window) if visibility.window else visibility.first_key
    end = visibility.num_keys or (position + 1 if visibility.causal else len(keys))
    for span in spans if visibility.longest_span else ():
        if position in range(*span):
            first, end = first if visibility.causal else span[0], span[1]
    seen = np.arange(first, end)
    if length := visibility.pool_length:
        seen = seen[np.isin(seen // length, inputs[1]) | (seen // length == (position + 1) // length)]
    keys, values = (cached[seen].astype(float).reshape(len(seen), -1, op.head_dim) for cached in (keys, values))
    length = visibility.chunk_length
    ages = np.minimum(position // length - seen // length, 2) if length else np.zeros_like(seen)
    query_of_key = np.stack(queries).reshape(len(queries), keys.shape[1], -1, op.head_dim)[ages]
    scores = np.einsum("thgd,thd->hgt", query_of_key, keys) * op.scale  # [KV head, its query heads, token]
    if op.cap:
        scores = soft_cap(scores, op.cap)
    if sinks is not None:
        scores = np.concatenate([scores, sinks.reshape(len(scores), -1, 1)], axis=-1)
    mixed: Array = np.einsum("hgt,thd->hgd", _softmax(scores)[..., : len(seen)], values)
    return mixed.reshape(-1)


def choose_pools(op: ops.Indexer, q: Array, keys: Array) -> Array:
    """One row's query against the [pools, width] keys that it sees."""
    scores = np.maximum(q.astype(float).reshape(-1, op.k.width) @ keys.T, 0).sum(axis=0)
    chosen = np.sort(np.argsort(-scores, kind="stable")[: op.out.width])
    return np.concatenate([chosen, np.full(op.out.width - len(chosen), -1.0)])


def experts(
    op: ops.Experts, x: Array, logits: Array, scales: Array | None, project: Callable[[Array, str, int], Array]
) -> Array:
    """One row. `project(x, "gate", expert)` applies one of an expert's matrices."""
    shares = _softmax(logits.astype(float))
    chosen = np.argsort(-shares, kind="stable")[: op.top_k]
    shares = shares / (shares[chosen].sum() if op.normalize else 1) * (1 if scales is None else scales)
    results = [project(_gated(op, project(x, "gate", e), project(x, "up", e)), "down", e) for e in chosen.tolist()]
    return np.asarray(shares[chosen] @ np.stack(results))


def _gated(op: ops.Experts, gate: Array, up: Array) -> Array:
    if not (clamp := op.clamp):
        return act(op.activation, gate) * up
    gate = np.minimum(gate, clamp.limit)
    return np.asarray(gate * act("sigmoid", clamp.alpha * gate) * (np.clip(up, -clamp.limit, clamp.limit) + 1))


def causal_conv(x: Array, taps: Array, earlier: Array) -> Array:
    """Updates `earlier`, the sequence's previous [span - 1, channels] inputs."""
    history = np.concatenate([earlier, x]).astype(float)
    earlier[:] = history[len(x) :]
    return np.asarray(sum(history[tap : tap + len(x)] * taps[:, tap] for tap in range(taps.shape[1])))


def recur(op: ops.Recurrence, inputs: Sequence[Array], weights: Sequence[Array], state: Array) -> Array:
    """Updates `state`, [value head, key_dim, value_dim]. Inputs and weights are in the op's order."""
    log_rates, gate_bias, *skip = weights
    mixed = []
    for q, k, v, decay_gate, *write_gate in zip(*inputs, strict=True):
        q, k = (heads.reshape(-1, op.key_dim).repeat(len(state) * op.key_dim // len(heads), 0) for heads in (q, k))
        v, step = v.reshape(len(state), -1), np.logaddexp(0, decay_gate.astype(float) + gate_bias)
        decayed = state * np.exp(-np.exp(log_rates.astype(float)) * step)[:, None, None]
        if isinstance(op, ops.GatedDelta):
            written = (v - np.einsum("hk,hkv->hv", k, decayed)) * act("sigmoid", write_gate[0])[:, None]
        else:
            written = v * step[:, None]
        state[:] = decayed + k[:, :, None] * written[:, None]
        read = np.einsum("hk,hkv->hv", q.astype(float), state)
        mixed.append((read + skip[0][:, None] * v if skip else read).reshape(-1))
    return np.stack(mixed)


def _positions(chunk: Chunk) -> NDArray[np.integer]:
    return chunk.start + np.arange(len(chunk.token_ids))


def _softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
