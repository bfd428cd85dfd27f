"""Qwen2-MoE and Qwen3-MoE."""

from typing import Any, ClassVar

from headrace.core.weight import Axis
from headrace.models.blocks import gated_mlp, linear
from headrace.models.config import MAX_LAYERS
from headrace.models.decoder import Decoder
from headrace.models.family import Family
from headrace.models.qwen2 import CHATML, Qwen2
from headrace.models.qwen3 import Qwen3
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.gguf.architecture import EXPERT_FIELDS, Architecture, Settings
from headrace.weights.tensorrt import Variant


class Sparse(Decoder):
    """A mixture of experts in place of the MLP, in the layers that the config names."""

    has_shared_expert: ClassVar[bool] = False
    always_normalizes: ClassVar[bool] = False

    def mlp(self, g: Builder, x: Value, index: int) -> Value:
        fields, hidden = self.fields, self.shape.hidden
        count = fields.count("num_local_experts" if fields.get("num_local_experts") is not None else "num_experts")
        dense_layers = fields.get("mlp_only_layers", [])
        if not isinstance(dense_layers, list) or len(dense_layers) > MAX_LAYERS or {*map(type, dense_layers)} - {int}:
            fields.check.refuse("mlp_only_layers", dense_layers, "a list of layer numbers")
        if not count or index in dense_layers or (index + 1) % fields.size("decoder_sparse_step", 1):
            return super().mlp(g, x, index)
        experts, ffn = Axis("experts", count), Axis("ffn", fields.size("moe_intermediate_size"))
        routed = g.experts(
            x,
            linear(g.at("gate"), x, Axis("gates", count), hidden, bias=False),
            gate=g.weight("experts.gate_proj.weight", experts, ffn, hidden),
            up=g.weight("experts.up_proj.weight", experts, ffn, hidden),
            down=g.weight("experts.down_proj.weight", experts, hidden, ffn),
            activation=self.activation,
            top_k=fields.size("num_experts_per_tok", high=count),
            normalize=self.always_normalizes or fields.flag("norm_topk_prob", False),
        )
        if not self.has_shared_expert:
            return routed
        share = g.act(linear(g.at("shared_expert_gate"), x, Axis("gates", 1), hidden, bias=False), "sigmoid")
        ffn = Axis("ffn", fields.size("shared_expert_intermediate_size"))
        return g.add(
            routed, g.mul(gated_mlp(g.at("shared_expert"), x, hidden, ffn, self.activation, bias=False), share)
        )


class Qwen2Moe(Sparse, Qwen2):
    has_shared_expert = True
    defaults = Qwen2.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "num_experts": 60,
        "num_experts_per_tok": 4,
    }

    def slides(self, index: int) -> bool:
        return index % 2 == 0 and index < self.fields.count("max_window_layers")


class Qwen3Moe(Sparse, Qwen3):
    defaults = Qwen2.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    def slides(self, index: int) -> bool:
        return True


def _unnormalized_by_default(settings: Settings) -> dict[str, Any]:
    return {"norm_topk_prob": settings.values.get("expert_weights_norm", False)}


FAMILIES = [
    Family(
        model_types=("qwen2_moe",),
        network=Qwen2Moe,
        gguf=(Architecture("qwen2moe", "qwen2_moe", fields=EXPERT_FIELDS, config=_unnormalized_by_default),),
        tensorrt=Variant(),
        plain_chat=CHATML,
    ),
    Family(
        model_types=("qwen3_moe",),
        network=Qwen3Moe,
        gguf=(Architecture("qwen3moe", "qwen3_moe", fields=EXPERT_FIELDS),),
        tensorrt=Variant(),
        plain_chat=CHATML,
    ),
]
