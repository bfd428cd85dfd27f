"""The `hf_overrides` option, which changes the fields of a model's config."""

from collections.abc import Collection, Mapping
from typing import Any

from headrace.core.checks import closest, show
from headrace.core.errors import OptionError
from headrace.core.ignored_options import note_ignored

_ROPE_SECTIONS = {"rope_parameters", "rope_scaling"}
_ROPE_FIELDS = {
    **dict.fromkeys(("rope_theta", "rotary_emb_base"), "rope_theta"),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), "partial_rotary_factor"),
}
_WINDOW_FIELDS = {"use_sliding_window", "max_window_layers", "full_attention_interval"}
# Those that are read before or after the program is built, or only for some tasks.
_OTHER_FIELDS = {
    *("model_type", "architectures", "text_config", "max_model_len", "sliding_window", "layer_types", "num_experts"),
    *("dtype", "torch_dtype", "quantization_config", "compression_config", "eos_token_id", "pad_token_id"),
    *("id2label", "num_labels", "problem_type", "step_tag_id", "classifier_from_token", "pooling_mode"),
    *("is_original_qwen3_reranker", "transformers_weights"),
}
# Fields that scripts for vLLM and transformers set, and why they change nothing here.
_IGNORED_FIELDS = {
    **dict.fromkeys(("is_matryoshka", "matryoshka_dimensions"), "any embedding may be shortened"),
    "method": "classifier_from_token says how to score",
    **dict.fromkeys(("attn_implementation", "_attn_implementation"), "there is one attention kernel"),
    "use_cache": "keys and values are always cached",
    "label2id": "id2label names the labels",
    "bos_token_id": "the tokenizer begins a text",
    "head_dtype": "a head's outputs are always float32",
}


def check_override_names(overrides: Mapping[str, Any], config: Mapping[str, Any], asked: Collection[str]) -> None:
    """Refuses a name that `config` lacks and that nothing has `asked` for, since it would change nothing."""

    def names_in(source: Mapping[str, Any]) -> set[str]:
        return {*source, *(text if isinstance(text := source.get("text_config"), dict) else ())}

    known = {*names_in(config), *asked, *_OTHER_FIELDS, *_ROPE_SECTIONS, *_ROPE_FIELDS, *_WINDOW_FIELDS}
    for name in sorted(names_in(overrides) - known):
        if name not in _IGNORED_FIELDS:
            remedy = f"Did you mean {close!r}?" if (close := closest(name, known)) else "Leave it out."
            raise OptionError(f"hf_overrides has {show(name)}, which is not a field of this model's config. {remedy}")
        note_ignored(f"hf_overrides.{name}", _IGNORED_FIELDS[name])


def apply_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override wins over both spellings of its field, and reaches into a multimodal model's text_config."""
    result = {**config, **overrides}
    moved = {new: overrides[old] for old, new in _ROPE_FIELDS.items() if old in overrides}
    if (moved or _ROPE_SECTIONS & overrides.keys()) and all(
        isinstance(source.get(name) or {}, dict) for source in (config, overrides) for name in _ROPE_SECTIONS
    ):
        unscaled = {"rope_type": "default"} if overrides.get("rope_scaling", True) is None else {}
        layers = [
            config.get("rope_parameters"),
            config.get("rope_scaling"),
            unscaled,
            moved,
            *map(overrides.get, sorted(_ROPE_SECTIONS)),
        ]
        merged = {
            "rope_type" if name == "type" else name: value for layer in layers for name, value in (layer or {}).items()
        }
        result |= {"rope_parameters": merged, "rope_scaling": None}
    if overrides.get("use_sliding_window") and "text_config" not in config and not result.get("sliding_window", True):
        raise OptionError(
            "hf_overrides turns use_sliding_window on, but the config has no size. Override sliding_window too."
        )
    if _WINDOW_FIELDS & overrides.keys() and "layer_types" not in overrides:
        result["layer_types"] = None
    if "num_experts" in overrides:
        result["num_local_experts"] = overrides["num_experts"]
    if isinstance(text := config.get("text_config"), dict) and isinstance(
        nested := overrides.get("text_config", {}), dict
    ):
        shared = {name: value for name, value in overrides.items() if name not in ("text_config", "model_type")}
        result["text_config"] = apply_overrides(text, shared | nested)
    return result
