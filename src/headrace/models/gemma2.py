"""Gemma 2: a norm before and after each branch, scaled embeddings, windows in turn, and soft caps."""

from dataclasses import replace
from functools import partial
from typing import Any

from headrace.core.weight import Weight
from headrace.models.blocks import Trunk
from headrace.models.decoder import Decoder
from headrace.models.family import Family
from headrace.models.rope import Scores
from headrace.program.builder import Builder
from headrace.program.ops import Value, Visibility
from headrace.weights.gguf.architecture import DECODER_NAMES, Architecture, Settings
from headrace.weights.gguf.layer import Layer


class Gemma2(Decoder):
    norm_offset = 1.0
    activation_field = "hidden_activation"
    defaults = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }

    def default_kind(self, index: int) -> str:
        return "full_attention" if index % 2 else "sliding_attention"

    def cap(self, name: str) -> float:
        return 0.0 if self.fields.get(name) is None else self.fields.positive(name)

    def build(self, g: Builder) -> Trunk:
        return replace(super().build(g), logit_cap=self.cap("final_logit_softcapping"))

    def embed(self, model: Builder, table: Weight) -> Value:
        return model.embed(table, scale=self.shape.hidden.size**0.5)

    def scores(self, g: Builder) -> Scores:
        scale = self.fields.positive("query_pre_attn_scalar", 256) ** -0.5
        return Scores(scale=scale, cap=self.cap("attn_logit_softcapping"))

    def visibility(self, index: int) -> Visibility:
        if self.fields.get("use_bidirectional_attention"):
            self.fields.unsupported("use_bidirectional_attention", "it for this family")
        return super().visibility(index)

    def layer(self, g: Builder, x: Value, index: int) -> Value:
        mixed = self.mix(g, self.norm(g.at("input_layernorm"), x), index)
        x = g.add(x, self.norm(g.at("post_attention_layernorm"), mixed))
        return g.add(x, self.norm(g.at("post_feedforward_layernorm"), self.feed_forward(g, x, index)))

    def feed_forward(self, layer: Builder, x: Value, index: int) -> Value:
        return self.mlp(layer.at("mlp"), self.norm(layer.at("pre_feedforward_layernorm"), x), index)


def gguf_config(settings: Settings, *, period: int, layers_of_27b: int) -> dict[str, Any]:
    """No file has the scale of its scores. That of the 27B models, which their depth tells, is not the head's size."""
    per_head = settings.size("embedding_length") // settings.size("attention.head_count")
    head_dim = per_head if settings.num_blocks == layers_of_27b else settings.size("attention.key_length", per_head)
    return {"query_pre_attn_scalar": head_dim, "layer_types": settings.window_kinds(period)}


def _restore(layer: Layer) -> None:
    layer.split_qkv()
    layer.restore_norms()


GGUF = Architecture(
    "gemma2",
    "gemma2",
    fields={
        "attention.sliding_window": "sliding_window",
        **{name: name for name in ("attn_logit_softcapping", "final_logit_softcapping")},
    },
    config=partial(gguf_config, period=2, layers_of_27b=46),
    tensor_names=DECODER_NAMES
    | {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"},
    restore=_restore,
)
FAMILIES = [Family(model_types=("gemma2",), network=Gemma2, ties_embeddings=True, gguf=(GGUF,))]
