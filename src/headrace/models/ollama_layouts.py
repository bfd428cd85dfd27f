"""Gives a GGUF file that Ollama's own converter wrote the settings and names that llama.cpp's would have given it.

Ollama's store also holds files from llama.cpp's converter, which these steps leave as they are.
"""

import re
from collections.abc import Mapping
from typing import Any

from headrace.weights.gguf.container import Contents

_ARCHITECTURES = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl"}
_TOWER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
_TOWER_KEYS = re.compile(r"(?:vision|audio|mm)\.|\w+_token_id$|spatial_merge_size$")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.scaling_beta": "attention.temperature_scale",
}
_IMPLIED = {
    "ssm.v_head_reordered": True,
    "rope.mrope_interleaved": True,
    "rope.scaling.extrapolation_factor": 1,
    "rope.scaling.mscale": 1,
}
_TENSORS = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
_GPT_OSS_TENSORS = {
    "attn_sinks": "attn_sinks.weight",
    **{f"attn_out.{part}": f"attn_output.{part}" for part in ("weight", "bias")},
    "ffn_norm.weight": "post_attention_norm.weight",
}
_GEMMA3_SCALED_CONTEXT = 131072  # which all but the two smallest have


def translate(contents: Contents) -> bool:
    """Returns whether the file has a tower inside it, which is left out."""
    metadata, tensors = contents.metadata, contents.tensors
    given = metadata.get("general.architecture")
    if not isinstance(given, str):
        return False
    is_next = given == "qwen35moe" and "blk.0.ssm_ba.weight" in tensors  # Qwen3-Next under its successor's name
    name = metadata["general.architecture"] = "qwen3next" if is_next else _ARCHITECTURES.get(given, given)
    keys = [key for key in metadata if key.startswith(f"{given}.")]
    own = {key.removeprefix(f"{given}."): metadata.pop(key) for key in keys}
    settings = {_KEYS.get(key, key): value for key, value in own.items() if not _TOWER_KEYS.match(key)}
    for key in _IMPLIED.keys() & settings.keys():
        if settings[key] == _IMPLIED[key]:
            del settings[key]
    metadata |= {f"{name}.{key}": value for key, value in (_left_out(given, settings) | settings).items()}
    metadata |= _tokenizer(given, metadata)

    has_tower = any(key.startswith(_TOWER_TENSORS) for key in tensors)
    renamed = _GPT_OSS_TENSORS if given == "gptoss" else _TENSORS
    for key in list(tensors):
        if key.startswith((*_TOWER_TENSORS, "mtp.")):  # the last only drafts
            del tensors[key]
        elif (layer := re.fullmatch(r"(blk\.\d+\.)(.*)", key)) and layer[2] in renamed:
            tensors[layer[1] + renamed[layer[2]]] = tensors.pop(key)
    return has_tower


def _left_out(architecture: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What Ollama's own code for the architecture takes for granted."""
    if architecture == "gptoss":
        return {"rope.scaling.type": "yarn"}
    if architecture.startswith("qwen3") and isinstance(counts := settings.get("attention.head_count_kv"), list):
        return {"attention.recurrent_layers": [count == 0 for count in counts]}
    if architecture == "gemma3":
        scaling = {"rope.scaling.factor": 8.0} if settings.get("context_length") == _GEMMA3_SCALED_CONTEXT else {}
        return {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, **scaling}
    return {}


def _tokenizer(architecture: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Ollama's converter writes "default" for a pattern that it does not know, and its runner knows better."""
    kind, split = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    if architecture == "gemma4" and kind == "llama":
        return {"tokenizer.ggml.model": "gemma4"}
    if architecture in ("gemma2", "gemma3"):
        return {"tokenizer.ggml.add_space_prefix": metadata.get("tokenizer.ggml.add_space_prefix", False)}
    if kind == "gpt2" and split == "default":
        known = {"gptoss": "gpt-4o", "mistral3": "tekken"}
        return {"tokenizer.ggml.pre": known.get(architecture, "")}  # without a name, the vocabulary is recognised
    return {}
