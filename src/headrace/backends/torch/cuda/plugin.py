"""The plug-in for NVIDIA GPUs. On the CPU its kernels run under Triton's interpreter, for tests."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from headrace.backends.torch.attention import AttentionLayer
from headrace.backends.torch.cuda import attention, caching, indexer, matmul, recurrent, rows
from headrace.backends.torch.cuda.limits import fits_attention_kernel
from headrace.backends.torch.grouping import Grouping
from headrace.backends.torch.matrices import QuantizedMatrix
from headrace.backends.torch.plugin import TorchPlugin
from headrace.backends.torch.step import Step, Tensors
from headrace.core.errors import OptionError
from headrace.program.ops import Activation

_CAPTURING = threading.Lock()  # torch allows one capture at a time


class TritonPlugin(TorchPlugin):
    """Attention over very wide heads runs as plain torch."""

    quantized_kinds = TorchPlugin.quantized_kinds | {"float4"}
    attention_features = frozenset({"cap", "sinks", "key_ranges", "pools"})
    updates_states_in_place = True
    row_buckets: Sequence[int] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
    context_buckets: Sequence[int] = tuple(1 << power for power in range(10, 21, 2))
    pads_prompts = False

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        if device.type not in ("cuda", "meta") and not triton.knobs.runtime.interpret:
            raise OptionError(
                f"Triton's kernels cannot run on {device}. Use backend='torch', or set TRITON_INTERPRET=1."
            )
        self._pool: Any = None  # of memory, which the graphs share as only one runs at a time
        self._stream: Any = None
        self._keeper: Any = None  # the latest graph: a pool lasts only while one that uses it does

    def memory(self) -> tuple[int, int] | None:
        if self.device.type != "cuda":
            return None
        if (capability := torch.cuda.get_device_capability(self.device)) < (8, 0):
            raise OptionError(
                f"{self.device} has compute capability {capability}, and the kernels need 8.0. "
                "Use a newer GPU, or leave device out to use the CPU."
            )
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()  # what a closed engine had
        return super().memory()

    def compile(
        self, function: Callable[[Tensors], list[torch.Tensor]], inputs: Tensors
    ) -> Callable[[], list[torch.Tensor]]:
        if self.device.type != "cuda":
            return super().compile(function, inputs)
        function(inputs)  # which compiles the kernels and starts the libraries, as a capture cannot
        if self._pool is None:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        graph = torch.cuda.CUDAGraph()
        # torch's own stream for captures is on whichever device first needed it.
        with _CAPTURING, torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = function(inputs)
        self._keeper = graph
        return lambda: graph.replay() or outputs

    def linear(self, x: torch.Tensor, matrix: Any, bias: Any) -> torch.Tensor:
        return (
            matmul.multiply(x, matrix, bias, None)
            if isinstance(matrix, QuantizedMatrix)
            else super().linear(x, matrix, bias)
        )

    def grouped_linear(self, x: torch.Tensor, matrices: Any, groups: Grouping) -> torch.Tensor:
        return matmul.multiply(x, matrices, None, groups)

    def norm(self, x: torch.Tensor, weight: Any, bias: Any, eps: float, centered: bool) -> torch.Tensor:
        return rows.norm(x, None, weight, bias, eps, centered)[1]

    def add_norm(
        self, a: torch.Tensor, b: torch.Tensor, weight: Any, bias: Any, eps: float, centered: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return rows.norm(a, b, weight, bias, eps, centered)

    def gated_activation(self, gate: torch.Tensor, up: torch.Tensor, kind: Activation) -> torch.Tensor:
        return rows.gated_activation(gate, up, kind)

    def cache(self, k: torch.Tensor, v: torch.Tensor, layer: AttentionLayer, step: Step) -> None:
        caching.cache(k, v, layer, step.cache_slots)

    def rope_cache(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, angles: torch.Tensor, layer: AttentionLayer, step: Step
    ) -> torch.Tensor:
        return caching.rope_cache(q, k, v, angles, layer, step.cache_slots)

    def attention(self, queries: Sequence[torch.Tensor], layer: AttentionLayer, step: Step) -> torch.Tensor:
        if not fits_attention_kernel(layer.head_dim, layer.keys.format, layer.values.format):
            return super().attention(queries, layer, step)
        return attention.attend(queries, layer, step)

    def choose_pools(self, q: torch.Tensor, keys: torch.Tensor, num_chosen: int, step: Step) -> torch.Tensor:
        return indexer.choose(q, keys, num_chosen, step)

    def causal_conv(self, x: torch.Tensor, kernel: Any, states: torch.Tensor, step: Step) -> torch.Tensor:
        return recurrent.causal_conv(x, kernel, states, step)

    def gated_delta(self, *inputs: Any) -> torch.Tensor:
        return recurrent.scan(*inputs, corrects=True)

    def state_space(self, *inputs: Any) -> torch.Tensor:
        return recurrent.scan(*inputs, corrects=False)
