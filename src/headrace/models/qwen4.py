"""Qwen4: Qwen3.5's layers on several residual streams, and with indexed attention."""

from dataclasses import replace

from headrace.core.batch import BLOCK_TOKENS
from headrace.core.weight import Axis
from headrace.models.blocks import Trunk, interleaved_rows, linear, linear_rows
from headrace.models.config import MAX_HEAD_DIM, MAX_HEADS
from headrace.models.family import Family
from headrace.models.qwen2 import CHATML
from headrace.models.qwen3_next import Qwen35
from headrace.models.qwen4_head import HEAD
from headrace.models.rope import Rotary, read_rotary
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Value, Visibility


class Qwen4(Qwen35):
    layer_kinds = ("linear_attention", "indexed_attention", "full_attention")  # the last is indexed too
    defaults = Qwen35.defaults | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
    defaults |= {"hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 16, "indexer_kv_heads": 1}
    defaults |= {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}

    def read_rotary(self) -> Rotary:
        rotary = read_rotary(self.fields, self.shape.head_dim, default_share=1.0)
        if rotary.dual_chunk:
            self.fields.unsupported("dual_chunk_attention_config", "dual chunks with an indexer")
        if not self.fields.flag("is_causal", True):
            self.fields.unsupported("is_causal", "bidirectional attention with an indexer")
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
        shares = linear(g.at("input_mix_weight_up"), g.act(low, "silu"), self.streams, rank, bias=False)
        return g.scale(g.add_parts(g.mul(g.act(shares, "sigmoid"), normed), count), 1 / count), normed

    def write(self, g: Builder, x: Value, normed: Value, branch: Value) -> Value:
        count = self.fields.size("hc_count")
        gates = linear(g.at("block_inject_weight"), normed, Axis("gates", count), self.streams, bias=False)
        gates = g.scale(g.act(g.scale(gates, 1 / count), "sigmoid"), 2)
        return g.add(x, g.mul(g.repeat(branch, count), gates))

    def attend(self, g: Builder, q: Value, x: Value, index: int) -> Value:
        shape, head = self.shape, Axis("head_dim", self.shape.head_dim)
        pools, pool_length = self.choose_pools(g.at("indexer"), x)
        k, v = (
            linear(g.at(name), x, shape.kv_heads, shape.hidden, bias=self.qkv_bias) for name in ("k_proj", "v_proj")
        )
        q = g.rope(self.norm(g.at("q_norm"), q, head), head.size, self.rotary.rotation)
        k = g.rope(self.norm(g.at("k_norm"), k, head), head.size, self.rotary.rotation)
        return g.attention([q], k, v, head_dim=head.size, visibility=Visibility(pool_length=pool_length), pools=pools)

    def choose_pools(self, g: Builder, x: Value) -> tuple[Value, int]:
        fields, rotation = self.fields, self.rotary.rotation
        head, length = Axis("head_dim", fields.size("indexer_head_dim")), fields.size("indexer_compress_ratio")
        budget = fields.size("indexer_budget")
        if BLOCK_TOKENS % length or budget % length:
            fields.check.refuse("indexer_compress_ratio", length, f"a divisor of {BLOCK_TOKENS} and of indexer_budget")
        fields.check.integer("indexer_head_dim", head.size, 2 * len(rotation.frequencies), MAX_HEAD_DIM)
        fields.size("indexer_kv_heads", high=1)
        widths = [fields.size("indexer_n_heads", high=MAX_HEADS) * head.size, head.size]
        q, k = linear_rows(g.at("index_qk_proj"), x, interleaved_rows(1, widths), self.shape.hidden, bias=False)
        k = self.norm(g.at("k_layernorm"), g.moving_mean(k, length), head)
        k = g.rope(k, head.size, replace(rotation, lag=length - 1))
        q = g.rope(self.norm(g.at("q_layernorm"), q, head), head.size, rotation)
        return g.indexer(q, k, pool_length=length, num_chosen=budget // length), length


FAMILIES = [Family(model_types=("qwen4",), network=Qwen4, draft_head=HEAD, plain_chat=CHATML)]
