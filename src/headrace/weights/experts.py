"""Brings each layer's experts into one layout: gate_proj, up_proj and down_proj as [expert, outputs, inputs]."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.weight import FLOAT_FORMATS, Quantized
from headrace.weights.floats import as_floats
from headrace.weights.mxfp4 import join_mxfp4
from headrace.weights.tensor import Tensor, Tensors, concatenate, put

_EXPERT = re.compile(r"(.*\.experts)\.(0|[1-9][0-9]{0,5})\.(\w+_proj\.(?:weight|bias))")


def stack_experts(tensors: Tensors) -> Tensors:
    """experts.K.up_proj.weight for each K becomes experts.up_proj.weight, and so do biases."""
    result: Tensors = {}
    experts: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _EXPERT.fullmatch(name):
            experts[f"{match[1]}.{match[3]}"][int(match[2])] = tensor
        else:
            result[name] = tensor
    for name, parts in experts.items():
        if missing := set(range(len(parts))) - parts.keys():
            if name.endswith(".bias"):  # some quantisers give zeros to just the experts that they quantised
                result |= {name.replace(".experts.", f".experts.{index}."): part for index, part in parts.items()}
                continue
            raise ModelError(f"Expert {min(missing)} of {name} is missing. Check that the download is complete.")
        put(result, name, stack(name, [parts[index] for index in range(len(parts))]))
    return result


def stack(name: str, parts: Sequence[Tensor]) -> Tensor:
    if any(part.order is not None for part in parts):
        parts = list(map(_with_order, parts))
    parts = in_one_format(name, parts)
    stacked = concatenate(name, [part.as_one_row() for part in parts])
    orders = [part.order for part in parts if part.order is not None]
    return replace(stacked, order=np.stack(orders) if orders else None)


def one_expert(experts: Tensor, index: int) -> Tensor:
    return Tensor(experts.dtype, experts.shape[1:], lambda first, n: experts.read(index, 1)[0, first : first + n])


def in_one_format(name: str, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    formats = {part.dtype for part in parts}
    quantized = {one for one in formats if isinstance(one, Quantized)}
    if len(formats) > 1 and quantized and formats <= {*quantized, *FLOAT_FORMATS}:
        logger.warning("The parts of %s differ in format, so they are held as float32.", name)
        return list(map(as_floats, parts))
    return parts


def _with_order(part: Tensor) -> Tensor:
    """An expert that calibration never reached keeps its columns in place."""
    if part.order is not None or not isinstance(part.dtype, Quantized):
        return part
    width = part.shape[-1]
    return replace(part, dtype=replace(part.dtype, num_columns=width), order=np.arange(width, dtype=np.int32))


def are_transposed(gate_up: Tensor, down: Tensor, hidden_size: int) -> bool:
    """Fused experts are [expert, 2 * ffn, hidden] and [expert, hidden, ffn], or both have their last axes swapped."""
    return (gate_up.shape[2], down.shape[1]) != (hidden_size, hidden_size)


def transposed(experts: Tensor) -> Tensor:
    return experts.each_row(experts.shape[:0:-1], lambda rows: rows.swapaxes(1, 2))


def fused_scopes(tensors: Tensors) -> list[str]:
    """The prefixes of each gate_up_proj and down_proj."""
    scopes = [name.removesuffix("gate_up_proj") for name in tensors if name.endswith(".experts.gate_up_proj")]
    return [
        scope
        for scope in scopes
        if all(
            scope + name in tensors and len(tensors[scope + name].shape) == 3 for name in ("gate_up_proj", "down_proj")
        )
    ]


def split_fused_experts(tensors: Tensors, hidden_size: int, *, interleaved: bool = False) -> Tensors:
    """An `interleaved` gate_up_proj has its gate's rows and its up's rows in turn, and not one after the other."""
    for scope in fused_scopes(join_mxfp4(tensors)):
        gate_up, down = tensors.pop(scope + "gate_up_proj"), tensors.pop(scope + "down_proj")
        if are_transposed(gate_up, down, hidden_size):
            gate_up, down = transposed(gate_up), transposed(down)
        for name, tensor in zip(("gate", "up", "down"), (*halves(gate_up, interleaved=interleaved), down), strict=True):
            put(tensors, f"{scope}{name}_proj.weight", tensor)
    for stored in list(tensors):  # the biases stay fused even where each expert's matrices are stored apart
        if stored.endswith(".experts.down_proj_bias"):
            put(tensors, stored.removesuffix("_bias") + ".bias", tensors.pop(stored))
        elif stored.endswith(".experts.gate_up_proj_bias") and len(tensors[stored].shape) == 2:
            for name, tensor in zip(("gate", "up"), halves(tensors.pop(stored), interleaved=interleaved), strict=True):
                put(tensors, f"{stored.removesuffix('gate_up_proj_bias')}{name}_proj.bias", tensor)
    return tensors


def halves(experts: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """The first and the second half of each expert's rows, or else the even rows and the odd ones."""
    _, size, *width = experts.shape

    def part(run: slice) -> Tensor:
        return experts.each_row((len(range(size)[run]), *width), lambda rows: rows[:, run])

    if interleaved:
        return part(slice(0, size, 2)), part(slice(1, size, 2))
    return part(slice(size // 2)), part(slice(size // 2, size))
