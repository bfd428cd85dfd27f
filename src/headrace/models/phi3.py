"""Phi-3 and Phi-4: Mistral with fused projections, and often LongRoPE on a part of each head."""

from typing import Any

from headrace.models.blocks import fused_gated_mlp, interleaved_rows, linear, linear_rows
from headrace.models.config import Fields
from headrace.models.family import Family
from headrace.models.mistral import Mistral
from headrace.models.rope import Rotary, read_rotary, rope_settings
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.gguf.architecture import DECODER_NAMES, Architecture, Settings


class Phi3(Mistral):
    defaults = {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def read_rotary(self) -> Rotary:
        rope = rope_settings(self.fields)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # the first checkpoints' names for it
            rope = Fields({**rope.values, "rope_type": "longrope"}, rope.origin)
        return read_rotary(self.fields, self.shape.head_dim, default_share=1, rope=rope)

    def mix(self, layer: Builder, x: Value, index: int) -> Value:
        g, shape = layer.at("self_attn"), self.shape
        parts = interleaved_rows(1, [shape.q_heads.size, shape.kv_heads.size, shape.kv_heads.size])
        q, k, v = linear_rows(g.at("qkv_proj"), x, parts, shape.hidden, bias=False)
        mixed = self.rotary.attend(g, q, k, v, self.visibility(index))
        return linear(g.at("o_proj"), mixed, shape.hidden, shape.q_heads, bias=False)

    def mlp(self, g: Builder, x: Value, index: int) -> Value:
        shape = self.shape
        return fused_gated_mlp(g.at("gate_up_proj"), g.at("down_proj"), x, shape.hidden, shape.ffn, self.activation)


def _gguf_config(settings: Settings) -> dict[str, Any]:
    return {
        "sliding_window": settings.values.get("attention.sliding_window") or None,
        "original_max_position_embeddings": settings.values.get("rope.scaling.original_context_length", 4096),
    }


_GGUF = Architecture(
    "phi3",
    "phi3",
    config=_gguf_config,
    tensor_names=DECODER_NAMES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    restore=lambda layer: layer.join("attn_qkv", "attn_q", "attn_k", "attn_v"),
)
FAMILIES = [Family(model_types=("phi3",), network=Phi3, gguf=(_GGUF,))]
