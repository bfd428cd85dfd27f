"""Gives a GGUF file's tensors the names and the layouts that they had before conversion."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from headrace.weights.experts import halves
from headrace.weights.gguf.architecture import Architecture
from headrace.weights.gguf.container import Contents
from headrace.weights.gguf.layer import Layer
from headrace.weights.gguf.tensor_scales import fold_scales
from headrace.weights.tensor import Tensors, put


def original_tensors(contents: Contents, architecture: Architecture, config: Mapping[str, Any]) -> Tensors:
    """`config` is the file's own."""
    names = architecture.tensor_names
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
        fold_scales(tensors)
        architecture.restore(Layer(tensors, config))
        _restore_experts(tensors)
        prefix = f"{names['blk']}.{layer}." if layer else ""
        for name, tensor in tensors.items():
            stem, dot, suffix = name.partition(".")
            put(result, prefix + names.get(name, names.get(stem, stem) + dot + suffix), tensor)
    return result


def _restore_experts(tensors: Tensors) -> None:
    if (fused := tensors.get("ffn_gate_up_exps.weight")) and len(fused.shape) == 3:
        for part, half in zip(("gate", "up"), halves(tensors.pop("ffn_gate_up_exps.weight")), strict=True):
            put(tensors, f"ffn_{part}_exps.weight", half)
    if (gate := tensors.get("ffn_gate_inp_shexp.weight")) and len(gate.shape) == 1:
        tensors["ffn_gate_inp_shexp.weight"] = gate.as_one_row()
