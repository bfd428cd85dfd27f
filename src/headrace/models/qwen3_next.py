"""Qwen3-Next and Qwen3.5: gated delta layers, with a layer of gated attention after every few."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from headrace.core.weight import Axis
from headrace.models.blocks import interleaved_rows, linear, linear_rows
from headrace.models.config import MAX_HEAD_DIM, MAX_HEADS
from headrace.models.draft_head import ONE_LAYER_HEAD
from headrace.models.family import Family
from headrace.models.qwen2 import CHATML
from headrace.models.qwen3 import Qwen3
from headrace.models.qwen_moe import Sparse
from headrace.models.rope import Rotary, read_rotary
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Value
from headrace.weights.gguf.architecture import DECODER_NAMES, EXPERT_FIELDS, Architecture, Settings
from headrace.weights.gguf.layer import Layer

_OUTPUT_GATES: dict[str, Activation] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


class Qwen35(Qwen3):
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")
    norm_offset = 1.0
    defaults = Qwen3.defaults | {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "mrope_interleaved": True,
    }

    def read_rotary(self) -> Rotary:
        return read_rotary(self.fields, self.shape.head_dim, default_share=0.25)

    def default_kind(self, index: int) -> str:
        return "linear_attention" if (index + 1) % self.fields.size("full_attention_interval", 4) else "full_attention"

    def mix(self, layer: Builder, x: Value, index: int) -> Value:
        if self.kinds[index] == "linear_attention":
            return self.gated_delta(layer.at("linear_attn"), x)
        if not self.fields.flag("attn_output_gate", True):
            self.fields.unsupported("attn_output_gate", "this family without the gate")
        g, shape = layer.at("self_attn"), self.shape
        parts = interleaved_rows(shape.num_heads, [shape.head_dim] * 2)  # each head is its query, then its gate
        q, gate = linear_rows(g.at("q_proj"), x, parts, shape.hidden, bias=self.qkv_bias)
        gated = g.mul(self.attend(g, q, x, index), g.act(gate, "sigmoid"))
        return linear(g.at("o_proj"), gated, shape.hidden, shape.q_heads, bias=self.output_bias)

    def gated_delta(self, g: Builder, x: Value) -> Value:
        fields = self.fields
        num_keys, num_values = (fields.size(f"linear_num_{part}_heads", high=MAX_HEADS) for part in ("key", "value"))
        key_dim, value_dim = (fields.size(f"linear_{part}_head_dim", high=MAX_HEAD_DIM) for part in ("key", "value"))
        heads = Axis("gates", num_values)
        if heads.size % num_keys:
            fields.check.refuse("linear_num_key_heads", num_keys, f"a divisor of linear_num_value_heads, {heads.size}")
        widths = [num_keys * key_dim, num_keys * key_dim, heads.size * value_dim]
        *qkv, z, b, a = self.project(g, x, widths, num_keys, heads)

        taps = Axis("taps", fields.size("linear_conv_kernel_dim", high=16))
        kernel = g.weight("conv1d.weight", Axis("channels", sum(widths)), Axis("one", 1), taps)
        convolved = [
            g.causal_conv(part, kernel.take(rows)) for part, rows in zip(qkv, interleaved_rows(1, widths), strict=True)
        ]
        q, k, v = (g.act(part, self.activation) for part in convolved)
        q, k = g.l2_norm(q, key_dim, length=key_dim**-0.5), g.l2_norm(k, key_dim, length=1.0)
        mixed = g.gated_delta(
            q, k, v, a, b, key_dim=key_dim, log_rates=g.weight("A_log", heads), gate_bias=g.weight("dt_bias", heads)
        )
        normed = g.norm(mixed, g.weight("norm.weight", Axis("head_dim", value_dim)), eps=self.eps)  # no offset here
        gated = g.mul(normed, g.act(z, self.output_gate()))
        return linear(g.at("out_proj"), gated, self.shape.hidden, Axis("values", v.width), bias=False)

    def output_gate(self) -> Activation:
        """Of the gated delta layers. Attention's gate is always a sigmoid."""
        named = self.fields.get("output_gate_type", "silu")
        return _OUTPUT_GATES[self.fields.check.choice("output_gate_type", named, _OUTPUT_GATES)]

    def project(self, g: Builder, x: Value, widths: Sequence[int], num_keys: int, heads: Axis) -> list[Value]:
        """Q, K, V, Z, B and A."""
        hidden = self.shape.hidden
        qkv = linear_rows(g.at("in_proj_qkv"), x, interleaved_rows(1, widths), hidden, bias=False)
        others = {"z": Axis("values", widths[2]), "b": heads, "a": heads}
        return [*qkv, *(linear(g.at(f"in_proj_{name}"), x, axis, hidden, bias=False) for name, axis in others.items())]


class Qwen35Moe(Sparse, Qwen35):
    has_shared_expert = always_normalizes = True
    defaults = Qwen35.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }


