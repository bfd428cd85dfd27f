"""Llama."""

from typing import Any, ClassVar

from headrace.models.decoder import Decoder
from headrace.models.family import Family
from headrace.weights.gguf.architecture import LOCAL_EXPERT_FIELDS, Architecture, Settings
from headrace.weights.gguf.layer import Layer
from headrace.weights.tensorrt import DECODER_FIELDS, Variant


class Llama(Decoder):
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention",)
    defaults = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }


def restore_rotary_halves(layer: Layer) -> None:
    """Conversion to GGUF makes neighbours of the two dimensions that rotate together."""
    layer.split_qkv()
    for stem, num_heads in (("attn_q", layer.num_heads), ("attn_k", layer.num_kv_heads)):
        layer.shuffle(stem, num_heads, layer.head_dim // 2, 2, 1)


def _gguf_config(settings: Settings) -> dict[str, Any]:
    """Mistral's and Mixtral's files have this architecture too. Neither records a window."""
    return {"model_type": "mixtral"} if settings.size("expert_count", 0, low=0) else {}


_GGUF = Architecture("llama", "llama", fields=LOCAL_EXPERT_FIELDS, config=_gguf_config, restore=restore_rotary_halves)
FAMILIES = [
    Family(
        model_types=("llama",),
        network=Llama,
        wrappers=("idefics3", "smolvlm", "llava", "llava_next"),
        gguf=(_GGUF,),
        tensorrt=Variant(class_prefix="llama", fields=DECODER_FIELDS | {"attn_bias": "attention_bias"}),
    )
]
