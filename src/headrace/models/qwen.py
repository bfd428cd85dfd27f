"""The first Qwen."""

import math
from dataclasses import replace
from functools import partial

from headrace.core.weight import Axis
from headrace.models.blocks import Trunk, interleaved_rows, linear, linear_rows
from headrace.models.config import Fields, read_shape
from headrace.models.family import Family
from headrace.models.qwen2 import CHATML
from headrace.models.rope import Rotary, read_rotary, stretched
from headrace.program.builder import Builder
from headrace.program.ops import Value, Visibility
from headrace.text.split_patterns import QWEN_SPLIT
from headrace.text.vocabulary_files import BareVocabulary
from headrace.weights.gguf.architecture import Architecture
from headrace.weights.tensorrt import Variant

# The first release's names for the sizes.
_OLD_NAMES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "intermediate_size": "ffn_hidden_size",
    "max_position_embeddings": "n_positions",
    "head_dim": "kv_channels",
}


class Qwen:
    def __init__(self, fields: Fields) -> None:
        fields = fields.with_defaults(**{new: fields.get(old) for new, old in _OLD_NAMES.items() if fields.get(old)})
        self.trained_length = fields.check.integer("seq_length", fields.get("seq_length", 8192), 2, 1 << 24)
        self.fields = fields = fields.with_defaults(
            vocab_size=151936, intermediate_size=22016, max_position_embeddings=8192
        )
        for name, usual in (("scale_attn_weights", True), ("apply_residual_connection_post_layernorm", False)):
            if fields.flag(name, usual) != usual:
                fields.unsupported(name, "that variant of Qwen")
        self.shape = read_shape(fields)

    def build(self, g: Builder) -> Trunk:
        fields, shape, rotary, model = self.fields, self.shape, self._rotary(), g.at("transformer")
        hidden, ffn = shape.hidden, Axis("ffn", max(1, shape.ffn.size // 2))  # the config counts both projections
        eps, bias = fields.positive("layer_norm_epsilon", 1e-6), not fields.flag("no_bias", True)

        def norm(scope: Builder, x: Value) -> Value:
            return scope.norm(x, scope.weight("weight", hidden), eps=eps)

        g.skip("*.rotary_emb.inv_freq", "*.attn.masked_bias", "*.attn.bias")
        embedding = model.weight("wte.weight", shape.vocab, hidden)
        x = model.embed(embedding)
        for layer in model.layers(shape.num_layers, "h"):
            parts = interleaved_rows(1, [shape.q_heads.size] * 3)
            q, k, v = linear_rows(layer.at("attn.c_attn"), norm(layer.at("ln_1"), x), parts, hidden, bias=True)
            if fields.flag("use_logn_attn", True):
                q = layer.length_scale(q, self.trained_length, dual_chunk=False)
            mixed = rotary.attend(layer.at("attn"), q, k, v, Visibility(fields.flag("is_causal", True)))
            x = layer.add(x, linear(layer.at("attn.c_proj"), mixed, hidden, shape.q_heads, bias=bias))
            normed = norm(layer.at("ln_2"), x)
            gate, up = (linear(layer.at(name), normed, ffn, hidden, bias=bias) for name in ("mlp.w2", "mlp.w1"))
            x = layer.add(
                x, linear(layer.at("mlp.c_proj"), layer.mul(layer.act(gate, "silu"), up), hidden, ffn, bias=bias)
            )
        return Trunk(shape, rotary, norm(model.at("ln_f"), x), embedding)

    def _rotary(self) -> Rotary:
        fields, trained = self.fields, self.trained_length
        share = fields.positive("rotary_pct", 1.0)
        rotary = read_rotary(fields, self.shape.head_dim, theta_field="rotary_emb_base", default_share=share)
        width = 2 * len(rotary.rotation.frequencies)
        dynamic = partial(_dynamic_frequencies, rotary.base, width, trained)
        rotary = replace(rotary, context_length=max(rotary.context_length, trained))
        return replace(rotary, dynamic=dynamic) if fields.flag("use_dynamic_ntk", True) else rotary


def _dynamic_frequencies(base: float, width: int, trained: int, length: int) -> tuple[float, ...]:
    return stretched(base, width, 2 ** math.ceil(math.log2(length / trained) + 1) - 1)


# Converted checkpoints do not say where these scalings would begin.
_UNSCALED = {"use_logn_attn": False, "use_dynamic_ntk": False}
_GGUF = Architecture(
    "qwen",
    "qwen",
    fields={"attention.layer_norm_rms_epsilon": "layer_norm_epsilon"},
    config=lambda settings: _UNSCALED,
    tensor_names={
        "token_embd": "transformer.wte",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
        "blk": "transformer.h",
        "attn_norm": "ln_1",
        "ffn_norm": "ln_2",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_gate": "mlp.w2",
        "ffn_up": "mlp.w1",
        "ffn_down": "mlp.c_proj",
    },
    restore=lambda layer: None,
)
_TENSORRT = Variant(
    fields={"head_size": "kv_channels", "norm_epsilon": "layer_norm_epsilon", "rotary_base": "rotary_emb_base"},
    defaults=_UNSCALED,
    renamed_modules={
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
        "model.layers": "transformer.h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn.o_proj": "attn.c_proj",
        "mlp.gate_proj": "mlp.w2",
        "mlp.up_proj": "mlp.w1",
        "mlp.down_proj": "mlp.c_proj",
    },
    fused_qkv="attn.c_attn",
)
_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205)))
_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
)
FAMILIES = [
    Family(
        model_types=("qwen",),
        network=Qwen,
        gguf=(_GGUF,),
        tensorrt=_TENSORRT,
        vocabulary=BareVocabulary(filename="qwen.tiktoken", split=QWEN_SPLIT, special_tokens=_SPECIAL_TOKENS),
        plain_chat=replace(CHATML, template=_DEFAULT_SYSTEM + CHATML.template, ends_any_template=True),
    )
]
