"""GPT-NeoX and Pythia."""

from collections.abc import Sequence

from headrace.core.weight import Axis
from headrace.models.blocks import Trunk, layer_norm, linear
from headrace.models.config import Fields, Shape, read_shape
from headrace.models.rope import read_frequencies
from headrace.program.builder import Builder
from headrace.program.ops import Value


def build(g: Builder, fields: Fields) -> Trunk:
    fields = fields.with_defaults(
        vocab_size=50432,
        hidden_size=6144,
        intermediate_size=24576,
        num_hidden_layers=44,
        num_attention_heads=64,
        max_position_embeddings=2048,
    )
    shape, eps, activation = read_shape(fields), fields.positive("layer_norm_eps", 1e-5), fields.activation("gelu")
    share = fields.positive("rotary_pct", 0.25)
    frequencies = read_frequencies(fields, shape.head_dim, theta_field="rotary_emb_base", default_share=share)
    parallel, bias = fields.flag("use_parallel_residual", True), fields.flag("attention_bias", True)

    g.skip("*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq")
    model = g.at("gpt_neox")
    embedding = model.weight("embed_in.weight", shape.vocab, shape.hidden)
    x = model.embed(embedding)
    for layer in model.layers(shape.num_layers):
        normed = layer_norm(layer.at("input_layernorm"), x, shape.hidden, eps)
        attended = layer.add(x, _attention(layer.at("attention"), normed, shape, frequencies, bias=bias))
        normed = layer_norm(layer.at("post_attention_layernorm"), x if parallel else attended, shape.hidden, eps)
        inner = layer.act(linear(layer.at("mlp.dense_h_to_4h"), normed, shape.ffn, shape.hidden, bias=True), activation)
        x = layer.add(attended, linear(layer.at("mlp.dense_4h_to_h"), inner, shape.hidden, shape.ffn, bias=True))
    return Trunk(shape, layer_norm(model.at("final_layer_norm"), x, shape.hidden, eps), embedding, "embed_out")


def _attention(g: Builder, x: Value, shape: Shape, frequencies: Sequence[float], *, bias: bool) -> Value:
    size = shape.head_dim
    fused, outputs = g.at("query_key_value"), Axis("qkv_heads", 3 * shape.q_heads.size)

    def project(part: int) -> Value:
        rows = [range(first, first + size) for first in range(part * size, outputs.size, 3 * size)]  # [head, 3, size]
        weight = fused.weight("weight", outputs, shape.hidden).take(rows)
        return fused.linear(x, weight, fused.weight("bias", outputs).take(rows) if bias else None)

    q, k, v = project(0), project(1), project(2)
    q, k = (g.rope(heads, head_dim=size, frequencies=frequencies) for heads in (q, k))
    # A float16 cache moves Pythia-70m's logprobs by up to 0.69.
    mixed = g.attention(q, k, v, head_dim=size, wide_cache=True)
    return linear(g.at("dense"), mixed, shape.hidden, shape.q_heads, bias=bias)
