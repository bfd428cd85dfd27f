"""Converts a tiny Qwen4 to GGUF as llama.cpp's converter does. The gguf package does not have its names yet."""

import json

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file

from support import gguf_files
from support.checkpoints import edit_tensors

_KEYS = {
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


def write_qwen4_gguf(source, path, table_type):
    """The source's table is rounded to `table_type` too."""
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    (layer,), kind = [number - 1 for number in config["ple_layer_ids"]], gguf_files.Type[table_type]
    writer = gguf.GGUFWriter(path, "qwen4exp")

    def take(name):
        return tensors.pop(f"model.{name}.weight")

    ple = f"layers.{layer}.ple"
    table = gguf.quantize(take(shard := f"{ple}.ple_embedding.ngram_embedding.shard_0"), kind)
    writer.add_tensor("per_layer_token_embd.weight", table, raw_dtype=kind)
    rounded = torch.tensor(gguf.dequantize(table, kind))
    edit_tensors(source, lambda stored: stored.update({f"model.{shard}.weight": rounded}))
    for key, name in (
        ("layer_multipliers",) * 2,
        *((f"head_{n}", f"ngram_heads_{n}") for n in ("offsets", "vocab_sizes")),
    ):
        values = tensors.pop(f"model.{ple}.ple_embedding.{name}").tolist()
        writer.add_key_value(f"qwen4exp.ple.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)

    own = {f"blk.{layer}.ple_{name}": take(f"{ple}.{name}_proj") for name in ("key", "value")}
    own |= {f"blk.{layer}.ple_norm_{name}": take(f"{ple}.norm_{name}") + 1 for name in ("key", "query", "conv")}
    own[f"blk.{layer}.ple_conv1d"] = take(f"{ple}.conv1d")[:, 0]
    connections = {"output_hc": "hyper_connection_mixer"}
    for index, layer_type in enumerate(config["layer_types"]):
        connections[f"blk.{index}.hc_attn"] = f"layers.{index}.attn_hyper_connection"
        connections[f"blk.{index}.hc_ffn"] = f"layers.{index}.mlp_hyper_connection"
        if layer_type != "linear_attention":
            indexer = f"layers.{index}.self_attn.indexer"
            for part, rows in zip(
                "qk", np.split(take(f"{indexer}.index_qk_proj"), [-config["indexer_head_dim"]]), strict=True
            ):
                own[f"blk.{index}.indexer.{part}_proj"] = rows
                own[f"blk.{index}.indexer.{part}_norm"] = take(f"{indexer}.{part}_layernorm") + 1
    for stem, scope in connections.items():
        own |= {f"{stem}_norm": take(f"{scope}.hc_norm") + 1, f"{stem}_up": take(f"{scope}.input_mix_weight_up")}
        down = take(f"{scope}.input_mix_weight_down")
        if stem.startswith("blk"):
            own[f"{stem}_down_inject"] = np.concatenate([down, take(f"{scope}.block_inject_weight")])
        else:
            own[f"{stem}_down"] = down

    converted = {f"{name}.weight": values for name, values in own.items()}
    for name, values in gguf_files._converted("qwen35moe", config, tensors).items():
        is_offset = name.endswith("norm.weight") and "ssm_norm" not in name
        converted[name] = -np.exp(values) if name.endswith("ssm_a") else values + np.float32(is_offset)
    for name, values in converted.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    settings = {key: config[field] for key, field in _KEYS.items()} | {
        "ple.layers": [layer],
        "embedding_length_per_layer_input": rounded.shape[1],
        "attention.compress_ratios": [config["indexer_compress_ratio"]] * config["num_hidden_layers"],
    }
    for key, value in (
        gguf_files._metadata("qwen4exp", config) | {f"qwen4exp.{k}": v for k, v in settings.items()}
    ).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
