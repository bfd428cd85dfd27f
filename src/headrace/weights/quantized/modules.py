"""Joins the tensors of each quantised module into one `weight`. A module's own shapes give its bits and its groups."""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, FloatFormat, Quantized
from headrace.weights.experts import are_transposed, fused_scopes, one_expert, stack, transposed
from headrace.weights.mxfp4 import mxfp4_tensor
from headrace.weights.quantized.scheme import INTEGER_BITS, Scheme
from headrace.weights.records import Bytes, Parts, grouped_tensor
from headrace.weights.tensor import Order, Tensor, Tensors, put

# Activations are rounded by row and group as they arrive, which needs none of these.
_ACTIVATION_PARTS = ("input_scale", "input_zero_point", "input_scale_ub", "activation_scale", "input_global_scale")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold outputs 0 to 7
_SHARD = re.compile(r"(.*)\.shard_\d+\.weight")
_HELD_BITS = {2: 4, 3: 4, 7: 8}  # for the widths that have no kernel
# Twice the value of each of FP4's codes, as a level of five bits.
_FLOAT4_LEVELS = (16 + np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12])).astype(np.uint8).reshape(-1)
_NVFP4 = Quantized("int5", "float32")


def join_modules(name: str, tensors: Tensors, scheme: Scheme, hidden_size: int) -> Tensors:
    if not scheme.method:
        return tensors
    tensors = _with_shards_scales(tensors)
    # Rows of a matrix that is stored transposed come from all over it.
    whole = functools.lru_cache(maxsize=3)(lambda read, num_rows: read(0, num_rows))
    for stored in list(tensors):
        scope, _, part = stored.rpartition(".")
        module = _Module(f"{scope} of {name}", tensors, f"{scope}.", scheme, lambda t: whole(t.read, t.shape[0]))
        if part == "qweight" and scheme.packing:
            put(tensors, f"{scope}.weight", module.gptq_or_awq())
        elif part in ("weight", "weight_packed") and tensors[stored].dtype == "uint8":
            put(tensors, f"{scope}.weight", module.float4(part))
        elif part == "weight_packed":
            put(tensors, f"{scope}.weight", module.packed())
        elif part == "weight" and tensors[stored].dtype in ("int8", "float8_e4m3fn"):
            tensors[stored] = module.plain()
        elif part in _ACTIVATION_PARTS:
            del tensors[stored]
    _join_fused_experts(name, tensors, scheme, hidden_size)
    return tensors


def _with_shards_scales(tensors: Tensors) -> Tensors:
    """A table that is stored as TABLE.shard_N.weight may have one scale for them all, which each of them gets."""
    result = dict(tensors)
    for name in tensors:
        shared = f"{match[1]}.weight_scale" if (match := _SHARD.fullmatch(name)) else ""
        if shared in tensors and math.prod(tensors[shared].shape) == 1:
            result.pop(shared, None)
            put(result, f"{name}_scale", tensors[shared])
    return result


def _join_fused_experts(name: str, tensors: Tensors, scheme: Scheme, hidden_size: int) -> None:
    for scope in fused_scopes(tensors):
        swapped = are_transposed(tensors[scope + "gate_up_proj"], tensors[scope + "down_proj"], hidden_size)
        for stored in (scope + "gate_up_proj", scope + "down_proj"):
            scales = tensors.pop(stored + "_scale_inv", None) or tensors.pop(stored + "_scale", None)
            tensors.pop(stored + "_activation_scale", None)
            if scales is None:
                continue
            if len(scales.shape) != 3 or scales.shape[0] != tensors[stored].shape[0] or not all(scales.shape):
                raise ModelError(
                    f"The scales of {show(stored)} of {name} have the shape {list(scales.shape)}, where Headrace "
                    "reads a matrix for each expert. Use another checkpoint."
                )
            parts = {"weight": tensors[stored], "weight_scale": scales}
            parts = {key: transposed(part) if swapped else part for key, part in parts.items()}
            experts = (
                _Module(
                    f"{stored} of {name}", {key: one_expert(part, index) for key, part in parts.items()}, "", scheme
                )
                for index in range(scales.shape[0])
            )
            tensors[stored] = stack(stored, [expert.plain() for expert in experts])