class Qwen3Next(Qwen35Moe):
    always_normalizes = False
    defaults = Qwen35Moe.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }

    def project(self, g: Builder, x: Value, widths: Sequence[int], num_keys: int, heads: Axis) -> list[Value]:
        """Here the six are packed in two matrices, key head by key head."""
        qkvz = interleaved_rows(num_keys, [width // num_keys for width in (*widths, widths[2])])
        ba = interleaved_rows(num_keys, [heads.size // num_keys] * 2)
        return [
            *linear_rows(g.at("in_proj_qkvz"), x, qkvz, self.shape.hidden, bias=False),
            *linear_rows(g.at("in_proj_ba"), x, ba, self.shape.hidden, bias=False, axis="gates"),
        ]


def gguf_config(settings: Settings) -> dict[str, Any]:
    num_values, recurrent = settings.size("ssm.time_step_rank"), settings.array("attention.recurrent_layers")
    return {
        "full_attention_interval": settings.values.get("full_attention_interval"),
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": num_values,
        "linear_value_head_dim": settings.size("ssm.inner_size") // num_values,
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
    }


def _config_of_next(settings: Settings) -> dict[str, Any]:
    """Conversion takes Qwen3-Next's packed projections apart, which leaves Qwen3.5's layout. Older files keep them."""
    is_packed = "blk.0.ssm_in.weight" in settings.tensors
    return gguf_config(settings) | ({"model_type": "qwen3_next"} if is_packed else {})


def _delta_sizes(layer: Layer) -> tuple[int, int, int, int]:
    """The counts of key heads and value heads, a value head's size, and the rows of Q and K together."""
    config, num_keys = layer.config, layer.config["linear_num_key_heads"]
    qk_rows = 2 * num_keys * config["linear_key_head_dim"]
    return num_keys, config["linear_num_value_heads"], config["linear_value_head_dim"], qk_rows


def _restore_hybrid(layer: Layer) -> None:
    tensors = layer.tensors
    for name in [name for name in tensors if name.endswith("norm.weight") and name != "ssm_norm.weight"]:
        layer.change(name, lambda values: values - 1)  # conversion has added norm_offset
    if "ssm_a" not in tensors:
        layer.split_qkv(parts_per_query=2)
        return
    _, num_values, value_dim, qk_rows = _delta_sizes(layer)
    layer.split("attn_qkv_gate", attn_qkv=qk_rows + num_values * value_dim, attn_gate=num_values * value_dim)
    layer.split("ssm_beta_alpha", ssm_beta=num_values, ssm_alpha=num_values)
    layer.change("ssm_a", lambda rates: np.log(-rates.astype(float)).astype(np.float32))
    if (kernel := tensors.get("ssm_conv1d.weight")) and len(kernel.shape) == 2:
        tensors["ssm_conv1d.weight"] = kernel.each_row((1, kernel.shape[1]), lambda rows: rows[:, None])


def _restore_next(layer: Layer) -> None:
    _restore_hybrid(layer)
    if "ssm_a" in layer.tensors and "ssm_in.weight" not in layer.tensors:
        num_keys, num_values, _, _ = _delta_sizes(layer)
        layer.shuffle("ssm_ba", num_keys, 2, num_values // num_keys)
        layer.split("ssm_ba", ssm_beta=num_values, ssm_alpha=num_values)


def restore_qwen35(layer: Layer) -> None:
    """Conversion deals the value heads out to the key heads in turn, where each key head had a run of them."""
    _restore_hybrid(layer)
    num_keys, num_values, value_dim, qk_rows = _delta_sizes(layer)
    if "ssm_a" in layer.tensors and (share := num_values // num_keys) > 1:
        for stem in ("attn_qkv", "ssm_conv1d"):
            layer.shuffle(stem, share, num_keys, value_dim, first=qk_rows)
        for stem in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            layer.shuffle(stem, share, num_keys, 1)
        layer.shuffle("attn_gate", share, num_keys, value_dim)
        layer.shuffle_columns("ssm_out.weight", share, num_keys, value_dim)


GGUF_NAMES = DECODER_NAMES | {
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_out": "linear_attn.out_proj",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_GGUF = Architecture("qwen35", "qwen3_5", config=gguf_config, tensor_names=GGUF_NAMES, restore=restore_qwen35)
_GGUF_MOE = replace(_GGUF, name="qwen35moe", model_type="qwen3_5_moe", fields=EXPERT_FIELDS)
_GGUF_NEXT = replace(_GGUF_MOE, name="qwen3next", config=_config_of_next, restore=_restore_next)
FAMILIES = [
    Family(
        model_types=("qwen3_next",), network=Qwen3Next, gguf=(_GGUF_NEXT,), draft_head=ONE_LAYER_HEAD, plain_chat=CHATML
    ),
    Family(model_types=("qwen3_5",), network=Qwen35, gguf=(_GGUF,), draft_head=ONE_LAYER_HEAD, plain_chat=CHATML),
    Family(
        model_types=("qwen3_5_moe",), network=Qwen35Moe, gguf=(_GGUF_MOE,), draft_head=ONE_LAYER_HEAD, plain_chat=CHATML
    ),
]
