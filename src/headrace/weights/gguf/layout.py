"""Gives a GGUF file's tensors the names and the layouts that they had before conversion."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import Quantized
from headrace.weights.experts import halves
from headrace.weights.floats import as_floats
from headrace.weights.gguf.container import Contents
from headrace.weights.tensor import Tensors, put

_PROJECTIONS = ("gate", "up", "down")
_DECODER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{
        f"ssm_{old}": f"linear_attn.in_proj_{new}"
        for old, new in (("in", "qkvz"), ("ba", "ba"), ("beta", "b"), ("alpha", "a"))
    },
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_out": "linear_attn.out_proj",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_NAMES = {
    "gptneox": _DECODER
    | {"token_embd": "gpt_neox.embed_in", "output_norm": "gpt_neox.final_layer_norm", "output": "embed_out"}
    | {"blk": "gpt_neox.layers", "attn_qkv": "attention.query_key_value", "attn_output": "attention.dense"}
    | {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"},
    "qwen": {"token_embd": "transformer.wte", "output_norm": "transformer.ln_f", "output": "lm_head"}
    | {"blk": "transformer.h", "attn_norm": "ln_1", "ffn_norm": "ln_2", "attn_qkv": "attn.c_attn"}
    | {"attn_output": "attn.c_proj", "ffn_gate": "mlp.w2", "ffn_up": "mlp.w1", "ffn_down": "mlp.c_proj"},
}


def original_tensors(contents: Contents, config: Mapping[str, Any]) -> Tensors:
    """`config` is the file's own. A tensor that is not as expected stays as it is, and the binding then names it."""
    architecture = contents.metadata["general.architecture"]
    names = _NAMES.get(architecture, _DECODER)
    layers: defaultdict[str, Tensors] = defaultdict(dict)
    for name, tensor in contents.tensors.items():
        match name.split(".", 2):
            case ["blk", layer, rest] if layer.isdecimal() and len(layer) < 6:
                layers[layer][rest] = tensor
            case _ if name != "rope_freqs.weight":
                layers[""][name] = tensor
    result: Tensors = {}
    for layer, tensors in layers.items():
        if layer and int(layer) >= config["num_hidden_layers"] and any(name.startswith("nextn.") for name in tensors):
            continue  # it predicts further tokens, which changes no result
        _Layer(tensors, config).restore(architecture)
        prefix = f"{names['blk']}.{layer}." if layer else ""
        for name, tensor in tensors.items():
            stem, dot, suffix = name.partition(".")
            put(result, prefix + names.get(name, names.get(stem, stem) + dot + suffix), tensor)
    return result


def _transposed(*shape: int) -> NDArray[np.integer]:
    """The indices that read [..., a, b, c] in the order [..., b, a, c]."""
    return np.arange(math.prod(shape)).reshape(shape).swapaxes(-3, -2).reshape(-1)


