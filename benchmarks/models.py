"""The files that the benchmarks run: checkpoints, and GGUF files of them or of random weights in a model's shape."""

import ctypes
import itertools
import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from headrace.models.registry import build_program, language_fields
from headrace.text.tokenizer import BYTE_OF

CACHE = Path.home() / ".cache" / "headrace-benchmarks"
SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_QWEN = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "vocab_size": 151936}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen2.5-0.5B": dict(zip(_SIZES, (896, 4864, 24, 14, 2), strict=True))
    | {**_QWEN, "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": True},
    "Qwen2.5-7B": dict(zip(_SIZES, (3584, 18944, 28, 28, 4), strict=True))
    | {**_QWEN, "model_type": "qwen2", "vocab_size": 152064},
    # 8 of its 48 layers.
    "Qwen3-30B-A3B": dict(zip(_SIZES, (2048, 6144, 8, 32, 4), strict=True))
    | {
        **_QWEN,
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
MODELS = [*SHAPES, Path(SMOL).name]
_ARCHITECTURES = {
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gemma3": gguf.MODEL_ARCH.GEMMA3,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "rms_norm_eps": "layer_norm_rms_eps",
    "rope_theta": "rope_freq_base",
    "sliding_window": "sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_Type = gguf.GGMLQuantizationType


def download(name: str) -> Path:
    """The folder of a hub model that has one safetensors file."""
    if Path(name).is_dir():
        return Path(name)
    for filename in ("model.safetensors", "tokenizer.json"):
        hf_hub_download(name, filename)
    return Path(hf_hub_download(name, "config.json")).parent


def checkpoint_of(model: str) -> Path:
    """One of MODELS. A shape gets seeded bfloat16 weights."""
    if model not in SHAPES:
        return download(SMOL)
    if not (folder := CACHE / model).joinpath("config.json").exists():
        rng = np.random.default_rng(0)
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {
            name: _noise(rng, name, shape).astype(ml_dtypes.bfloat16) for name, shape in _shapes(SHAPES[model]).items()
        }
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(SHAPES[model]))
    return folder


def gguf_of(model: str, file_type: str) -> Path:
    """The larger shapes are only in Q4_K_M, and drawn block by block: the quantiser would take an hour."""
    if model not in MODELS[1:3]:
        return gguf_copy(checkpoint_of(model), file_type, CACHE / model)
    if file_type != "Q4_K_M":
        raise SystemExit(f"{model} is only made in Q4_K_M. Pass --weights Q4_K_M.")
    if not (path := CACHE / model / "Q4_K_M.gguf").exists():
        _write(path, SHAPES[model], _made_up_vocabulary(SHAPES[model]), _random_q4_k_m(SHAPES[model]))
    return path


def gguf_of_blocks(config: dict[str, Any], block_type: str, path: Path, *, experts_type: str = "") -> Path:
    """Every matrix is drawn from blocks of this type, or for Q4_K_M from that mixture's."""

    def type_of(name: str) -> _Type:
        return _Type[experts_type if experts_type and ".experts." in name else block_type]

    tensors = _random_q4_k_m(config) if block_type == "Q4_K_M" else _random_blocks(config, type_of)
    return _write(path, config, _made_up_vocabulary(config), tensors)


def gguf_copy(checkpoint: Path, file_type: str, folder: Path, *, pure: bool = False) -> Path:
    """`checkpoint` as a file of a type such as F16 or Q4_K_M, quantised by llama.cpp's own quantiser.

    A pure file mixes in no other type, except for matrices whose width is not whole blocks.
    """
    if (path := folder / f"{file_type}{'-pure' * pure}.gguf").exists():
        return path
    if file_type == "F16":
        config = json.loads((checkpoint / "config.json").read_text())
        return _write(path, config, _vocabulary(checkpoint, config), _halves(checkpoint, config))
    params, partial = llama_cpp.llama_model_quantize_default_params(), path.with_suffix(".partial")
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    params.pure = pure
    if llama_cpp.llama_model_quantize(
        bytes(gguf_copy(checkpoint, "F16", folder)), bytes(partial), ctypes.byref(params)
    ):
        raise RuntimeError(f"llama.cpp could not quantise {checkpoint} to {file_type}")
    return partial.replace(path)


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    program, _ = build_program(language_fields(config, "the shape"))
    return {
        weight.name: weight.shape for weight in program.weights if all(weight.name != head for _, head in program.ties)
    }


def _noise(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    return ("norm" in name) + 0.02 * rng.standard_normal(shape, np.float32)


Stored = Iterable[tuple[str, NDArray[Any], _Type | None]]


def _halves(checkpoint: Path, config: dict[str, Any]) -> Stored:
    num_heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    with safe_open(checkpoint / "model.safetensors", "numpy") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (not a dict)
            rows = tensors.get_tensor(name)
            # GGUF's Llama rotates neighbouring rows, where the checkpoint rotates row i with row i + half.
            if config["model_type"] == "llama" and (rotated := re.search(r"\.([qk])_proj", name)):
                rows = rows.reshape(num_heads[rotated[1]], 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
            yield name, rows.astype(np.float16 if rows.ndim == 2 else np.float32), None


def _random_q4_k_m(config: dict[str, Any]) -> Stored:
    """As llama.cpp mixes it: Q6_K for the head, and for the values and the MLP's output in half of the layers."""
    num_layers = config["num_hidden_layers"]
    head = "model.embed_tokens.weight" if config.get("tie_word_embeddings") else "lm_head.weight"
    edge = num_layers // 8
    wider = [layer for layer in range(num_layers) if not edge <= layer < 7 * num_layers // 8 or (layer - edge) % 3 == 2]

    def type_of(name: str) -> _Type:
        is_wider = name == head or (re.search("v_proj|down_proj", name) and int(name.split(".")[2]) in wider)
        return _Type.Q6_K if is_wider else _Type.Q4_K

    return _random_blocks(config, type_of)


@cache
def _pool_of(kind: _Type) -> NDArray[np.uint8]:
    """Blocks of random weights, from llama.cpp's quantiser."""
    quantize = llama_cpp.llama_cpp._lib.ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    values, importance = _noise(np.random.default_rng(0), "", (4096, 256)), np.ones(256, np.float32)
    pool = np.empty((len(values), 256 // num_values * num_bytes), np.uint8)
    quantize(kind, values.ctypes.data, pool.ctypes.data, 0, *values.shape, importance.ctypes.data)
    return pool.reshape(-1, num_bytes)


def _random_blocks(config: dict[str, Any], type_of: Callable[[str], _Type]) -> Stored:
    rng = np.random.default_rng(0)
    for name, shape in _shapes(config).items():
        if len(shape) == 1 or name.endswith(("mlp.gate.weight", "router.weight", ".bias")):
            yield name, _noise(rng, name, shape), None
            continue
        pool = _pool_of(kind := type_of(name))
        num_blocks = shape[-1] // gguf.GGML_QUANT_SIZES[kind][0]
        yield name, pool[rng.integers(0, len(pool), (*shape[:-1], num_blocks), np.int32)].reshape(*shape[:-1], -1), kind


Vocabulary = tuple[str, list[str], list[str]]  # the split's name, the tokens and the merges


def _vocabulary(checkpoint: Path, config: dict[str, Any]) -> Vocabulary:
    if not (checkpoint / "tokenizer.json").exists():
        return _made_up_vocabulary(config)
    model = json.loads((checkpoint / "tokenizer.json").read_text())["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    return "smollm", sorted(model["vocab"], key=model["vocab"].get), merges


def _made_up_vocabulary(config: dict[str, Any]) -> Vocabulary:
    """As large as a real one, so that loading it takes as long: the bytes, and short runs of letters."""
    letters = "Ġabcdefghijklmnopqrstuvwxyz"
    runs = ("".join(run) for length in (2, 3, 4) for run in itertools.product(letters, repeat=length))
    joined = list(itertools.islice(runs, config["vocab_size"] - len(BYTE_OF)))
    return "qwen2", [*BYTE_OF, *joined], [f"{token[:-1]} {token[-1]}" for token in joined]


def _write(path: Path, config: dict[str, Any], vocabulary: Vocabulary, tensors: Stored) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), gguf.MODEL_ARCH_NAMES[architecture])
    for field in _KEYS.keys() & config.keys():
        getattr(writer, f"add_{_KEYS[field]}")(config[field])
    if "head_dim" in config:
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(vocabulary[0])
    writer.add_token_list(vocabulary[1])
    writer.add_token_merges(vocabulary[2])
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, values, kind in tensors:
        stored = names.get_name(name + ".weight" * name.endswith("sinks"), try_suffixes=(".weight", ".bias"))
        writer.add_tensor(stored, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(path)
