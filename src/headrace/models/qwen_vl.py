"""The language models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: their bases, with positions on three axes."""

from headrace.models.family import Family
from headrace.models.qwen2 import CHATML, Qwen2
from headrace.models.qwen3 import Qwen3
from headrace.models.qwen_moe import Qwen2Moe, Qwen3Moe
from headrace.weights.gguf.architecture import EXPERT_FIELDS, Architecture

_QWEN3_VL = {"max_position_embeddings": 128000, "rope_theta": 5e5}


class Qwen2Vl(Qwen2):
    defaults = Qwen2.defaults | {
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "mrope_section": [16, 24, 24],
    }


class Qwen3Vl(Qwen3):
    defaults = Qwen3.defaults | _QWEN3_VL | {"mrope_interleaved": True}


class Qwen3VlMoe(Qwen3Moe):
    always_normalizes = True
    defaults = Qwen2Moe.defaults | _QWEN3_VL | {"mrope_interleaved": True}


_DEEPSTACK = "Qwen3-VL adds image features inside its layers"
FAMILIES = [
    Family(
        model_types=("qwen2_vl", "qwen2_5_vl"),
        network=Qwen2Vl,
        gguf=(Architecture("qwen2vl", "qwen2_vl"),),
        plain_chat=CHATML,
    ),
    Family(
        model_types=("qwen3_vl",),
        network=Qwen3Vl,
        gguf=(Architecture("qwen3vl", "qwen3_vl"),),
        plain_chat=CHATML,
        prompt_embeds_refusal=_DEEPSTACK,
    ),
    Family(
        model_types=("qwen3_vl_moe",),
        network=Qwen3VlMoe,
        gguf=(Architecture("qwen3vlmoe", "qwen3_vl_moe", fields=EXPERT_FIELDS),),
        plain_chat=CHATML,
        prompt_embeds_refusal=_DEEPSTACK,
    ),
]
