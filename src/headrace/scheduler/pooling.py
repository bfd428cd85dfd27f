"""A request that pools the outputs of its prompt's rows, in place of generating."""

from bisect import bisect_left
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import Chunk, Readout
from headrace.core.request import Pooling, Request, Update
from headrace.scheduler.sequence import NOT_FINITE_MESSAGE, TokenSequence


class PoolingSequence(TokenSequence):
    def __init__(self, request: Request, pooling: Pooling) -> None:
        super().__init__(request, len(request.prompt_token_ids))
        self._pooling = pooling
        self._positions = pooling.positions or range(request.num_virtual_tokens, self.num_prompt_tokens)
        self._num_read = 0
        self._rows: list[NDArray[np.float32]] = []
        self._total_weight = 0  # of weightedmean
        self._totals: dict[str, NDArray[np.float64]] = {}

    @property
    def num_skippable(self) -> int:
        return self._positions[self._num_read] if self._num_read < len(self._positions) else self.num_prompt_tokens - 1

    def chunk(self, start: int, end: int) -> Chunk:
        chunk = super().chunk(start, end)
        if self._pooling.pair_start:
            chunk.pair_start = self.request.num_virtual_tokens + self._pooling.pair_start
        return chunk

    def readouts(self, start: int, end: int, first_row: int) -> list[Readout]:
        first = max(self._num_read, bisect_left(self._positions, start))
        return [
            _row_readout(first_row + at - start) for at in self._positions[first : bisect_left(self._positions, end)]
        ]

    def advance(self, num_tokens: int, results: Any) -> Update | None:
        """`results` are the rows. They are folded in one by one, so that the chunks cannot change a bit."""
        self.num_computed += num_tokens
        if results:
            self._fold(np.array(results))
        if self.num_computed < self.num_prompt_tokens:
            return None
        count = self._num_read
        divisors = {"mean": count, "mean_sqrt_len": count**0.5, "weightedmean": self._total_weight}
        pooled = np.concatenate(
            self._rows or [self._totals[mode] / divisors.get(mode, 1) for mode in self._pooling.modes]
        )
        update = Update(self.request.id, [], self.num_cached_tokens or 0, self.admitted_at, finish_reason="stop")
        if np.isfinite(pooled).all():
            update.pooled = pooled.astype(np.float32).tobytes()
        else:
            update.finish_reason, update.error, update.is_models_fault = "error", NOT_FINITE_MESSAGE, True
        return update

    def _fold(self, rows: NDArray[np.float32]) -> None:
        first = self._num_read
        self._num_read += len(rows)
        if not self._pooling.modes:
            self._rows.append(rows.reshape(-1))
        for mode in set(self._pooling.modes):
            terms = rows.astype(np.float64)
            if mode == "weightedmean":
                weights = np.array(self._positions[first : self._num_read]) + 1 - self.request.num_virtual_tokens
                terms *= weights[:, None]
                self._total_weight += int(weights.sum())
            if mode in self._totals:
                terms = np.vstack([self._totals[mode], terms])
            self._totals[mode] = _folded(mode, terms)


@cache
def _row_readout(row: int) -> Readout:
    """All steps share them, and none changes one. Making one for each token took 2% of MiniLM's time."""
    return Readout(row, None, returns_row=True)


def _folded(mode: str, terms: NDArray[np.float64]) -> NDArray[np.float64]:
    if mode in ("cls", "lasttoken"):
        return np.array(terms[0 if mode == "cls" else -1])
    if mode == "max":
        return np.asarray(terms.max(axis=0))
    # NumPy adds whole rows in their order, but sums a lone column in pairs.
    return np.asarray(terms.sum(axis=0) if terms.shape[1] > 1 else terms.cumsum(axis=0)[-1])
