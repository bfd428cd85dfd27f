"""The language models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: their bases, with positions on three axes."""

from headrace.models.decoder import Decoder
from headrace.models.family import Family
from headrace.models.qwen2 import CHATML, Qwen2
from headrace.models.qwen3 import Qwen3
from headrace.models.qwen_moe import Qwen2Moe, Qwen3Moe
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.gguf.architecture import EXPERT_FIELDS, Architecture

DEEPSTACK_BLOCKS = [8, 16, 24]  # the taps of a tower whose config names none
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


class Deepstack(Decoder):
    """The tower has several taps, and each adds its rows to a medium's tokens after one of the first layers."""

    def layer(self, g: Builder, x: Value, index: int) -> Value:
        x = super().layer(g, x, index)
        return g.add_media(x, (index + 1) * x.width) if index < self._count_taps() else x

    def _count_taps(self) -> int:
        if not (vision := self.fields.section("vision_config")):
            return self.fields.with_defaults(num_deepstack_layers=0).count("num_deepstack_layers")
        taps = vision.get("deepstack_visual_indexes", DEEPSTACK_BLOCKS)
        return len(taps) if isinstance(taps, list) else 0  # the tower refuses anything else


class Qwen3Vl(Deepstack, Qwen3):
    defaults = Qwen3.defaults | _QWEN3_VL | {"mrope_interleaved": True}


class Qwen3VlMoe(Deepstack, Qwen3Moe):
    always_normalizes = True
    defaults = Qwen2Moe.defaults | _QWEN3_VL | {"mrope_interleaved": True}


_DEEPSTACK = "Qwen3-VL adds image features inside its layers"
_TAPS = {"n_deepstack_layers": "num_deepstack_layers"}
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
        gguf=(Architecture("qwen3vl", "qwen3_vl", fields=_TAPS),),
        plain_chat=CHATML,
        prompt_embeds_refusal=_DEEPSTACK,
    ),
    Family(
        model_types=("qwen3_vl_moe",),
        network=Qwen3VlMoe,
        gguf=(Architecture("qwen3vlmoe", "qwen3_vl_moe", fields=EXPERT_FIELDS | _TAPS),),
        plain_chat=CHATML,
        prompt_embeds_refusal=_DEEPSTACK,
    ),
]
