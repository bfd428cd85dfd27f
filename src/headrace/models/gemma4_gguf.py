"""Gemma 4's GGUF files."""

from dataclasses import replace
from typing import Any

from headrace.models import gemma3
from headrace.weights.gguf.architecture import Settings


def _gguf_config(settings: Settings) -> dict[str, Any]:
    kinds, widths = settings.window_kinds(6), settings.per_layer("feed_forward_length")
    head_dims = {
        "full_attention": settings.size("attention.key_length"),
        "sliding_attention": settings.size("attention.key_length_swa"),
    }
    heads = settings.per_layer("attention.head_count_kv", settings.size("attention.head_count"))
    side_width = settings.size("embedding_length_per_layer_input", 0, low=0)
    return {
        "layer_types": kinds,
        # No file records this. It is true of the published models, in which the small ones have per-layer inputs.
        "use_bidirectional_attention": None if side_width else "vision",
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": count}
            for index, (kind, count) in enumerate(zip(kinds, heads, strict=False))
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "attention_k_eq_v": any(
            name.endswith("attn_k.weight") and name.replace("attn_k", "attn_v") not in settings.tensors
            for name in settings.tensors
        ),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in settings.tensors,
        "hidden_size_per_layer_input": side_width,
        "vocab_size_per_layer_input": settings.tensors.get(
            "per_layer_token_embd.weight", settings.tensors["token_embd.weight"]
        ).shape[0],
    }


_GGUF_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
    **{f"ffn_{name}_exps": f"experts.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
GGUF = replace(
    gemma3.GGUF,
    name="gemma4",
    model_type="gemma4",
    fields={
        **gemma3.GGUF.fields,
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
    },
    config=_gguf_config,
    tensor_names={**gemma3.GGUF.tensor_names, **_GGUF_NAMES},
    restore=lambda layer: None,  # its norms have no offset
)
