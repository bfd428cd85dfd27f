"""Times the kernels on made-up layers of a 1B model's shape, which together are larger than the caches."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from headrace.backends.cpu import _native
from headrace.backends.cpu.backend import CpuBackend
from headrace.core import resources
from headrace.core.batch import Batch, Chunk, Readout, Sampling, count_blocks
from headrace.core.topology import Threads
from headrace.core.weight import Quantized, StoredFormat
from headrace.models.samples import DENSE
from headrace.tools.doctor.made_up import made_up_backend
from headrace.tools.peaks import Peaks

_SHAPE = DENSE | {
    "vocab_size": 1024,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_LAYER_WEIGHTS = 61e6
# With the bytes of a weight. The first is also timed by thread count.
_FORMATS: dict[str, tuple[StoredFormat, float]] = {
    "4-bit": (Quantized("int4"), 18 / 32),
    "8-bit": (Quantized("int8"), 34 / 32),
    "float16": ("float16", 2),
}
_PREFILL_ROWS = 128
_CONTEXT = 512  # tokens before the rows that attention is timed on
_MIN_BYTES, _BYTES_OF_A_THREAD, _MAX_BYTES = 256e6, 16e6, 1e9
_MAX_REPEATS, _REPEAT_SECONDS = 12, 0.5  # the quickest run counts, as other work only ever slows one

Profile = dict[str, _native.Work]


@dataclass(frozen=True)
class KernelSpeed:
    kernel: str
    rows: int
    bytes_per_second: float
    products_per_second: float
    share_of_limit: float


@dataclass(frozen=True)
class ThreadSpeed:
    """Of whole steps at 4 bits."""

    num_threads: int
    prefill_products_per_second: float
    decode_bytes_per_second: float


@dataclass
class Speeds:
    peaks: Peaks
    kernels: list[KernelSpeed]
    by_threads: list[ThreadSpeed]
    is_complete: bool = False  # false if the time ran out


def measure(isa: str, threads: Threads, deadline: float) -> Speeds:
    """Nothing is begun after `deadline`, which is by time.monotonic()."""
    speeds = Speeds(Peaks.of(_load(Quantized("int4"), isa, threads.prefill, 1)), [], [])
    for row in _measure_rows(isa, speeds.peaks, threads):
        if isinstance(row, KernelSpeed):
            speeds.kernels.append(row)
        else:
            speeds.by_threads.append(row)
        if time.monotonic() > deadline:
            break
    else:
        speeds.is_complete = True
    speeds.by_threads.sort(key=lambda one: one.num_threads)
    return speeds


def thread_counts(threads: Threads) -> list[int]:
    """The two that are chosen and the powers of two below them, the largest first."""
    powers = (1 << exponent for exponent in range(threads.prefill.bit_length()))
    return sorted({threads.prefill, threads.decode, *powers}, reverse=True)


def _measure_rows(isa: str, peaks: Peaks, threads: Threads) -> Iterator[KernelSpeed | ThreadSpeed]:
    for index, (name, (format, weight_bytes)) in enumerate(_FORMATS.items()):
        backend = _load(format, isa, threads.prefill, _count_layers(weight_bytes, threads.prefill, peaks))
        backend.set_threads(threads)
        for num_rows in (1, 4, 16, _PREFILL_ROWS):
            profile = _quickest(backend, num_rows)
            yield _kernel_speed(f"{name} products", num_rows, [profile["MLP in"], profile["MLP out"]], peaks)
        if not index:
            attention = _quickest(backend, _PREFILL_ROWS, start=_CONTEXT)["attention"]
            yield _kernel_speed("attention", _PREFILL_ROWS, [attention], peaks)
            yield from (_thread_speed(backend, count) for count in thread_counts(threads))
        del backend  # so that only one model is in memory at a time


def _count_layers(weight_bytes: float, num_threads: int, peaks: Peaks) -> int:
    """Enough to overflow the caches, unless multiplying is so slow that a step would take many seconds."""
    num_bytes = min(max(_MIN_BYTES, _BYTES_OF_A_THREAD * num_threads), _MAX_BYTES, resources.available_memory() / 4)
    in_a_second = max(peaks.products_per_second.values()) / _PREFILL_ROWS
    return max(1, round(min(num_bytes / weight_bytes, in_a_second) / _LAYER_WEIGHTS))


def _load(format: StoredFormat, isa: str, num_threads: int, num_layers: int) -> CpuBackend:
    config = _SHAPE | {"num_hidden_layers": num_layers}
    num_blocks = count_blocks(_CONTEXT + _PREFILL_ROWS)
    return made_up_backend(
        config, format, isa=isa, num_threads=num_threads, max_rows=_PREFILL_ROWS, num_blocks=num_blocks
    )


def _quickest(backend: CpuBackend, num_rows: int, *, start: int = 0) -> Profile:
    chunk = Chunk(list(range(num_rows)), start, [list(range(count_blocks(start + num_rows)))])
    # Every row is read out, so that every product has them all.
    batch = Batch([chunk], [Readout(row, None, sampling=Sampling()) for row in range(num_rows)])
    profiles: list[Profile] = []
    end = time.monotonic() + _REPEAT_SECONDS
    while not profiles or (len(profiles) < _MAX_REPEATS and time.monotonic() < end):
        backend.take_profile(enabled=True)
        backend.step(batch)
        profiles.append(backend.take_profile(enabled=False))
    return min(profiles, key=lambda profile: sum(work.seconds for work in profile.values()))


def _rates(works: Iterable[_native.Work]) -> tuple[float, float]:
    """Bytes and multiply-adds in a second."""
    seconds, num_bytes, products = map(
        sum, zip(*((one.seconds, one.bytes, sum(one.products)) for one in works), strict=True)
    )
    return num_bytes / seconds, products / seconds


def _kernel_speed(kernel: str, num_rows: int, works: list[_native.Work], peaks: Peaks) -> KernelSpeed:
    share = sum(map(peaks.least_seconds, works)) / sum(work.seconds for work in works)
    return KernelSpeed(kernel, num_rows, *_rates(works), share)


def _thread_speed(backend: CpuBackend, num_threads: int) -> ThreadSpeed:
    backend.set_threads(Threads(num_threads, num_threads))
    _, products = _rates(_quickest(backend, _PREFILL_ROWS).values())
    num_bytes, _ = _rates(_quickest(backend, 1).values())
    return ThreadSpeed(num_threads, products, num_bytes)
