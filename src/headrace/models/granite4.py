"""Granite 4: Granite with a shared MLP, whose layers may be Mamba-2's, and whose attention may have no positions."""

from dataclasses import replace
from typing import Any

from headrace.models.family import Family
from headrace.models.granite import NAMING, GraniteMoe
from headrace.models.llama import restore_rotary_halves
from headrace.models.mamba2 import MAMBA2_GGUF_NAMES, mamba2, mamba2_gguf_config
from headrace.models.rope import Rotary
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.gguf.architecture import DECODER_NAMES, LOCAL_EXPERT_FIELDS, Architecture, Settings
from headrace.weights.gguf.layer import Layer

_MAMBA = ("mamba", "linear_attention")


class Granite4(GraniteMoe):
    layer_kinds = ("attention", "full_attention", *_MAMBA)
    defaults = GraniteMoe.defaults | {"shared_intermediate_size": 1024}

    def default_kind(self, index: int) -> str:
        return "mamba"

    def rotary_of(self, index: int) -> Rotary:
        return self.rotary if self.fields.get("position_embedding_type") == "rope" else self.rotary.unrotated

    def mix(self, layer: Builder, x: Value, index: int) -> Value:
        if self.kinds[index] in _MAMBA:
            return mamba2(layer.at("mamba"), x, self.fields, self.activation, self.eps)
        return super().mix(layer, x, index)


def _gguf_config(settings: Settings) -> dict[str, Any]:
    """Every Granite file is read as Granite 4, but for a dense one of Granite 3, whose adapters have Llama's names."""
    values, num_heads = settings.values, settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", settings.size("embedding_length") // num_heads)
    config = {field: values.get(key) or None for key, field in _MULTIPLIERS.items()}  # 0 stands for none
    config["attention_multiplier"] = values.get("attention.scale") or head_dim**-0.5
    if settings.name == "granite" and "rope.scaling.finetuned" not in values and not values.get("expert_count"):
        return config | {"model_type": "granite"}
    kinds = ["attention" if count else "mamba" for count in settings.per_layer("attention.head_count_kv", num_heads)]
    return config | {
        "layer_types": kinds,
        "position_embedding_type": "rope" if values.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": values.get("expert_count", 0),
        "shared_intermediate_size": settings.width_of("ffn_down_shexp") or settings.width_of("ffn_down"),
        "attention_bias": any(name.endswith("attn_output.bias") for name in settings.tensors),
        **(mamba2_gguf_config(settings) if "mamba" in kinds else {}),
    }


def _restore(layer: Layer) -> None:
    restore_rotary_halves(layer)
    if "ssm_a" in layer.tensors:
        layer.restore_recurrence()
        layer.flatten("ssm_a", "ssm_d", "ssm_norm.weight")
    if "shared_intermediate_size" in layer.config:
        for suffix in ("", "_shexp"):
            layer.join("shared_mlp.input_linear", f"ffn_gate{suffix}", f"ffn_up{suffix}")
            layer.join("shared_mlp.output_linear", f"ffn_down{suffix}")


_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_EXPERT_NAMES = {f"ffn_{name}_exps": f"block_sparse_moe.experts.{name}_proj" for name in ("gate", "up", "down")}
_GGUF = Architecture(
    "granite",
    "granitemoehybrid",
    fields=LOCAL_EXPERT_FIELDS,
    honours=(*_MULTIPLIERS, "attention.scale"),
    config=_gguf_config,
    tensor_names=DECODER_NAMES | MAMBA2_GGUF_NAMES | _EXPERT_NAMES | {"ffn_gate_inp": "block_sparse_moe.router"},
    restore=_restore,
)
_ALL_GGUF = tuple(replace(_GGUF, name=name) for name in ("granite", "granitemoe", "granitehybrid"))
FAMILIES = [Family(model_types=("granitemoehybrid",), network=Granite4, naming=NAMING, gguf=_ALL_GGUF)]
