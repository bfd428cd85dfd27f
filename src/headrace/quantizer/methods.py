"""The steps of each method."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from headrace.core.errors import ModelError
from headrace.core.weight import Weight, WeightSource
from headrace.models.heads import HEAD_SCOPES
from headrace.program import ops
from headrace.program.patterns import junctions
from headrace.program.program import Program
from headrace.quantizer import gptq
from headrace.quantizer.grid import Grid, GridSearch, Levels
from headrace.quantizer.options import PER_ROW, QuantizeOptions
from headrace.quantizer.rescaling import choose_factors, divide_vectors
from headrace.quantizer.statistics import Statistics
from headrace.quantizer.walk import Matrix, Walk
from headrace.weights.floats import Floats
from headrace.weights.tensor import dtype_of


class _Siblings:
    """Matrices that read one input, one above another."""

    def __init__(self, values: dict[Matrix, Floats]) -> None:
        self.first = next(iter(values))
        self.weight = np.concatenate([_finite(matrix, part) for matrix, part in values.items()])
        bounds = pairwise(accumulate(map(len, values.values()), initial=0))
        self.rows = {matrix: slice(*run) for matrix, run in zip(values, bounds, strict=True)}
        self.inputs: Statistics | None = None
        self.factors: Floats | None = None  # by which the columns are still to be multiplied


class Quantizer:
    """Calls `write(matrix, grid, levels)` for each of `matrices`, and collects `vectors` that change."""

    def __init__(
        self,
        program: Program,
        matrices: Sequence[Matrix],
        source: WeightSource,
        options: QuantizeOptions,
        write: Callable[[Matrix, Grid, Floats], None],
    ) -> None:
        self._program, self._source, self._options, self._write = program, source, options, write
        self._matrices = matrices
        self._wanted = {matrix.weight for matrix in self._matrices}
        self.levels = Levels(options.bits or 8, bool(options.symmetric), options.method == "fp8")
        self.scale_type: np.dtype[Any] = dtype_of(str(source.stored_format(self._matrices[0].weight.name)))
        self.vectors: dict[str, Floats] = {}
        # Only one group of siblings may read a junction: those beside experts include a router, which stays as it is.
        usable = [one for one in junctions(program) if all(reader in self._wanted for reader in one.readers)]
        self._junctions = {reader: junction for junction in usable for reader in junction.readers}
        self._made = {junction.maker for junction in usable}
        self._waiting: dict[Matrix, _Siblings] = {}  # by the one among them whose rows are still to be divided

    def run(self, sequences: Sequence[list[int]]) -> None:
        if sequences:
            Walk(self._source, sequences, self._visit).run(self._program, self._wanted)
            return
        for matrix in self._matrices:
            self._round(_Siblings({matrix: matrix.read(self._source)}))

    def _visit(self, values: dict[Matrix, Floats], inputs: Floats) -> None:
        if not (wanted := {matrix: part for matrix, part in values.items() if matrix.weight in self._wanted}):
            return
        siblings, method = _Siblings(wanted), str(self._options.method)
        first = siblings.first
        if not np.isfinite(inputs).all():
            raise ModelError(f"The input of {first.weight.name} is not finite. Download the checkpoint again.")
        if len(inputs):  # the sample may never reach an expert
            siblings.inputs = Statistics.of(inputs, with_hessian=method == "gptq")
        if junction := self._junctions.get(first.weight):
            if siblings.inputs:
                factors = choose_factors(method, self._search(first), siblings.weight, siblings.inputs)
                vectors, siblings.factors = divide_vectors(junction, self._source, factors)
                self.vectors |= vectors
            if earlier := self._waiting.pop(made := Matrix(junction.maker, first.expert), None):
                if siblings.factors is not None:
                    earlier.weight[earlier.rows[made]] /= siblings.factors[:, None]
                self._round(earlier)
        if awaited := [matrix for matrix in wanted if matrix.weight in self._made]:
            self._waiting[awaited[0]] = siblings
        else:
            self._round(siblings)

    def _search(self, matrix: Matrix) -> GridSearch:
        span = self._options.span(matrix.common_width)
        return GridSearch(self.levels, matrix.num_inputs if span == PER_ROW else span, self.scale_type)

    def _round(self, siblings: _Siblings) -> None:
        search, inputs, weight = self._search(siblings.first), siblings.inputs, siblings.weight
        factors = np.ones(weight.shape[1], np.float32) if siblings.factors is None else siblings.factors
        weight *= factors
        if inputs and inputs.hessian is not None:
            grid, levels = gptq.solve(search, weight, inputs.hessian, inputs.num_tokens, factors)
        else:
            grid = search.fit(weight, np.square(inputs.sizes / inputs.sizes.max() / factors) if inputs else None)
            levels = grid.round(weight)
        for matrix, rows in siblings.rows.items():
            self._write(
                matrix, replace(grid, scales=_finite(matrix, grid.scales[rows]), zeros=grid.zeros[rows]), levels[rows]
            )


def matrices_of(program: Program) -> list[Matrix]:
    products = [op for op in program.ops if isinstance(op, ops.Linear | ops.Experts)]
    whole = dict.fromkeys(weight.take(()) for op in products for weight in op.modules.values() if is_quantized(weight))
    return [
        Matrix(weight, expert)
        for weight in whole
        for expert in (range(weight.shape[0]) if len(weight.shape) == 3 else [None])
    ]


def is_quantized(weight: Weight) -> bool:
    """The layers' projections. Other engines expect embeddings, heads and routers as floats."""
    is_outer = weight.axes[0].name == "vocab" or weight.name.startswith(HEAD_SCOPES) or ".pooler." in f".{weight.name}"
    return not (weight.decides or is_outer)


def _finite(matrix: Matrix, values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise ModelError(f"{matrix.weight.name} has values that are not finite. Download the checkpoint again.")
    return values
