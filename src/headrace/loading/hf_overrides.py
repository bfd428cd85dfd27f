"""The `hf_overrides` option, which changes the fields of a model's config."""

from collections.abc import Mapping
from typing import Any

from headrace.core.errors import OptionError

_ROPE_SECTIONS = {"rope_parameters", "rope_scaling"}
_ROPE_FIELDS = {
    **dict.fromkeys(("rope_theta", "rotary_emb_base"), "rope_theta"),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), "partial_rotary_factor"),
}
_WINDOW_FIELDS = {"use_sliding_window", "max_window_layers", "full_attention_interval"}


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
