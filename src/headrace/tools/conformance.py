"""Compares a back end with the reference on tiny random models. It needs no files, and nothing that Headrace lacks."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.choice import choose_backend
from headrace.backends.protocol import Backend, Capacity, read_outputs
from headrace.backends.reference.backend import ReferenceBackend
from headrace.backends.reference.sampler import read_logits
from headrace.core.adapters import Delta
from headrace.core.batch import BLOCK_TOKENS, NO_BLOCK, Batch, Chunk, Readout, Sample, Sampling
from headrace.core.cache_groups import CacheGroup
from headrace.core.options import EngineOptions
from headrace.core.weight import Quantized, StoredFormat, Weight
from headrace.loading.precision import apply_precision
from headrace.models.registry import build_program, language_fields
from headrace.models.samples import DENSE, SAMPLES, SPARSE, THREE_AXES
from headrace.program import ops
from headrace.program.passes import take_rows_early
from headrace.program.program import Program
from headrace.weights.dummy import DummyWeights
from headrace.weights.records import to_records

# Of a row's logits, the root mean square error over their spread. Near ties between experts may fall either way in 16
# bits, so there it is the median row's.
EXACT_TOLERANCE, NARROW_TOLERANCE = 1e-3, 0.06

_VOCAB, _MAX_ROWS, _SEQUENCE_BLOCKS = 203, 48, 6
_SIZES = {
    "vocab_size": _VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}


@dataclass(frozen=True)
class Case:
    config: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    stored: Quantized | None = None  # the format of the layers' matrices
    adapts: bool = False
    injects: bool = False  # embeddings and positions
    is_rough: bool = False  # as a rounding may fall either way


CASES = {
    **{name: Case(config) for name, config in SAMPLES.items()},
    "images": Case(THREE_AXES, injects=True),
    "int4": Case(SPARSE, {"quantization": "int4"}),
    "int8": Case(DENSE, {"quantization": "int8"}),
    "zero points": Case(SPARSE, stored=Quantized("int4", offsets="zero_points")),
    "6 bits": Case(DENSE, stored=Quantized("int6", "float32", 16)),
    "float8": Case(DENSE, stored=Quantized("float8", "float32", 96)),
    "float16 cache": Case(DENSE, {"kv_cache_dtype": "float16"}, is_rough=True),
    "int8 cache": Case(DENSE, {"kv_cache_dtype": "int8"}, is_rough=True),
    "fp8 cache": Case(DENSE, {"kv_cache_dtype": "fp8"}, is_rough=True),
    "adapters": Case(SPARSE, adapts=True),
}


class RandomWeights(DummyWeights):
    """Large enough for every tensor to matter."""

    def __init__(self, program: Program, stored: Quantized | None) -> None:
        super().__init__("float32")
        matrices = (one for one in program.weights if one.is_matrix and not one.decides and one.axes[0].name != "vocab")
        self._stored: dict[str, Quantized] = {weight.name: stored for weight in matrices if stored}

    def stored_format(self, name: str) -> StoredFormat:
        return self._stored.get(name, "float32")

    def read_rows(self, weight: Weight, first: int, count: int) -> NDArray[Any]:
        rng, shape = np.random.default_rng(zlib.crc32(weight.name.encode())), weight.stored_shape
        if not (format := self._stored.get(weight.name)):
            values = rng.standard_normal(shape, np.float32) * (0.3 if len(shape) == 1 else shape[-1] ** -0.5)
            return (values + (len(shape) == 1 and weight.name.endswith("weight")))[first : first + count]
        num_rows, is_float = int(np.prod(shape[:-1])), format.values == "float8"
        levels = rng.integers(0, 64 if is_float else 2 * format.middle, (num_rows, shape[-1]), np.uint8)
        levels |= 128 * is_float * rng.integers(0, 2, levels.shape, np.uint8)
        spans = num_rows, -(-shape[-1] // format.span)
        scales = rng.uniform(1, 2, spans) * shape[-1] ** -0.5 / (1 if is_float else format.middle)
        zeros = rng.integers(format.middle - 2, format.middle + 2, spans, np.uint8)
        return to_records(format, levels, scales, zeros).reshape(*shape[:-1], -1)[first : first + count]


def check(case: Case, options: EngineOptions) -> tuple[float, float]:
    """The back end's error, and the most that it may be."""
    options = replace(options, **case.options)
    program = build_program(language_fields(_SIZES | dict(case.config), "a conformance case"))[0]
    source, factory = RandomWeights(program, case.stored), choose_backend(options)
    program = take_rows_early(apply_precision(program, source, options))
    unrounded = tuple(
        replace(op, rounds_input=False) if isinstance(op, ops.Linear | ops.Experts) else op for op in program.ops
    )
    max_rows = min(_MAX_ROWS, factory.limits(0).max_rows or _MAX_ROWS)
    capacity = Capacity(
        max_rows=max_rows,
        num_blocks=dict.fromkeys(program.block_groups, 3 * _SEQUENCE_BLOCKS),
        max_context=16 * _SEQUENCE_BLOCKS,
        num_threads=1,
        num_states=4,
        num_adapters=2 * case.adapts,
    )
    backends: list[Backend] = [
        factory(program, source, capacity, lambda _: None),
        ReferenceBackend(replace(program, ops=unrounded), source, capacity, lambda _: None),
    ]
    for slot in range(capacity.num_adapters):
        for backend in backends:
            backend.set_adapter(slot, _random_adapter(program, rank=3 + 5 * slot))
    errors = []
    for chunks in _steps(case, max_rows, program):
        ours, theirs = (
            read_outputs(one, chunks, range(sum(len(chunk.token_ids) for chunk in chunks))) for one in backends
        )
        errors += list(np.sqrt(np.square(ours - theirs).mean(1)) / theirs.std(1))
    if not (np.isfinite(errors).all() and _samples_alike(backends[0], len(program.block_groups))):
        return np.inf, 0.0
    if options.dtype == "float32" and not case.is_rough:
        return float(max(errors)), EXACT_TOLERANCE
    return float(np.median(errors)), NARROW_TOLERANCE


