"""Qwen4: Qwen3.5's layers on several residual streams, with indexed attention, and with n-grams in some."""

from dataclasses import replace

from headrace.core.batch import BLOCK_TOKENS, NUM_EARLIER_IDS
from headrace.core.weight import Axis
from headrace.models.blocks import Trunk, interleaved_rows, linear, linear_rows
from headrace.models.family import Family
from headrace.models.qwen2 import CHATML
from headrace.models.qwen3_next import Qwen35
from headrace.models.qwen4_gguf import GGUF
from headrace.models.qwen4_head import HEAD
from headrace.models.qwen_moe import Sparse
from headrace.models.rope import Rotary, read_rotary
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Value, Visibility

_INDEXER = {"indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}


class Qwen4(Qwen35):
    layer_kinds = ("linear_attention", "indexed_attention", "full_attention")  # the last is indexed too
    defaults = (
        Qwen35.defaults
        | _INDEXER
        | {
            "hidden_size": 2048,
            "num_hidden_layers": 40,
            "num_key_value_heads": 2,
            "hc_count": 4,
            "hc_lowrank": 320,
            "indexer_n_heads": 16,
        }
    )

    def read_rotary(self) -> Rotary:
        rotary = read_rotary(self.fields, self.shape.head_dim, default_share=1.0)
        if rotary.dual_chunk or not self.fields.flag("is_causal", True):
            self.fields.unsupported(
                "dual_chunk_attention_config" if rotary.dual_chunk else "is_causal", "it with an indexer"
            )
        return rotary

    def output_gate(self) -> Activation:
        return super().output_gate() if self.fields.get("output_gate_type") else self.activation

    @property
    def streams(self) -> Axis:
        return Axis("streams", self.fields.size("hc_count", high=64) * self.shape.hidden.size)

    def build(self, g: Builder) -> Trunk:
        shape, model = self.shape, g.at("model")
        embedding = model.weight("embed_tokens.weight", shape.vocab, shape.hidden)
        x = model.repeat(model.embed(embedding), self.fields.size("hc_count"))
        for index, layer in enumerate(model.layers(shape.num_layers)):
            x = self.layer(layer, x, index)
        return Trunk(shape, self.rotary, self.read(model.at("hyper_connection_mixer"), x)[0], embedding)

    def layer(self, g: Builder, x: Value, index: int) -> Value:
        branch, normed = self.read(connection := g.at("attn_hyper_connection"), x)
        x = self.write(connection, x, normed, self.mix(g, branch, index))
        branch, normed = self.read(connection := g.at("mlp_hyper_connection"), x)
        return self.write(connection, x, normed, self.mlp(g.at("mlp"), branch, index))

    def norm_streams(self, g: Builder, x: Value) -> Value:
        return g.norm(x, g.weight("weight", self.streams), eps=self.eps, offset=1.0, size=self.shape.hidden.size)

    def read(self, g: Builder, x: Value) -> tuple[Value, Value]:
        """A branch's input, and the normed streams."""
        count, rank = self.fields.size("hc_count"), Axis("rank", self.fields.size("hc_lowrank"))
        normed = self.norm_streams(g.at("hc_norm"), x)
        low = g.scale(linear(g.at("input_mix_weight_down"), normed, rank, self.streams, bias=False), 1 / count)
        shares = g.act(
            linear(g.at("input_mix_weight_up"), g.act(low, "silu"), self.streams, rank, bias=False), "sigmoid"
        )
        return g.scale(g.add_parts(g.mul(shares, normed), count), 1 / count), normed

    def write(self, g: Builder, x: Value, normed: Value, branch: Value) -> Value:
        count = self.fields.size("hc_count")
        gates = g.scale(
            linear(g.at("block_inject_weight"), normed, Axis("gates", count), self.streams, bias=False), 1 / count
        )
        return g.add(x, g.mul(g.repeat(branch, count), g.scale(g.act(gates, "sigmoid"), 2)))

    def attend(self, g: Builder, q: Value, x: Value, index: int) -> Value:
        shape, head = self.shape, Axis("head_dim", self.shape.head_dim)
        pools, pool_length = self.choose_pools(g.at("indexer"), x)
        k, v = (
            linear(g.at(name), x, shape.kv_heads, shape.hidden, bias=self.qkv_bias) for name in ("k_proj", "v_proj")
        )
        q, k = (
            g.rope(self.norm(g.at(name), heads, head), head.size, self.rotary.rotation)
            for name, heads in (("q_norm", q), ("k_norm", k))
        )
        return g.attention([q], k, v, head_dim=head.size, visibility=Visibility(pool_length=pool_length), pools=pools)

    def choose_pools(self, g: Builder, x: Value) -> tuple[Value, int]:
        fields, rotation = self.fields, self.rotary.rotation
        head, length = Axis("head_dim", fields.size("indexer_head_dim")), fields.size("indexer_compress_ratio")
        budget = fields.size("indexer_budget")
        if BLOCK_TOKENS % length or budget % length:
            fields.check.refuse("indexer_compress_ratio", length, f"a divisor of {BLOCK_TOKENS} and of indexer_budget")
        fields.check.integer("indexer_head_dim", head.size, 2 * len(rotation.frequencies), 4096)
        widths = [
            fields.size("indexer_n_heads", high=512) * head.size,
            fields.size("indexer_kv_heads", high=1) * head.size,
        ]
        q, k = linear_rows(g.at("index_qk_proj"), x, interleaved_rows(1, widths), self.shape.hidden, bias=False)
        k = self.norm(g.at("k_layernorm"), g.moving_mean(k, length), head)
        k = g.rope(k, head.size, replace(rotation, lag=length - 1))
        q = g.rope(self.norm(g.at("q_layernorm"), q, head), head.size, rotation)
        return g.indexer(q, k, pool_length=length, num_chosen=budget // length), length


class Qwen4Moe(Sparse, Qwen4):
    has_shared_expert = True
    defaults = Qwen4.defaults | {
        "indexer_n_heads": 4,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }

    def layer(self, g: Builder, x: Value, index: int) -> Value:
        numbers = self.fields.get("ple_layer_ids", [])  # from 1
        if not isinstance(numbers, list) or any(
            number not in range(1, self.shape.num_layers + 1) for number in numbers
        ):
            self.fields.check.refuse("ple_layer_ids", numbers, f"a list of layers from 1 to {self.shape.num_layers}")
        if index + 1 in numbers:
            x = g.add(x, self.ngrams(g.at("ple"), x, numbers.index(index + 1), len(numbers)))
        return super().layer(g, x, index)

    def ngrams(self, g: Builder, x: Value, index: int, count: int) -> Value:
        fields, hidden, streams = self.fields, self.shape.hidden, self.streams
        width, heads = Axis("ngrams", fields.size("ple_embed_dim", hidden.size)), fields.size("heads_per_ngram", 8)
        longest = fields.check.integer("ngram_size", fields.get("ngram_size", 3), 2, NUM_EARLIER_IDS + 1)
        ends = fields.get("eos_token_id")
        end = fields.check.integer("eos_token_id", ends[0] if isinstance(ends, list) and ends else ends, 0, 1 << 24)
        rows = g.at("ple_embedding").ngrams(
            width.size, index, count, longest=longest, heads_per_length=heads, end_token=end
        )
        key = self.norm_streams(g.at("norm_key"), linear(g.at("key_proj"), rows, streams, width, bias=False))
        value = linear(g.at("value_proj"), rows, hidden, width, bias=False)
        scores = g.sum_runs(g.mul(key, self.norm_streams(g.at("norm_query"), x)), hidden.size)
        gates = g.act(g.act(g.scale(scores, hidden.size**-0.5), "signed_sqrt"), "sigmoid")
        gated = g.mul(g.repeat(value, gates.width), gates)
        taps = Axis("taps", fields.size("ple_conv_kernel_size", 4, high=1 + 15 // longest))
        kernel = g.weight("conv1d.weight", streams, Axis("one", 1), taps)
        convolved = g.causal_conv(self.norm_streams(g.at("norm_conv"), gated), kernel, dilation=longest)
        return g.add(gated, g.act(convolved, "silu"))


FAMILIES = [
    Family(model_types=("qwen4",), network=Qwen4, draft_head=HEAD, plain_chat=CHATML),
    Family(
        model_types=("qwen4_moe", "qwen4_exp"),
        network=Qwen4Moe,
        gguf=(GGUF,),
        draft_head=HEAD,
        plain_chat=CHATML,
        prompt_embeds_refusal="This model may look up n-grams of its token ids",
    ),
]
