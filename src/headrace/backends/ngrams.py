"""Reads the rows of n-gram tables that a step needs, from the checkpoint's files."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import Chunk
from headrace.core.weight import Quantized, WeightSource
from headrace.program import ops
from headrace.program.program import Program
from headrace.weights.floats import Floats, read_floats


class NgramReader:
    def __init__(self, program: Program, source: WeightSource) -> None:
        self._ops = [op for op in program.ops if isinstance(op, ops.Ngrams)]
        self._source = source if self._ops else None  # other programs let their source go

    def fill(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks if self._ops else ():
            inputs = np.zeros((len(chunk.token_ids), self._ops[0].num_columns), np.float32)
            for op in self._ops:
                if op.table and self._source:
                    rows = _read(self._source, op.table, row_numbers(op, op.table, chunk))
                    inputs[:, op.first_column : op.first_column + op.out.width] = rows.reshape(len(inputs), -1)
            chunk.inputs = inputs.tobytes()


def _read(source: WeightSource, table: ops.NgramTable, numbers: NDArray[np.int64]) -> Floats:
    starts = list(accumulate((shard.shape[0] for shard in table.shards), initial=0))
    distinct, places = np.unique(numbers.ravel(), return_inverse=True)
    rows = np.empty((len(distinct), table.shards[0].shape[1]), np.float32)
    for index, number in enumerate(distinct.tolist()):
        shard_index = bisect_right(starts, number) - 1
        shard, row = table.shards[shard_index], number - starts[shard_index]
        if isinstance(shard.format, Quantized):
            rows[index] = read_floats(source, shard.take([range(row, row + 1)]))[0]
        else:
            rows[index] = source.read_rows(shard, row, 1)[0]
    return rows[places]


def row_numbers(op: ops.Ngrams, table: ops.NgramTable, chunk: Chunk) -> NDArray[np.int64]:
    """[token, head]"""
    history = np.array([*[op.end_token] * op.longest, *chunk.earlier_ids, *chunk.token_ids], np.int64)
    num_tokens = len(chunk.token_ids)
    hashed, has_ended = history[-num_tokens:] * table.multipliers[0], np.zeros(num_tokens, bool)
    by_length = []
    for age in range(1, op.longest):
        earlier = history[-num_tokens - age : -age]
        has_ended |= earlier == op.end_token
        hashed = hashed ^ np.where(has_ended, op.end_token, earlier) * table.multipliers[age]
        by_length.append(hashed)
    return np.asarray(np.stack(by_length, 1).repeat(op.heads_per_length, 1) % table.sizes + table.offsets)
