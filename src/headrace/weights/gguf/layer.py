"""One layer's tensors under their GGUF names, and the steps that undo what conversion did to them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import Quantized
from headrace.weights.experts import in_one_format
from headrace.weights.floats import as_floats
from headrace.weights.tensor import Tensor, Tensors, concatenate, put


class Layer:
    """A step passes over a tensor that is not of the size it expects. Matching the tensors then names that one."""

    def __init__(self, tensors: Tensors, config: Mapping[str, Any]) -> None:
        self.tensors, self.config = tensors, config
        self.head_dim: int = config["head_dim"]
        self.num_heads: int = config["num_attention_heads"]
        self.num_kv_heads: int = config["num_key_value_heads"]

    def split_qkv(self, parts_per_query: int = 1) -> None:
        """Some files fuse the three projections. A query that is followed by its gate has two parts."""
        q_rows, kv_rows = parts_per_query * self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.split("attn_qkv", attn_q=q_rows, attn_k=kv_rows, attn_v=kv_rows)

    def shuffle(self, stem: str, *shape: int, first: int = 0) -> None:
        """Transposes the rows from `first` on. Indices are made only for a tensor that is as large as they are."""
        for name in self._parts(stem, first + math.prod(shape)):
            rows = np.concatenate([np.arange(first), first + _transposed(*shape)])
            self.tensors[name] = self.tensors[name].take(rows)

    def split(self, stem: str, **sizes: int) -> None:
        """Cuts a fused weight and its bias into runs of rows, whose stems and sizes are `sizes`."""
        for name in self._parts(stem, sum(sizes.values())):
            fused, first = self.tensors.pop(name), 0
            for part, size in sizes.items():
                put(self.tensors, part + name.removeprefix(stem), fused.rows(first, size))
                first += size

    def join(self, stem: str, *parts: str) -> None:
        """Fuses the weights of `parts` again. Those that were quantised differently become floats."""
        if all(f"{part}.weight" in self.tensors for part in parts):
            weights = in_one_format(stem, [self.tensors.pop(f"{part}.weight") for part in parts])
            put(self.tensors, f"{stem}.weight", concatenate(stem, weights))

    def flatten(self, *names: str) -> None:
        """Makes vectors again of those that conversion has given a second axis."""
        for name in self.tensors.keys() & names:
            self.tensors[name] = _flattened(as_floats(self.tensors[name]))

    def restore_norms(self, but: str = "") -> None:
        """Conversion has added 1 to the weight of each norm that multiplies by 1 + weight."""
        for name in [name for name in self.tensors if name.endswith("norm.weight") and name != but]:
            self.change(name, lambda values: values - 1)

    def restore_recurrence(self) -> None:
        """Conversion keeps -exp(A_log), and drops the middle axis of the convolution's kernel."""
        self.change("ssm_a", lambda rates: np.log(-rates.astype(float)).astype(np.float32))
        if (kernel := self.tensors.get("ssm_conv1d.weight")) and len(kernel.shape) == 2:
            self.tensors["ssm_conv1d.weight"] = kernel.each_row((1, kernel.shape[1]), lambda rows: rows[:, None])

    def shuffle_columns(self, name: str, *shape: int) -> None:
        if (tensor := self.tensors.get(name)) is None or tensor.shape[1:] != (math.prod(shape),):
            return
        columns = _transposed(*shape)
        if isinstance(tensor.dtype, Quantized):  # its blocks must stay whole, so the activations move instead
            format = replace(tensor.dtype, num_columns=len(columns))
            self.tensors[name] = replace(tensor, dtype=format, order=np.argsort(columns).astype(np.int32))
        else:
            self.tensors[name] = tensor.each_row(tensor.shape[1:], lambda rows: rows[:, columns])

    def change(self, name: str, change: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        """Applies `change` to the values, as floats."""
        tensor = self.tensors[name]
        self.tensors[name] = as_floats(tensor).each_row(tensor.shape[1:], np.errstate(all="ignore")(change))

    def _parts(self, stem: str, num_rows: int) -> list[str]:
        names = (stem, f"{stem}.weight", f"{stem}.bias")
        return [name for name in names if name in self.tensors and self.tensors[name].shape[0] == num_rows]


def _transposed(*shape: int) -> NDArray[np.integer]:
    """The indices that read [..., a, b, c] in the order [..., b, a, c]."""
    return np.arange(math.prod(shape)).reshape(shape).swapaxes(-3, -2).reshape(-1)


def _flattened(tensor: Tensor) -> Tensor:
    size = math.prod(tensor.shape)
    return Tensor(tensor.dtype, (size,), lambda first, count: tensor.whole().reshape(size)[first : first + count])