def _steps(case: Case, max_rows: int, program: Program) -> Iterator[list[Chunk]]:
    """Prompts in pieces beside streams, drafts that prove wrong, decoding alone, and a slot that is used again."""
    rng, starts = np.random.default_rng(0), [0, 0, 0]
    for step, lengths in enumerate([(35, 1, 7), (1, 33, 4), (1, 1, 1), (30, 1, 0), (1, 0, 1), (0, 5, 0)]):
        chunks: list[Chunk] = []
        for index, length in enumerate(lengths):
            if not (length := min(length, max_rows - sum(len(chunk.token_ids) for chunk in chunks))):
                continue
            start = starts[index] * program.is_causal * (step < 5)
            tables = [_block_table(group, index, start) for group in program.block_groups]
            chunk = Chunk(rng.integers(0, _VOCAB, length).tolist(), start, tables, 40, state_slot=index)
            chunk.num_drafts, chunk.adapter_slot = 2 * (step == 1 and length == 4), index - 1 if case.adapts else -1
            if case.injects and index != 1:
                chunk.embeddings = rng.standard_normal((length // 2, _SIZES["hidden_size"]), np.float32).tobytes()
                chunk.coordinates = rng.integers(0, 200, 3 * length).tolist()
            starts[index] = start + length - chunk.num_drafts
            chunks.append(chunk)
        yield chunks


def _block_table(group: CacheGroup, sequence: int, start: int) -> list[int]:
    """The three sequences' blocks alternate. Those behind a window are holes."""
    blocks = list(range(3 * _SEQUENCE_BLOCKS - 1 - sequence, -1, -3))
    num_holes = max(0, start + 1 - group.window) // BLOCK_TOKENS if group.window else 0
    return [NO_BLOCK] * num_holes + blocks[num_holes:]


def _random_adapter(program: Program, rank: int) -> dict[str, Delta]:
    rng, deltas = np.random.default_rng(rank), {}
    for op in program.ops:
        for module, weight in op.modules.items():
            *experts, outputs, inputs = weight.stored_shape
            shapes = (
                [(outputs, rank), (inputs, rank)]
                if isinstance(op, ops.Embed)
                else [(*experts, rank, inputs), (*experts, outputs, rank)]
            )
            deltas[module] = Delta(
                *(rng.standard_normal(shape, np.float32) * 0.6 * shape[-1] ** -0.5 for shape in shapes)
            )
    return deltas


def _samples_alike(backend: Backend, num_tables: int) -> bool:
    """Against the reference's sampler on the back end's own logits."""
    settings = [Sampling(), Sampling(0.8, 20, 0.9, 0.01, 1.3, 0.5, 0.5, ((3, 2.0),), seed=7), Sampling(1.0, seed=8)]
    readouts = [Readout(0, 2, 0, one, 1, [5, 9, 9], 1, [7], b"\xf7" * _VOCAB) for one in settings]
    chunks = [Chunk([1], 0, [[0]] * num_tables)]
    (logits,) = read_outputs(backend, chunks, [0])
    samples = cast("list[Sample]", backend.step(Batch(chunks, readouts)))
    pairs = zip(samples, (read_logits(logits, one) for one in readouts), strict=True)
    return all(ours.token_id == theirs.token_id and abs(ours.logprob - theirs.logprob) < 0.05 for ours, theirs in pairs)
