"""A checkpoint's tensors, under the names and in the layouts that the families use."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, Quantized, StoredFormat, Weight
from headrace.weights import pytorch, safetensors
from headrace.weights.experts import split_fused_experts, stack_experts
from headrace.weights.files import ModelFiles
from headrace.weights.identity import digest_of_arrays, digest_of_fields
from headrace.weights.quantized.cache_scales import take_cache_scales
from headrace.weights.quantized.modules import join_modules
from headrace.weights.quantized.scheme import Scheme
from headrace.weights.stored import StoredFile
from headrace.weights.tensor import NUMBER_TYPES, Order, Tensors

_LANGUAGE_PREFIX = re.compile(r"^(?:model\.)?language_model\.(?:model\.)*")
_FLOATS = Scheme()


class Checkpoint:
    def __init__(
        self,
        name: str,
        tensors: Tensors,
        hidden_size: int,
        scheme: Scheme = _FLOATS,
        identify: Callable[[], str] | None = None,
    ) -> None:
        """`identify` gives the identity of the files behind `tensors`, if there are any."""
        self.name = name
        self.scheme = scheme
        self.as_stored = tensors
        self._identify = identify
        renamed = {language_name(original): tensor for original, tensor in tensors.items()}
        if len(renamed) < len(tensors):
            raise ModelError(f"{name} holds its language model under two prefixes. Save it again with one.")
        self._cache_scales = take_cache_scales(name, renamed)
        self.tensors = split_fused_experts(stack_experts(join_modules(name, renamed, scheme, hidden_size)), hidden_size)

    @cached_property
    def identity(self) -> str:
        if self._identify:
            return self._identify()
        numbers = {name: tensor for name, tensor in self.as_stored.items() if tensor.dtype in NUMBER_TYPES}
        return digest_of_fields(
            {name: [one.dtype, one.shape, digest_of_arrays(one.pieces())] for name, one in numbers.items()}
        )

    def stored_format(self, name: str) -> StoredFormat:
        dtype = self.tensors[name].dtype
        if not (dtype in FLOAT_FORMATS or isinstance(dtype, Quantized)):
            raise ModelError(
                f"The tensor {name} of {self.name} is stored as {show(dtype)}, which no quantization_config explains. "
                "Use a float32, float16 or bfloat16 checkpoint; quantization='int8' or 'int4' quantises it on loading."
            )
        return cast(StoredFormat, dtype)

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        return self.tensors[weight.name].read(first, count)

    def column_order(self, name: str) -> Order | None:
        return self.tensors[name].order

    def cache_scale(self, scope: str, part: str, format: str) -> float:
        scopes = (scope, scope.partition(".")[2]) if format == self.scheme.cache_format else ()
        return max((self._cache_scales.get((name, part), 0.0) for name in scopes), default=0.0)


def read_files(
    files: ModelFiles, load_format: str, other_stems: Sequence[str] = ()
) -> tuple[Tensors, list[StoredFile]]:
    readers: dict[str, Callable[[StoredFile], Tensors]] = {}
    if load_format != "pt":
        readers |= {f"{stem}.safetensors": safetensors.read_file for stem in ("model", *other_stems)}
    if load_format != "safetensors":
        readers["pytorch_model.bin"] = pytorch.read_file
    for filename, read in readers.items():
        tensors: Tensors = {}
        for path in (paths := _shards(files, filename)):
            shard = read(files.stored(path))
            if repeated := tensors.keys() & shard.keys():
                raise ModelError(
                    f"The tensor {show(min(repeated))} of {path} is in another shard too. Download them again."
                )
            tensors |= shard
        if tensors:
            return tensors, list(map(files.stored, paths))
        if paths:
            raise ModelError(f"{paths[0]} holds no tensors. Download it again.")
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


def language_name(name: str) -> str:
    """Multimodal models nest their language model, in two ways."""
    rest = _LANGUAGE_PREFIX.sub("", name)
    return rest if rest == name or rest.startswith("lm_head") else f"model.{rest}"
