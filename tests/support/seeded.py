"""Checkpoints whose bytes depend on nothing but their tensors' names and shapes.

Every number comes from SHAKE-128 through operations that IEEE 754 rounds exactly, so neither the processor nor the
version of a library can change one. Stored digests and journals rely on that: add to this file, but alter no value.
"""

import hashlib
import json
import math
import re

import gguf
import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from support import seeded_decoders

VOCAB_SIZE = 523
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 160,
    "intermediate_size": 216,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 40,
    "max_position_embeddings": 512,
}
# The quantised formats need whole blocks of 256 inputs.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "head_dim": 64}


def random_array(name, shape, dtype):
    stream = hashlib.shake_128(name.encode()).digest(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(stream, dtype).reshape(shape).copy()


def uniform(name, shape):
    """In [-1, 1), with all the bits of a float32."""
    return (random_array(name, shape, "<i4") >> 7).astype(np.float32) / np.float32(1 << 24)


def token_ids(name, count):
    return (random_array(name, (count,), "<u2") % VOCAB_SIZE).tolist()


def tensor(name, shape):
    """Values of the size that such a tensor has in a trained model."""
    noise = uniform(name, shape)
    if len(shape) > 1:
        return noise * np.float32(2 / math.sqrt(shape[-1]))
    if name.endswith("A_log"):
        return noise - 5  # a slow decay, so that a state lasts for many tokens
    return noise / 2 + name.endswith(("weight", "layer_scalar", "router.scale", "per_expert_scale"))


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / "model.safetensors")
    return folder


