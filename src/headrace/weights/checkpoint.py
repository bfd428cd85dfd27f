"""A checkpoint's tensors, under the names and in the layouts that the families use."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FloatFormat, Weight
from headrace.weights import pytorch, safetensors
from headrace.weights.files import ModelFiles
from headrace.weights.floats import DTYPES
from headrace.weights.tensor import Tensor, stack

Tensors = dict[str, Tensor]

_LANGUAGE_PREFIX = re.compile(r"^(?:model\.)?language_model\.(?:model\.)*")
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(\w+_proj\.weight)")


class Checkpoint:
    def __init__(self, name: str, tensors: Tensors, hidden_size: int) -> None:
        self.name = name
        renamed = {_language_name(stored): tensor for stored, tensor in tensors.items()}
        if len(renamed) < len(tensors):
            raise ModelError(f"{name} holds its language model under two prefixes. Save it again with one.")
        self.tensors = _split_fused_experts(_stack_experts(renamed), hidden_size)

    def stored_format(self, name: str) -> FloatFormat:
        dtype = self.tensors[name].dtype
        if dtype not in DTYPES:
            raise ModelError(
                f"The tensor {name} of {self.name} is stored as {show(dtype)}. "
                "Use a float32, float16 or bfloat16 checkpoint; quantization='int8' or 'int4' quantises it on loading."
            )
        return cast(FloatFormat, dtype)

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        return self.tensors[weight.name].read(first, count)


def read_files(files: ModelFiles, load_format: str) -> Tensors:
    readers: dict[str, Callable[[Path], Tensors]] = {}
    if load_format != "pt":
        readers["model.safetensors"] = safetensors.read_file
    if load_format != "safetensors":
        readers["pytorch_model.bin"] = pytorch.read_file
    for filename, read in readers.items():
        tensors: Tensors = {}
        for path in _shards(files, filename):
            shard = read(path)
            if repeated := tensors.keys() & shard.keys():
                raise ModelError(
                    f"The tensor {show(min(repeated))} of {path} is in another shard too. Download them again."
                )
            tensors |= shard
        if tensors:
            return tensors
    files.refuse_missing(" or ".join(readers) + ", whole or in shards")


def _shards(files: ModelFiles, filename: str) -> list[Path]:
    if single := files.find(filename):
        return [single]
    if not (index := files.find(f"{filename}.index.json")):
        return []
    shards = files.json(index.name).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(isinstance(shard, str) for shard in shards.values())):
        raise ModelError(f"{index} is damaged: it has no weight_map from tensors to files. Download it again.")
    return [files.require(shard) for shard in sorted(set(shards.values()))]


def _language_name(name: str) -> str:
    """Multimodal models nest their language model, in two ways."""
    rest = _LANGUAGE_PREFIX.sub("", name)
    return rest if rest == name or rest.startswith("lm_head") else f"model.{rest}"


def _stack_experts(tensors: Tensors) -> Tensors:
    """experts.K.up_proj.weight for each K becomes experts.up_proj.weight, [expert, outputs, inputs]."""
    result: Tensors = {}
    experts: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _EXPERT.fullmatch(name):
            experts[f"{match[1]}.{match[3]}"][int(match[2])] = tensor
        else:
            result[name] = tensor
    for name, parts in experts.items():
        if missing := set(range(max(parts))) - parts.keys():
            raise ModelError(f"Expert {min(missing)} of {name} is missing. Check that the download is complete.")
        result[name] = stack(name, [parts[index] for index in range(len(parts))])
    return result


def _split_fused_experts(tensors: Tensors, hidden_size: int) -> Tensors:
    """gate_up_proj is [expert, 2 * ffn, hidden] and down_proj [expert, hidden, ffn], or both are transposed."""
    for scope in [name.removesuffix("gate_up_proj") for name in tensors if name.endswith(".experts.gate_up_proj")]:
        pair = [tensors.get(scope + name) for name in ("gate_up_proj", "down_proj")]
        if len(both := [tensor for tensor in pair if tensor and len(tensor.shape) == 3]) < 2:
            continue
        if (both[0].shape[2], both[1].shape[1]) != (hidden_size, hidden_size):
            both = [tensor.each_row(tensor.shape[:0:-1], lambda rows: rows.swapaxes(1, 2)) for tensor in both]
        del tensors[scope + "gate_up_proj"], tensors[scope + "down_proj"]
        tensors[scope + "gate_proj.weight"], tensors[scope + "up_proj.weight"] = halves(both[0])
        tensors[scope + "down_proj.weight"] = both[1]
    return tensors


def halves(experts: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second half of each expert's rows."""
    _, size, width = experts.shape
    first = experts.each_row((size // 2, width), lambda rows: rows[:, : size // 2])
    return first, experts.each_row((size - size // 2, width), lambda rows: rows[:, size // 2 :])
