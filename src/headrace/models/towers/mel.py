"""Whisper's log-mel spectrogram, as two products in our own kernels.

A library's FFT rounds differently on different processors, and so do the C library's cosines and powers. The
constants here come from decimal arithmetic and single float64 operations, so they have the same bits everywhere.
"""

import decimal
from decimal import Decimal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from headrace.core.weight import Axis
from headrace.models.config import Fields
from headrace.models.towers.blocks import constant
from headrace.models.towers.tower import Encoding, Pass
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import Floats
from headrace.weights.tensor import Tensors

_DIGITS = decimal.Context(prec=40)
_PI = Decimal("3.141592653589793238462643383279502884197")
_LOG10_E = np.float32(0.4342944819032518)
_TOP_HERTZ = 8000


class LogMel:
    """A tower lists `build` among its programs under the name "mel", and adds `tensors()` to its own."""

    def __init__(self, settings: Fields, num_bins: int) -> None:
        """`settings` are the feature extractor's."""
        if settings.get("dither", 0) != 0:
            settings.unsupported("dither", "adding noise to a spectrogram")
        if settings.size("feature_size", num_bins) != num_bins:
            settings.check.refuse("feature_size", settings.get("feature_size"), f"the model's {num_bins} mel bins")
        self.num_bins = num_bins
        self.rate = settings.size("sampling_rate", 16000, high=192_000)
        self.frame_length = settings.size("n_fft", 400, high=4096)
        self.hop = settings.size("hop_length", 160, high=self.frame_length)

    def build(self, g: Builder) -> Value:
        """From a frame's samples to the natural logarithms of its bins."""
        g, frequencies = g.at("mel"), Axis("frequencies", self.frame_length // 2 + 1)
        waves = g.weight("waves", Axis("constants", 2 * frequencies.size), Axis("samples", self.frame_length))
        parts = g.linear(g.input(self.frame_length), waves)  # the real ones, then the imaginary
        power = g.add_parts(g.mul(parts, parts), 2)
        return g.act(g.linear(power, g.weight("filters", Axis("constants", self.num_bins), frequencies)), "log")

    def tensors(self) -> Tensors:
        with decimal.localcontext(_DIGITS):
            waves, filters = self._waves(), self._filters()
        return {"mel.waves": constant(waves.astype(np.float32)), "mel.filters": constant(filters.astype(np.float32))}

    def encode(self, samples: Floats) -> Encoding:
        """It returns [len(samples) // hop, num_bins]. There must be at least `hop` samples."""
        padded = np.pad(samples, self.frame_length // 2, mode="reflect")
        frames = sliding_window_view(padded, self.frame_length)[:: self.hop][: len(samples) // self.hop]
        logs = np.maximum((yield Pass("mel", frames)) * _LOG10_E, np.float32(-10))
        features: Floats = (np.maximum(logs, logs.max() - np.float32(8)) + np.float32(4)) / np.float32(4)
        return features

    def _waves(self) -> NDArray[np.float64]:
        """The rows of a discrete Fourier transform, under a periodic Hann window."""
        length = self.frame_length
        cosines, sines = np.array([_on_circle(2 * _PI * step / length) for step in range(length)]).T
        steps = np.outer(np.arange(length // 2 + 1), np.arange(length)) % length
        waves: NDArray[np.float64] = np.concatenate([cosines[steps], sines[steps]]) * (0.5 - 0.5 * cosines)
        return waves

    def _filters(self) -> NDArray[np.float64]:
        """Triangles of equal area on Slaney's scale, which is linear up to 15 mels and logarithmic from there."""
        growth = Decimal("6.4").ln() / 27
        top = 15 + (Decimal(_TOP_HERTZ) / 1000).ln() / growth
        mels = (top * index / (self.num_bins + 1) for index in range(self.num_bins + 2))
        corners = np.array([[float(200 * mel / 3 if mel < 15 else 1000 * (growth * (mel - 15)).exp())] for mel in mels])
        low, middle, high = corners[:-2], corners[1:-1], corners[2:]
        hertz = np.arange(self.frame_length // 2 + 1) * (self.rate // 2) / (self.frame_length // 2)
        heights = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
        filters: NDArray[np.float64] = np.maximum(heights, 0) * 2 / (high - low)
        return filters


def _on_circle(angle: Decimal) -> tuple[float, float]:
    """The cosine and sine of up to a full turn, by their series. What should be 0 is."""
    sums, term = [Decimal(0)] * 4, Decimal(1)
    for power in range(64):
        sums[power % 4] += term
        term = term * angle / (power + 1)
    return float(round(sums[0] - sums[2], 30)), float(round(sums[1] - sums[3], 30))