def write_tokenizer(folder):
    """A token for each byte, and then ChatML's. The model's further tokens have no text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))


def tensors_of(config, dtype=np.float32):
    """All the tensors of a language model with this config."""
    find_shapes = {"gpt_neox": _neox_shapes, "qwen": _first_qwen_shapes}.get(config["model_type"], _decoder_shapes)
    if config["model_type"] in seeded_decoders.LAYERS:
        find_shapes = seeded_decoders.shapes_of
    return {name: tensor(name, shape).astype(dtype) for name, shape in find_shapes(config).items()}


def _linear(name, outputs, inputs, bias=False):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _scoped(scope, shapes):
    return {f"{scope}.{name}": shape for name, shape in shapes.items()}


def _decoder_shapes(config):
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (VOCAB_SIZE, hidden)
    for index, kind in enumerate(config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])):
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        if kind == "linear_attention":
            layer |= _scoped("linear_attn", _gated_delta_shapes(config))
        else:
            layer |= _scoped("self_attn", _attention_shapes(config))
        if "num_experts" in config:
            layer |= _scoped("mlp", _experts_shapes(config))
        else:
            layer |= _scoped("mlp", _mlp_shapes(hidden, config["intermediate_size"], config.get("mlp_bias")))
        shapes |= _scoped(f"model.layers.{index}", layer)
    return shapes


def _attention_shapes(config):
    hidden, size, family = config["hidden_size"], config["head_dim"], config["model_type"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    bias = family.startswith("qwen2") or config.get("attention_bias")
    is_gated = "linear_num_key_heads" in config
    shapes = _linear("q_proj", 2 * queries if is_gated else queries, hidden, bias)
    shapes |= _linear("k_proj", keys, hidden, bias) | _linear("v_proj", keys, hidden, bias)
    shapes |= _linear("o_proj", hidden, queries, config.get("attention_bias"))
    if family.startswith("qwen3"):
        shapes |= {"q_norm.weight": (size,), "k_norm.weight": (size,)}
    return shapes


def _gated_delta_shapes(config):
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    values = heads * size
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    if config["model_type"] == "qwen3_next":
        projections = {"qkvz": channels + values, "ba": 2 * heads}
    else:
        projections = {"qkv": channels, "z": values, "b": heads, "a": heads}
    shapes = {f"in_proj_{name}.weight": (outputs, hidden) for name, outputs in projections.items()}
    shapes |= {"conv1d.weight": (channels, 1, 4), "A_log": (heads,), "dt_bias": (heads,), "norm.weight": (size,)}
    return shapes | _linear("out_proj", hidden, values)


def _mlp_shapes(hidden, ffn, bias=False):
    inward = _linear("gate_proj", ffn, hidden, bias) | _linear("up_proj", ffn, hidden, bias)
    return inward | _linear("down_proj", hidden, ffn, bias)


def _experts_shapes(config):
    hidden = config["hidden_size"]
    shapes = _linear("gate", config["num_experts"], hidden)
    for index in range(config["num_experts"]):
        shapes |= _scoped(f"experts.{index}", _mlp_shapes(hidden, config["moe_intermediate_size"]))
    if shared := config.get("shared_expert_intermediate_size"):
        shapes |= _scoped("shared_expert", _mlp_shapes(hidden, shared)) | _linear("shared_expert_gate", 1, hidden)
    return shapes


def _neox_shapes(config):
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    norm = {"weight": (hidden,), "bias": (hidden,)}
    layer = _scoped("input_layernorm", norm) | _scoped("post_attention_layernorm", norm)
    layer |= _linear("attention.query_key_value", 3 * hidden, hidden, True)
    layer |= _linear("attention.dense", hidden, hidden, True)
    layer |= _linear("mlp.dense_h_to_4h", ffn, hidden, True) | _linear("mlp.dense_4h_to_h", hidden, ffn, True)
    shapes = dict.fromkeys(("gpt_neox.embed_in.weight", "embed_out.weight"), (VOCAB_SIZE, hidden))
    for index in range(config["num_hidden_layers"]):
        shapes |= _scoped(f"gpt_neox.layers.{index}", layer)
    return shapes | _scoped("gpt_neox.final_layer_norm", norm)


def _first_qwen_shapes(config):
    hidden, ffn = config["hidden_size"], config["intermediate_size"] // 2
    layer = {"ln_1.weight": (hidden,), "ln_2.weight": (hidden,)}
    layer |= _linear("attn.c_attn", 3 * hidden, hidden, True) | _linear("attn.c_proj", hidden, hidden)
    layer |= _linear("mlp.w1", ffn, hidden) | _linear("mlp.w2", ffn, hidden) | _linear("mlp.c_proj", hidden, ffn)
    shapes = dict.fromkeys(("transformer.wte.weight", "lm_head.weight"), (VOCAB_SIZE, hidden))
    for index in range(config["num_hidden_layers"]):
        shapes |= _scoped(f"transformer.h.{index}", layer)
    return shapes | {"transformer.ln_f.weight": (hidden,)}


def replace_projections(tensors, module, **settings):
    """In place of each projection, the tensors of `module(name, outputs, inputs, **settings)`."""
    result = {}
    for name, values in tensors.items():
        if name.endswith("_proj.weight"):
            scope = name.removesuffix(".weight")
            result |= _scoped(scope, module(scope, *values.shape, **settings))
        else:
            result[name] = values
    return result


def _scales(name, shape, peak_level, inputs, dtype):
    return ((uniform(f"{name} scales", shape) + 3) * np.float32(0.6 / peak_level / math.sqrt(inputs))).astype(dtype)


def _zero_point_words(name, shape, bits, symmetric=False):
    """Zero points near the middle level, packed in int32. GPTQ stores each less one."""
    middle, varying = {4: (0x77777777, 0x11111111), 8: (0x7F7F7F7F, 0x07070707)}[bits]
    return middle ^ (random_array(f"{name} zeros", shape, "<i4") & (0 if symmetric else varying))


def gptq_module(name, outputs, inputs, *, bits, group_size, sym, desc_act=False):
    num_groups, groups = inputs // group_size, np.arange(inputs, dtype=np.int32) // group_size
    if desc_act:
        groups = groups[np.argsort(random_array(f"{name} order", (inputs,), "<u4"), kind="stable")]
    return {
        "qweight": random_array(name, (inputs * bits // 32, outputs), "<i4"),
        "qzeros": _zero_point_words(name, (num_groups, outputs * bits // 32), bits, sym),
        "scales": _scales(name, (num_groups, outputs), 1 << (bits - 1), inputs, np.float16),
        "g_idx": groups,
    }


def awq_module(name, outputs, inputs, *, group_size):
    return {
        "qweight": random_array(name, (inputs, outputs // 8), "<i4"),
        "qzeros": _zero_point_words(name, (inputs // group_size, outputs // 8), 4),
        "scales": _scales(name, (inputs // group_size, outputs), 8, inputs, np.float16),
    }


def fp8_module(name, outputs, inputs, *, block=None):
    """With one scale for each square block, or else for each output."""
    levels = random_array(name, (outputs, inputs), np.uint8)
    levels[levels & 0x7F == 0x7F] = 0  # which would be NaN
    grid = (outputs // block, inputs // block) if block else (outputs, 1)
    return {
        "weight": levels.view(ml_dtypes.float8_e4m3fn),
        "weight_scale_inv" if block else "weight_scale": _scales(name, grid, 160, inputs, np.float32),
    }


def int8_module(name, outputs, inputs):
    """compressed-tensors' int-quantized format."""
    return {
        "weight": random_array(name, (outputs, inputs), np.int8),
        "weight_scale": _scales(name, (outputs, 1), 128, inputs, ml_dtypes.bfloat16),
    }


