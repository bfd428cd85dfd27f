"""Qwen4 with experts. Some layers may add what a table holds for the latest few tokens."""

from headrace.core.weight import Axis
from headrace.models.blocks import linear
from headrace.models.family import Family
from headrace.models.qwen2 import CHATML
from headrace.models.qwen4 import Qwen4
from headrace.models.qwen4_gguf import GGUF
from headrace.models.qwen4_head import HEAD
from headrace.models.qwen_moe import Sparse
from headrace.program.builder import Builder
from headrace.program.ops import Value

_MAX_SPAN = 16  # of a convolution
_LONGEST_NGRAM = 8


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
        longest = fields.check.integer("ngram_size", fields.get("ngram_size", 3), 2, _LONGEST_NGRAM)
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
        taps = Axis("taps", fields.size("ple_conv_kernel_size", 4, high=1 + (_MAX_SPAN - 1) // longest))
        kernel = g.weight("conv1d.weight", streams, Axis("one", 1), taps)
        convolved = g.causal_conv(self.norm_streams(g.at("norm_conv"), gated), kernel, dilation=longest)
        return g.add(gated, g.act(convolved, "silu"))


FAMILIES = [
    Family(
        model_types=("qwen4_moe", "qwen4_exp"),
        network=Qwen4Moe,
        gguf=(GGUF,),
        draft_head=HEAD,
        plain_chat=CHATML,
        prompt_embeds_refusal="This model may look up n-grams of its token ids",
    )
]
