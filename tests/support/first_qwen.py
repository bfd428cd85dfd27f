"""The first Qwen, which transformers cannot write."""

import base64
import json

import torch
from safetensors.torch import load_file, save_file

NEW_SIZES = {"hidden_size": 72, "num_attention_heads": 6, "num_hidden_layers": 2, "intermediate_size": 200}
TWIN = {"num_key_value_heads": 6, "tie_word_embeddings": False, "vocab_size": 480}  # of a tiny qwen2


def write_first_qwen(twin, folder, sizes=NEW_SIZES):
    """`twin`'s weights under the first Qwen's names."""
    old = load_file(twin / "model.safetensors")
    new = {
        "transformer.wte.weight": old["model.embed_tokens.weight"],
        "transformer.ln_f.weight": old["model.norm.weight"],
    }
    names = {"ln_1": "input_layernorm", "ln_2": "post_attention_layernorm", "attn.c_proj": "self_attn.o_proj"}
    names |= {"mlp.w1": "mlp.up_proj", "mlp.w2": "mlp.gate_proj", "mlp.c_proj": "mlp.down_proj"}
    for ours, theirs in ((f"transformer.h.{index}", f"model.layers.{index}") for index in range(2)):
        new |= {f"{ours}.{name}.weight": old[f"{theirs}.{other}.weight"] for name, other in names.items()}
        for kind in ("weight", "bias"):
            new[f"{ours}.attn.c_attn.{kind}"] = torch.cat([old[f"{theirs}.self_attn.{x}_proj.{kind}"] for x in "qkv"])
    save_file(new | {"lm_head.weight": old["lm_head.weight"]}, folder / "model.safetensors")
    config = {"model_type": "qwen", "architectures": ["QWenLMHeadModel"], "vocab_size": 480, "kv_channels": 12}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"rotary_emb_base": 1e6, "seq_length": 64}))
    tokens = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b" a", b"12", "é".encode()]
    (folder / "qwen.tiktoken").write_text(
        "".join(f"{base64.b64encode(t).decode()} {i}\n" for i, t in enumerate(tokens))
    )
    (folder / "tokenization_qwen.py").write_text("raise SystemExit('the checkpoint ran')")
    return folder
