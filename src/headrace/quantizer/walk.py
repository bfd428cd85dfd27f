"""Takes sample sequences through a program op by op, and shows each matrix's inputs."""

import math
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from headrace.core import resources
from headrace.core.weight import Weight, WeightSource
from headrace.loading.op_runner import Probe, evaluate
from headrace.program import ops
from headrace.program.patterns import readers
from headrace.program.program import Program
from headrace.weights.floats import Floats, read_floats


@dataclass(frozen=True)
class Matrix:
    """A whole stored matrix, or one expert's."""

    weight: Weight
    expert: int | None = None

    @property
    def num_inputs(self) -> int:
        return self.weight.shape[-1]

    @property
    def common_width(self) -> int:
        """What its groups must divide. transformers wants one size for all of an expert's matrices."""
        return self.num_inputs if self.expert is None else math.gcd(*self.weight.shape[1:])

    def read(self, source: WeightSource) -> Floats:
        if self.expert is None:
            return read_floats(source, self.weight)
        return np.asarray(read_floats(source, self.weight.take([range(self.expert, self.expert + 1)]))[0])


class Walk:
    """Calls `visit(matrices, inputs)` for each set of matrices that share their [tokens, width] inputs."""

    def __init__(
        self,
        source: WeightSource,
        sequences: Sequence[list[int]],
        visit: Callable[[dict[Matrix, Floats], Floats], None],
    ) -> None:
        self._source, self._visit, self._probe = source, visit, Probe(source, sequences, resources.usable_cores())

    def run(self, program: Program, wanted: Set[Weight]) -> None:
        """As far as the last of the `wanted` whole weights."""
        end = 1 + max(index for index, op in enumerate(program.ops) if wanted & {w.take(()) for w in op.weights})
        read_by = readers(replace(program, ops=program.ops[:end]))

        def run(op: ops.Op, inputs: list[Floats]) -> dict[ops.Value, Floats]:
            if isinstance(op, ops.Linear):
                return self._linears([one for one in read_by[op.x] if isinstance(one, ops.Linear)], *inputs)
            return {op.out: self._experts(op, *inputs) if isinstance(op, ops.Experts) else self._probe.run(op, inputs)}

        evaluate(program.ops[:end], run)

    def _read(self, matrices: Iterable[Matrix], x: Floats) -> dict[Matrix, Floats]:
        values = {matrix: matrix.read(self._source) for matrix in dict.fromkeys(matrices)}
        self._visit(values, x)
        return values

    def _linears(self, linears: Sequence[ops.Linear], x: Floats) -> dict[ops.Value, Floats]:
        matrices, results = self._read((Matrix(op.weight.take(())) for op in linears), x), {}
        for op in linears:
            whole = matrices[Matrix(op.weight.take(()))]
            results[op.out] = x @ np.concatenate([whole[rows.start : rows.stop] for rows in op.weight.row_ranges]).T
            if op.bias:
                results[op.out] += read_floats(self._source, op.bias)
        return results

    def _experts(self, op: ops.Experts, x: Floats, logits: Floats) -> Floats:
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        chosen = np.argsort(-shares, axis=1, kind="stable")[:, : op.top_k]
        shares /= (np.take_along_axis(shares, chosen, 1) if op.normalize else shares).sum(axis=1, keepdims=True)
        if op.scales:
            shares *= read_floats(self._source, op.scales)
        total = np.zeros((len(x), op.out.width), np.float32)
        gate_bias, up_bias, down_bias = (
            read_floats(self._source, bias) if bias else np.zeros(shares.shape[1], np.float32)
            for bias in op.biases.values()
        )
        for expert in range(shares.shape[1]):
            routed = x[rows := np.flatnonzero((chosen == expert).any(axis=1))]
            gate, up = self._read([Matrix(op.gate, expert), Matrix(op.up, expert)], routed).values()
            inner = self._gated(op, routed @ gate.T + gate_bias[expert], routed @ up.T + up_bias[expert])
            (down,) = self._read([Matrix(op.down, expert)], inner).values()
            total[rows] += shares[rows, expert, None] * (inner @ down.T + down_bias[expert])
        return total

    def _gated(self, op: ops.Experts, gate: Floats, up: Floats) -> Floats:
        def act(activation: ops.Activation, x: Floats) -> Floats:
            width = x.shape[1]
            return self._probe.run(ops.Act(ops.Value("inner", width), ops.Value("gate", width), activation), [x])

        if not (clamp := op.clamp):
            return act(op.activation, gate) * up
        gate = np.minimum(gate, np.float32(clamp.limit))
        opened = gate * act("sigmoid", gate * np.float32(clamp.alpha))
        return np.asarray(opened * (up.clip(-clamp.limit, clamp.limit) + 1))
