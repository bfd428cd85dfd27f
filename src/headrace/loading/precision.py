"""Writes the precision options into a program, so that every back end computes the same thing."""

from dataclasses import replace
from typing import cast

from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.weight import ROTATED_FORMATS, Format, Quantized, Weight, WeightSource
from headrace.program import ops
from headrace.program.passes import map_weights
from headrace.program.program import Program
from headrace.weights.floats import read_floats

# A rounded key's error grows with its size, while the differences between keys do not. Qwen2's first layers have key
# biases beyond 100, where float16's steps are 0.06 wide and int8's are 1.
_MAX_NARROW_KEY = 8.0


def apply_precision(program: Program, source: WeightSource, options: EngineOptions) -> Program:
    tables = {op.table.name for op in program.ops if isinstance(op, ops.Embed | ops.Lookup)}

    def with_format(weight: Weight) -> Weight:
        if not weight.is_matrix:
            return weight
        weight = replace(weight, format=_matrix_format(weight, source, options))
        return replace(weight, format="float32") if weight.is_reordered and weight.name in tables else weight

    program = map_weights(program, with_format)
    producers = {op.out: op for op in program.ops}
    firsts: dict[ops.Value, ops.Attention] = {}

    def refine(op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Linear | ops.Experts):
            return replace(op, rounds_input=options.dtype != "float32" and any(w.is_integer for w in op.weights))
        if isinstance(op, ops.Attention):
            first = firsts.setdefault(op.k, op)  # whose cache this one reads
            formatted = _with_cache_formats(first, _has_large_keys(first, producers, source), source, options)
            return replace(op, keys=formatted.keys, values=formatted.values)
        return op

    program = replace(program, ops=tuple(map(refine, program.ops)))
    if num_wide := sum(op.keys.number != op.values.number for op in program.ops if isinstance(op, ops.Attention)):
        logger.info("Keys that 8 bits would ruin stay float32, in %d of the layers.", num_wide)
    return program


def _matrix_format(weight: Weight, source: WeightSource, options: EngineOptions) -> Format:
    if isinstance(stored := source.stored_format(weight.name), Quantized):
        return stored
    if weight.axes[0].name == "constants":  # such as a Fourier transform's, whose errors would drown the quiet bins
        return stored
    if options.quantization in ROTATED_FORMATS and not weight.decides:
        # The head's error goes straight into the logprobs, so it and the embedding keep 8 bits.
        return "int8" if weight.axes[0].name == "vocab" else cast(Format, options.quantization)
    if options.dtype in ("float16", "bfloat16"):
        return cast(Format, options.dtype)
    return stored  # widening is exact, so float32 needs no float32 copy


def _with_cache_formats(
    op: ops.Attention, has_large_keys: bool, source: WeightSource, options: EngineOptions
) -> ops.Attention:
    needs_wide_keys, wide = has_large_keys or op.keys.number == "float32", ops.CacheFormat("float32")
    if options.kv_cache_dtype == "auto":
        return replace(op, keys=wide, values=wide) if needs_wide_keys or options.dtype == "float32" else op
    number = cast(ops.CacheNumber, "float8" if options.kv_cache_dtype == "fp8" else options.kv_cache_dtype)
    keys, values = (ops.CacheFormat(number, source.cache_scale(op.out.scope, part, number)) for part in "kv")
    return replace(op, keys=wide if needs_wide_keys and number in ("float8", "int8") else keys, values=values)


def _has_large_keys(attention: ops.Attention, producers: dict[ops.Value, ops.Op], source: WeightSource) -> bool:
    op = producers[attention.k]
    while isinstance(op, ops.Rope | ops.LengthScale):
        op = producers[op.x]
    vectors = [weight for weight in op.weights if len(weight.axes) == 1]  # a projection's bias, or a norm's weight
    return any(abs(read_floats(source, vector)).max() > _MAX_NARROW_KEY for vector in vectors)
