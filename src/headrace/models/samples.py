"""Tiny configs that between them use every op. `headrace conformance` runs a back end on each."""

from typing import Any

DENSE = {"model_type": "qwen2", "num_key_value_heads": 2}
_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
SPARSE = DENSE | _EXPERTS | {"model_type": "qwen2_moe"}
_LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_DUAL = {"chunk_size": 24, "local_size": 4, "original_max_position_embeddings": 30}
_LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_IN_TURN = {"head_dim": 16, "sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_SHARED_CACHES = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "head_dim": 4,
    "global_head_dim": 8,  # its scores are not scaled, so wider heads would magnify the rounding of 16 bits
    "hidden_size_per_layer_input": 0,
}
_MAMBA = {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 8, "mamba_n_groups": 2}
_INDEXED = {
    "head_dim": 32,
    "full_attention_interval": 2,
    "hc_count": 2,
    "hc_lowrank": 16,
    "indexer_n_heads": 12,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
}
THREE_AXES = DENSE | {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}

# The sizes that every family has are left to whoever runs them.
SAMPLES: dict[str, dict[str, Any]] = {
    "qwen2": DENSE,
    "qwen3": DENSE | {"model_type": "qwen3", "head_dim": 40},
    "llama": {"model_type": "llama", "num_key_value_heads": 1, "mlp_bias": True, "hidden_act": "gelu_fast"},
    "gpt-neox": {"model_type": "gpt_neox"},
    "experts": SPARSE,
    "hybrid": DENSE | _LINEAR | {"model_type": "qwen3_5", "head_dim": 32, "full_attention_interval": 2},
    "sliding window": DENSE | {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 0},
    "dual chunks": DENSE | {"dual_chunk_attention_config": _DUAL},
    "bidirectional": DENSE | {"is_causal": False},
    "soft caps": DENSE | _IN_TURN | {"model_type": "gemma2", "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2},
    "shared caches": DENSE | _IN_TURN | _SHARED_CACHES | {"model_type": "gemma4_text"},
    "sinks": DENSE | _IN_TURN | _LOCAL_EXPERTS | {"model_type": "gpt_oss", "swiglu_limit": 1.5},
    "state space": DENSE | _LOCAL_EXPERTS | _MAMBA | {"model_type": "granitemoehybrid", "mamba_d_state": 16},
    "indexed attention": DENSE | _LINEAR | _INDEXED | {"model_type": "qwen4"},
}
