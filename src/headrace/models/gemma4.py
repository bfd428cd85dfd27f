"""Gemma 4: Gemma 3 with heads that differ by layer, shared caches, embeddings for each layer, and experts."""

from dataclasses import replace

from headrace.core.weight import Axis, Weight
from headrace.models.blocks import experts, gated_mlp, linear, router
from headrace.models.config import MAX_HEAD_DIM, Fields, Shape
from headrace.models.family import Family
from headrace.models.gemma3 import Gemma3
from headrace.models.gemma4_gguf import GGUF
from headrace.program.builder import Builder
from headrace.program.ops import Value

MAX_IMAGE_TOKENS = 1120


class Gemma4(Gemma3):
    norm_offset = 0.0
    defaults = Gemma3.defaults | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
    }

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        count = self.shape.num_layers
        self.kinds = [*self.kinds[: count - 1], "full_attention"]  # whatever the config says of the last
        self.first_shared = count - self.fields.count("num_kv_shared_layers")
        if self.first_shared < 1 or {*self.kinds[: self.first_shared]} != {*self.kinds}:
            fields.unsupported("num_kv_shared_layers", "a layer that has no earlier one of its kind to share with")
        self.side = Axis("ffn", self.fields.count("hidden_size_per_layer_input"))
        self.cached: dict[str, tuple[Value, Value]] = {}  # the latest keys and values of each kind of layer

    @property
    def is_bidirectional(self) -> bool:
        name = "use_bidirectional_attention"  # "vision" is among an image's tokens only
        return self.fields.check.choice(name, self.fields.get(name, "vision"), ("all", "vision")) == "all"

    def longest_span(self, index: int) -> int:
        """The larger models let an image's tokens see each other both ways, but only in the layers with a window."""
        has_spans = self.fields.get("use_bidirectional_attention") == "vision"
        return MAX_IMAGE_TOKENS if has_spans and self.kinds[index] == "sliding_attention" else 0

    def embed(self, model: Builder, table: Weight) -> Value:
        model.skip("*embed_vision.*", "*embed_audio.*", "*vision_embedder.*")
        x, hidden, side = super().embed(model, table), self.shape.hidden, self.side
        if side.size:
            rows = Axis("vocab", self.fields.size("vocab_size_per_layer_input", 262144))
            if rows.size < table.shape[0]:
                self.fields.check.refuse("vocab_size_per_layer_input", rows.size, "at least vocab_size")
            every = Axis("ffn", self.shape.num_layers * side.size)
            own = model.lookup(model.weight("embed_tokens_per_layer.weight", rows, every), by="token")
            projected = linear(model.at("per_layer_model_projection"), x, every, hidden, bias=False)
            normed = self.norm(model.at("per_layer_projection_norm"), model.scale(projected, hidden.size**-0.5), side)
            self.layer_inputs = model.scale(model.add(normed, model.scale(own, side.size**0.5)), 0.5**0.5)
        return x

    def layer(self, g: Builder, x: Value, index: int) -> Value:
        x, hidden, side = super().layer(g, x, index), self.shape.hidden, self.side
        if side.size:
            gate = g.act(linear(g.at("per_layer_input_gate"), x, side, hidden, bias=False), self.activation)
            gated = g.mul(gate, g.columns(self.layer_inputs, index * side.size, side.size))
            projected = linear(g.at("per_layer_projection"), gated, hidden, side, bias=False)
            x = g.add(x, self.norm(g.at("post_per_layer_input_norm"), projected))
        return g.scale(x, weight=g.weight("layer_scalar", Axis("one", 1)))

    def mix(self, layer: Builder, x: Value, index: int) -> Value:
        g, kind, bias = layer.at("self_attn"), self.kinds[index], self.qkv_bias
        shape = _layer_shape(self.fields, self.shape, index, kind)
        head, rotation = Axis("head_dim", shape.head_dim), self.rotary_of_kind(kind, shape.head_dim).rotation
        q = linear(g.at("q_proj"), x, shape.q_heads, shape.hidden, bias=bias)
        if index < self.first_shared:
            k = v = linear(g.at("k_proj"), x, shape.kv_heads, shape.hidden, bias=bias)
            if kind != "full_attention" or not self.fields.flag("attention_k_eq_v", False):
                v = linear(g.at("v_proj"), x, shape.kv_heads, shape.hidden, bias=bias)
            k = g.rope(self.norm(g.at("k_norm"), k, head), head.size, rotation)
            self.cached[kind] = k, g.rms(v, head.size, eps=self.eps)
        else:
            g.skip(f"{g.scope}.[kv]_proj.*", f"{g.scope}.k_norm.*")
        q = g.rope(self.norm(g.at("q_norm"), q, head), head.size, rotation)
        mixed = g.attention([q], *self.cached[kind], head_dim=head.size, visibility=self.visibility(index), scale=1)
        return linear(g.at("o_proj"), mixed, shape.hidden, shape.q_heads, bias=bias)

    def mlp(self, g: Builder, x: Value, index: int) -> Value:
        is_wide = self.fields.flag("use_double_wide_mlp", False) and index >= self.first_shared
        ffn = Axis("ffn", self.shape.ffn.size * (1 + is_wide))
        return gated_mlp(g, x, self.shape.hidden, ffn, self.activation, bias=False)

    def feed_forward(self, layer: Builder, x: Value, index: int) -> Value:
        fields, hidden, dense = self.fields, self.shape.hidden, super().feed_forward(layer, x, index)
        if not fields.flag("enable_moe_block", False):
            return dense
        count, ffn = fields.size("num_experts"), Axis("ffn", fields.size("moe_intermediate_size"))
        top_k = fields.size("top_k_experts", high=count)
        unit = layer.rms(x, hidden.size, eps=self.eps)
        judged = layer.scale(unit, hidden.size**-0.5, layer.weight("router.scale", hidden))
        logits = router(layer.at("router.proj"), judged, count)
        scales = layer.weight("router.per_expert_scale", Axis("gates", count))
        normed = self.norm(layer.at("pre_feedforward_layernorm_2"), x)
        routed = experts(layer, normed, logits, ffn, self.activation, top_k=top_k, scales=scales)
        dense = self.norm(layer.at("post_feedforward_layernorm_1"), dense)
        return layer.add(dense, self.norm(layer.at("post_feedforward_layernorm_2"), routed))


