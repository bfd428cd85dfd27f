"""Gives a GGUF file's tensors the names and the layouts that they had before conversion."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from headrace.weights.experts import halves
from headrace.weights.gguf.architecture import Architecture
from headrace.weights.gguf.container import Contents
from headrace.weights.gguf.layer import Layer
from headrace.weights.gguf.tensor_scales import fold_scales
from headrace.weights.tensor import Tensors, put

_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # they are in the config
_ONE_EXPERT = re.compile(r"(ffn_(?:gate|up|down))\.(0|[1-9][0-9]{0,3})\.weight")


def original_tensors(contents: Contents, architecture: Architecture, config: Mapping[str, Any]) -> Tensors:
    """`config` is the file's own."""
    names = architecture.tensor_names
    layers: defaultdict[str, Tensors] = defaultdict(dict)
    for name, tensor in contents.tensors.items():
        match name.split(".", 2):
            case ["blk", layer, rest] if layer.isdecimal() and len(layer) < 6:
                layers[layer][rest] = tensor
            case _ if name not in _ROPE_TENSORS:
                layers[""][name] = tensor
    result: Tensors = {}
    for layer, tensors in layers.items():
        if layer and int(layer) >= config["num_hidden_layers"] and any(name.startswith("nextn.") for name in tensors):
            continue  # it predicts further tokens, which changes no result
        weights = {name: tensors.pop(name) for name in names if name.endswith(".scale") and name in tensors}
        fold_scales(tensors)  # but not those that the family has as weights
        tensors |= weights
        architecture.restore(Layer(tensors, config))
        _restore_experts(tensors)
        prefix = f"{names['blk']}.{layer}." if layer else ""
        for name, tensor in tensors.items():
            stem, dot, suffix = name.partition(".")
            put(result, prefix + names.get(name, names.get(stem, stem) + dot + suffix), tensor)
    return result


def _restore_experts(tensors: Tensors) -> None:
    for name in list(tensors):  # the first files of Mixtral have a tensor for each expert, as a checkpoint does
        if match := _ONE_EXPERT.fullmatch(name):
            put(tensors, f"mlp.experts.{match[2]}.{match[1].removeprefix('ffn_')}_proj.weight", tensors.pop(name))
    if (fused := tensors.get("ffn_gate_up_exps.weight")) and len(fused.shape) == 3:
        for part, half in zip(("gate", "up"), halves(tensors.pop("ffn_gate_up_exps.weight")), strict=True):
            put(tensors, f"ffn_{part}_exps.weight", half)
    if (gate := tensors.get("ffn_gate_inp_shexp.weight")) and len(gate.shape) == 1:
        tensors["ffn_gate_inp_shexp.weight"] = gate.as_one_row()
