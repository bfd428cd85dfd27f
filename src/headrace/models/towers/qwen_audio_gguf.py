"""The mmproj files of Qwen2-Audio and Qwen3-ASR."""

from typing import Any

from headrace.weights.gguf.architecture import Settings
from headrace.weights.gguf.projector import Projector
from headrace.weights.tensor import Tensors

_FIELDS = {
    "embedding_length": "d_model",
    "feed_forward_length": "encoder_ffn_dim",
    "block_count": "encoder_layers",
    "attention.head_count": "encoder_attention_heads",
    "num_mel_bins": "num_mel_bins",
}
_LAYER = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "ln1": "self_attn_layer_norm",
    "ln2": "final_layer_norm",
    "ffn_up": "fc1",
    "ffn_down": "fc2",
}
_SHARED = {
    **{f"a.blk.{{}}.{stored}": f"audio_tower.layers.{{}}.{original}" for stored, original in _LAYER.items()},
    "a.position_embd": "audio_tower.embed_positions",
}


def _config(settings: Settings, field: str, tensor_name: str) -> dict[str, Any]:
    """No setting holds `field`, which is the length of that tensor."""
    tensor = settings.tensors.get(tensor_name)
    return {"audio_config": settings.renamed(_FIELDS, "audio.") | ({field: tensor.shape[0]} if tensor else {})}


def _flatten_biases(tensors: Tensors, settings: Settings) -> None:
    """The converter gives those of convolutions further axes of size 1."""
    for name, tensor in tensors.items():
        if name.endswith(".bias") and set(tensor.shape[1:]) == {1}:
            tensors[name] = tensor.each_row((), lambda rows: rows.ravel())


QWEN2 = Projector(
    "qwen2a",
    language_types=("qwen2",),
    config=lambda settings: _config(settings, "max_source_positions", "a.position_embd.weight"),
    tensor_names=_SHARED
    | {
        "a.conv1d.{}": "audio_tower.conv{}",
        "a.post_ln": "audio_tower.layer_norm",
        "mm.a.fc": "multi_modal_projector.linear",
    },
    restore=_flatten_biases,
)
QWEN3 = Projector(
    "qwen3a",
    language_types=("qwen3_vl",),
    config=lambda settings: _config(settings, "downsample_hidden_size", "a.conv2d.1.weight"),
    tensor_names=_SHARED
    | {
        "a.conv2d.{}": "audio_tower.conv2d{}",
        "a.conv_out": "audio_tower.conv_out",
        "a.post_ln": "audio_tower.ln_post",
        "mm.a.mlp.{}": "audio_tower.proj{}",
    },
    restore=_flatten_biases,
)
