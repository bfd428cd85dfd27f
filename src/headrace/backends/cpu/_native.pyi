import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import Chunk, Readout

_Sample = tuple[int, float, int, list[tuple[int, float]]]

class Number(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8 = 3
    int8 = 4
    int6 = 5
    int5 = 6
    int4 = 7

class Offsets(enum.Enum):
    none = 0
    zero_points = 1
    minima = 2

class Rounding(enum.Enum):
    none = 0
    plain = 1
    rotated = 2

class Format:
    def __init__(self, values: Number, scales: Number, span: int, offsets: Offsets, rotated: bool, /) -> None: ...

class CacheFormat:
    def __init__(self, number: Number, scale: float, /) -> None: ...

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    sigmoid = 4

def set_grid(block_type: str, values: NDArray[np.uint8], /) -> None: ...
def block_format(block_type: str, /) -> Format: ...
def blocks_to_records(block_type: str, num_inputs: int, rows: NDArray[np.uint8], /) -> NDArray[np.uint8]: ...
def sample_edited(
    isa: str, logits: NDArray[np.float32], edited: NDArray[np.float32], readout: Readout, /
) -> _Sample: ...
def num_tasks_run() -> int: ...
def supported_isas() -> list[str]: ...
def digest_kernels(isa: str, thorough: bool) -> list[str]: ...

class Work:
    seconds: float
    bytes: float
    products: list[float]
    num_barriers: int

class Node:
    def __init__(self, cpus: Sequence[int], num_threads: int, /) -> None: ...

class Runtime:
    def __init__(self, isa: str, num_threads: int, num_decode_threads: int = 0, nodes: Sequence[Node] = ()) -> None: ...
    def set_threads(self, for_prefill: int, for_decode: int, /) -> None: ...
    def place(self, matrices: Sequence[Matrix], /) -> list[int]: ...
    def measure_peaks(self, memory_bytes: int, /) -> Work: ...

class Arena:
    def __init__(self, num_bytes: int, /) -> None: ...

class Matrix:
    def __init__(
        self, arena: Arena, format: Format, num_outputs: int, num_inputs: int, order: Sequence[int], /
    ) -> None: ...
    @staticmethod
    def packed_bytes(format: Format, num_outputs: int, num_inputs: int, /) -> int: ...
    @staticmethod
    def fill_from_files(runtime: Runtime, runs: Sequence[FileRun], /) -> bool: ...
    def fill_floats(self, runtime: Runtime, first_row: int, source: Number, rows: NDArray[np.uint8], /) -> bool: ...
    def fill_records(self, runtime: Runtime, first_row: int, rows: NDArray[np.uint8], /) -> bool: ...
    def fill_blocks(self, runtime: Runtime, first_row: int, block_type: str, rows: NDArray[np.uint8], /) -> bool: ...
    def bytes(self) -> NDArray[np.uint8]: ...

class FileRun:
    def __init__(
        self, matrix: Matrix, first_row: int, num_rows: int, block_type: str, path: bytes, offset: int, /
    ) -> None: ...

class Delta:
    def __init__(
        self, replacement: Matrix | None, bias: NDArray[np.float32] | None, down: Matrix | None, up: Matrix | None
    ) -> None: ...

class Deltas:
    def __init__(
        self, num_slots: int, num_experts: int, num_outputs: int, num_inputs: int, is_table: bool, /
    ) -> None: ...
    def set(self, runtime: Runtime, slot: int, delta: Delta | None) -> None: ...

class Projection:
    def __init__(
        self, matrix: Matrix, bias: NDArray[np.float32] | None, rounds_input: bool, deltas: Deltas | None
    ) -> None: ...

class Rotation:
    def __init__(
        self, frequencies: Sequence[float], axes: Sequence[int], magnitude: float, period: int, offset: int, cap: int, /
    ) -> None: ...

class Visibility:
    def __init__(self, causal: bool, window: int, chunk_length: int, /) -> None: ...

class Routing:
    def __init__(self, top_k: int, normalize: bool, /) -> None: ...

class Exchange: ...

class SharedExchange(Exchange):
    def __init__(self, size: int, index: int, file: int, /) -> None: ...

class CarriedExchange(Exchange):
    def __init__(self, size: int, index: int, carry: Callable[[list[NDArray[np.uint8]]], None], /) -> None: ...

class Plan:
    def __init__(self, max_rows: int, tensor: Exchange | None, context: Exchange | None) -> None: ...
    def buffer(self, width: int, rounding: Rounding, /) -> int: ...
    def begin_tail(self) -> None: ...
    def name(self, name: str, /) -> None: ...
    def finish(self, output: int | None) -> None: ...
    def embed(self, table: Matrix, deltas: Deltas | None, token_bounds: Sequence[int], out: int) -> None: ...
    def input(self, first_column: int, num_columns: int, out: int, /) -> None: ...
    def norm(
        self,
        x: int,
        weight: NDArray[np.float32],
        bias: NDArray[np.float32] | None,
        eps: float,
        centered: bool,
        out: int,
    ) -> None: ...
    def activate(self, x: int, kind: Activation, out: int, /) -> None: ...
    def add(self, a: int, b: int, out: int, /) -> None: ...
    def mul(self, a: int, b: int, out: int, /) -> None: ...
    def quantize(self, x: int, out: int, /) -> None: ...
    def take_rows(self, x: int, out: int, /) -> None: ...
    def angles(self, rotation: Rotation, out: int, /) -> None: ...
    def rope(self, x: int, angles: int, head_dim: int, out: int, /) -> None: ...
    def linear(
        self,
        x: int,
        main: Projection,
        activation: Activation | None,
        up: Projection | None,
        residual: int | None,
        out: int,
    ) -> None: ...
    def attention(
        self,
        queries: Sequence[int],
        k: int,
        v: int,
        head_dim: int,
        scale: float,
        visibility: Visibility,
        key_format: CacheFormat,
        value_format: CacheFormat,
        table: int,
        out: int,
        /,
    ) -> None: ...
    def length_scale(self, x: int, trained_length: int, dual_chunk: bool, out: int, /) -> None: ...
    def experts(
        self,
        x: int,
        logits: int,
        routing: Routing,
        gate: Projection,
        up: Projection,
        down: Projection,
        activation: Activation,
        inner_width: int,
        inner_bounds: Sequence[int],
        expert_bounds: Sequence[int],
        out: int,
        /,
    ) -> None: ...
    def gather_columns(self, x: int | None, bounds: Sequence[int], out: int) -> None: ...
    def gather_rows(self, x: int, out: int, /) -> None: ...
    def hand_over(self, exchange: Exchange, values: int, /) -> None: ...
    def convolve(self, x: int, weights: Sequence[float], out: int, /) -> None: ...
    def gated_delta(
        self,
        q: int,
        k: int,
        v: int,
        decay_gates: int,
        write_gates: int,
        key_dim: int,
        log_rates: Sequence[float],
        gate_biases: Sequence[float],
        out: int,
        /,
    ) -> None: ...

class Executor:
    def __init__(
        self, runtime: Runtime, plan: Plan, num_blocks: Sequence[int], num_states: int, may_screen: bool, /
    ) -> None: ...
    def take_profile(self, enabled: bool, /) -> dict[str, Work]: ...
    def copy_block(self, table: int, source: int, target: int, /) -> None: ...
    def discard_block(self, table: int, block: int, /) -> None: ...
    def cache_planes(self, table: int | None) -> list[NDArray[np.uint32]]: ...
    def forward(self, chunks: list[Chunk], /) -> tuple[int, int]: ...
    def read_out(self, readouts: list[Readout], /) -> tuple[list[_Sample | None], NDArray[np.float32]]: ...
