"""The most that this machine's threads can read and multiply."""

from dataclasses import dataclass

from headrace.backends.cpu import _native
from headrace.backends.cpu.backend import CpuBackend

_PRODUCT_KINDS = ("float", "8-bit", "4-bit")


@dataclass(frozen=True)
class Peaks:
    bytes_per_second: float
    products_per_second: dict[str, float]  # multiply-adds, by the kind of weight

    @classmethod
    def of(cls, backend: CpuBackend) -> "Peaks":
        peaks = backend.measure_peaks()
        return cls(peaks.bytes, dict(zip(_PRODUCT_KINDS, peaks.products, strict=True)))

    def least_seconds(self, work: _native.Work) -> float:
        rates = zip(work.products, self.products_per_second.values(), strict=True)
        return max(work.bytes / self.bytes_per_second, sum(count / rate for count, rate in rates))

    def __str__(self) -> str:
        products = ", ".join(f"{rate / 1e9:.0f} {kind}" for kind, rate in self.products_per_second.items())
        return f"Peaks: {self.bytes_per_second / 1e9:.1f} GB/s of memory; G multiply-adds a second: {products}."
