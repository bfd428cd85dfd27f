"""gpt-oss: biased experts with a clamped gate, a sink for each head, and a short window in every other layer."""

from typing import Any

from headrace.core.weight import Axis
from headrace.models.blocks import experts, router
from headrace.models.decoder import Decoder
from headrace.models.family import Family
from headrace.models.rope import Rotary, Scores, read_rotary, rope_settings
from headrace.program.builder import Builder
from headrace.program.ops import Clamp, Value
from headrace.weights.gguf.architecture import DECODER_NAMES, LOCAL_EXPERT_FIELDS, Architecture, Settings
from headrace.weights.naming import Naming

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Decoder):
    defaults = {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "attention_bias": True,
    }

    def read_rotary(self) -> Rotary:
        return read_rotary(self.fields, self.shape.head_dim, rope=rope_settings(self.fields, _YARN))

    def default_kind(self, index: int) -> str:
        return "full_attention" if index % 2 else "sliding_attention"

    def scores(self, g: Builder) -> Scores:
        return Scores(sinks=g.weight("sinks", Axis("heads", self.shape.num_heads)))

    def mlp(self, g: Builder, x: Value, index: int) -> Value:
        fields = self.fields
        count = fields.size("num_local_experts", fields.get("num_experts", 128))
        top_k = fields.size("num_experts_per_tok", 4, high=count)
        clamp = Clamp(fields.positive("swiglu_limit", 7), fields.positive("swiglu_alpha", 1.702))
        logits = router(g.at("router"), x, count, bias=True)
        return experts(g, x, logits, self.shape.ffn, "silu", top_k=top_k, bias=True, clamp=clamp)


def _gguf_config(settings: Settings) -> dict[str, Any]:
    """Most files were converted before there was a key for `truncate`, which every published model turns off."""
    return {
        "layer_types": settings.window_kinds(2),
        "rope_parameters": {"truncate": settings.values.get("rope.scaling.yarn_truncate", False)},
    }


_GGUF = Architecture(
    "gpt-oss",
    "gpt_oss",
    fields=LOCAL_EXPERT_FIELDS | {"attention.sliding_window": "sliding_window"},
    config=_gguf_config,
    tensor_names=DECODER_NAMES | {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
)
_NAMING = Naming(interleaves_experts=True, experts_inputs_first=True)
FAMILIES = [Family(model_types=("gpt_oss",), network=GptOss, naming=_NAMING, gguf=(_GGUF,))]
