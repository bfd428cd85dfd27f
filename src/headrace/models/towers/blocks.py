"""What towers share: attention both ways, rearrangements of rows, and views of their tensors."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import RequestError
from headrace.core.weight import Axis
from headrace.models.blocks import linear
from headrace.models.config import MAX_HEADS, Fields
from headrace.program.builder import Builder
from headrace.program.ops import Value, Visibility
from headrace.weights.floats import Floats, as_floats
from headrace.weights.tensor import NUMBER_TYPES, Tensor, Tensors, put

_Number = TypeVar("_Number", bound=np.generic)


def section(fields: Fields, name: str, **defaults: Any) -> Fields:
    return Fields(fields.section(name), f"{name} of {fields.origin}").with_defaults(**defaults)


def vision_section(fields: Fields, **defaults: Any) -> Fields:
    """For a family whose text-only checkpoints may have the same model type."""
    if fields.get("vision_config") is None:
        raise RequestError(f"This model takes only text, since {fields.origin} has no vision_config. Leave images out.")
    return section(fields, "vision_config", **defaults)


def head_size(fields: Fields, width: int, name: str = "num_attention_heads") -> int:
    if width % (num_heads := fields.size(name, high=MAX_HEADS)):
        fields.check.refuse(name, num_heads, f"a divisor of the width, {width}")
    return width // num_heads


def embed_patches(g: Builder, patches: Value, width: int, *, bias: bool) -> Value:
    """The name of the first axis keeps this small matrix in floats, so that pixels are not rounded."""
    return linear(g, patches, Axis("gates", width), Axis("patch", patches.width), bias=bias)


def self_attention(g: Builder, x: Value, head_dim: int) -> Value:
    """Each row sees its whole sequence."""
    hidden, heads = Axis("hidden", x.width), Axis("q_heads", x.width)
    q, k, v = (linear(g.at(f"{name}_proj"), x, heads, hidden, bias=True) for name in "qkv")
    mixed = g.attention([q], k, v, head_dim=head_dim, visibility=Visibility(causal=False))
    return linear(g.at("out_proj"), mixed, hidden, heads, bias=True)


def squares(grid: NDArray[_Number], side: int) -> NDArray[_Number]:
    """From [height, width, values] to [squares, side, side, values], row by row. A ragged edge is dropped."""
    num_rows, num_columns = grid.shape[0] // side, grid.shape[1] // side
    cut = grid[: num_rows * side, : num_columns * side].reshape(num_rows, side, num_columns, side, -1)
    return cut.swapaxes(1, 2).reshape(num_rows * num_columns, side, side, -1)


def pooled(grid: Floats, side: int) -> Floats:
    """The mean of each square. Its rows are added one by one, since NumPy's sums differ between processors."""
    parts = squares(grid, side).reshape(-1, side * side, grid.shape[2]).swapaxes(0, 1)
    total: Floats = reduce(np.add, parts)
    return total / np.float32(side * side)


def own_tensors(stored: Tensors, prefixes: Mapping[str, str]) -> Tensors:
    """Those under one of `prefixes`, with or without `model.` before it. The first that fits is replaced."""
    own: Tensors = {}
    for stored_name, tensor in stored.items():
        name = stored_name.removeprefix("model.")
        if prefix := next((prefix for prefix in prefixes if name.startswith(prefix)), None):
            put(own, prefixes[prefix] + name.removeprefix(prefix), tensor)
    return own


def flattened(kernel: Tensor) -> Tensor:
    """A convolution whose stride is its size is a matrix over whole patches."""
    if len(kernel.shape) <= 2:
        return kernel
    plain = kernel if kernel.dtype in NUMBER_TYPES else as_floats(kernel)
    return plain.each_row((math.prod(kernel.shape[1:]),), lambda rows: rows.reshape(len(rows), -1))


def constant(values: NDArray[Any]) -> Tensor:
    return Tensor(values.dtype.name, values.shape, lambda first, count: values[first : first + count].copy())
