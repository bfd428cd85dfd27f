"""GPT-NeoX and Pythia."""

from headrace.models.blocks import Trunk, interleaved_rows, layer_norm, linear, linear_rows
from headrace.models.config import Fields, read_shape
from headrace.models.family import Family
from headrace.models.rope import read_rotary
from headrace.program.builder import Builder
from headrace.program.ops import Value, Visibility
from headrace.weights.gguf.architecture import DECODER_NAMES, Architecture


class GptNeox:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields = fields.with_defaults(
            vocab_size=50432,
            hidden_size=6144,
            intermediate_size=24576,
            num_hidden_layers=44,
            num_attention_heads=64,
            max_position_embeddings=2048,
        )
        self.shape = read_shape(fields)
        share = fields.positive("rotary_pct", 0.25)
        self.rotary = read_rotary(fields, self.shape.head_dim, theta_field="rotary_emb_base", default_share=share)

    def build(self, g: Builder) -> Trunk:
        fields, shape, model = self.fields, self.shape, g.at("gpt_neox")
        eps, activation = fields.positive("layer_norm_eps", 1e-5), fields.activation("gelu")
        parallel = fields.flag("use_parallel_residual", True)
        g.skip("*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq")
        embedding = model.weight("embed_in.weight", shape.vocab, shape.hidden)
        x = model.embed(embedding)
        for layer in model.layers(shape.num_layers):
            normed = layer_norm(layer.at("input_layernorm"), x, shape.hidden, eps)
            attended = layer.add(x, self._attention(layer.at("attention"), normed))
            normed = layer_norm(layer.at("post_attention_layernorm"), x if parallel else attended, shape.hidden, eps)
            inner = layer.act(
                linear(layer.at("mlp.dense_h_to_4h"), normed, shape.ffn, shape.hidden, bias=True), activation
            )
            x = layer.add(attended, linear(layer.at("mlp.dense_4h_to_h"), inner, shape.hidden, shape.ffn, bias=True))
        return Trunk(
            shape, self.rotary, layer_norm(model.at("final_layer_norm"), x, shape.hidden, eps), embedding, "embed_out"
        )

    def _attention(self, g: Builder, x: Value) -> Value:
        shape, bias = self.shape, self.fields.flag("attention_bias", True)
        parts = interleaved_rows(shape.num_heads, [shape.head_dim] * 3)
        q, k, v = linear_rows(g.at("query_key_value"), x, parts, shape.hidden, bias=bias)
        mixed = self.rotary.attend(g, q, k, v, Visibility(self.fields.flag("is_causal", True)))
        return linear(g.at("dense"), mixed, shape.hidden, shape.q_heads, bias=bias)


_GGUF = Architecture(
    "gptneox",
    "gpt_neox",
    fields={"use_parallel_residual": "use_parallel_residual"},
    tensor_names={
        **DECODER_NAMES,
        "token_embd": "gpt_neox.embed_in",
        "output_norm": "gpt_neox.final_layer_norm",
        "output": "embed_out",
        "blk": "gpt_neox.layers",
        "attn_qkv": "attention.query_key_value",
        "attn_output": "attention.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    },
    restore=lambda layer: layer.shuffle("attn_qkv", 3, layer.num_heads, layer.head_dim),  # back to head by head
)
FAMILIES = [
    Family(
        model_types=("gpt_neox",),
        network=GptNeox,
        cache_type="float32",  # a float16 cache moves Pythia-70m's logprobs by up to 0.69
        other_tensor_names={"embed_out.weight": "lm_head.weight"},  # as transformers 5 calls it
        gguf=(_GGUF,),
    )
]
