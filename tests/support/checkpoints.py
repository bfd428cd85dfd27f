"""Tiny random checkpoints, written by transformers, and ways to alter a copy."""

import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"

# Token i is byte i; then come these, and the embedding has spare rows beyond them.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PLAIN_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
VOCAB_SIZE = 331

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": END_OF_TEXT,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 100}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
_WINDOW = {"use_sliding_window": True, "sliding_window": 150}
_GROUPED = {"num_key_value_heads": 2}
_EXPERTS = _GROUPED | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_SHARED = {"shared_expert_intermediate_size": 50}
HYBRID = _GROUPED | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 24,
}
_SLIDING = _GROUPED | {"sliding_window": 37, "pad_token_id": None}
_LOCAL_EXPERTS = _GROUPED | {"num_local_experts": 5, "num_experts_per_tok": 2}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.2, 1.5, 2.0],
    "long_factor": [1.1, 2.0, 4.0, 8.0],
}
_GRANITE = _GROUPED | {
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_MAMBA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
}
_GEMMA = _SLIDING | {"head_dim": 32, "final_logit_softcapping": 4.0}
_IN_TURN = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_TWO_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 3e3},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
# So many heads that few pools score exactly zero: transformers leaves such ties in no order.
_INDEXED = HYBRID | {
    "hc_count": 3,
    "hc_lowrank": 20,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 40,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {
    "ple_layer_ids": [2, 4],
    "ple_embed_dim": 48,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 12,
}
CONFIGS = {
    "qwen2": ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"num_key_value_heads": 3, "head_dim": 40}),
    "llama": ("llama", {"num_key_value_heads": 1, "rope_parameters": _LLAMA3}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "neox": ("gpt_neox", {"hidden_size": 96}),
    "neox-serial": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast", "rotary_pct": 0.5}),
    "qwen2-window": ("qwen2", _GROUPED | {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}),
    "qwen2-linear": (
        "qwen2",
        _GROUPED | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}},
    ),
    "qwen3-yarn": ("qwen3", _GROUPED | {"head_dim": 32, "rope_parameters": _YARN, "max_position_embeddings": 100}),
    "qwen3-dynamic": (
        "qwen3",
        _GROUPED | {"head_dim": 32, "rope_parameters": _DYNAMIC, "max_position_embeddings": 128},
    ),
    "qwen2-moe": ("qwen2_moe", _EXPERTS | _SHARED | {"num_hidden_layers": 3, "mlp_only_layers": [1], **_WINDOW}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True, "head_dim": 16, **_WINDOW}),
    "qwen3-next": ("qwen3_next", _EXPERTS | _SHARED | HYBRID | {"decoder_sparse_step": 2}),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", _EXPERTS | _SHARED | HYBRID),
    "qwen4": ("qwen4_text", _INDEXED),
    "qwen4-moe": ("qwen4_moe_text", _INDEXED | _EXPERTS | _SHARED | _NGRAMS | {"output_gate_type": "sigmoid"}),
    "mistral": ("mistral", _SLIDING | {"head_dim": 16}),
    "ministral": ("ministral", _SLIDING | {"head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]}),
    "ministral3": (
        "ministral3",
        _GROUPED
        | {
            "head_dim": 16,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "mixtral": ("mixtral", _LOCAL_EXPERTS),
    "phi3": (
        "phi3",
        _SLIDING | {"hidden_size": 96, "rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 128},
    ),
    "smollm3": ("smollm3", _GROUPED | {"num_hidden_layers": 4, "pad_token_id": None}),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", _GRANITE | _LOCAL_EXPERTS | {"tie_word_embeddings": True}),
    "granite-hybrid": ("granitemoehybrid", _GRANITE | _LOCAL_EXPERTS | _MAMBA | {"shared_intermediate_size": 64}),
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | _IN_TURN | {"query_pre_attn_scalar": 200, "rope_parameters": _TWO_ROPES}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | _IN_TURN
        | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4 | _GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt-oss": ("gpt_oss", _SLIDING | _LOCAL_EXPERTS | {"head_dim": 16, "swiglu_limit": 1.5}),
}


def write_tiny(folder: Path, name: str, *, dtype=torch.float32, shard_size="1GB", kind="CausalLM", **overrides) -> Path:
    model_type, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(COMMON | settings | overrides)))
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    randomize(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_byte_tokenizer(folder)
    return folder


def randomize(model) -> None:
    """Biases and norm weights too: their defaults would hide a tensor that was dropped."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
        for name, parameter in [*model.named_parameters(), *scalars]:
            noise = torch.randn(parameter.shape, generator=generator)
            scale = 0.3 if parameter.ndim == 1 else 1.2 * parameter.shape[-1] ** -0.5
            noise -= 10 * name.endswith("A_log")  # slow decay, so that a state lasts for many tokens
            parameter.copy_(noise * scale + (parameter.ndim == 1 and name.endswith(("weight", "scale", "scalar"))))


def write_byte_tokenizer(folder: Path) -> None:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens(PLAIN_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))


def copy_checkpoint(source: Path, folder: Path) -> Path:
    return Path(shutil.copytree(source, folder, dirs_exist_ok=True))


def copy_with_infill_tokens(source: Path, folder: Path) -> Path:
    """As Qwen has them: added, but not special."""
    path = str(copy_checkpoint(source, folder) / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"])
    tokenizer.save(path)
    return folder


def edit_json(path: Path, *, drop=(), **changes) -> None:
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (values | changes).items() if key not in drop}))


def edit_tensors(folder: Path, edit) -> None:
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