class Gemma4Unified(Gemma4):
    defaults = Gemma4.defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }

    def longest_span(self, index: int) -> int:
        """It takes only text."""
        return 0


def _layer_shape(fields: Fields, shape: Shape, index: int, kind: str) -> Shape:
    """A config gives the heads of any layer in per_layer_config, or else those of the global layers in two fields."""
    if "per_layer_config" in fields.values:
        layers = Fields(fields.section("per_layer_config"), f"per_layer_config of {fields.origin}")
        keys = [key for key in layers.values if key.lstrip("0") == str(index).lstrip("0")]
        own = Fields(layers.section(keys[0]) if keys else {}, layers.origin)
        for name in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            own.unsupported(name, "a value of it for one layer")
        head_dim = own.size("head_dim", shape.head_dim, high=MAX_HEAD_DIM)
        num_kv_heads = own.size("num_key_value_heads", shape.num_kv_heads)
    elif kind == "full_attention":
        head_dim, num_kv_heads = fields.size("global_head_dim", 512, high=MAX_HEAD_DIM), shape.num_kv_heads
        if fields.flag("attention_k_eq_v", False):
            num_kv_heads = fields.size("num_global_key_value_heads", num_kv_heads)
    else:
        return shape
    if shape.num_heads % num_kv_heads:
        fields.check.refuse(f"the KV heads of layer {index}", num_kv_heads, f"a divisor of {shape.num_heads}")
    return replace(shape, head_dim=head_dim, num_kv_heads=num_kv_heads)


_LAYER_INPUTS = "Gemma 4 may look up each token's id in every layer"
FAMILIES = [
    Family(
        model_types=("gemma4",), network=Gemma4, ties_embeddings=True, gguf=(GGUF,), prompt_embeds_refusal=_LAYER_INPUTS
    ),
    Family(model_types=("gemma4_unified",), network=Gemma4Unified, ties_embeddings=True),
]
