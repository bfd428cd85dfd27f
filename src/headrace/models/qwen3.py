"""Qwen3: each query and key head is normalised, and the head size is independent of the hidden size."""

from headrace.models.blocks import Trunk
from headrace.models.config import Fields
from headrace.models.llama import Decoder
from headrace.models.qwen2 import with_qwen_defaults
from headrace.program.builder import Builder


def build(g: Builder, fields: Fields) -> Trunk:
    fields = with_qwen_defaults(fields).with_defaults(head_dim=128)
    bias = fields.flag("attention_bias", False)
    return Decoder(fields, qkv_bias=bias, output_bias=bias, qk_norm=True).build(g)
