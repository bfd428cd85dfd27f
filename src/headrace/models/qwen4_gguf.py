"""Qwen4 with experts, as GGUF files hold it."""

from typing import Any

import numpy as np

from headrace.models.qwen3_next import GGUF_NAMES, gguf_config, restore_qwen35
from headrace.weights.floats import as_floats
from headrace.weights.gguf.architecture import EXPERT_FIELDS, Architecture, Settings
from headrace.weights.gguf.layer import Layer
from headrace.weights.tensor import Tensor, concatenate

_FIELDS = EXPERT_FIELDS | {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
}
# The hash's constants are settings here, and tensors in the original.
_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}
_CONNECTIONS = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "model.hyper_connection_mixer",
}
_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_NAMES = GGUF_NAMES | {
    **{f"{ours}_{part}": f"{scope}.{name}" for ours, scope in _CONNECTIONS.items() for part, name in _PARTS.items()},
    **{f"indexer.{part}_norm.weight": f"self_attn.indexer.{part}_layernorm.weight" for part in "qk"},
    "indexer_qk": "self_attn.indexer.index_qk_proj",
    "per_layer_token_embd": "model.ngram_embedding",
    **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
    **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{key: f"ple.ple_embedding.{name}" for key, name in _CONSTANTS.items()},
}


def _integers(settings: Settings, key: str) -> list[int]:
    return [settings.check.integer(f"each of {key}", value, 0, 2**63 - 1) for value in settings.array(key)]


def _config(settings: Settings) -> dict[str, Any]:
    constants = {key: _integers(settings, f"ple.{key}") for key in _CONSTANTS}
    return gguf_config(settings) | {
        "output_gate_type": "sigmoid",  # which the format takes for granted
        # The converter writes zeros for layers that are labelled indexed_attention. Then it is the family's default.
        "indexer_compress_ratio": max([0, *_integers(settings, "attention.compress_ratios")]) or 4,
        "ple_layer_ids": [layer + 1 for layer in _integers(settings, "ple.layers")],
        "ple_embed_dim": len(constants["head_offsets"]) * settings.size("embedding_length_per_layer_input", 1) or None,
        "ple_constants": constants,
    }


def _restore(layer: Layer) -> None:
    tensors, config = layer.tensors, layer.config
    restore_qwen35(layer)
    for stem in ("hc_attn", "hc_ffn"):
        sizes = {f"{stem}_down": config.get("hc_lowrank", 0), f"{stem}_inject": config.get("hc_count", 0)}
        if all(isinstance(size, int) for size in sizes.values()):
            layer.split(f"{stem}_down_inject", **sizes)
    if {"indexer.q_proj.weight", "indexer.k_proj.weight"} <= tensors.keys():
        q, k = (tensors.pop(f"indexer.{part}_proj.weight") for part in "qk")
        tensors["indexer_qk.weight"] = concatenate(
            "indexer", [q, k] if q.dtype == k.dtype else [as_floats(q), as_floats(k)]
        )
    for name in [name for name in tensors if name.startswith("ple_norm_")]:
        layer.change(name, lambda values: values - 1)
    if (kernel := tensors.get("ple_conv1d.weight")) and len(kernel.shape) == 2:
        tensors["ple_conv1d.weight"] = kernel.each_row((1, kernel.shape[1]), lambda rows: rows[:, None])
        tensors |= {key: _tensor_of(values) for key, values in config["ple_constants"].items()}


def _tensor_of(values: list[int]) -> Tensor:
    return Tensor("int64", (len(values),), lambda first, count: np.array(values[first : first + count], np.int64))


GGUF = Architecture(
    "qwen4exp",
    "qwen4_exp",
    fields=_FIELDS,
    config=_config,
    tensor_names=_NAMES,
    restore=_restore,
    leaves_tables_on_disk=True,
)
