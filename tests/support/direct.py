"""Qwen's decoder written out from its formulas, for what transformers does not implement."""

import json
import math

import torch
from safetensors.torch import load_file


def direct_logprobs(
    folder, token_ids, *, base=None, query_scale=lambda i: 1, key_scale=lambda j: 1, distance=lambda i, j: i - j
):
    """For a Qwen2 checkpoint. Query i meets key j rotated by `distance(i, j)`, one pair at a time."""
    config = json.loads((folder / "config.json").read_text())
    w = {
        name.removeprefix("model."): tensor.double() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    n, heads = len(token_ids), config["num_attention_heads"]
    d = config["hidden_size"] // heads
    frequencies = (base or config["rope_parameters"]["rope_theta"]) ** (-torch.arange(0, d, 2).double() / d)
    turns = torch.exp(
        1j * torch.tensor([[distance(i, j) for j in range(n)] for i in range(n)])[..., None] * frequencies
    )
    scales = torch.tensor([[query_scale(i) * key_scale(j) for j in range(n)] for i in range(n)])

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt() * w[f"{name}.weight"]

    def project(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    x = w["embed_tokens.weight"][token_ids]
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (project(normed, f"{layer}.self_attn.{name}_proj").reshape(n, -1, d) for name in "qkv")
        k, v = (part.repeat_interleave(heads // part.shape[1], 1) for part in (k, v))
        q, k = (torch.complex(*part.chunk(2, -1)) for part in (q, k))
        scores = torch.einsum("ihf,jhf,ijf->hij", q, k.conj(), turns).real * scales / math.sqrt(d)
        weights = (scores + torch.full((n, n), -math.inf).triu(1)).softmax(-1)
        x = x + project(torch.einsum("hij,jhd->ihd", weights, v).reshape(n, -1), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (project(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + project(gate * gate.sigmoid() * up, f"{layer}.mlp.down_proj")
    logits = norm(x, "norm") @ w.get("lm_head.weight", w["embed_tokens.weight"]).T
    return logits.log_softmax(-1)[range(n - 1), token_ids[1:]].numpy()
