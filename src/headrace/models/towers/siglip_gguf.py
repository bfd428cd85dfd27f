"""The towers that are built on SigLIP or CLIP, as mmproj files hold them."""

from typing import Any

import numpy as np

from headrace.models.gemma3 import IMAGE_TOKENS
from headrace.models.towers.blocks import constant
from headrace.weights.floats import as_floats
from headrace.weights.gguf.architecture import Settings
from headrace.weights.gguf.projector import Projector
from headrace.weights.tensor import Tensors

_BLOCK = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
}
_NAMES = {
    "v.class_embd": "vision_model.embeddings.class_embedding",
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    "v.pre_ln": "vision_model.pre_layrnorm",
    "v.post_ln": "vision_model.post_layernorm",
    **{f"v.blk.{{}}.{ours}": f"vision_model.encoder.layers.{{}}.{name}" for ours, name in _BLOCK.items()},
}
_FIELDS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "image_size": "image_size",
    "patch_size": "patch_size",
}


def _vision(settings: Settings) -> dict[str, Any]:
    return settings.renamed(_FIELDS, "vision.")


def _smolvlm_config(settings: Settings) -> dict[str, Any]:
    """The converter writes 1e-5 as the epsilon of every such model, but the published ones have 1e-6."""
    vision = _vision(settings) | {"layer_norm_eps": 1e-6}
    return {"vision_config": vision, "scale_factor": settings.size("vision.projector.scale_factor", 2)}


def _smolvlm_processor(settings: Settings) -> dict[str, dict[str, Any]]:
    edge = settings.size("vision.preproc_image_size", 4 * settings.size("vision.image_size"))
    return {"image": {"size": {"longest_edge": edge}}}


def _gemma3_config(settings: Settings) -> dict[str, Any]:
    side = settings.size("vision.image_size") // settings.size("vision.patch_size")
    count = (side // settings.size("vision.projector.scale_factor", 4)) ** 2
    settings.check.integer("the count of an image's tokens", count, 1, IMAGE_TOKENS)
    return {"vision_config": _vision(settings), "mm_tokens_per_image": count}


def _restore_gemma3(tensors: Tensors, settings: Settings) -> None:
    if norm := tensors.get("mm.soft_emb_norm.weight"):  # to which the converter has added its offset
        tensors["mm.soft_emb_norm.weight"] = constant(as_floats(norm).whole() - np.float32(1))


def _llava_config(settings: Settings) -> dict[str, Any]:
    """The converter has dropped the layers after the last one that is read."""
    is_clip = "v.class_embd" in settings.tensors
    activation = "gelu_pytorch_tanh" if settings.values.get("use_gelu") or not is_clip else "quick_gelu"
    kind = {"model_type": "clip_vision_model" if is_clip else "siglip_vision_model", "hidden_act": activation}
    sides = settings.array("vision.image_grid_pinpoints") if "model.image_newline" in settings.tensors else []
    return {
        "vision_config": _vision(settings) | kind,
        "vision_feature_layer": settings.array("vision.feature_layer") or -1,
        "vision_feature_select_strategy": "default" if is_clip else "full",
        "multimodal_projector_bias": "mm.0.bias" in settings.tensors,
        "image_grid_pinpoints": [sides[index : index + 2] for index in range(0, len(sides), 2)],
    }


SMOLVLM = Projector(
    "idefics3",
    language_types=("llama",),
    config=_smolvlm_config,
    processor=_smolvlm_processor,
    tensor_names=_NAMES | {"mm.model.fc": "connector.modality_projection.proj"},
)
GEMMA3 = Projector(
    "gemma3",
    language_types=("gemma3",),
    config=_gemma3_config,
    tensor_names=_NAMES
    | {
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    },
    restore=_restore_gemma3,
)
LLAVA = Projector(
    "mlp",
    language_types=("llama", "qwen2", "phi3", "granite"),
    config=_llava_config,
    processor=lambda _: {"image": {"do_pad": True}},  # as LLaVA 1.5 was trained, and as llama.cpp runs it
    tensor_names=_NAMES | {"mm.0": "multi_modal_projector.linear_1", "mm.2": "multi_modal_projector.linear_2"},
)
