"""How long a step will take. It starts from an estimate of the program's work, and fits itself to measured steps."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import Batch

# The layers' time is fitted at 1, 2, 4 ... rows, since tiles and experts bend it in ways that differ by machine.
_NUM_KNOTS = 11
_HEAD, _ATTENTION, _CACHE, _NUM_TERMS = range(_NUM_KNOTS, _NUM_KNOTS + 4)

# These are standard deviations of logarithms.
_MACHINE_DOUBT = 1.0  # of the estimate as a whole
_TERM_DOUBT = 0.4  # of one term against the others, and of memory's speed against arithmetic's
_BEND_DOUBT = 0.2  # of the layers' time at some rows, apart from those speeds
_NOISE = 0.15  # of one step's time

_BEND_REACH = 2.0  # the doublings of the rows over which such a bend extends
_FORGETTING_RATE = 0.002  # for each step that is learned from, because a machine's speed changes
_MAX_SURPRISE = 2.0  # in standard deviations. A step that is further out was probably interrupted
_REPEAT_SECONDS = 0.05  # between lessons from steps of one size. A lesson would add 1% to a small model's step


class Work(NamedTuple):
    """What a step or a chunk has to do. The times are as first estimated."""

    num_rows: float = 0
    num_readouts: int = 0
    attention_seconds: float = 0  # for each row and each key that it sees
    cache_seconds: float = 0  # for reading each chunk's keys and states, however many rows it has

    def plus(self, other: "Work") -> "Work":
        return Work(self[0] + other[0], self[1] + other[1], self[2] + other[2], self[3] + other[3])


class KeyCost(NamedTuple):
    """Of one key, in all the layers that have this window."""

    window: float
    row_seconds: float
    chunk_seconds: float


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A program's times on a typical machine."""

    layer_seconds: Callable[[int], float]  # by rows
    head_seconds: Callable[[int], float]  # by readouts
    keys: tuple[KeyCost, ...] = ()
    chunk_seconds: float = 0
    weights_in_steps: float = 1  # the time to read all the weights, in steps of one row. Experts make it more


class StepCost:
    """A step's time is a sum of estimated terms, each with a factor that a Kalman filter fits to the measurements.

    The filter works on logarithms. So no term can become negative, and a step of 5 ms teaches as much as one of 5 s.
    """

    def __init__(self, estimate: Estimate, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._estimate = estimate
        self._knots = [estimate.layer_seconds(1 << index) for index in range(_NUM_KNOTS)]
        self._logarithms = np.zeros(_NUM_TERMS)
        self._factors = [1.0] * _NUM_TERMS
        self._covariance = self._first_covariance = _first_covariance(self._knots)
        self._latest_size, self._unlearned_seconds = (0, 0), 0.0

    def chunk(self, start: int, num_rows: int, num_readouts: int = 1) -> Work:
        attention, cache = 0.0, self._estimate.chunk_seconds
        for window, row_seconds, chunk_seconds in self._estimate.keys:
            attention += row_seconds * num_rows * min(window, start + num_rows / 2)
            cache += chunk_seconds * min(window, start)
        return Work(num_rows, num_readouts, attention, cache)

    def chunks(self, spans: Iterable[tuple[int, int]]) -> Work:
        """Each is a start and a count of rows, and has one readout."""
        return Work(*map(sum, zip(*(self.chunk(start, num_rows) for start, num_rows in spans), strict=True)))

    def batch(self, batch: Batch) -> Work:
        work = self.chunks((chunk.start, len(chunk.token_ids)) for chunk in batch.chunks)
        return work._replace(num_readouts=len(batch.readouts))

    def seconds(self, work: Work) -> float:
        return sum(self._terms(work).values()) if work.num_rows else 0.0

    def margin(self, work: Work) -> float:
        """How many times as long as expected the step may take. It is large while its kind has not been measured."""
        shares = self._shares(work)
        return math.exp(2 * math.sqrt(shares @ self._covariance @ shares + _NOISE**2))

    @property
    def weights_seconds(self) -> float:
        """To read all the weights once."""
        return self.seconds(Work(1)) * self._estimate.weights_in_steps

    def learn(self, batch: Batch, seconds: float) -> None:
        size = len(batch.chunks), sum(len(chunk.token_ids) for chunk in batch.chunks)
        self._unlearned_seconds += seconds
        if seconds <= 0 or (size == self._latest_size and self._unlearned_seconds < _REPEAT_SECONDS):
            return
        self._latest_size, self._unlearned_seconds = size, 0.0
        work = self.batch(batch)
        shares = self._shares(work)
        blame = self._covariance @ shares
        variance = float(shares @ blame) + _NOISE**2
        error = math.log(seconds / self.seconds(work))
        variance *= max(1.0, abs(error) / (_MAX_SURPRISE * math.sqrt(variance)))
        self._logarithms += blame * (error / variance)
        self._factors = np.exp(self._logarithms).tolist()
        covariance = self._covariance - np.outer(blame, blame / variance)
        self._covariance = covariance + _FORGETTING_RATE * (self._first_covariance - covariance)

    def _terms(self, work: Work) -> dict[int, float]:
        factors, knots = self._factors, self._knots
        terms = {
            _HEAD: factors[_HEAD] * self._estimate.head_seconds(work.num_readouts) if work.num_readouts else 0.0,
            _ATTENTION: factors[_ATTENTION] * work.attention_seconds,
            _CACHE: factors[_CACHE] * work.cache_seconds,
        }
        below = min(int(work.num_rows).bit_length(), _NUM_KNOTS) - 1
        ratio = work.num_rows / (1 << below)
        if below == _NUM_KNOTS - 1:
            terms[below] = factors[below] * knots[below] * ratio
        else:
            terms[below] = factors[below] * knots[below] * (2 - ratio)
            terms[below + 1] = factors[below + 1] * knots[below + 1] * (ratio - 1)
        return terms

    def _shares(self, work: Work) -> NDArray[np.float64]:
        """Each term's share of the time, which is also the derivative of one logarithm by the other."""
        terms, shares = self._terms(work), np.zeros(_NUM_TERMS)
        total = sum(terms.values())
        for index, seconds in terms.items():
            shares[index] = seconds / total
        return shares


def _first_covariance(knot_seconds: list[float]) -> NDArray[np.float64]:
    """Knots err together as far as the same thing bounds them. So steps of 100 rows teach what one of 500 takes."""
    doublings = np.arange(_NUM_KNOTS)
    row_seconds = np.array(knot_seconds) / 2.0**doublings
    arithmetic = np.minimum(1, row_seconds[-1] / row_seconds) ** 2  # its share of each knot
    speeds = np.outer(arithmetic, arithmetic) + np.outer(1 - arithmetic, 1 - arithmetic)
    bends = np.exp(-0.5 * (np.subtract.outer(doublings, doublings) / _BEND_REACH) ** 2)
    covariance = _TERM_DOUBT**2 * np.eye(_NUM_TERMS)
    covariance[:_NUM_KNOTS, :_NUM_KNOTS] = _TERM_DOUBT**2 * speeds + _BEND_DOUBT**2 * bends
    return covariance + _MACHINE_DOUBT**2
