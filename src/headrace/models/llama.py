"""Llama, and the decoder that the Qwen families vary."""

from dataclasses import dataclass

from headrace.core.weight import Axis
from headrace.models.blocks import Trunk, gated_mlp, linear, rms_norm
from headrace.models.config import Fields, read_shape
from headrace.models.rope import read_frequencies
from headrace.program.builder import Builder
from headrace.program.ops import Value


@dataclass
class Decoder:
    fields: Fields
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool = False
    qk_norm: bool = False

    def __post_init__(self) -> None:
        self.shape = read_shape(self.fields)
        self.eps = self.fields.positive("rms_norm_eps", 1e-6)
        self.activation = self.fields.activation("silu")
        self.frequencies = read_frequencies(self.fields, self.shape.head_dim)

    def build(self, g: Builder) -> Trunk:
        shape, model = self.shape, g.at("model")
        g.skip("*.rotary_emb.inv_freq")
        embedding = model.weight("embed_tokens.weight", shape.vocab, shape.hidden)
        x = model.embed(embedding)
        for layer in model.layers(shape.num_layers):
            normed = rms_norm(layer.at("input_layernorm"), x, shape.hidden, self.eps)
            x = layer.add(x, self.attention(layer.at("self_attn"), normed))
            normed = rms_norm(layer.at("post_attention_layernorm"), x, shape.hidden, self.eps)
            x = layer.add(
                x, gated_mlp(layer.at("mlp"), normed, shape.hidden, shape.ffn, self.activation, bias=self.mlp_bias)
            )
        return Trunk(shape, rms_norm(model.at("norm"), x, shape.hidden, self.eps), embedding)

    def attention(self, g: Builder, x: Value) -> Value:
        shape = self.shape
        q = linear(g.at("q_proj"), x, shape.q_heads, shape.hidden, bias=self.qkv_bias)
        k = linear(g.at("k_proj"), x, shape.kv_heads, shape.hidden, bias=self.qkv_bias)
        v = linear(g.at("v_proj"), x, shape.kv_heads, shape.hidden, bias=self.qkv_bias)
        if self.qk_norm:
            q = rms_norm(g.at("q_norm"), q, Axis("head_dim", shape.head_dim), self.eps)
            k = rms_norm(g.at("k_norm"), k, Axis("head_dim", shape.head_dim), self.eps)
        q, k = (g.rope(heads, head_dim=shape.head_dim, frequencies=self.frequencies) for heads in (q, k))
        mixed = g.attention(q, k, v, head_dim=shape.head_dim)
        return linear(g.at("o_proj"), mixed, shape.hidden, shape.q_heads, bias=self.output_bias)


def build(g: Builder, fields: Fields) -> Trunk:
    fields = fields.with_defaults(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
        max_position_embeddings=2048,
    )
    bias = fields.flag("attention_bias", False)
    return Decoder(fields, qkv_bias=bias, output_bias=bias, mlp_bias=fields.flag("mlp_bias", False)).build(g)
