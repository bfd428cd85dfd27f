"""TensorRT-LLM's quantised modules, as planes that ranks can be joined by, and then as matrices.

Every plane is [outputs, something], or for experts [expert, outputs, something], so the ranks' planes are cut and
joined as a float weight is. A module's own tensors show its format.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, FloatFormat, Quantized
from headrace.weights.experts import one_expert, stack
from headrace.weights.quantized.cutlass import TILE_INPUTS, TILE_OUTPUTS, PackedMatrix
from headrace.weights.records import Bytes, Parts, grouped_tensor
from headrace.weights.tensor import Tensor, Tensors, put

LEVEL_PLANES = ("int4", "int8", "float8")  # a byte for each weight, named for what it holds
INPUT_SCALES = "input_scales"  # which multiply a matrix's inputs
PLANES = (*LEVEL_PLANES, "scales", "zero_points", INPUT_SCALES)
_SCALES = ("weights_scaling_factor", "per_channel_scale", "per_token_scale")
_PARTS = ("weight", *_SCALES, "zero", "act_scale", "prequant_scaling_factor", "smoother")
# These serve rounded activations, or cancel. Ours are rounded by row and group as they arrive.
_UNUSED = (
    *("activation_scaling_factor", "weights_scaling_factor_2", "scale_to_int", "quantization_scaling_factor"),
    *("attention_output_orig_quant_scale", "kv_cache_rcp_scaling_factor", "clamp_val"),
)
_CACHE_SCALE = re.compile(r"(.*\.(?:k|v|kv))_cache_scaling_factor")
# What scales each module's input to integers, under SmoothQuant's static scales.
_INPUT_FACTORS = {
    "attention.qkv": "input_layernorm.scale_to_int",
    "attention.dense": "attention.quantization_scaling_factor",
    "mlp.fc": "post_layernorm.scale_to_int",
    "mlp.gate": "post_layernorm.scale_to_int",
    "mlp.proj": "mlp.quantization_scaling_factor",
}

Floats = NDArray[np.float32]


class QuantizedRank:
    """One rank's tensors."""

    def __init__(self, tensors: Tensors, algorithm: str) -> None:
        self._rest = dict(tensors)
        # Several runs of rows are read from each plane of scales, which is computed whole.
        recent = lru_cache(maxsize=8)(lambda compute: compute())
        self._modules: dict[str, list[_Module]] = {}  # one for each expert
        for scope in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
            parts = {part: tensors[name] for part in _PARTS if (name := f"{scope}.{part}") in tensors}
            if len(parts) == 1:
                continue
            for part in parts:
                del self._rest[f"{scope}.{part}"]
            *layer, block, module = f".{scope}".split(".")
            if factor := tensors.get(".".join([*layer[1:], _INPUT_FACTORS.get(f"{block}.{module}", "")])):
                parts["input_factor"] = factor
            self._modules[scope] = [_Module(scope, one, algorithm, recent) for one in _by_expert(parts)]
        self._stacked = {scope for scope in self._modules if len(tensors[f"{scope}.weight"].shape) == 3}

    def packed_matrices(self) -> Iterator[PackedMatrix]:
        """Apart from experts, which are laid out for Ampere on every GPU."""
        plain = (modules[0] for scope, modules in self._modules.items() if scope not in self._stacked)
        return (module.packed for module in plain if module.packed)

    def planes(self, layout: Callable[[], str]) -> Tensors:
        result: Tensors = {}
        for name, tensor in self._rest.items():
            if match := _CACHE_SCALE.fullmatch(name):
                put(result, f"{match[1]}_scale", tensor if tensor.shape else tensor.as_one_row())
            elif name.rpartition(".")[2] not in _UNUSED:
                put(result, name, tensor)
        for scope, modules in self._modules.items():
            if scope in self._stacked:
                experts = [module.planes(lambda: "sm80") for module in modules]
                planes = {plane: stack(scope, [one[plane] for one in experts]) for plane in experts[0]}
            else:
                planes = modules[0].planes(layout)
            for plane, tensor in planes.items():
                put(result, f"{scope}.{plane}", tensor)
        return result


