"""Runs a program's ops one at a time on sample sequences, so that only one op's weights are in memory."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.protocol import Capacity
from headrace.core.batch import Batch, Chunk, Readout, count_blocks
from headrace.core.weight import WeightSource
from headrace.program import ops
from headrace.program.passes import take_rows_early
from headrace.program.program import Program
from headrace.weights.floats import Floats

_USUAL_ENERGY = 4  # times the median token's
_EXCESS_SHARE = 0.1


def random_sequences(count: int, length: int, vocab_size: int, seed: int) -> list[list[int]]:
    """Low ids, which are the commoner tokens, are likelier."""
    rng = random.Random(seed)
    return [[int(vocab_size ** rng.uniform(0.5, 1)) - 1 for _ in range(length)] for _ in range(count)]


def tamed(inputs: Floats) -> Floats:
    """A few tokens, such as a text's first, are thousands of times larger than the rest, and would drown them."""
    energies = np.square(inputs).sum(axis=1, dtype=float) + 1e-30
    usual = np.minimum(energies, _USUAL_ENERGY * np.median(energies))
    factors: Floats = np.sqrt((usual + _EXCESS_SHARE * (energies - usual)) / energies).astype(np.float32)
    return inputs * factors[:, None]


def evaluate(steps: Sequence[ops.Op], run: Callable[[ops.Op, list[Floats]], Mapping[ops.Value, Floats]]) -> None:
    """Holds only the values that are still to be read. `run` gives an op's result, and may give later ops' too."""
    last_readers = {value: op for op in steps for value in op.inputs}
    values: dict[ops.Value, Floats] = {}
    for op in steps:
        if op.out not in values:
            values |= run(op, [values[value] for value in op.inputs])
        for value in {value for value in op.inputs if last_readers[value] is op}:
            del values[value]


class Probe:
    def __init__(self, source: WeightSource, sequences: Sequence[list[int]], num_threads: int) -> None:
        self._source, self._sequences = source, sequences
        length = max(map(len, sequences))
        self._blocks = list(range(count_blocks(length)))
        self._capacity = Capacity(max_rows=length, num_blocks={}, num_threads=num_threads, num_states=1)
        self._readouts = [Readout(row, None, returns_row=True) for row in range(length)]

    def run(self, op: ops.Op, inputs: Sequence[Floats]) -> Floats:
        """Values are [tokens, width]. An op that sees only its own row may be given fewer rows."""
        if isinstance(op, ops.Add | ops.Mul) and op.a.width == op.b.width:
            return np.asarray((np.add if isinstance(op, ops.Add) else np.multiply)(*inputs))
        starts = list(accumulate((value.width for value in op.inputs), initial=0))
        given = [ops.Input(value, first, starts[-1]) for value, first in zip(op.inputs, starts, strict=False)]
        program = take_rows_early(Program((*given, op), op.out))
        capacity = replace(self._capacity, num_blocks=dict.fromkeys(program.block_groups, len(self._blocks)))
        backend = CpuBackend(program, self._source, capacity, lambda _: None)
        result = np.empty((len(inputs[0]) if inputs else sum(map(len, self._sequences)), op.out.width), np.float32)
        end = 0
        for sequence in self._sequences:
            if tokens := sequence[: len(result) - end]:
                rows = slice(end, end := end + len(tokens))
                columns = np.hstack([x[rows] for x in inputs]).tobytes() if inputs else b""
                chunk = Chunk(tokens, 0, [self._blocks], inputs=columns)
                result[rows] = backend.step(Batch([chunk], self._readouts[: len(tokens)]))
        return result