def packed_module(name, outputs, inputs, *, bits, group_size, symmetric):
    """compressed-tensors' pack-quantized format."""
    module = {
        "weight_packed": random_array(name, (outputs, inputs * bits // 32), "<i4"),
        "weight_shape": np.array([outputs, inputs], np.int64),
        "weight_scale": _scales(name, (outputs, inputs // group_size), 1 << (bits - 1), inputs, ml_dtypes.bfloat16),
    }
    if not symmetric:
        module["weight_zero_point"] = _zero_point_words(name, (outputs * bits // 32, inputs // group_size), bits)
    return module


# A block is random but for the bytes that hold the exponents of its scales. These are their offsets and least values.
GGUF_EXPONENTS = {
    "Q4_0": {1: 0x20},
    "Q4_1": {1: 0x20, 3: 0xAC},
    "Q5_0": {1: 0x1C},
    "Q5_1": {1: 0x1C, 3: 0xAC},
    "Q8_0": {1: 0x10},
    "Q2_K": {81: 0x1C, 83: 0x1E},
    "Q3_K": {109: 0x14},
    "Q4_K": {1: 0x08, 3: 0x14},
    "Q5_K": {1: 0x04, 3: 0x14},
    "Q6_K": {209: 0x00},
    "IQ1_S": {1: 0x20},
    "IQ1_M": {55: 0x10},
    "IQ2_XXS": {1: 0x14},
    "IQ2_XS": {1: 0x14},
    "IQ2_S": {1: 0x14},
    "IQ3_XXS": {1: 0x0C},
    "IQ3_S": {1: 0x0C},
    "IQ4_NL": {1: 0x10},
    "IQ4_XS": {1: 0x00},
    "TQ1_0": {53: 0x2C},
    "TQ2_0": {65: 0x28},
    "MXFP4": {0: 119},
    "NVFP4": dict.fromkeys(range(4), 0x0C),
}
_GGUF_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}


def gguf_blocks(name, shape, type_name):
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks = random_array(name, (*shape[:-1], shape[-1] // num_values, num_bytes), np.uint8)
    for offset, least in GGUF_EXPONENTS[type_name].items():
        blocks[..., offset] = least + blocks[..., offset] % 4
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(folder, config, type_name):
    """A file without a tokenizer, whose matrices all have this type, but for a router."""
    architecture = config["model_type"].replace("_", "")
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    shapes = {}
    for name, shape in _decoder_shapes(config).items():
        stacked, is_expert = re.subn(r"experts\.\d+", "experts", name)
        stored = names.get_name(stacked, try_suffixes=(".weight", ".bias"))
        shapes[stored] = (config["num_experts"], *shape) if is_expert else shape

    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    for field, key in _GGUF_KEYS.items():
        if field in config:
            writer.add_uint32(f"{architecture}.{key}", config[field])
    for name, shape in shapes.items():
        if len(shape) == 1 or "gate_inp" in name:
            writer.add_tensor(name, tensor(name, shape))
        else:
            writer.add_tensor(name, gguf_blocks(name, shape, type_name), raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def write_lora(folder, base_tensors, rank=6):
    """An adapter of every projection."""
    tensors = {}
    for name, values in base_tensors.items():
        if name.endswith("_proj.weight"):
            scope = "base_model.model." + name.removesuffix(".weight")
            outputs, inputs = values.shape
            tensors[f"{scope}.lora_A.weight"] = tensor(f"{scope} A", (rank, inputs))
            tensors[f"{scope}.lora_B.weight"] = tensor(f"{scope} B", (outputs, rank))
    return _write_adapter(folder, {"peft_type": "LORA", "r": rank, "lora_alpha": 2}, tensors)


def write_prompt_tuning(folder, hidden_size, num_tokens=5):
    config = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": num_tokens}
    return _write_adapter(folder, config, {"prompt_embeddings": tensor("prompt", (num_tokens, hidden_size))})


def _write_adapter(folder, config, tensors):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
