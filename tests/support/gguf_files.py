"""Converts a tiny checkpoint to GGUF, rearranging its tensors as llama.cpp's converter does."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file

from support.checkpoints import END_OF_TEXT, PLAIN_TOKENS, SPECIAL_TOKENS, VOCAB_SIZE, copy_checkpoint, edit_tensors

Type = gguf.GGMLQuantizationType
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}  # holds K blocks
_ARCHITECTURES = {
    "gpt_neox": "gptneox",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "granitemoehybrid": "granitehybrid",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
_PERMUTED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_OFFSET_NORMS = ("qwen3next", "qwen35", "qwen35moe", "gemma2", "gemma3")
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "use_parallel_residual": "use_parallel_residual",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "top_k_experts": "expert_used_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}


def random_blocks(kind, shape, seed=0):
    """Any bits, as long as they decode to values that a matrix of this width might have."""
    rng, (size, num_bytes) = np.random.default_rng([seed, *shape]), gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (1024 if kind != Type.NVFP4 else 1 << 15, num_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1) * shape[-1] ** 0.5
    usable = blocks[(peaks > 0.5) & (peaks < 5)]
    return usable[rng.integers(0, len(usable), (*shape[:-1], shape[-1] // size))].reshape(*shape[:-1], -1)


def write_gguf(source, folder, choose_type=lambda name: Type.F32, *, metadata={}, parts=1, stem="model", scale=None):  # noqa: B006
    """Returns the file, and a float32 checkpoint of the values that it stands for.

    `scale` takes the count of a projection's experts, or 1, and gives the factors that are stored beside it.
    """
    config = json.loads((source / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"].replace("_", ""))
    floats = load_file(source / "model.safetensors")
    flat = np.concatenate([tensor.reshape(-1) for tensor in floats.values()])
    ends = np.cumsum([tensor.size for tensor in floats.values()])
    places = {
        name: np.arange(end - t.size, end).reshape(t.shape) for (name, t), end in zip(floats.items(), ends, strict=True)
    }
    converted = _converted(architecture, config, places)

    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(
        folder / f"{stem}.gguf", architecture, split_max_tensors=-(-len(converted) // parts) * (parts > 1)
    )
    for key, value in (_metadata(architecture, config) | _tokenizer(source) | metadata).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for seed, (name, where) in enumerate(converted.items()):
        values, kind = flat[where], Type.F32
        if name.endswith("ssm_a"):
            values = -np.exp(values)
        elif architecture in _OFFSET_NORMS and name.endswith("norm.weight") and "ssm_norm" not in name:
            values = values + 1
        elif values.ndim > 1 and not re.search(r"gate_inp|conv1d|ssm_d$|ssm_norm|\.bias", name):
            kind = choose_type(name)
            try:
                values = gguf.quantize(np.ascontiguousarray(values), kind)
            except NotImplementedError:
                values = random_blocks(kind, values.shape, seed)
            flat[where] = gguf.dequantize(values, kind)
            if scale and name != "token_embd.weight":
                factors = np.float32(scale(len(values) if values.ndim == 3 else 1))
                writer.add_tensor(name.replace(".weight", ".scale"), factors)
                writer.add_tensor(name.replace(".weight", ".input_scale"), 3 * factors)
                flat[where] *= factors[: len(values) if values.ndim == 3 else 1].reshape(-1, *[1] * (values.ndim - 1))
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
    for name, divisors in _rope_tensors(source, config).items():
        writer.add_tensor(f"{name}.weight", np.float32(divisors))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    decoded = copy_checkpoint(source, folder.with_name(f"{folder.name}-{stem}-decoded"))
    edit_tensors(
        decoded, lambda tensors: tensors.update({name: torch.tensor(flat[where]) for name, where in places.items()})
    )
    return min(folder.glob(f"{stem}*.gguf")), decoded


def _rope_tensors(source, config):
    rope = _global_rope(config)
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{name}": rope[f"{name}_factor"] for name in ("short", "long")}
    if rope.get("rope_type") == "proportional":
        half = _gemma4_heads(config)[-1]["head_dim"] // 2
        return {"rope_freqs": np.where(np.arange(half) < half * rope["partial_rotary_factor"], 1, 1e30)}
    return {"rope_freqs": _llama3_divisors(source)} if rope.get("rope_type") == "llama3" else {}


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _global_rope(config):
    return config["rope_parameters"].get("full_attention", config["rope_parameters"])


def _gemma4_heads(config):
    own = {int(index): fields for index, fields in config["per_layer_config"].items()}
    return [config | own.get(index, {}) for index in range(config["num_hidden_layers"])]


def _llama3_divisors(source):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = AutoConfig.from_pretrained(source)
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0].numpy()
    return (config.rope_parameters["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled)) / scaled).astype(np.float32)


def _metadata(architecture, config):
    rope = _global_rope(config)
    values = {new: config[old] for old, new in _KEYS.items() if old in config}
    values["rope.freq_base"] = float(rope["rope_theta"])
    values["rope.dimension_count"] = int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
    if rope.get("rope_type") in ("yarn", "linear"):
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        values["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if "linear_key_head_dim" in config:
        values["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        values["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config["layer_types"]]
    values |= _family_metadata(architecture, config)
    return {f"{architecture}.{key}": value for key, value in values.items()}


def _family_metadata(architecture, config):
    rope, kinds, values = config["rope_parameters"], config.get("layer_types"), {}
    if architecture == "mistral3":
        values["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        values["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    if architecture == "granitehybrid":
        values["ssm.inner_size"] = config["mamba_expand"] * config["hidden_size"]
        values["attention.head_count_kv"] = [config["num_key_value_heads"] * ("full" in kind) for kind in kinds]
        values["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    if "sliding_attention" in rope:
        values["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
    if architecture == "gemma4":
        layers, first_shared = _gemma4_heads(config), len(kinds) - config["num_kv_shared_layers"]
        factors = [1 + (config["use_double_wide_mlp"] and index >= first_shared) for index in range(len(kinds))]
        values["feed_forward_length"] = [config["intermediate_size"] * factor for factor in factors]
        values["attention.sliding_window_pattern"] = ["sliding" in kind for kind in kinds]
        values["attention.head_count_kv"] = [layer["num_key_value_heads"] for layer in layers]
        values["attention.key_length_swa"] = config["head_dim"]
        values["attention.key_length"] = values["rope.dimension_count"] = layers[-1]["head_dim"]
    return values


def _tokenizer(source):
    vocab = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [*sorted(vocab, key=vocab.get), *SPECIAL_TOKENS, *PLAIN_TOKENS, "ab"]
    spare = VOCAB_SIZE - len(tokens)
    values = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens + [f"[PAD{index}]" for index in range(spare)],
        "token_type": [1] * 256 + [3] * len(SPECIAL_TOKENS) + [4] * len(PLAIN_TOKENS) + [1] + [5] * spare,
        "merges": ["a b"],
        "eos_token_id": END_OF_TEXT,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _converted(architecture, config, tensors):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, result = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), {}
    for name, tensor in tensors.items():
        if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            count = config.get("num_experts") or config["num_local_experts"]
            name = expert[1] + expert[3]
            tensor = np.stack([tensors[f"{expert[1]}.{index}{expert[3]}"] for index in range(count)])
        name = name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        if parts := _unmapped(architecture, config, name, tensor):
            result |= {f"blk.{name.split('.')[2]}.{part}": values for part, values in parts.items()}
            continue
        if name.endswith("experts.gate_up_proj"):
            result[f"blk.{name.split('.')[2]}.ffn_gate_up_exps.weight"] = tensor
            continue
        for part, values in _rearranged(architecture, config, name, tensor).items():
            stored = names.get_name(part, try_suffixes=(".weight", ".bias"))
            result[stored + ".weight" * stored.endswith("_exps")] = values
    return result


def _unmapped(architecture, config, name, tensor):
    """The tensors of a layer that the converter names by itself."""
    rest = name.split(".", 3)[-1]
    if rest.endswith("input_linear.weight"):
        suffix = "_exps" if tensor.ndim == 3 else "_shexp" * bool(config["num_local_experts"])
        return dict(zip((f"ffn_gate{suffix}.weight", f"ffn_up{suffix}.weight"), np.split(tensor, 2, -2), strict=True))
    if rest == "shared_mlp.output_linear.weight" and not config["num_local_experts"]:
        return {"ffn_down.weight": tensor}
    if architecture == "gpt-oss" and "experts" in rest:
        suffix, tensor = ("bias", tensor) if tensor.ndim == 2 else ("weight", tensor.swapaxes(1, 2))
        parts = {"down": tensor} if "down" in rest else {"gate": tensor[:, ::2], "up": tensor[:, 1::2]}
        return {f"ffn_{part}_exps.{suffix}": values for part, values in parts.items()}
    if rest.startswith("mamba.") and rest.endswith(("A_log", "D", "norm.weight")):
        stored = {"mamba.A_log": "ssm_a", "mamba.D": "ssm_d"}.get(rest, "ssm_norm.weight")
        return {stored: tensor.reshape(config["mamba_n_groups"], -1) if "norm" in rest else tensor[:, None]}
    if expert := re.fullmatch(r"block_sparse_moe\.experts\.w(\d)\.weight", rest):
        return {f"ffn_{('gate', 'down', 'up')[int(expert[1]) - 1]}_exps.weight": tensor}
    names = {
        "self_attn.sinks": "attn_sinks.weight",
        **{f"{stem}.weight": f"nextn.{stem}.weight" for stem in ("eh_proj", "enorm", "hnorm")},
        "shared_head.norm.weight": "nextn.shared_head_norm.weight",
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    return {names[rest]: tensor} if rest in names else {}


def _swapped(tensor, *shape):
    """Rows [..., a, b, c] in the order [..., b, a, c]."""
    return tensor.reshape(*shape, *tensor.shape[1:]).swapaxes(len(shape) - 3, len(shape) - 2).reshape(tensor.shape)


def _rearranged(architecture, config, name, tensor):
    if architecture in _PERMUTED and re.search("[qk]_proj", name):
        tensor = _swapped(tensor, -1, 2, _head_dim(config) // 2, 1)
    elif "query_key_value" in name:
        tensor = _swapped(tensor, config["num_attention_heads"], 3, -1)
    elif "conv1d" in name or "shared_expert_gate" in name:
        tensor = tensor.squeeze()
    if "linear_attn" not in name or "norm" in name:
        return {name: tensor}
    keys, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    share = config["linear_num_value_heads"] // keys
    if "in_proj_qkvz" in name:
        cuts = np.cumsum([size, size, share * config["linear_value_head_dim"]])
        *qkv, z = (
            part.reshape(-1, tensor.shape[1]) for part in np.split(tensor.reshape(keys, -1, tensor.shape[1]), cuts, 1)
        )
        layer = name.split(".")[2]
        return {f"blk.{layer}.attn_qkv.weight": np.concatenate(qkv), f"blk.{layer}.attn_gate.weight": z}
    if architecture == "qwen3next":
        return {name: tensor}
    if "out_proj" in name:
        return {name: _swapped(tensor.T, keys, share, -1).T}
    first = 2 * keys * size if "qkv" in name or "conv1d" in name else 0
    return {name: np.concatenate([tensor[:first], _swapped(tensor[first:], keys, share, -1)])}
