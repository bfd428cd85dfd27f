"""Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on Q, K and V, which no config field mentions."""

from headrace.models.blocks import Trunk
from headrace.models.config import Fields
from headrace.models.llama import Decoder
from headrace.program.builder import Builder


def with_qwen_defaults(fields: Fields) -> Fields:
    fields = fields.with_defaults(
        vocab_size=151936,
        hidden_size=4096,
        intermediate_size=22016,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    if fields.flag("use_sliding_window", False) and fields.get("sliding_window") and not fields.get("layer_types"):
        first_windowed = fields.check.integer("max_window_layers", fields.get("max_window_layers", 28), 0)
        if first_windowed < fields.size("num_hidden_layers"):
            fields.unsupported("use_sliding_window", "sliding windows")
    return fields


def build(g: Builder, fields: Fields) -> Trunk:
    return Decoder(with_qwen_defaults(fields), qkv_bias=True, output_bias=False).build(g)
