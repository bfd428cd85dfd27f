"""Mistral and Ministral, which are Llama with windows; Ministral 3, whose queries grow with position; and Mixtral."""

from typing import Any

from headrace.models.blocks import experts, router
from headrace.models.decoder import Decoder
from headrace.models.family import Family
from headrace.models.llama import Llama, restore_rotary_halves
from headrace.models.rope import Rotary, read_rotary, rope_settings
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.gguf.architecture import Architecture, Settings
from headrace.weights.naming import Naming


class Mistral(Decoder):
    defaults = Llama.defaults | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def default_kind(self, index: int) -> str:
        """A null window is none, and so is one that no sequence can fill."""
        context = self.rotary.context_length
        return "sliding_attention" if self.fields.size("sliding_window", context) < context else "full_attention"


class Ministral3(Mistral):
    defaults = Mistral.defaults | {
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    def read_rotary(self) -> Rotary:
        yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}
        self.rope = rope_settings(self.fields, yarn | {"attention_factor": 1, "llama_4_scaling_beta": 0.1})
        return read_rotary(self.fields, self.shape.head_dim, rope=self.rope)

    def attend(self, g: Builder, q: Value, x: Value, index: int) -> Value:
        if self.rope.get("llama_4_scaling_beta"):
            trained = self.rope.size("original_max_position_embeddings")
            q = g.step_scale(q, trained, self.rope.positive("llama_4_scaling_beta"))
        return super().attend(g, q, x, index)


class Mixtral(Mistral):
    defaults = Mistral.defaults | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}

    def mlp(self, g: Builder, x: Value, index: int) -> Value:
        count = self.fields.size("num_local_experts", self.fields.get("num_experts", 8))
        top_k = self.fields.size("num_experts_per_tok", 2, high=count)
        return experts(g, x, router(g.at("gate"), x, count), self.shape.ffn, self.activation, top_k=top_k)


def _gguf_config(settings: Settings) -> dict[str, Any]:
    keys = {"attention.temperature_scale": "llama_4_scaling_beta", "rope.scaling.yarn_log_multiplier": "mscale_all_dim"}
    return {"rope_parameters": {"mscale": 1} | settings.renamed(keys)}


_GGUF = Architecture(
    "mistral3",
    "ministral3",
    honours=("attention.temperature_scale",),
    config=_gguf_config,
    restore=restore_rotary_halves,
)
_EXPERT_NAMES = ((".w1.", ".gate_proj."), (".w2.", ".down_proj."), (".w3.", ".up_proj."))
FAMILIES = [
    Family(model_types=("mistral", "ministral"), network=Mistral, wrappers=("mistral3",)),
    Family(model_types=("ministral3",), network=Ministral3, gguf=(_GGUF,)),
    Family(
        model_types=("mixtral",),
        network=Mixtral,
        naming=Naming(replacements=((".block_sparse_moe.", ".mlp."), *_EXPERT_NAMES)),
    ),
]
