"""A GGUF file's metadata as the config.json and generation_config.json that it came from."""

from collections.abc import Mapping
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.weights.gguf.architecture import Architecture, Settings
from headrace.weights.gguf.container import Contents

_FIELDS = {
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.causal": "is_causal",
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
# What would change the results, and the values at which it does not. An architecture may honour one.
_NEUTRAL = {
    "expert_count": (0,),
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "expert_gating_func"), (1,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("expert_group_count", "num_loops", "attention.output_scale", "attention.value_scale"), (0, 1)),
    **dict.fromkeys(("router_logit_softcapping", "classifier_free_guidance", "realtime_delay_tokens"), (0,)),
    "rope.scaling.alpha": (0,),
}
# The converter writes these for any model. The tensors show them too, or only an architecture that reads them has them.
_WITHOUT_EFFECT = """
    vocab_size attention.value_length attention.value_length_swa embedding_length_out rope.scaling.finetuned
    expert_used_count expert_shared_count expert_group_used_count expert_feed_forward_length
    expert_shared_feed_forward_length n_deepstack_layers deepstack_mapping
"""
_OTHER_SECTIONS = ("general.", "tokenizer.", "split.", "quantize.")
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def architecture_of(contents: Contents, known: Mapping[str, Architecture]) -> Architecture:
    check, metadata = Checker(ModelError, f"In {contents.files[0].path}, "), contents.metadata
    check.choice("general.type", metadata.get("general.type", "model"), ("model",))
    return known[check.choice("general.architecture", metadata.get("general.architecture"), known)]


def original_config(contents: Contents, architecture: Architecture) -> dict[str, Any]:
    settings, tensors = Settings(contents, architecture.name), contents.tensors
    _refuse_unimplemented(contents, settings, architecture)
    hidden, num_heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden // num_heads)
    config = settings.renamed({**_FIELDS, **architecture.fields}) | {
        "model_type": architecture.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": settings.size("block_count") - settings.size("nextn_predict_layers", 0, low=0),
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(settings.per_layer("attention.head_count_kv", num_heads)),
        "head_dim": head_dim,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "qkv_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "norm_topk_prob": settings.values.get("expert_weights_norm", True),
        "rope_parameters": _rope(settings, head_dim),
    }
    if "num_experts" in config:
        config |= _expert_sizes(contents)
    own = architecture.config(settings)
    config |= {**own, "rope_parameters": config["rope_parameters"] | own.get("rope_parameters", {})}
    if (pooling := settings.size("pooling_type", 0, low=0)) and "architectures" not in config:  # not a classifier
        if pooling not in _POOLING:
            settings.check.refuse("pooling_type", pooling, "1, 2 or 3 (load a reranker from its original checkpoint)")
        config["pooling_mode"] = _POOLING[pooling]
    return config


def sampling_defaults(contents: Contents) -> dict[str, Any]:
    """Those that transformers lacks keep their names, to be refused or passed over like its own."""
    prefix = "general.sampling."
    own = {key.removeprefix(prefix): value for key, value in contents.metadata.items() if key.startswith(prefix)}
    return {_SAMPLING.get(name, name): value for name, value in own.items()}


def unknown_keys(contents: Contents, architecture: Architecture) -> list[str]:
    """Those that `original_config` has had no use for."""
    known = {f"{architecture.name}.{key}" for key in (*contents.asked, *_NEUTRAL, *_WITHOUT_EFFECT.split())}
    return [key for key in contents.metadata if key not in known and not key.startswith(_OTHER_SECTIONS)]


def _refuse_unimplemented(contents: Contents, settings: Settings, architecture: Architecture) -> None:
    honoured = [*architecture.fields, *architecture.honours, *["rope.scaling.attn_factor"] * _has_long_rope(settings)]
    neutral = {key: usual for key, usual in _NEUTRAL.items() if key not in honoured}
    unusual = [
        f"{settings.name}.{key}" for key, usual in neutral.items() if settings.values.get(key, usual[0]) not in usual
    ]
    if unusual := unusual + [key for key in contents.metadata if ".hadamard." in key]:
        raise ModelError(
            f"In {contents.files[0].path}, {show(unusual[0])} is {show(contents.metadata[unusual[0]])}, "
            "which Headrace does not implement. Use a model without it."
        )
    if "token_embd.weight" not in contents.tensors:
        raise ModelError(
            f"{contents.files[0].path} has no token_embd.weight. Name a file that holds a whole language model."
        )


def _rope(settings: Settings, head_dim: int) -> dict[str, Any]:
    rope = {"rope_theta": 1e4} | settings.renamed(_ROPE_FIELDS, "rope.")
    kind = settings.values.get("rope.scaling.type", "linear")
    rope["rope_type"] = "default" if kind == "none" or not rope.get("factor") else kind
    # Half a dimension more, since the share is rounded down.
    rope["partial_rotary_factor"] = min(1, (settings.size("rope.dimension_count", head_dim) + 0.5) / head_dim)
    if sections := settings.array("rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
    if divisors := settings.vector("rope_freqs.weight"):
        rope["frequency_divisors"] = divisors
    if _has_long_rope(settings):
        rope |= {f"{name}_factor": settings.vector(f"rope_factors_{name}.weight") for name in ("short", "long")}
        rope |= {"rope_type": "longrope", "attention_factor": settings.values.get("rope.scaling.attn_factor")}
    elif kind == "longrope":
        settings.check.refuse("rope.scaling.type", kind, "another in a file without rope_factors_long.weight")
    return rope


def _has_long_rope(settings: Settings) -> bool:
    return "rope_factors_long.weight" in settings.tensors or "rope_factors_short.weight" in settings.tensors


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
