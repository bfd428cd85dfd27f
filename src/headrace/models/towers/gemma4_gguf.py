"""Gemma 4's vision tower, as an mmproj file holds it. What a file leaves out is as in every published checkpoint."""

from typing import Any

from headrace.weights.floats import as_floats
from headrace.weights.gguf.architecture import Settings
from headrace.weights.gguf.projector import Projector
from headrace.weights.tensor import Tensors

_LAYER = "vision_tower.encoder.layers.{}"
_MATRICES = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "attn_out": "self_attn.o_proj",
}
_NORMS = {
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_NAMES = {
    **{f"v.blk.{{}}.{ours}": f"{_LAYER}.{name}" for ours, name in (_MATRICES | _NORMS).items()},
    **{f"v.blk.{{}}.{ours}.weight": f"{_LAYER}.{name}.linear.weight" for ours, name in _MATRICES.items()},
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    "mm.input_projection": "embed_vision.embedding_projection",
}


def _config(settings: Settings) -> dict[str, Any]:
    def size(name: str, axis: int) -> int:
        shape = tensor.shape if (tensor := settings.tensors.get(name)) else ()
        return settings.check.integer(f"the size of {name}", shape[axis] if axis < len(shape) else None, 1)

    head_dim = size("v.blk.0.attn_q_norm.weight", 0)
    vision = {
        "hidden_size": settings.size("vision.embedding_length"),
        "intermediate_size": settings.size("vision.feed_forward_length"),
        "num_hidden_layers": settings.size("vision.block_count"),
        "num_attention_heads": settings.size("vision.attention.head_count"),
        "num_key_value_heads": size("v.blk.0.attn_k.weight", 0) // head_dim,
        "head_dim": head_dim,
        "rms_norm_eps": settings.values.get("vision.attention.layer_norm_epsilon"),
        "patch_size": settings.size("vision.patch_size"),
        "pooling_kernel_size": settings.size("vision.projector.scale_factor", 3),
        "position_embedding_size": size("v.position_embd.weight", 1),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in settings.tensors,
        "standardize": "v.std_bias" in settings.tensors,
    }
    return {"vision_config": vision, "pad_token_id": 0}


def _restore(tensors: Tensors, settings: Settings) -> None:
    """The converter has made the patches' matrix a convolution, with the channels first."""
    if (kernel := tensors.get("v.patch_embd.weight")) and len(kernel.shape) == 4:
        width = kernel.shape[1] * kernel.shape[2] * kernel.shape[3]
        matrix = as_floats(kernel).each_row((width,), lambda rows: rows.transpose(0, 2, 3, 1).reshape(-1, width))
        tensors["v.patch_embd.weight"] = matrix


GEMMA4 = Projector("gemma4v", language_types=("gemma4",), config=_config, tensor_names=_NAMES, restore=_restore)
