"""Rotary positions and their scalings. Frequencies are rounded to float32 at the same steps as in transformers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.options import MAX_TOKENS
from headrace.core.weight import Weight
from headrace.models.config import Fields
from headrace.program.builder import Builder
from headrace.program.ops import Rotation, Value, Visibility

Floats = NDArray[np.float32]

_KINDS = ("default", "mrope", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")
_STILL = 1e29  # GGUF stops a pair from rotating by a divisor above this


@dataclass(frozen=True)
class DualChunk:
    chunk_size: int
    local_size: int
    trained_length: int  # 0 if queries and keys are not scaled beyond it


@dataclass(frozen=True, kw_only=True)
class Scores:
    """What attention does to the products of queries and keys."""

    scale: float | None = None  # in place of 1 / sqrt(head_dim)
    cap: float = 0.0
    sinks: Weight | None = None


_USUAL_SCORES = Scores()


@dataclass(frozen=True)
class Rotary:
    head_dim: int
    base: float
    rotation: Rotation
    context_length: int
    # The frequencies for a prompt of some length, or none if they are the usual ones. They hold for its output too.
    # It goes to other processes, so it cannot be a closure.
    dynamic: Callable[[int], tuple[float, ...]] | None = None
    dual_chunk: DualChunk | None = None
    # LongRoPE's short frequencies fail beyond the trained length, so `dynamic` gets the most that a request can reach.
    is_long_rope: bool = False

    @property
    def extends(self) -> bool:
        """Whether the model is meant to run beyond its configured context."""
        return bool(self.dynamic or self.dual_chunk) and not self.is_long_rope

    def for_prompt(self, length: int, max_tokens: int = 0) -> tuple[tuple[float, ...], str]:
        """A request's own frequencies, and what two requests must agree on to share cached keys."""
        reach = length + max(0, max_tokens - 1) * self.is_long_rope  # the last token is never read
        frequencies = self.dynamic(reach) if self.dynamic else ()
        scaled = self.dual_chunk and 0 < self.dual_chunk.trained_length < length
        return frequencies, f"{frequencies} {length if scaled else 0}" if frequencies or scaled else ""

    @property
    def unrotated(self) -> "Rotary":
        """For a layer that has no positions."""
        return Rotary(self.head_dim, self.base, Rotation(()), self.context_length)

    def attend(
        self, g: Builder, q: Value, k: Value, v: Value, visibility: Visibility, scores: Scores = _USUAL_SCORES
    ) -> Value:
        rotations = [self.rotation]
        if dual := self.dual_chunk:
            length = dual.chunk_size - dual.local_size
            own = replace(self.rotation, period=length, cap=dual.chunk_size)
            rotations = [own, replace(own, offset=length), replace(own, period=1, offset=2 * length - 1)]
            visibility = replace(visibility, chunk_length=length)
            if dual.trained_length:
                q, k = (g.length_scale(heads, dual.trained_length, dual_chunk=True) for heads in (q, k))
        queries = [g.rope(q, self.head_dim, rotation) if rotation.frequencies else q for rotation in rotations]
        keys = g.rope(k, self.head_dim, rotations[0]) if self.rotation.frequencies else k
        return g.attention(queries, keys, v, head_dim=self.head_dim, visibility=visibility, **vars(scores))


def frequencies_of(base: float, width: int) -> Floats:
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    return np.reciprocal(np.array([math.pow(np.float32(base), power) for power in exponents], np.float32))


def stretched(base: float, width: int, stretch: float) -> tuple[float, ...]:
    """NTK scaling: the slowest frequency is divided by `stretch`, and the fastest stays."""
    if stretch <= 1 or width <= 2:
        return ()
    return tuple(frequencies_of(min(1e38, base * stretch ** (width / (width - 2))), width).tolist())


def rope_settings(fields: Fields, default: Mapping[str, Any] | None = None) -> Fields:
    """Both spellings of the section, joined. `default` is for a config that has neither."""
    parameters, scaling = fields.section("rope_parameters"), fields.section("rope_scaling")
    kept = {name: value for name, value in parameters.items() if not (scaling and name in ("type", "rope_type"))}
    return Fields({**kept, **scaling} or default or {}, f"the rope settings of {fields.origin}")