def _by_expert(parts: Tensors) -> list[Tensors]:
    shape = parts["weight"].shape
    if len(shape) != 3 or not shape[0]:
        return [parts]

    def own(part: Tensor, index: int) -> Tensor:
        if part.shape[:1] != shape[:1]:  # all of them share it
            return part
        return part.rows(index, 1) if len(part.shape) == 1 else one_expert(part, index)

    return [{name: own(part, index) for name, part in parts.items()} for index in range(shape[0])]


class _Module:
    """One matrix of one rank."""

    def __init__(
        self, name: str, parts: Tensors, algorithm: str, recent: Callable[[Callable[[], Any]], NDArray[Any]]
    ) -> None:
        self._name, self._parts, self._algorithm, self._recent = name, parts, algorithm, recent
        self._weight = weight = parts["weight"]
        self._scales = next((parts[part] for part in _SCALES if part in parts), None)
        self._require(len(weight.shape) == 2 and all(all(part.shape) for part in parts.values()))
        self._require(all(part.dtype in FLOAT_FORMATS for name, part in parts.items() if name != "weight"))
        # The weight-only converters store [inputs, outputs], packed or not.
        self._is_transposed = algorithm in ("W8A16", "W4A16") and "per_channel_scale" in parts
        self.packed = self._packed()

    def _packed(self) -> PackedMatrix | None:
        weight, scales = self._weight, self._scales
        if scales and self._is_transposed and weight.dtype == "int8":
            num_groups, num_outputs, word_bits = 1, math.prod(scales.shape), 8
        elif scales and len(scales.shape) == 2 and weight.dtype in ("float16", "bfloat16"):  # a carrier of bytes
            (num_groups, num_outputs), word_bits = scales.shape, 16
            if num_outputs <= weight.shape[1]:
                return None
        else:
            return None
        num_inputs, (bits, spare) = weight.shape[0], divmod(word_bits * weight.shape[1], num_outputs)
        self._require(bits in (4, 8) and not (spare or num_inputs % num_groups))
        self._require(not (num_inputs % TILE_INPUTS or num_outputs % TILE_OUTPUTS))
        return PackedMatrix(weight, bits, num_outputs, num_inputs // num_groups)

    def planes(self, layout: Callable[[], str]) -> Tensors:
        if self.packed:
            planes = self._packed_planes(self.packed, layout())
        elif self._weight.dtype in FLOAT_FORMATS:  # which TensorRT-LLM would round as it builds an engine
            transposed = self._plane(self._weight.shape[::-1], lambda: self._weight.whole().T, str(self._weight.dtype))
            planes = {"weight": transposed if self._is_transposed else self._weight}
        else:
            planes = self._plain_planes()
        self._require("zero" not in self._parts or "zero_points" in planes)
        shape = next(iter(planes.values())).shape
        if factors := self._parts.get("prequant_scaling_factor"):
            self._require(math.prod(factors.shape) == shape[1] and "smoother" not in self._parts)
            planes[INPUT_SCALES] = self._plane(shape, lambda: _floats(factors))
        elif divisors := self._parts.get("smoother"):
            self._require(math.prod(divisors.shape) == shape[1])
            planes[INPUT_SCALES] = self._plane(shape, lambda: 1 / _floats(divisors))
        return planes

    def _packed_planes(self, packed: PackedMatrix, layout: str) -> Tensors:
        scales, num_inputs = cast(Tensor, self._scales), packed.stored.shape[0]
        shape = (packed.num_outputs, num_inputs // packed.span)
        levels = Tensor("uint8", (shape[0], num_inputs), lambda first, count: packed.levels(first, count, layout))
        planes = {
            f"int{packed.bits}": levels,
            "scales": self._plane(shape, lambda: scales.whole().reshape(shape[::-1]).T, str(scales.dtype)),
        }
        if offsets := self._parts.get("zero"):
            self._require(offsets.shape == scales.shape)
            planes["zero_points"] = self._plane(
                shape, lambda: self._zero_points(offsets, scales, packed.bits).reshape(shape[::-1]).T, "uint8"
            )
        return planes

    def _zero_points(self, offsets: Tensor, scales: Tensor, bits: int) -> Bytes:
        """An offset is a whole number of its scale, rounded to 16 bits. GPTQ's zero points go up to 1 << bits."""
        steps = np.nan_to_num(_floats(offsets) / _floats(scales))
        points = (1 << bits - 1) - np.rint(steps)
        is_whole = abs(steps - np.rint(steps)) <= abs(steps) / 128
        if not (is_whole & (points >= 0) & (points <= min(1 << bits, 255))).all():
            self._refuse("has offsets that are no zero points")
        return np.asarray(points, np.uint8)

    def _plain_planes(self) -> Tensors:
        """Stored as [outputs, inputs], or at 4 bits with two outputs to a byte."""
        weight, scales = self._weight, self._scales
        if not scales or weight.dtype not in ("int8", "uint8", "float8_e4m3fn"):
            self._refuse("has tensors that do not fit together")
        num_rows, num_inputs = weight.shape
        if weight.dtype == "float8_e4m3fn" or self._algorithm.startswith("FP8"):
            plane, levels = "float8", weight.each_row((num_inputs,), lambda rows: rows.view(np.uint8))
        elif scales.shape[:1] == (2 * num_rows,):
            plane, levels = "int4", _from_pairs(weight)
        else:
            self._require(weight.dtype == "int8" and "AWQ" not in self._algorithm)
            plane, levels = "int8", weight.each_row((num_inputs,), lambda rows: rows.view(np.uint8) ^ np.uint8(0x80))
        num_outputs, num_scales = levels.shape[0], math.prod(scales.shape)
        num_groups = max(1, num_scales // num_outputs)
        self._require(num_scales in (1, num_outputs * num_groups) and num_inputs % num_groups == 0)
        # Static scales go from the integer sums to an integer output, so two more factors give a weight's value.
        factors = [self._parts.get(part) for part in ("act_scale", "input_factor") if "act_scale" in self._parts]
        self._require(all(factor and math.prod(factor.shape) == 1 for factor in factors))

        def values() -> Floats:
            whole = math.prod((_floats(factor) for factor in factors if factor), start=_floats(scales))
            return whole.reshape(-1, num_groups)

        return {plane: replace(levels, dtype="uint8"), "scales": self._plane((num_outputs, num_groups), values)}

    def _plane(self, shape: tuple[int, ...], compute: Callable[[], NDArray[Any]], dtype: str = "float32") -> Tensor:
        """`compute` gives values that broadcast to `shape`."""

        @np.errstate(all="ignore")
        def read(first: int, count: int) -> NDArray[Any]:
            return np.broadcast_to(self._recent(compute), shape)[first : first + count].copy()

        return Tensor(dtype, shape, read)

    def _require(self, condition: object) -> None:
        if not condition:
            self._refuse("has tensors that do not fit together")

    def _refuse(self, fault: str) -> NoReturn:
        found = ", ".join(f"{part} {tensor.dtype} {list(tensor.shape)}" for part, tensor in self._parts.items())
        raise ModelError(
            f"The module {show(self._name)} of this TensorRT-LLM checkpoint {fault} ({found}). "
            "Check its config's quantization, or use the checkpoint that it was made from."
        )


def _floats(tensor: Tensor) -> Floats:
    return tensor.whole().astype(np.float32).reshape(-1)


def _from_pairs(pairs: Tensor) -> Tensor:
    """The even output is in the lower bits, and both are two's complement."""

    def read(first: int, count: int) -> Bytes:
        packed = pairs.read(first // 2, (first % 2 + count + 1) // 2).view(np.uint8) ^ np.uint8(0x88)
        return np.stack([packed & 15, packed >> 4], axis=1).reshape(2 * len(packed), -1)[first % 2 :][:count]

    return Tensor("uint8", (2 * pairs.shape[0], pairs.shape[1]), read)


def as_matrices(planes: Tensors, unpadded: Callable[[str, tuple[int, ...]], tuple[int, ...]]) -> Tensors:
    """Turns each module's joined planes into its weight, of the shape that `unpadded` gives for its scope."""
    tensors = dict(planes)
    for name, plane in planes.items():
        scope, _, values = name.rpartition(".")
        if values in LEVEL_PLANES:
            shape = unpadded(scope, plane.shape)
            scales, zero_points = tensors.pop(f"{scope}.scales", None), tensors.pop(f"{scope}.zero_points", None)
            if plane.dtype != "uint8" or not scales or scales.shape[:-1] != plane.shape[:-1]:
                continue  # and so it is refused, as any unknown tensor is
            if scope.endswith(".experts.up_proj"):
                scales = _with_rows_scaled(
                    scales, planes.get(f"{scope.removesuffix('up_proj')}down_proj.{INPUT_SCALES}")
                )
            put(tensors, f"{scope}.weight", _matrices(scope, values, shape, tensors.pop(name), scales, zero_points))
    for name in planes:
        if name.endswith(f".{INPUT_SCALES}") and (weight := tensors.get(name.replace(INPUT_SCALES, "weight"))):
            tensors[name] = _first_row(planes[name]).rows(0, weight.shape[-1])
    return tensors


def _with_rows_scaled(scales: Tensor, next_input_scales: Tensor | None) -> Tensor:
    """Experts are one op, so the scales of the down projection's inputs are multiplied into the up projection."""
    if not next_input_scales or next_input_scales.shape[-1] != scales.shape[1]:
        return scales
    factors = _first_row(next_input_scales)

    @np.errstate(all="ignore")  # scales that are not finite are refused as they are packed
    def read(first: int, count: int) -> NDArray[Any]:
        return np.asarray(scales.read(first, count).astype(np.float32) * factors.whole()[:, None])

    return Tensor("float32", scales.shape, read)


def _first_row(plane: Tensor) -> Tensor:
    """All of a module's outputs and experts have the same input scales."""
    width = plane.shape[-1]
    return Tensor(
        "float32", (width,), lambda first, count: plane.read(0, 1).reshape(-1, width)[0, first : first + count].copy()
    )


def _matrices(
    name: str, values: str, shape: tuple[int, ...], levels: Tensor, scales: Tensor, zero_points: Tensor | None
) -> Tensor:
    *_, num_outputs, num_inputs = shape
    span = levels.shape[-1] // scales.shape[-1]
    format = Quantized(cast(Any, values), cast(FloatFormat, scales.dtype))
    if zero_points and any((piece != format.middle).any() for piece in zero_points.pieces()):
        format = replace(format, offsets="zero_points")
    elif all((piece == piece[..., :1]).all() for piece in scales.pieces()):  # each rank has a copy of an output's scale
        span = num_inputs
    groups = np.arange(num_inputs, dtype=np.int32) // np.int32(span)
    num_groups = int(groups[-1]) + 1

    def matrix(levels: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Tensor:
        def read(*rows: int) -> Parts:
            points = zero_points.read(*rows)[:, :num_groups] if zero_points else None
            return levels.read(*rows)[:, :num_inputs], scales.read(*rows)[:, :num_groups], points

        return grouped_tensor(format, num_outputs, groups, read)

    if len(shape) == 2:
        return matrix(levels, scales, zero_points)
    planes = [plane for plane in (levels, scales, zero_points) if plane]
    return stack(name, [matrix(*(one_expert(plane, index) for plane in planes)) for index in range(shape[0])])
