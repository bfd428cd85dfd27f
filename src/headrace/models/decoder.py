"""The pre-norm decoder that most families vary. A family overrides only what differs."""

from typing import Any, ClassVar

from headrace.core.weight import Axis, Weight
from headrace.models.blocks import Trunk, gated_mlp, linear
from headrace.models.config import Fields, read_shape
from headrace.models.rope import Rotary, Scores, read_rotary
from headrace.program.builder import Builder
from headrace.program.ops import Value, Visibility


class Decoder:
    defaults: ClassVar[dict[str, Any]] = {}  # for the fields that a config leaves out
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    qk_norm: ClassVar[bool] = False
    norm_offset: ClassVar[float] = 0.0  # added to the stored weights
    activation_field: ClassVar[str] = "hidden_act"

    def __init__(self, fields: Fields) -> None:
        self.fields = fields = fields.with_defaults(**self.defaults)
        self.shape = read_shape(fields)
        self.eps = fields.positive("rms_norm_eps", 1e-6)
        self.activation = fields.activation("silu", self.activation_field)
        self.rotary = self.read_rotary()
        self.qkv_bias = self.output_bias = fields.flag("attention_bias", False)
        kinds = fields.get("layer_types") or list(map(self.default_kind, range(self.shape.num_layers)))
        if not isinstance(kinds, list) or len(kinds) < self.shape.num_layers:
            fields.check.refuse("layer_types", kinds, f"a list of {self.shape.num_layers} kinds, one for each layer")
        self.kinds = [fields.check.choice("each of layer_types", kind, self.layer_kinds) for kind in kinds]

    def read_rotary(self) -> Rotary:
        return read_rotary(self.fields, self.shape.head_dim)

    def default_kind(self, index: int) -> str:
        enabled = self.fields.flag("use_sliding_window", False) and self.fields.get("sliding_window")
        return "sliding_attention" if enabled and self.slides(index) else "full_attention"

    def slides(self, index: int) -> bool:
        """Whether an enabled window covers this layer."""
        return False

    def build(self, g: Builder) -> Trunk:
        shape, model = self.shape, g.at("model")
        g.skip("*.rotary_emb.inv_freq")
        embedding = model.weight("embed_tokens.weight", shape.vocab, shape.hidden)
        x = self.embed(model, embedding)
        for index, layer in enumerate(model.layers(shape.num_layers)):
            x = self.layer(layer, x, index)
        return Trunk(shape, self.rotary, self.norm(model.at("norm"), x), embedding)

    def embed(self, model: Builder, table: Weight) -> Value:
        return model.embed(table)

    def layer(self, g: Builder, x: Value, index: int) -> Value:
        x = g.add(x, self.mix(g, self.norm(g.at("input_layernorm"), x), index))
        return g.add(x, self.mlp(g.at("mlp"), self.norm(g.at("post_attention_layernorm"), x), index))

    def norm(self, g: Builder, x: Value, axis: Axis | None = None) -> Value:
        return g.norm(x, g.weight("weight", axis or self.shape.hidden), eps=self.eps, offset=self.norm_offset)

    def mlp(self, g: Builder, x: Value, index: int) -> Value:
        return gated_mlp(
            g, x, self.shape.hidden, self.shape.ffn, self.activation, bias=self.fields.flag("mlp_bias", False)
        )

    def mix(self, layer: Builder, x: Value, index: int) -> Value:
        g, shape = layer.at("self_attn"), self.shape
        q = linear(g.at("q_proj"), x, shape.q_heads, shape.hidden, bias=self.qkv_bias)
        return linear(g.at("o_proj"), self.attend(g, q, x, index), shape.hidden, shape.q_heads, bias=self.output_bias)

    def attend(self, g: Builder, q: Value, x: Value, index: int) -> Value:
        shape = self.shape
        k, v = (
            linear(g.at(name), x, shape.kv_heads, shape.hidden, bias=self.qkv_bias) for name in ("k_proj", "v_proj")
        )
        if self.qk_norm:
            head = Axis("head_dim", shape.head_dim)
            q, k = self.norm(g.at("q_norm"), q, head), self.norm(g.at("k_norm"), k, head)
        return self.rotary_of(index).attend(g, q, k, v, self.visibility(index), self.scores(g))

    def rotary_of(self, index: int) -> Rotary:
        return self.rotary

    def scores(self, g: Builder) -> Scores:
        return Scores()

    def visibility(self, index: int) -> Visibility:
        fields = self.fields
        window = fields.size("sliding_window") if self.kinds[index] == "sliding_attention" else 0
        causal = fields.flag("is_causal", True)
        if bool(window) + (not causal) + bool(self.rotary.dual_chunk) > 1:
            fields.unsupported(
                "is_causal" if not causal else "sliding_window",
                "two of windows, dual chunks and bidirectional attention",
            )
        return Visibility(causal, window)
