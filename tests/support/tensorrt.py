"""Writes a tiny checkpoint in TensorRT-LLM's layout."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_json


def tensorrt_layer(w, rank, tp, ep):
    """One rank's share of a layer. `w` maps the original names, less their scope, to tensors."""

    def share(name, axis=0):
        return w[name].chunk(tp, axis)[rank]

    def experts(name, axis):
        stacked = torch.stack([w[f"mlp.experts.{index}.{name}_proj.weight"] for index in range(4)])
        return stacked.chunk(ep)[rank % ep].chunk(tp // ep, axis)[rank // ep]

    copied = {
        "input_layernorm": "input_layernorm",
        "post_layernorm": "post_attention_layernorm",
        "mlp.router": "mlp.gate",
    }
    copied |= {f"attention.{x}_layernorm": f"self_attn.{x}_norm" for x in "qk"} | {
        "mlp.shared_expert_gate": "mlp.shared_expert_gate"
    }
    out = {f"{new}.weight": w[f"{old}.weight"] for new, old in copied.items() if f"{old}.weight" in w}
    out["attention.dense.weight"] = share("self_attn.o_proj.weight", 1)
    for kind in (kind for kind in ("weight", "bias") if f"self_attn.q_proj.{kind}" in w):
        kv = [w[f"self_attn.{x}_proj.{kind}"].chunk(min(tp, 2))[rank * min(tp, 2) // tp] for x in "kv"]
        out[f"attention.qkv.{kind}"] = torch.cat([share(f"self_attn.q_proj.{kind}"), *kv])
    if "mlp.gate.weight" not in w:
        dense = {
            "fc": share("mlp.gate_proj.weight"),
            "gate": share("mlp.up_proj.weight"),
            "proj": share("mlp.down_proj.weight", 1),
        }
        return out | {f"mlp.{name}.weight": tensor for name, tensor in dense.items()}
    return out | {
        "mlp.fc.weight": torch.cat([experts("up", 1), experts("gate", 1)], 1),
        "mlp.proj.weight": experts("down", 2),
        "mlp.shared_expert.fc.weight": torch.cat([share(f"mlp.shared_expert.{x}_proj.weight") for x in ("up", "gate")]),
        "mlp.shared_expert.proj.weight": share("mlp.shared_expert.down_proj.weight", 1),
    }


def write_tensorrt(original, folder, tp, pp, ep):
    w, config = load_file(original / "model.safetensors"), json.loads((original / "config.json").read_text())
    table = w["model.embed_tokens.weight"]
    head = torch.nn.functional.pad(w.get("lm_head.weight", table), (0, 0, 0, -len(table) % tp))
    for stage, layers in enumerate(torch.arange(3).tensor_split(pp)):
        for rank in range(tp):
            tensors = (
                {"transformer.vocab_embedding.weight": table.chunk(tp, 1)[rank] if pp > 1 else table}
                if stage == 0
                else {}
            )
            if stage == pp - 1:
                tensors |= {"transformer.ln_f.weight": w["model.norm.weight"], "lm_head.weight": head.chunk(tp)[rank]}
            for local, index in enumerate(layers.tolist()):
                own = {
                    name.split(".", 3)[3]: tensor
                    for name, tensor in w.items()
                    if name.startswith(f"model.layers.{index}.")
                }
                tensors |= {
                    f"transformer.layers.{local}.{name}": t for name, t in tensorrt_layer(own, rank, tp, ep).items()
                }
            save_file(
                {name: t.clone().contiguous() for name, t in tensors.items()},
                folder / f"rank{stage * tp + rank}.safetensors",
            )
    same = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    ]
    edit_json(
        folder / "config.json",
        **{name: config.get(name) for name in (*same, "max_position_embeddings", "moe_intermediate_size")},
        architecture=config["architectures"][0],
        hidden_act="swiglu" if "num_experts" in config else "silu",
        qwen_type=config["model_type"],
        head_size=config.get("head_dim", 18),
        norm_epsilon=config["rms_norm_eps"],
        rotary_base=config["rope_parameters"]["rope_theta"],
        moe={"num_experts": 4 * ("num_experts" in config), "top_k": 3, "normalization_mode": 0},
        moe_shared_expert_intermediate_size=config.get("shared_expert_intermediate_size"),
        mapping={"world_size": tp * pp, "tp_size": tp, "pp_size": pp},
        quantization={"quant_algo": None},
    )
