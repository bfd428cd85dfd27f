"""A GGUF file's metadata as the config.json and generation_config.json that it came from."""

from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.weights.floats import as_floats
from headrace.weights.gguf.container import Contents

_FAMILIES = {
    **{name: name for name in ("llama", "qwen", "qwen2", "qwen3")},
    "gptneox": "gpt_neox",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "qwen2vl": "qwen2_vl",
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
    # Conversion takes Qwen3-Next's projections apart, which leaves Qwen3.5's layout.
    "qwen3next": "qwen3_5_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
_FIELDS = {
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.causal": "is_causal",
    "use_parallel_residual": "use_parallel_residual",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
}
_ROPE_FIELDS = {
    "freq_base": "rope_theta",
    "scaling.factor": "factor",
    "scale_linear": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
    "scaling.yarn_truncate": "truncate",
    "scaling.yarn_attn_factor": "attention_factor",
}
# What would change the results, and the values at which it does not.
_NEUTRAL = {
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "expert_gating_func"), (1,)),
}
_MAX_FREQUENCIES = 4096
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    **{n: n for n in ("top_k", "top_p", "min_p")},
}


class _Settings:
    """The values under the architecture's name."""

    def __init__(self, contents: Contents) -> None:
        self.check = Checker(ModelError, f"In {contents.paths[0]}, ")
        metadata = contents.metadata
        self.check.choice("general.type", metadata.get("general.type", "model"), ("model",))
        self.name = self.check.choice("general.architecture", metadata.get("general.architecture"), _FAMILIES)
        prefix = f"{self.name}."
        self.values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}

    def size(self, key: str, default: int | None = None, low: int = 1) -> int:
        return self.check.integer(f"{self.name}.{key}", self.values.get(key, default), low, 1 << 24)

    def array(self, key: str) -> list[Any]:
        if not isinstance(values := self.values.get(key, []), list):
            self.check.refuse(f"{self.name}.{key}", values, "an array")
        return values

    def renamed(self, names: dict[str, str], prefix: str = "") -> dict[str, Any]:
        return {new: self.values[prefix + old] for old, new in names.items() if prefix + old in self.values}


def original_config(contents: Contents) -> dict[str, Any]:
    settings, tensors = _Settings(contents), contents.tensors
    _refuse_unimplemented(contents, settings)
    hidden, num_heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden // num_heads)
    config = settings.renamed(_FIELDS) | {
        "model_type": "qwen3_next"
        if settings.name == "qwen3next" and "blk.0.ssm_in.weight" in tensors
        else _FAMILIES[settings.name],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": settings.size("block_count") - settings.size("nextn_predict_layers", 0, low=0),
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "qkv_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "norm_topk_prob": settings.values.get("expert_weights_norm", settings.name != "qwen2moe"),
        "rope_parameters": _rope(contents, settings, head_dim),
    }
    if "num_experts" in config:
        config |= _expert_sizes(contents)
    if _FAMILIES[settings.name].startswith("qwen3_5"):
        config |= _recurrent_sizes(settings)
    if settings.name == "qwen":  # the file does not say where these scalings would begin
        config |= {"use_logn_attn": False, "use_dynamic_ntk": False, "layer_norm_epsilon": config.get("rms_norm_eps")}
    if pooling := settings.size("pooling_type", 0, low=0):
        if pooling not in _POOLING:
            settings.check.refuse("pooling_type", pooling, "1, 2 or 3 (load a reranker from its original checkpoint)")
        config["pooling_mode"] = _POOLING[pooling]
    return config


def sampling_defaults(contents: Contents) -> dict[str, Any]:
    keys = {f"general.sampling.{old}": new for old, new in _SAMPLING.items()}
    return {new: contents.metadata[key] for key, new in keys.items() if key in contents.metadata}


def _refuse_unimplemented(contents: Contents, settings: _Settings) -> None:
    neutral = _NEUTRAL | ({} if _FAMILIES[settings.name].endswith("moe") else {"expert_count": (0,)})
    unusual = [
        f"{settings.name}.{key}" for key, usual in neutral.items() if settings.values.get(key, usual[0]) not in usual
    ]
    if unusual := unusual + [key for key in contents.metadata if ".hadamard." in key]:
        raise ModelError(
            f"In {contents.paths[0]}, {show(unusual[0])} is {show(contents.metadata[unusual[0]])}, "
            "which Headrace does not implement. Use a model without it."
        )
    if "token_embd.weight" not in contents.tensors:
        raise ModelError(
            f"{contents.paths[0]} has no token_embd.weight. Name a file that holds a whole language model."
        )


def _rope(contents: Contents, settings: _Settings, head_dim: int) -> dict[str, Any]:
    rope = {"rope_theta": 1e4} | settings.renamed(_ROPE_FIELDS, "rope.")
    kind = settings.values.get("rope.scaling.type", "linear")
    rope["rope_type"] = "default" if kind == "none" or not rope.get("factor") else kind
    # Half a dimension more, since the share is rounded down.
    rope["partial_rotary_factor"] = min(1, (settings.size("rope.dimension_count", head_dim) + 0.5) / head_dim)
    if sections := settings.array("rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
    if divisors := contents.tensors.get("rope_freqs.weight"):
        if len(divisors.shape) != 1 or divisors.shape[0] > min(head_dim, _MAX_FREQUENCIES):
            settings.check.refuse("the shape of rope_freqs.weight", list(divisors.shape), "that of half a head")
        rope["frequency_divisors"] = as_floats(divisors).whole().tolist()
    return rope


def _expert_sizes(contents: Contents) -> dict[str, Any]:
    """Older files leave the widths to the tensors."""
    sizes: dict[str, Any] = {}
    for name, tensor in contents.tensors.items():
        match name.split("."):
            case ["blk", _, "ffn_down_exps", "weight"]:
                sizes["moe_intermediate_size"] = tensor.shape[-1]
            case ["blk", _, "ffn_down_shexp", "weight"]:
                sizes["shared_expert_intermediate_size"] = tensor.shape[-1]
    return sizes


def _recurrent_sizes(settings: _Settings) -> dict[str, Any]:
    num_values, recurrent = settings.size("ssm.time_step_rank"), settings.array("attention.recurrent_layers")
    return {
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": num_values,
        "linear_value_head_dim": settings.size("ssm.inner_size") // num_values,
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
    }
