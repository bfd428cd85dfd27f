"""Granite 3: Llama with four multipliers, and with experts, a shared MLP or both in place of its MLP.

Its GGUF architectures are in granite4.py, since Granite 4's files use them too.
"""

from dataclasses import replace
from functools import reduce

from headrace.core.weight import Axis, Weight
from headrace.models.blocks import Trunk, experts, fused_gated_mlp, router
from headrace.models.family import Family
from headrace.models.llama import Llama
from headrace.models.rope import Scores
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.naming import Naming


class Granite(Llama):
    def build(self, g: Builder) -> Trunk:
        return replace(super().build(g), logit_scale=1 / self.fields.positive("logits_scaling", 1))

    def embed(self, model: Builder, table: Weight) -> Value:
        return model.scale(model.embed(table), self.fields.positive("embedding_multiplier", 1))

    def scores(self, g: Builder) -> Scores:
        return Scores(scale=self.fields.positive("attention_multiplier", 1))

    def layer(self, g: Builder, x: Value, index: int) -> Value:
        factor = self.fields.positive("residual_multiplier", 1)
        x = g.add(x, g.scale(self.mix(g, self.norm(g.at("input_layernorm"), x), index), factor))
        return g.add(x, g.scale(self.feed_forward(g, self.norm(g.at("post_attention_layernorm"), x), index), factor))

    def feed_forward(self, layer: Builder, x: Value, index: int) -> Value:
        return self.mlp(layer.at("mlp"), x, index)


class GraniteMoe(Granite):
    defaults = Granite.defaults | {"num_local_experts": 8, "shared_intermediate_size": 0}

    def feed_forward(self, layer: Builder, x: Value, index: int) -> Value:
        fields, results = self.fields, []
        if count := fields.count("num_local_experts"):
            g, top_k = layer.at("block_sparse_moe"), fields.size("num_experts_per_tok", 2, high=count)
            results.append(
                experts(g, x, router(g.at("router"), x, count), self.shape.ffn, self.activation, top_k=top_k)
            )
        if fields.count("shared_intermediate_size") or not count:
            inward, outward = layer.at("shared_mlp.input_linear"), layer.at("shared_mlp.output_linear")
            ffn = Axis("ffn", fields.size("shared_intermediate_size"))
            results.append(fused_gated_mlp(inward, outward, x, self.shape.hidden, ffn, self.activation))
        return reduce(layer.add, results)


NAMING = Naming(
    replacements=(
        ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
        (".router.layer.", ".router."),
    )
)
FAMILIES = [
    Family(model_types=("granite",), network=Granite),
    Family(model_types=("granitemoe", "granitemoeshared"), network=GraniteMoe, naming=NAMING),
]
