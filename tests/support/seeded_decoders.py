"""The shapes of the tensors of Granite, Gemma, gpt-oss, Mixtral and Phi-3, under their published names."""


def shapes_of(config):
    hidden, family = config["hidden_size"], config["model_type"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not family.startswith("gemma"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    if side := config.get("hidden_size_per_layer_input"):
        every = config["num_hidden_layers"] * side
        shapes["model.embed_tokens_per_layer.weight"] = (config["vocab_size"], every)
        shapes["model.per_layer_model_projection.weight"] = (every, hidden)
        shapes["model.per_layer_projection_norm.weight"] = (side,)
    for index in range(config["num_hidden_layers"]):
        layer = LAYERS[family](config, index) | _norms(hidden, "input_layernorm", "post_attention_layernorm")
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _weights(scope, **shapes):
    return {f"{scope}{name}.weight": shape for name, shape in shapes.items()}


def _norms(size, *names):
    return _weights("", **dict.fromkeys(names, (size,)))


def _attention(config, head_dim=None):
    hidden, size = config["hidden_size"], head_dim or config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    return _weights("self_attn.", **shapes, o_proj=(hidden, queries))


def _phi3(config, index):
    hidden, ffn, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = _weights("self_attn.", qkv_proj=(queries + 2 * keys, hidden), o_proj=(hidden, queries))
    return shapes | _weights("mlp.", gate_up_proj=(2 * ffn, hidden), down_proj=(hidden, ffn))


def _mixtral(config, index):
    hidden, ffn, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    shapes = _attention(config) | _weights("block_sparse_moe.", gate=(count, hidden))
    for expert in range(count):
        shapes |= _weights(f"block_sparse_moe.experts.{expert}.", w1=(ffn, hidden), w2=(hidden, ffn), w3=(ffn, hidden))
    return shapes


def _granite(config, index):
    hidden, ffn, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    shapes = _weights("block_sparse_moe.", input_linear=(count, 2 * ffn, hidden), output_linear=(count, hidden, ffn))
    shapes["block_sparse_moe.router.layer.weight"] = (count, hidden)
    if shared := config.get("shared_intermediate_size"):
        shapes |= _weights("shared_mlp.", input_linear=(2 * shared, hidden), output_linear=(hidden, shared))
    if "layer_types" not in config or config["layer_types"][index] != "mamba":
        return shapes | _attention(config)
    inner, heads = 2 * hidden, config["mamba_n_heads"]
    channels = inner + 2 * config["mamba_n_groups"] * config["mamba_d_state"]
    shapes |= _weights("mamba.", in_proj=(inner + channels + heads, hidden), out_proj=(hidden, inner))
    shapes |= _weights("mamba.", conv1d=(channels, 1, 4), norm=(inner,)) | {"mamba.conv1d.bias": (channels,)}
    return shapes | {f"mamba.{name}": (heads,) for name in ("A_log", "D", "dt_bias")}


def _gpt_oss(config, index):
    hidden, ffn, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    shapes = _attention(config) | _weights("mlp.", router=(count, hidden))
    shapes |= {name.replace(".weight", ".bias"): shape[:1] for name, shape in shapes.items()}
    for name, (inputs, outputs) in {"gate_up_proj": (hidden, 2 * ffn), "down_proj": (ffn, hidden)}.items():
        shapes |= {f"mlp.experts.{name}": (count, inputs, outputs), f"mlp.experts.{name}_bias": (count, outputs)}
    return shapes | {"self_attn.sinks": (config["num_attention_heads"],)}


def _gemma2(config, index, head_dim=None):
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    shapes = _attention(config, head_dim) | _norms(hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    return shapes | _weights("mlp.", gate_proj=(ffn, hidden), up_proj=(ffn, hidden), down_proj=(hidden, ffn))


def _gemma3(config, index, head_dim=None):
    norms = _norms(head_dim or config["head_dim"], "self_attn.q_norm", "self_attn.k_norm")
    return _gemma2(config, index, head_dim) | norms


def _gemma4(config, index):
    """With keys and values for the layers that share them too, as published checkpoints have."""
    hidden, is_global = config["hidden_size"], config["layer_types"][index] == "full_attention"
    shapes = _gemma3(config, index, config["global_head_dim"] if is_global else None)
    if side := config["hidden_size_per_layer_input"]:
        shapes |= _weights("", per_layer_input_gate=(side, hidden), per_layer_projection=(hidden, side))
        shapes |= _norms(hidden, "post_per_layer_input_norm")
    if count := config.get("num_experts"):
        ffn = config["moe_intermediate_size"]
        shapes |= {"experts.gate_up_proj": (count, 2 * ffn, hidden), "experts.down_proj": (count, hidden, ffn)}
        shapes |= {
            "router.proj.weight": (count, hidden),
            "router.scale": (hidden,),
            "router.per_expert_scale": (count,),
        }
        shapes |= _norms(hidden, "pre_feedforward_layernorm_2", *(f"post_feedforward_layernorm_{n}" for n in (1, 2)))
    return shapes | {"layer_scalar": (1,)}


LAYERS = {
    "phi3": _phi3,
    "mixtral": _mixtral,
    "granitemoe": _granite,
    "granitemoehybrid": _granite,
    "gpt_oss": _gpt_oss,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
}