def unpack(words: NDArray[Any], bits: int) -> Bytes:
    """The last axis, lowest bits first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.astype(np.uint16)
        return cast(Bytes, ((pairs | pairs << 4) & 0x0F0F).view(np.uint8))
    # A value of another width may straddle two bytes.
    starts = np.arange(packed.shape[-1] * 8 // bits) * bits
    low, high = (packed.take(starts // 8 + offset, axis=-1, mode="clip").astype(np.uint16) for offset in (0, 1))
    return cast(Bytes, ((low | high << 8) >> (starts % 8).astype(np.uint16) & (1 << bits) - 1).astype(np.uint8))


def _held(levels: Bytes, bits: int) -> Bytes:
    """Unsigned levels or zero points, moved so that their middle is that of the width in which they are held."""
    if bits not in _HELD_BITS:
        return levels
    return levels + np.uint8((1 << _HELD_BITS[bits] - 1) - (1 << bits - 1))


def _integers(bits: int) -> str:
    return f"int{_HELD_BITS.get(bits, bits)}"


class _Module:
    """Each of the public methods takes its format's tensors out of `tensors`."""

    def __init__(
        self,
        name: str,
        tensors: Tensors,
        prefix: str,
        scheme: Scheme,
        whole: Callable[[Tensor], NDArray[Any]] = Tensor.whole,
    ) -> None:
        self._name, self._tensors, self._prefix, self._scheme, self._whole = name, tensors, prefix, scheme, whole
        self._taken: Tensors = {}

    def gptq_or_awq(self) -> Tensor:
        words, zeros = self._matrix("qweight", ["int32"]), self._matrix("qzeros", ["int32"])
        scales = self._matrix("scales", FLOAT_FORMATS)
        num_groups, outputs = scales.shape
        awq, scheme, whole = self._scheme.packing == "awq", self._scheme, self._whole
        bits = self._bits(zeros.shape[1], outputs, (4,) if awq else INTEGER_BITS)
        indices = self._group_indices("g_idx", num_groups)
        inputs = len(indices) if indices is not None else words.shape[0] * (bits if awq else 32) // bits
        expected = (inputs, zeros.shape[1]) if awq else (-(-inputs * bits // 32), outputs)
        self._require(words.shape == expected and zeros.shape[0] == num_groups)

        def by_output(tensor: Tensor, first: int, count: int) -> Bytes:
            """From words that run along the outputs."""
            runs = slice(first // 32 * bits, -(-(first + count) // 32) * bits)  # 32 values fill whole words
            values = unpack(whole(tensor)[:, runs], bits)
            if awq:
                values = values.reshape(len(values), -1, 8)[..., _AWQ_NIBBLES].reshape(len(values), -1)
            return values[:, first % 32 :][:, :count].T

        def zero_points(first: int, count: int) -> Bytes:
            return (by_output(zeros, first, count) + np.uint8(scheme.zero_offset)) & np.uint8((1 << bits) - 1)

        def read(first: int, count: int) -> Parts:
            rows = slice(first, first + count)
            levels = by_output(words, first, count) if awq else unpack(whole(words)[:, rows].T, bits)[:, :inputs]
            return _held(levels, bits), whole(scales)[:, rows].T, _held(zero_points(first, count), bits)

        symmetric = scheme.symmetric and bool((zero_points(0, outputs) == 1 << (bits - 1)).all())
        groups = self._groups(inputs, num_groups, scheme.column_spans) if indices is None else indices
        return grouped_tensor(_format(_integers(bits), scales, not symmetric), outputs, groups, read)

    def packed(self) -> Tensor:
        words, shape = self._matrix("weight_packed", ["int32"]), self._take("weight_shape", ["int64", "int32"])
        self._require(shape.shape == (2,))
        outputs, inputs = shape.whole().tolist()
        self._require(words.shape[0] == outputs)
        bits = self._bits(words.shape[1], inputs, INTEGER_BITS)

        def levels(first: int, count: int) -> Bytes:
            return _held(unpack(words.read(first, count), bits)[:, :inputs], bits)

        return self._scaled(_integers(bits), bits, outputs, inputs, levels)

    def float4(self, part: str) -> Tensor:
        """Two to a byte. MXFP4 has an exponent for each 32. NVFP4 has a float8 for each 16, and one factor for all."""
        codes, scales = self._matrix(part, ["uint8"]), self._matrix("weight_scale", ["uint8", "float8_e4m3fn"])
        (outputs, num_groups), span = scales.shape, 32 if scales.dtype == "uint8" else 16
        self._require(codes.shape == (outputs, num_groups * span // 2))
        if scales.dtype == "uint8":
            blocks = codes.each_row((num_groups, span // 2), lambda rows: rows.reshape(len(rows), num_groups, -1))
            return mxfp4_tensor(self._name, blocks, scales)
        # ModelOpt multiplies by its factor, and compressed-tensors divides by its own.
        is_divisor = not self._has("weight_scale_2")
        stored = self._take("weight_global_scale" if is_divisor else "weight_scale_2", FLOAT_FORMATS)
        self._require(stored.shape in ((), (1,)))
        factor = stored.whole().astype(np.float32).reshape(())

        @np.errstate(all="ignore")
        def read(first: int, count: int) -> Parts:
            halved = scales.read(first, count).astype(np.float32) / 2
            levels = _FLOAT4_LEVELS[unpack(codes.read(first, count), 4)]
            return levels, halved / factor if is_divisor else halved * factor, None

        return grouped_tensor(_NVFP4, outputs, self._groups(num_groups * span, num_groups, ()), read)

    def plain(self) -> Tensor:
        """A byte for each weight."""
        values = self._matrix("weight", ["int8", "float8_e4m3fn"])
        kind, sign = ("int8", np.uint8(0x80)) if values.dtype == "int8" else ("float8", np.uint8(0))
        outputs, inputs = values.shape
        return self._scaled(kind, 8, outputs, inputs, lambda *rows: values.read(*rows).view(np.uint8) ^ sign)

    def _scaled(
        self, values: str, bits: int, outputs: int, inputs: int, read_levels: Callable[[int, int], Bytes]
    ) -> Tensor:
        """Under a grid of scales: one in all, or one for each row, each group or each block."""
        part = "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"
        scales = self._take(part, [*FLOAT_FORMATS, *["uint8"] * (values == "float8")])
        if scales.dtype == "uint8":
            scales = _powers_of_two(scales)
        self._require(len(scales.shape) <= 2)
        num_rows, num_groups = (*scales.shape, 1, 1)[:2]
        rows = np.int32(self._span(outputs, num_rows, self._scheme.row_spans))
        indices = self._group_indices("weight_g_idx", num_groups)
        groups = self._groups(inputs, num_groups, self._scheme.column_spans) if indices is None else indices
        self._require(len(groups) == inputs)
        zeros = self._zero_points(values, bits, scales, num_rows, num_groups)
        whole = self._whole if scales.shape else Tensor.whole

        def read(first: int, count: int) -> Parts:
            wanted = np.arange(first, first + count) // rows
            grid = whole(scales).reshape(num_rows, num_groups)
            return read_levels(first, count), grid[wanted], _held(zeros()[wanted], bits) if zeros else None

        return grouped_tensor(_format(values, scales, bool(zeros)), outputs, groups, read)

    def _zero_points(
        self, values: str, bits: int, scales: Tensor, num_rows: int, num_groups: int
    ) -> Callable[[], Bytes] | None:
        if not self._has("weight_zero_point"):
            return None
        zeros = self._take("weight_zero_point", ["int8", "int32", "float8_e4m3fn", *FLOAT_FORMATS])
        if zeros.dtype != "int32" and not zeros.whole().view(np.uint8).any():
            return None
        self._require(values != "float8" and zeros.dtype in ("int8", "int32"))
        if zeros.dtype == "int8":
            self._require(zeros.shape == scales.shape)
            return lambda: zeros.whole().view(np.uint8).reshape(num_rows, num_groups) + np.uint8(1 << (bits - 1))
        self._require(zeros.shape == (-(-num_rows * bits // 32), num_groups))
        return lambda: unpack(zeros.whole().T, bits).T

    def _group_indices(self, part: str, num_groups: int) -> Order | None:
        if not self._has(part):
            return None
        indices = self._take(part, ["int32", "int64", "int16"]).whole()
        if (indices == -1).all():  # as it was before calibration
            return None
        self._require(indices.ndim == 1 and indices.min() >= 0 and indices.max() == num_groups - 1)
        self._require(num_groups * np.bincount(indices).max() <= 2 * len(indices))
        return indices.astype(np.int32)

    def _groups(self, size: int, count: int, declared: Collection[int]) -> Order:
        return np.arange(size, dtype=np.int32) // np.int32(self._span(size, count, declared))

    def _span(self, size: int, count: int, declared: Collection[int]) -> int:
        """The length of `count` runs that cover `size`. The last may be short only if the config names the length."""
        fitting = sorted(span for span in declared if -(-size // span) == count)
        self._require(bool(fitting) or size % count == 0)
        return min(size, fitting[0]) if fitting else size // count

    def _bits(self, num_words: int, num_values: int, choices: Iterable[int]) -> int:
        for bits in choices:
            if num_words == -(-num_values * bits // 32):
                return bits
        self._refuse(f"has {32 * num_words / max(1, num_values):.3g} bits to a weight, where Headrace reads 2 to 8")

    def _has(self, part: str) -> bool:
        return self._prefix + part in self._tensors

    def _take(self, part: str, dtypes: Collection[str]) -> Tensor:
        if not self._has(part):
            self._refuse(f"lacks its {part}")
        tensor = self._taken[part] = self._tensors.pop(self._prefix + part)
        self._require(tensor.dtype in dtypes and all(tensor.shape))
        return tensor

    def _matrix(self, part: str, dtypes: Collection[str]) -> Tensor:
        tensor = self._take(part, dtypes)
        self._require(len(tensor.shape) == 2)
        return tensor

    def _require(self, condition: object) -> None:
        if not condition:
            self._refuse("has tensors that do not fit together")

    def _refuse(self, fault: str) -> NoReturn:
        found = ", ".join(f"{part} {tensor.dtype} {list(tensor.shape)}" for part, tensor in self._taken.items())
        raise ModelError(
            f"The {self._scheme.method} module {self._name} {fault} ({found}). "
            "Check its quantization_config, or use another checkpoint."
        )


def _powers_of_two(exponents: Tensor) -> Tensor:
    """MXFP8's scales. The largest exponent stands for no number, and becomes an infinity, which is refused later."""

    @np.errstate(over="ignore")
    def read(first: int, count: int) -> NDArray[np.float32]:
        return np.ldexp(np.float32(1), exponents.read(first, count).astype(np.int32) - 127)

    return Tensor("float32", exponents.shape, read)


def _format(values: str, scales: Tensor, has_zero_points: bool) -> Quantized:
    offsets: Any = "zero_points" if has_zero_points else "none"
    return Quantized(cast(Any, values), cast(FloatFormat, scales.dtype), offsets=offsets)
