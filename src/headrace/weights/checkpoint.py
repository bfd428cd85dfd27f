"""A checkpoint's tensors, under the names and in the layouts that the families use."""

import copy
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, Quantized, StoredFormat, Weight
from headrace.weights.experts import split_fused_experts, stack_experts
from headrace.weights.identity import digest_of_arrays, digest_of_fields
from headrace.weights.naming import USUAL_NAMING, Naming
from headrace.weights.quantized.cache_scales import take_cache_scales
from headrace.weights.quantized.modules import join_modules
from headrace.weights.quantized.scheme import Scheme
from headrace.weights.tensor import NUMBER_TYPES, Order, Tensors

_LANGUAGE_PREFIX = re.compile(r"^(?:model\.)*(?:language|text)_model\.(?:model\.|language_model\.)*")
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing leave in a state dict's names.
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|\b(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_FLOATS = Scheme()


class Checkpoint:
    def __init__(
        self,
        name: str,
        tensors: Tensors,
        hidden_size: int,
        scheme: Scheme = _FLOATS,
        identify: Callable[[], str] | None = None,
        naming: Naming = USUAL_NAMING,
    ) -> None:
        """`identify` gives the identity of the files behind `tensors`, if there are any."""
        self.name = name
        self.scheme = scheme
        self.as_stored = tensors
        self.naming = naming
        self._identify = identify
        renamed = {naming.in_program(language_name(original)): tensor for original, tensor in tensors.items()}
        if len(renamed) < len(tensors):
            raise ModelError(f"{name} holds its language model under two prefixes. Save it again with one.")
        self._cache_scales = take_cache_scales(name, renamed)
        self._hidden_size = hidden_size
        self._head_parts = {key: renamed.pop(key) for key in list(renamed) if key.startswith(("mtp.", "model.mtp."))}
        self.tensors = self._assembled(renamed)

    def head_tensors(self) -> Tensors:
        """Of a head for multi-token prediction. They are assembled apart, so that a fault in them spares the model."""
        return {name.removeprefix("model."): tensor for name, tensor in self._assembled(dict(self._head_parts)).items()}

    def with_tensors(self, tensors: Tensors) -> "Checkpoint":
        """A copy that has these too."""
        other = copy.copy(self)
        other.tensors = self.tensors | tensors
        return other

    def _assembled(self, parts: Tensors) -> Tensors:
        joined = stack_experts(join_modules(self.name, parts, self.scheme, self._hidden_size))
        return split_fused_experts(joined, self._hidden_size, interleaved=self.naming.interleaves_experts)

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


def language_name(name: str) -> str:
    """Multimodal models nest their language model in two ways, and some trainers nest it again at each save."""
    name = _WRAPPERS.sub("", name)
    rest = _LANGUAGE_PREFIX.sub("", name)
    return rest if rest == name or rest.partition(".")[0] in ("lm_head", "score") else f"model.{rest}"
