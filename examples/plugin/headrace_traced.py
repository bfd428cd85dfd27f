"""A plug-in for an imagined chip, played by the CPU. It has a compiler for fixed shapes, and its own norm.

pip install ./examples/plugin
headrace conformance traced
headrace generate MODEL --backend traced --max-model-len 2048 --prompt "A water wheel is"
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from headrace.plugins import TorchPlugin

Tensors = dict[str, torch.Tensor]


class TracedPlugin(TorchPlugin):
    default_device = "cpu"

    # 1. Fusions that it declines. The chip has a unit for each of Q, K and V.
    declined_fusions = frozenset({"qkv"})

    # 2. Static shapes. Each is traced once, and from then on only its trace runs.
    row_buckets = (4, 64)
    context_buckets = (256, 2048)

    def compile(
        self, function: Callable[[Tensors], list[torch.Tensor]], inputs: Tensors
    ) -> Callable[[], list[torch.Tensor]]:
        traced = make_fx(lambda given: function(given))(inputs)
        return lambda: traced(inputs)

    # 3. Weights as the chip wants them.
    def place(self, weight: Any, role: str, name: str) -> Any:
        if role == "norm":
            return weight.double()
        if role in ("embedding", "rope_table") and isinstance(weight, torch.Tensor):
            return weight.T.contiguous().T  # column by column
        return weight

    # 4. One op of its own, which `add_norm` also calls.
    def norm(self, x: torch.Tensor, weight: Any, bias: Any, eps: float, centered: bool) -> torch.Tensor:
        runs = x.double().unflatten(1, (-1, len(weight)))
        if centered:
            return torch.nn.functional.layer_norm(runs, weight.shape, weight, bias, eps).flatten(1).to(x.dtype)
        return torch.nn.functional.rms_norm(runs, weight.shape, weight, eps).flatten(1).to(x.dtype)
