"""Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on Q, K and V, which no config field mentions."""

from headrace.models.config import Fields
from headrace.models.decoder import Decoder
from headrace.models.family import Family, PlainChat
from headrace.text.split_patterns import QWEN_SPLIT
from headrace.text.vocabulary_files import BareVocabulary
from headrace.weights.gguf.architecture import Architecture
from headrace.weights.tensorrt import Variant

CHATML = PlainChat(
    template=(
        "{% for message in messages %}"
        "{{ '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    end_tokens=("<|im_start|>", "<|im_end|>"),
)


class Qwen2(Decoder):
    defaults = {
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        if not self.qk_norm:  # Qwen3, which has the norms, goes by attention_bias
            self.qkv_bias, self.output_bias = fields.flag("qkv_bias", True), False

    def slides(self, index: int) -> bool:
        return index >= self.fields.count("max_window_layers")


FAMILIES = [
    Family(
        model_types=("qwen2",),
        network=Qwen2,
        wrappers=("llava_onevision", "qwen2_audio"),
        gguf=(Architecture("qwen2", "qwen2"),),
        tensorrt=Variant(class_prefix="qwen2for"),
        vocabulary=BareVocabulary(filename="merges.txt", split=QWEN_SPLIT, class_prefix="Qwen"),
        plain_chat=CHATML,
    )
]
