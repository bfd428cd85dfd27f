"""Writes the precision options into a program, so that every back end computes the same thing."""

from dataclasses import replace
from typing import cast

from headrace.core.options import EngineOptions
from headrace.core.weight import INTEGER_FORMATS, Format, Weight, WeightSource
from headrace.program import ops
from headrace.program.passes import map_weights
from headrace.program.program import Program
from headrace.weights.floats import read_floats

# A float16 key's error grows with its size, while the differences between keys do not. Qwen2's first layers have key
# biases beyond 100, where float16's steps are 0.06 wide.
_MAX_NARROW_KEY = 8.0


def apply_precision(program: Program, source: WeightSource, options: EngineOptions) -> Program:
    def with_format(weight: Weight) -> Weight:
        return replace(weight, format=_matrix_format(weight, source, options)) if weight.is_matrix else weight

    program = map_weights(program, with_format)
    producers = {op.out: op for op in program.ops}

    def refine(op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Linear | ops.Experts):
            return replace(op, rounds_input=op.weights[0].format in INTEGER_FORMATS and options.dtype != "float32")
        if isinstance(op, ops.Attention):
            if options.kv_cache_dtype == "float16":
                return replace(op, cache_format="float16")
            if "float32" in (options.kv_cache_dtype, options.dtype) or _has_large_keys(op, producers, source):
                return replace(op, cache_format="float32")
        return op

    return replace(program, ops=tuple(map(refine, program.ops)))


def _matrix_format(weight: Weight, source: WeightSource, options: EngineOptions) -> Format:
    # Routers, gates and scores are tiny, and every error of theirs shows.
    decides = weight.axes[0].name in ("gates", "labels") or (weight.axes[0].name == "vocab" and weight.rows)
    if options.quantization and not decides:
        # The head's error goes straight into the logprobs, so it and the embedding keep 8 bits.
        return "int8" if weight.axes[0].name == "vocab" else cast(Format, options.quantization)
    if options.dtype in ("float16", "bfloat16"):
        return cast(Format, options.dtype)
    return source.stored_format(weight.name)  # widening is exact, so float32 needs no float32 copy


def _has_large_keys(attention: ops.Attention, producers: dict[ops.Value, ops.Op], source: WeightSource) -> bool:
    op = producers[attention.k]
    while isinstance(op, ops.Rope | ops.LengthScale):
        op = producers[op.x]
    vectors = [weight for weight in op.weights if len(weight.axes) == 1]  # a projection's bias, or a norm's weight
    return any(abs(read_floats(source, vector)).max() > _MAX_NARROW_KEY for vector in vectors)
