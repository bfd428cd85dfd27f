"""A first estimate of a program's step times, from its bytes and multiply-adds. Measured steps then correct it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from headrace.core.weight import Weight
from headrace.program.ops import POSITIONAL_OPS, Attention, Experts, Linear, Op
from headrace.program.program import Program
from headrace.scheduler.cost import Estimate, KeyCost

# Of one AVX2 core. Memory's bandwidth grows only with about the square root of the cores.
_BYTES_PER_SECOND = 18e9
_INTEGER_PRODUCTS_PER_SECOND, _FLOAT_PRODUCTS_PER_SECOND = 90e9, 35e9
_STEP_SECONDS, _CHUNK_SECONDS = 3e-4, 5e-6  # outside the kernels
_SAMPLING_PRODUCTS = 20  # that take as long as sampling does for each logit
_HIDDEN_SHARE = 0.5  # of the time to read keys, which passes during their arithmetic


def estimate_steps(program: Program, weight_bytes: Callable[[Weight], int], num_threads: int) -> Estimate:
    byte_seconds = 1 / (_BYTES_PER_SECOND * math.sqrt(num_threads))
    float_seconds = 1 / (_FLOAT_PRODUCTS_PER_SECOND * num_threads)

    def products(ops: Sequence[Op]) -> tuple[Callable[[int], float], float]:
        """Their time by rows, and the time to read all of their weights."""
        reading: Counter[float] = Counter()  # bytes, by the share of them that one row needs
        row_seconds = 0.0
        for op in ops:
            for weight in op.weights if isinstance(op, Linear | Experts) else ():
                if weight.is_matrix:
                    share = op.top_k / weight.shape[0] if isinstance(op, Experts) else 1
                    rate = _INTEGER_PRODUCTS_PER_SECOND if weight.is_integer else _FLOAT_PRODUCTS_PER_SECOND
                    reading[share] += weight_bytes(weight)
                    row_seconds += share * math.prod(weight.shape) / (rate * num_threads)

        def seconds(num_rows: int) -> float:
            num_bytes = sum(count * (1 - (1 - share) ** num_rows) for share, count in reading.items())
            return math.hypot(num_bytes * byte_seconds, num_rows * row_seconds)

        return seconds, reading.total() * byte_seconds

    # Only the rows that have a readout go through what follows the last op that looks at other rows.
    cut = 1 + max(index for index, op in enumerate(program.ops) if isinstance(op, POSITIONAL_OPS))
    (layers, all_layers), (head, _) = products(program.ops[:cut]), products(program.ops[cut:])
    state_seconds = program.state_bytes * float_seconds  # about four multiply-adds for each number
    sampling_seconds = program.output.width * _SAMPLING_PRODUCTS * float_seconds
    attentions = [op for op in program.ops if isinstance(op, Attention)]
    keys = (
        KeyCost(
            group.window or math.inf,
            sum(2 * op.q.width for op in attentions if op.cache_group == group) * float_seconds,
            program.group_bytes_per_token(group) * byte_seconds * (1 - _HIDDEN_SHARE),
        )
        for group in program.block_groups
    )
    return Estimate(
        layer_seconds=lambda num_rows: _STEP_SECONDS + layers(num_rows) + num_rows * state_seconds,
        head_seconds=lambda num_readouts: head(num_readouts) + num_readouts * sampling_seconds,
        keys=tuple(keys),
        chunk_seconds=_CHUNK_SECONDS + 2 * program.state_bytes * byte_seconds,
        weights_in_steps=(_STEP_SECONDS + all_layers) / (_STEP_SECONDS + layers(1)),
    )
