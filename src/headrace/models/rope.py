"""Rotary frequencies, rounded to float32 at the same steps as in transformers."""

import math

import numpy as np
from numpy.typing import NDArray

from headrace.models.config import Fields


def read_frequencies(
    fields: Fields, head_dim: int, *, theta_field: str = "rope_theta", default_share: float | None = None
) -> tuple[float, ...]:
    """`default_share` is the part of a head that rotates, in a family that allows less than all of it."""
    nested = fields.section("rope_scaling") or fields.section("rope_parameters")
    theta = fields.section("rope_parameters").get("rope_theta") or fields.get(theta_field, 10000.0)
    rope = Fields(nested, f"the rope settings of {fields.origin}")
    base = rope.check.number("rope_theta", rope.get("rope_theta", theta), 1, 1e30)

    share = rope.positive("partial_rotary_factor", fields.get("partial_rotary_factor", default_share or 1.0))
    if share > 1 or (share < 1 and default_share is None):
        rope.check.refuse("partial_rotary_factor", share, "1 in this family" if default_share is None else "at most 1")
    width = int(head_dim * share)
    if width % 2 or not width:
        rope.check.refuse("the rotated part of a head", width, "a positive even number")
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    frequencies = np.reciprocal(np.array([math.pow(np.float32(base), power) for power in exponents], np.float32))

    kind = rope.check.choice("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default", "llama3"))
    if kind == "llama3":
        frequencies = _llama3(frequencies, rope, fields.size("max_position_embeddings"))
    return tuple(frequencies.tolist())


def _llama3(frequencies: NDArray[np.float32], rope: Fields, context_length: int) -> NDArray[np.float32]:
    """Slows the long wavelengths by `factor`, keeps the short ones, and blends those between."""
    factor = rope.check.number("factor", rope.get("factor"), 1, 1e9)
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        rope.check.refuse("high_freq_factor", high, f"at least low_freq_factor, {low}")
    turns = rope.size("original_max_position_embeddings", context_length) / (2 * math.pi / frequencies)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > high).astype(np.float32)
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)
