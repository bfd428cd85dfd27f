"""What a device decides about the torch back end. Its defaults run on any torch device."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch.nn import functional

from headrace.backends.torch import attention, grouping, indexer, recurrent
from headrace.backends.torch.attention import AttentionLayer
from headrace.backends.torch.grouping import Grouping
from headrace.backends.torch.matrices import Matrix, QuantizedMatrix
from headrace.backends.torch.step import Step, Tensors
from headrace.program.ops import Activation, Attention

Role = Literal["matrix", "experts", "embedding", "bias", "norm", "rope_table", "recurrent"]

FUSIONS = ("qkv", "gate_up", "add_norm", "gated_activation", "rope_cache")
ATTENTION_FEATURES = ("cap", "sinks", "key_ranges", "pools")


class TorchPlugin:
    """Subclass it, override what differs, and name the class in the entry point group `headrace.backends`.

    Activations are [row, width] in `self.dtype`, and may be column slices of a wider tensor.
    """

    default_device: ClassVar[str] = "cpu"
    declined_fusions: ClassVar[frozenset[str]] = frozenset()  # of FUSIONS
    # Those that `linear` can take. With "float4" among them MXFP4 keeps its 4 bits, and otherwise it comes as int8.
    quantized_kinds: ClassVar[frozenset[str]] = frozenset({"int4", "int8", "float8"})
    # Those of ATTENTION_FEATURES that `attention` honours. Layers that need another are cached and run in plain torch.
    attention_features: ClassVar[frozenset[str]] = frozenset()
    # If true, a snapshot is copied to its sequence's slot before the step, so that each reads only the state it writes.
    updates_states_in_place: ClassVar[bool] = False
    # With buckets, a step's rows, sequences and context are each padded to the next one, and `compile` is used.
    row_buckets: Sequence[int] = ()
    context_buckets: Sequence[int] = ()  # in tokens; none stands for the longest context
    pads_prompts: ClassVar[bool] = True  # otherwise only decoding is padded, and only as far as the buckets go

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        """`dtype` is None unless the user has named one. It must not use the device yet."""
        self.device = device
        self.dtype: torch.dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)

    def memory(self) -> tuple[int, int] | None:
        """The device's free and total bytes, or None if it uses the host's."""
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or accelerator.type != self.device.type or accelerator.type == "mps":
            return None
        free, total = getattr(torch, self.device.type).mem_get_info(self.device)
        return free, total

    def place(self, weight: Matrix, role: Role, name: str) -> Any:
        """What the ops get in place of a weight, which is on the device already. Any dtype and strides will do.

        A tied matrix comes twice. A rope table is [position, cosines and sines].
        """
        return weight

    def compile(
        self, function: Callable[[Tensors], list[torch.Tensor]], inputs: Tensors
    ) -> Callable[[], list[torch.Tensor]]:
        """Something that does `function(inputs)`, once for each padded shape of the layers and of the head.

        `inputs` keep their addresses, and get other contents before each call. For now they are all padding, so
        `function` may be run on them any number of times. It never reads a value back to the host.
        """
        return lambda: function(inputs)

    def embed(self, table: Any, token_ids: torch.Tensor, width: int) -> torch.Tensor:
        if isinstance(table, QuantizedMatrix):
            return table.rotated(table.decoded(token_ids, self.dtype))[:, :width]
        return table[token_ids].to(self.dtype)

    def linear(self, x: torch.Tensor, matrix: Any, bias: Any) -> torch.Tensor:
        bias = None if bias is None else bias.to(x.dtype)
        if not isinstance(matrix, QuantizedMatrix):
            return functional.linear(x, matrix.to(x.dtype), bias)
        return grouping.multiply(x, matrix) if bias is None else grouping.multiply(x, matrix) + bias

    def grouped_linear(self, x: torch.Tensor, matrices: Any, groups: Grouping) -> torch.Tensor:
        """Each row times its own of [group, outputs, inputs], or zeros: for experts, and for adapters."""
        return grouping.multiply_groups(x, matrices, groups)

    def norm(self, x: torch.Tensor, weight: Any, bias: Any, eps: float, centered: bool) -> torch.Tensor:
        """Of each run of len(weight) values: RMS, or if `centered` a layer norm."""
        runs = x.float().unflatten(1, (-1, len(weight)))
        runs = runs - runs.mean(-1, keepdim=True) if centered else runs
        runs = runs * (runs.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
        return (runs if bias is None else runs + bias).flatten(1).to(x.dtype)

    def add_norm(
        self, a: torch.Tensor, b: torch.Tensor, weight: Any, bias: Any, eps: float, centered: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The sum, and its norm."""
        return (total := a + b), self.norm(total, weight, bias, eps, centered)

    def activation(self, x: torch.Tensor, kind: Activation) -> torch.Tensor:
        """`kind` is silu, gelu, gelu_tanh, relu or sigmoid."""
        return functional.gelu(x, approximate="tanh") if kind == "gelu_tanh" else getattr(functional, kind)(x)

    def gated_activation(self, gate: torch.Tensor, up: torch.Tensor, kind: Activation) -> torch.Tensor:
        return self.activation(gate, kind) * up

    def rope(self, x: torch.Tensor, angles: torch.Tensor, head_dim: int) -> torch.Tensor:
        """`angles` is [row, cosines and sines]. A head's dimension i pairs with i + their count."""
        (cos, sin), heads = angles[:, None].chunk(2, -1), x.unflatten(1, (-1, head_dim))
        a, b, rest = heads.split([cos.shape[-1], cos.shape[-1], head_dim - angles.shape[1]], -1)
        return torch.cat([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), rest], -1).flatten(1)

    def cache(self, k: torch.Tensor, v: torch.Tensor, layer: AttentionLayer, step: Step) -> None:
        attention.store(k, v, layer, step)

    def rope_cache(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, angles: torch.Tensor, layer: AttentionLayer, step: Step
    ) -> torch.Tensor:
        """Caches the rotated keys and the values, and returns the rotated queries."""
        self.cache(self.rope(k, angles, layer.head_dim), v, layer, step)
        return self.rope(q, angles, layer.head_dim)

    def attention(self, queries: Sequence[torch.Tensor], layer: AttentionLayer, step: Step) -> torch.Tensor:
        """Over the cache, which has this step's keys. `queries` are three under dual chunks, and otherwise one.

        Under indexed attention, the result of `choose_pools` follows the query.
        """
        return attention.attend(queries, layer, step)

    def choose_pools(self, q: torch.Tensor, keys: torch.Tensor, num_chosen: int, step: Step) -> torch.Tensor:
        """int64 [row, num_chosen]: each row's best pools in order, and then -1. `keys` is [block, pool, width]."""
        return indexer.choose(q, keys, num_chosen, step)

    def causal_conv(self, x: torch.Tensor, kernel: Any, states: torch.Tensor, step: Step) -> torch.Tensor:
        return recurrent.causal_conv(x, kernel, states, step)

    def gated_delta(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        decays: torch.Tensor,
        writes: torch.Tensor,
        states: torch.Tensor,
        step: Step,
    ) -> torch.Tensor:
        """`decays` and `writes` are float32 [row, head], and a state is [head, key_dim, value_dim]."""
        return recurrent.scan(q, k, v, decays, writes, states, step, corrects=True)

    def state_space(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        decays: torch.Tensor,
        writes: torch.Tensor,
        states: torch.Tensor,
        step: Step,
    ) -> torch.Tensor:
        """Mamba-2's scan, without its skip: `q`, `k`, `v` and `writes` are its C, B, x and time steps."""
        return recurrent.scan(q, k, v, decays, writes, states, step, corrects=False)


def can_attend(plugin: TorchPlugin, op: Attention) -> bool:
    """Whether the plug-in's `attention` knows of everything that the op asks for."""
    sight = op.visibility
    has_ranges = sight.longest_span or sight.first_key or sight.num_keys
    uses = {"cap": op.cap, "sinks": op.sinks, "key_ranges": has_ranges, "pools": op.pools}
    return not op.head_bounds and all(name in plugin.attention_features for name, is_used in uses.items() if is_used)