def read_rotary(
    fields: Fields,
    head_dim: int,
    *,
    theta_field: str = "rope_theta",
    default_share: float | None = None,
    rope: Fields | None = None,
) -> Rotary:
    """`default_share` is the part of a head that rotates, in a family that allows less than all of it.

    `rope` stands in for the config's `rope_settings`.
    """
    rope = rope or rope_settings(fields)
    kind = rope.check.choice("rope_type", rope.get("rope_type", rope.get("type", "default")), _KINDS)
    base = rope.check.number("rope_theta", rope.get("rope_theta", fields.get(theta_field, 1e4)), 1, 1e30, above=True)
    share = rope.positive("partial_rotary_factor", fields.get("partial_rotary_factor", default_share or 1.0))
    if share > 1 or (share < 1 and default_share is None and kind != "proportional"):
        rope.check.refuse("partial_rotary_factor", share, "1 in this family" if default_share is None else "at most 1")
    width = head_dim if kind == "proportional" else int(head_dim * share)
    if width % 2 or not width:
        rope.check.refuse("the rotated part of a head", width, "a positive even number")

    context = min(MAX_TOKENS, fields.size("max_position_embeddings", high=1 << 62))
    trained = context
    if kind in ("yarn", "llama3", "longrope"):
        trained = fields.size("original_max_position_embeddings", rope.get("original_max_position_embeddings", context))
    if kind == "longrope":
        return _long_rope(rope, head_dim, base, width, context, trained)
    given = rope.get("factor", {"yarn": context / trained, "proportional": 1}.get(kind))
    factor = 1.0 if kind in ("default", "mrope") else rope.check.number("factor", given, 1, 1e9)
    frequencies, magnitude = frequencies_of(base, width), 1.0
    if rope.get("frequency_divisors") is not None:  # how GGUF stores Llama 3's scaling, and the proportional kind
        divisors = _divisors(rope, "frequency_divisors", len(frequencies))
        frequencies = np.where(divisors > _STILL, np.float32(0), frequencies / divisors)
    if kind == "proportional":  # the pairs are those of a whole head, but only the fastest rotate
        frequencies[int(share * head_dim // 2) :] = 0
    if kind in ("linear", "proportional"):
        frequencies = _slowed(frequencies, factor, 0)
    elif kind == "llama3":
        frequencies = _slowed(frequencies, factor, _llama3_shares(rope, trained / (2 * math.pi / frequencies)))
    elif kind == "yarn":
        frequencies = _slowed(frequencies, factor, _yarn_shares(rope, base, width, trained))
        magnitude = _yarn_magnitude(rope, factor)

    dynamic = partial(_dynamic_frequencies, base, width, factor, trained)
    rotation = Rotation(tuple(frequencies.tolist()), _axes(rope, fields, width // 2), magnitude)
    reach = context if kind == "llama3" else min(MAX_TOKENS, max(context, int(trained * factor)))
    return Rotary(head_dim, base, rotation, reach, dynamic if kind == "dynamic" else None, _dual_chunk(fields))


def _dynamic_frequencies(base: float, width: int, factor: float, trained: int, length: int) -> tuple[float, ...]:
    return stretched(base, width, factor * length / trained - (factor - 1)) if length > trained else ()


def _divisors(rope: Fields, name: str, count: int) -> Floats:
    if not isinstance(divisors := rope.get(name), list) or len(divisors) != count:
        rope.check.refuse(name, divisors, f"a list of {count} numbers")
    return np.array([rope.check.number(f"each of {name}", one, 1e-3, 1e38) for one in divisors], np.float32)


def _long_rope(rope: Fields, head_dim: int, base: float, width: int, context: int, trained: int) -> Rotary:
    """One set of frequencies is for sequences within the trained length, and another for longer ones."""
    short, long = (
        tuple((frequencies_of(base, width) / _divisors(rope, name, width // 2)).tolist())
        for name in ("short_factor", "long_factor")
    )
    factor = max(1, rope.positive("factor", context / trained))
    magnitude = rope.positive("attention_factor", math.sqrt(1 + math.log(factor) / math.log(max(2, trained))))
    dynamic = partial(_beyond, trained, long)
    return Rotary(head_dim, base, Rotation(short, (), magnitude), context, dynamic, is_long_rope=True)


def _beyond(trained: int, frequencies: tuple[float, ...], length: int) -> tuple[float, ...]:
    return frequencies if length > trained else ()


def _slowed(frequencies: Floats, factor: float, kept: Floats | int) -> Floats:
    """Each frequency divided by `factor`, but for the share of it that is `kept`."""
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)


def _llama3_shares(rope: Fields, turns: NDArray[np.floating]) -> Floats:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        rope.check.refuse("high_freq_factor", high, f"at least low_freq_factor, {low}")
    return np.asarray(np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > high, np.float32)


def _yarn_shares(rope: Fields, base: float, width: int, trained: int) -> Floats:
    low, high = (
        width
        * math.log(trained / (2 * math.pi * rope.check.number(name, rope.get(name) or turns, 1e-6, 1e6)))
        / (2 * math.log(base))
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return np.asarray(1 - np.clip((np.arange(width // 2) - low) / (high - low or 0.001), 0, 1), np.float32)


def _yarn_magnitude(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return rope.positive(
            "attention_factor", (1 + growth * rope.positive("mscale")) / (1 + growth * rope.positive("mscale_all_dim"))
        )
    return rope.positive("attention_factor", (1 + growth) * rope.positive("attn_factor", 1))  # vLLM's field


def _axes(rope: Fields, fields: Fields, count: int) -> tuple[int, ...]:
    """Which of time, height and width each frequency follows; empty for a model with one position."""
    if (sections := rope.get("mrope_section", fields.get("mrope_section"))) is None:
        return ()
    if not isinstance(sections, list | tuple) or len(sections) != 3:
        rope.check.refuse("mrope_section", sections, "three counts of frequencies")
    sizes = [rope.check.integer("mrope_section", size, 0, 4096) for size in sections]
    if rope.flag("mrope_interleaved", fields.flag("mrope_interleaved", False)):
        return tuple(index % 3 if index < 3 * sizes[index % 3] else 0 for index in range(count))
    if sum(sizes) != count:
        rope.check.refuse("mrope_section", sections, f"three counts that add up to {count}")
    return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))


def _dual_chunk(fields: Fields) -> DualChunk | None:
    """Its sparse-attention settings only approximate what is computed here in full."""
    if not (section := fields.section("dual_chunk_attention_config")):
        return None
    dual = Fields(section, f"dual_chunk_attention_config of {fields.origin}")
    size = dual.size("chunk_size", 8192, high=MAX_TOKENS // 2)
    local = dual.check.integer("local_size", dual.get("local_size", 1024), 0, size - 1)
    trained = dual.size("original_max_position_embeddings") if dual.get("original_max_position_embeddings") else 0
    return DualChunk(size, local, trained and max(2, trained))
