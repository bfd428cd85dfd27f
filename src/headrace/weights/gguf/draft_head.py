"""A GGUF file holds a head for multi-token prediction as one more layer, with further tensors under `nextn.`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.weights.gguf.architecture import Architecture
from headrace.weights.gguf.container import Contents
from headrace.weights.gguf.layout import original_tensors
from headrace.weights.tensor import Tensors

_HEAD_TENSOR = re.compile(r"blk\.([0-9]{1,5})\.nextn\.")


def head_tensors(
    contents: Contents, architecture: Architecture, config: Mapping[str, Any], names: Mapping[str, str]
) -> Tensors:
    """Those of the file's first head, if it has one, as a checkpoint has them. `names` are a `DraftHead`'s."""
    layers = [int(match[1]) for name in contents.tensors if (match := _HEAD_TENSOR.match(name))]
    if not layers:
        return {}
    own = {name: tensor for name, tensor in contents.tensors.items() if name.startswith(f"blk.{min(layers)}.")}
    restored = original_tensors(
        replace(contents, tensors=own), architecture, {**config, "num_hidden_layers": min(layers) + 1}
    )
    tensors: Tensors = {}
    for name, tensor in restored.items():
        match (rest := name.removeprefix(f"{architecture.tensor_names['blk']}.{min(layers)}.")).split("."):
            case ["nextn", stem, suffix]:
                tensors[f"mtp.{names.get(stem, stem)}.{suffix}"] = tensor
            case _:
                tensors[f"mtp.layers.0.{rest}"] = tensor
    return tensors