class _Layer:
    def __init__(self, tensors: Tensors, config: Mapping[str, Any]) -> None:
        self._tensors, self._config = tensors, config

    def restore(self, architecture: str) -> None:
        config, tensors = self._config, self._tensors
        size, heads, kv_heads = (config[name] for name in ("head_dim", "num_attention_heads", "num_key_value_heads"))
        hybrid = "linear_key_head_dim" in config
        if "ssm_a" in tensors and hybrid:
            self._restore_recurrent(architecture)
        elif architecture == "gptneox":
            self._shuffle("attn_qkv", 3, heads, size)
        elif architecture != "qwen":
            self._split("attn_qkv", attn_q=heads * size * (1 + hybrid), attn_k=kv_heads * size, attn_v=kv_heads * size)
        if architecture == "llama":  # whose rotary pairs have been made neighbours
            for stem, count in (("attn_q", heads), ("attn_k", kv_heads)):
                self._shuffle(stem, count, size // 2, 2, 1)
        if (fused := tensors.get("ffn_gate_up_exps.weight")) and len(fused.shape) == 3:
            for part, half in zip(("gate", "up"), halves(tensors.pop("ffn_gate_up_exps.weight")), strict=True):
                put(tensors, f"ffn_{part}_exps.weight", half)
        if (gate := tensors.get("ffn_gate_inp_shexp.weight")) and len(gate.shape) == 1:
            tensors["ffn_gate_inp_shexp.weight"] = gate.as_one_row()
        for name in [name for name in tensors if hybrid and name.endswith("norm.weight") and name != "ssm_norm.weight"]:
            self._change(name, lambda values: values - 1)

    def _restore_recurrent(self, architecture: str) -> None:
        config, tensors = self._config, self._tensors
        num_keys, num_values, size = (
            config[f"linear_{name}"] for name in ("num_key_heads", "num_value_heads", "value_head_dim")
        )
        key_rows, share = 2 * num_keys * config["linear_key_head_dim"], num_values // num_keys
        self._split("attn_qkv_gate", attn_qkv=key_rows + num_values * size, attn_gate=num_values * size)
        self._split("ssm_beta_alpha", ssm_beta=num_values, ssm_alpha=num_values)
        self._change("ssm_a", lambda rates: np.log(-rates.astype(float)).astype(np.float32))
        if (kernel := tensors.get("ssm_conv1d.weight")) and len(kernel.shape) == 2:
            tensors["ssm_conv1d.weight"] = kernel.each_row((1, kernel.shape[1]), lambda rows: rows[:, None])
        if architecture == "qwen3next":
            if "ssm_in.weight" not in tensors:
                self._shuffle("ssm_ba", num_keys, 2, share)
                self._split("ssm_ba", ssm_beta=num_values, ssm_alpha=num_values)
        elif share > 1:  # the value heads of one key head have been dealt out in turn
            for stem in ("attn_qkv", "ssm_conv1d"):
                self._shuffle(stem, share, num_keys, size, first=key_rows)
            for stem in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
                self._shuffle(stem, share, num_keys, 1)
            self._shuffle("attn_gate", share, num_keys, size)
            self._shuffle_columns("ssm_out.weight", share, num_keys, size)

    def _parts(self, stem: str, num_rows: int) -> list[str]:
        names = (stem, f"{stem}.weight", f"{stem}.bias")
        return [name for name in names if name in self._tensors and self._tensors[name].shape[0] == num_rows]

    def _shuffle(self, stem: str, *shape: int, first: int = 0) -> None:
        """Transposes the rows from `first` on. Indices are made only for a tensor that is as large as they are."""
        for name in self._parts(stem, first + math.prod(shape)):
            rows = np.concatenate([np.arange(first), first + _transposed(*shape)])
            self._tensors[name] = self._tensors[name].take(rows)

    def _split(self, stem: str, **sizes: int) -> None:
        for name in self._parts(stem, sum(sizes.values())):
            fused, first = self._tensors.pop(name), 0
            for part, size in sizes.items():
                put(self._tensors, part + name.removeprefix(stem), fused.rows(first, size))
                first += size

    def _shuffle_columns(self, name: str, *shape: int) -> None:
        if (tensor := self._tensors.get(name)) is None or tensor.shape[1:] != (math.prod(shape),):
            return
        columns = _transposed(*shape)
        if isinstance(tensor.dtype, Quantized):  # its blocks must stay whole, so the activations move instead
            format = replace(tensor.dtype, num_columns=len(columns))
            self._tensors[name] = replace(tensor, dtype=format, order=np.argsort(columns).astype(np.int32))
        else:
            self._tensors[name] = tensor.each_row(tensor.shape[1:], lambda rows: rows[:, columns])

    def _change(self, name: str, change: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        tensor = self._tensors[name]
        self._tensors[name] = as_floats(tensor).each_row(tensor.shape[1:], np.errstate(all="ignore")(change))
