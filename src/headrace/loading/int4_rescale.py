"""Rescales channels before int4 rounds the weights that read them, and gives the inverse to whatever makes them.

A group's rounding error is spread over its 32 inputs, so it does least harm when they are of one size. A few random
tokens, run through the float model, show their sizes. On SmolLM2-360M this more than halves the KL divergence.
Sums are float64 and the factors are coarse, so that no order of addition can show in them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.packing import build_id
from headrace.core.progress import progress_bar
from headrace.core.weight import Quantized, StoredFormat, Weight, WeightSource
from headrace.loading.op_runner import Probe, evaluate, random_sequences, tamed
from headrace.program import ops
from headrace.program.passes import map_weights
from headrace.program.patterns import Junction, junctions
from headrace.program.program import Program
from headrace.weights.cache import WeightCache
from headrace.weights.floats import Floats, read_pieces
from headrace.weights.identity import digest_of_arrays
from headrace.weights.tensor import dtype_of

Sums = NDArray[np.float64]

_MAX_FACTOR = 16  # keeps the scales inside float16
_NUM_SEQUENCES, _SEQUENCE_TOKENS = 3, 64


def balance(
    program: Program, source: WeightSource, cache: WeightCache | None, num_threads: int, *, show_progress: bool
) -> tuple[Program, WeightSource]:
    """`program` has its formats."""
    chosen = [
        junction
        for junction in junctions(program, fused=True)
        if any(reader.format == "int4" for reader in junction.readers)
        and not any(isinstance(weight.format, Quantized) for weight in (junction.maker, *junction.readers))
    ]
    if not chosen:
        return program, source
    shapes = [junction.maker.shape[:-1] or junction.maker.shape for junction in chosen]
    flat = np.empty(sum(map(math.prod, shapes)), np.float32)
    ends = np.cumsum(list(map(math.prod, shapes)))
    factors = {
        one: part.reshape(shape) for one, part, shape in zip(chosen, np.split(flat, ends[:-1]), shapes, strict=True)
    }
    entry = cache.entry(repr((build_id(), source.identity, program.ops))) if cache else None
    if not (entry and entry.read(flat.view(np.uint8))):
        with np.errstate(all="ignore"), progress_bar("Balancing", 2, enabled=show_progress) as progress:
            sizes = _probe(program, source, chosen, num_threads, progress)
            for junction in chosen:
                factors[junction][...] = _factors(source, junction, sizes.get(junction))
                progress(1 / len(chosen))
    if entry:
        entry.keep([flat.view(np.uint8)])
    balanced = Balanced(source, factors)

    def widened(weight: Weight) -> Weight:  # a router must not be rounded again
        return replace(weight, format="float32") if balanced.changes(weight.name) and not weight.is_rotated else weight

    return map_weights(program, widened), balanced


def _probe(
    program: Program,
    source: WeightSource,
    chosen: Sequence[Junction],
    num_threads: int,
    progress: Callable[[float], None],
) -> dict[Junction, Sums]:
    """Each channel's sum of squares."""
    program = map_weights(program, lambda w: replace(w, format=source.stored_format(w.name)) if w.is_rotated else w)
    watched, sizes = {junction.value: junction for junction in chosen if junction.value}, {}
    end = 1 + max((index for index, op in enumerate(program.ops) if op.out in watched), default=-1)
    table = next(op.table for op in program.ops if isinstance(op, ops.Embed))
    sequences = random_sequences(_NUM_SEQUENCES, _SEQUENCE_TOKENS, table.shape[0], seed=0)
    probe = Probe(source, sequences, num_threads)

    def run(op: ops.Op, inputs: list[Floats]) -> dict[ops.Value, Floats]:
        result = probe.run(op, inputs)
        if op.out in watched:
            sizes[watched[op.out]] = np.square(tamed(result)).sum(axis=0, dtype=float)
        progress(1 / end)
        return {op.out: result}

    evaluate(program.ops[:end], run)
    return sizes


def _factors(source: WeightSource, junction: Junction, sizes: Sums | None) -> Floats:
    """[channel] or [expert, channel]: the square root of an input's size over its weights'."""

    def squares(weight: Weight, axis: int, *, sampled: bool = False) -> Sums:
        sums = []
        for piece in read_pieces(source, replace(weight, format="float32")):
            sums.append(np.square(piece, out=piece).sum(axis, float))
            if sampled:
                return np.asarray(sums[0].reshape(-1) / sums[0].mean())
        return np.concatenate(sums)

    if sizes is not None:
        sizes = sizes + 0.01 * np.median(sizes)
    if junction.gate and not isinstance(junction.gate.format, Quantized):
        # Most of an MLP's channels sleep through a short probe, so their rows' lengths count as much.
        lengths = squares(junction.gate, -1) * squares(junction.maker, -1)
        sizes = lengths if sizes is None else np.sqrt(sizes * lengths)
    in_experts = junction.value is None
    strengths = sum(squares(reader, -2, sampled=not in_experts) for reader in junction.readers if reader.is_rotated)
    ratios = np.sqrt(np.sqrt((1 if sizes is None else sizes) / np.asarray(strengths)))
    ratios /= np.median(np.nan_to_num(ratios), axis=-1, keepdims=True)
    factors = np.clip(np.nan_to_num(ratios, nan=1), 1 / _MAX_FACTOR, _MAX_FACTOR)
    return np.asarray(factors.astype(dtype_of("bfloat16")), np.float32)


def _for_all_rows(maker: Weight, factors: Floats) -> Floats:
    """The other rows of a fused matrix stay as they are."""
    if not maker.rows:
        return factors
    whole = np.ones(maker.stored_shape[0], np.float32)
    whole[np.concatenate(maker.rows)] = factors
    return whole


class Scaling:
    """By tensor: what its columns are multiplied by, and what its rows, plus an offset, are divided by."""

    def __init__(self, factors: Mapping[Junction, Floats]) -> None:
        self.factors = factors
        self.columns = {reader.name: own for junction, own in factors.items() for reader in junction.readers}
        self.rows = {one.maker.name: (_for_all_rows(one.maker, own), one.offset) for one, own in factors.items()}
        self.rows |= {junction.bias.name: (own, 0.0) for junction, own in factors.items() if junction.bias}

    def of(self, matrix: str) -> tuple[Floats | None, Floats | None]:
        return self.columns.get(matrix), self.rows[matrix][0] if matrix in self.rows else None


class Balanced:
    def __init__(self, source: WeightSource, factors: Mapping[Junction, Floats]) -> None:
        self.source = source
        self.scaling = Scaling(factors)
        self._columns, self._rows = self.scaling.columns, self.scaling.rows
        self.identity = f"{source.identity} {digest_of_arrays(factors.values())}"

    def changes(self, name: str) -> bool:
        return name in self._columns or name in self._rows

    def stored_format(self, name: str) -> StoredFormat:
        return "float32" if self.changes(name) else self.source.stored_format(name)

    def column_order(self, name: str) -> NDArray[np.int32] | None:
        return self.source.column_order(name)

    def cache_scale(self, scope: str, part: str, format: str) -> float:
        return self.source.cache_scale(scope, part, format)

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        rows, run = self.source.read_rows(weight, first, count), slice(first, first + count)
        if not self.changes(weight.name):
            return rows
        rows = rows.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            if (factors := self._columns.get(weight.name)) is not None:
                rows *= factors[run, None] if factors.ndim == 2 else factors
            if weight.name in self._rows:
                factors, offset = self._rows[weight.name]
                if not weight.is_matrix:
                    return np.asarray((rows + offset) / factors[run] - offset)
                rows /= factors[run, ..., None]
        return rows
