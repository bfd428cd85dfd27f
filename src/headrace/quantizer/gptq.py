"""GPTQ: rounds one input's weights at a time, and lets the inputs that are still to come make up for the error.

Groups stay whole and in place, so the checkpoint needs no act-order. A group is rounded under several scales at once,
and each row keeps the scale that has really cost it least.
"""

import numpy as np

from headrace.quantizer.grid import Grid, GridSearch
from headrace.weights.floats import Floats

# Correlations are believed only in part: those of one kind of text mislead on another, and more so from few tokens.
_DOUBT, _DOUBT_PER_INPUT = 0.25, 0.5
_BLOCK_INPUTS = 32


def solve(search: GridSearch, weight: Floats, hessian: Floats, num_tokens: int, factors: Floats) -> tuple[Grid, Floats]:
    """The grid and the levels. `weight` has been multiplied by `factors` since `hessian` was measured."""
    energies, doubt = hessian.diagonal(), _DOUBT + _DOUBT_PER_INPUT * len(hessian) / num_tokens
    damped = hessian + np.diag(doubt * (energies / 2 + np.median(energies)) + 1e-30)
    damped /= factors[:, None] * factors
    damped /= damped.diagonal().mean()

    # The largest groups go first, and within each its largest inputs.
    by_group = damped.diagonal().reshape(-1, search.span)
    groups = np.argsort(-by_group.mean(axis=1), kind="stable")
    order = (search.span * groups[:, None] + np.argsort(-by_group, axis=1, kind="stable")[groups]).reshape(-1)
    # In that order the hessian is F^T diag(costs) F, with F unit lower triangular.
    root = np.linalg.cholesky(damped[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    costs, feedback = root.diagonal() ** 2, np.ascontiguousarray((root / root.diagonal()).T, np.float32)

    columns = weight.T[order]
    errors, levels = np.empty_like(columns), np.empty_like(columns)
    scales, zeros = (np.empty((len(groups), len(weight)), np.float32) for _ in range(2))
    for first, group in zip(range(0, len(order), search.span), groups, strict=True):
        run = slice(first, first + search.span)
        targets = columns[run] + feedback[run, :first] @ errors[:first]
        scales[group], zeros[group], errors[run] = _round_group(
            search, columns[run], targets, feedback[run, run], costs[run]
        )
        levels[order[run]] = search.levels.round(columns[run] - errors[run], scales[group], zeros[group])
    return Grid(search.levels, scales.T, zeros.T), np.ascontiguousarray(levels.T)


def _round_group(
    search: GridSearch, columns: Floats, targets: Floats, feedback: Floats, costs: Floats
) -> tuple[Floats, Floats, Floats]:
    """Each row's scale and zero point, and the errors. `columns` and `targets` are [input, row]."""
    scales, zeros = search.candidates(targets)  # [candidate, row]
    errors, losses = np.empty((len(columns), scales.size), np.float32), np.zeros_like(scales)
    for first in range(0, len(columns), _BLOCK_INPUTS):
        for at, carried in enumerate(feedback[first : first + _BLOCK_INPUTS, :first] @ errors[:first], first):
            target = (carried + feedback[at, first:at] @ errors[first:at]).reshape(scales.shape) + targets[at]
            rounded = search.levels.nearest(target, scales, zeros)
            errors[at] = (columns[at] - rounded).reshape(-1)
            losses += costs[at] * np.square(target - rounded)
    best = losses.argmin(axis=0), np.arange(scales.shape[1])
    return scales[best], zeros[best], errors.reshape(-1, *scales.shape)[:, best[0], best[1]]
