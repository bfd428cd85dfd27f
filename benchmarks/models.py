"""The files that the benchmarks run: a checkpoint with random weights, and GGUF copies of a checkpoint."""

import ctypes
import json
import re
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

CACHE = Path.home() / ".cache" / "headrace-benchmarks"
SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QWEN_SHAPE = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_ARCHITECTURES = {"qwen2": gguf.MODEL_ARCH.QWEN2, "llama": gguf.MODEL_ARCH.LLAMA}


def download(name: str) -> Path:
    """The folder of a hub model that has one safetensors file."""
    if Path(name).is_dir():
        return Path(name)
    hf_hub_download(name, "model.safetensors")
    return Path(hf_hub_download(name, "config.json")).parent


def random_checkpoint(folder: Path) -> Path:
    """Write Qwen2.5-0.5B's shape with seeded bfloat16 weights, unless `folder` already holds it."""
    if (folder / "config.json").exists():
        return folder
    hidden, ffn, kv = 896, 4864, 128
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens.weight": (151936, hidden), "norm.weight": (hidden,)}
    for index in range(24):
        layer = f"layers.{index}"
        shapes[f"{layer}.input_layernorm.weight"] = shapes[f"{layer}.post_attention_layernorm.weight"] = (hidden,)
        for name, width in (("q", hidden), ("k", kv), ("v", kv)):
            shapes[f"{layer}.self_attn.{name}_proj.weight"] = (width, hidden)
            shapes[f"{layer}.self_attn.{name}_proj.bias"] = (width,)
        shapes[f"{layer}.self_attn.o_proj.weight"] = (hidden, hidden)
        shapes[f"{layer}.mlp.gate_proj.weight"] = shapes[f"{layer}.mlp.up_proj.weight"] = (ffn, hidden)
        shapes[f"{layer}.mlp.down_proj.weight"] = (hidden, ffn)
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}": (("norm" in name) + 0.02 * rng.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(QWEN_SHAPE))
    return folder


def gguf_copy(checkpoint: Path, file_type: str, folder: Path) -> Path:
    """Return `checkpoint` as a file of a type such as F16 or Q4_K_M, quantised by llama.cpp's own quantiser."""
    path = folder / f"{file_type}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if file_type == "F16":
        _write_f16(checkpoint, partial)
    else:
        source = gguf_copy(checkpoint, "F16", folder)
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantise {source} to {file_type}")
    return partial.replace(path)


def _write_f16(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    family, num_layers = config["model_type"], config["num_hidden_layers"]
    num_heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(num_layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(num_heads["q"])
    writer.add_head_count_kv(num_heads["k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # the benchmarks speak token ids
    names = gguf.get_tensor_name_map(_ARCHITECTURES[family], num_layers)
    with safe_open(checkpoint / "model.safetensors", "numpy") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (not a dict)
            values = tensors.get_tensor(name)
            if family == "llama" and (rotated := re.search(r"\.([qk])_proj", name)):
                values = _pair_halves(values, num_heads[rotated[1]])
            stored = values.astype(np.float16 if values.ndim == 2 else np.float32)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_halves(rows: NDArray[np.generic], num_heads: int) -> NDArray[np.generic]:
    """GGUF's Llama rotates neighbouring rows, where the checkpoint rotates row i with row i + half."""
    return rows.reshape(num_heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
