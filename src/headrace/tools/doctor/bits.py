"""Whether an instruction set gives the bits that this release was recorded to give."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.core.batch import Batch, Chunk, Readout, Sample, Sampling, count_blocks
from headrace.core.weight import Quantized, StoredFormat
from headrace.models.samples import DENSE, SAMPLES, SPARSE
from headrace.tools.doctor.made_up import made_up_backend

_VOCAB = 61
_SIZES = {
    "vocab_size": _VOCAB,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
# Of one sequence: more than a span of attention, and then each count of rows that has kernels of its own.
_STEP_ROWS = (131, 16, 7, 3, 2, 1)
_SAMPLING = Sampling(temperature=0.8, top_k=20, top_p=0.9, seed=1)


@dataclass(frozen=True)
class Case:
    digest: str  # which changes only with the numerics revision
    config: Mapping[str, Any]
    format: StoredFormat
    options: Mapping[str, Any] = field(default_factory=dict)


CASES = {
    "float32": Case("fafd3d63cc82", DENSE, "float32", {"dtype": "float32"}),
    "float16": Case("fa42bdd1587d", DENSE, "float16"),
    "bfloat16, recurrent": Case("7bea7a7ab127", SAMPLES["hybrid"], "bfloat16"),
    "float8": Case("0f2f7622f8b4", DENSE, Quantized("float8", "float32", 128), {"kv_cache_dtype": "fp8"}),
    "8 bits": Case("d5ee7517ceb2", DENSE, Quantized("int8"), {"kv_cache_dtype": "int8"}),
    "6 bits": Case("3ee3f9f22451", DENSE, Quantized("int6", "float32", 16)),
    "5 bits": Case("cfc0c0665355", DENSE, Quantized("int5")),
    "4 bits": Case("a45fcde531ce", DENSE, Quantized("int4")),
    "4 bits, zero points, experts": Case("3fddd8348b11", SPARSE, Quantized("int4", offsets="zero_points")),
    "int8 made on loading": Case("d7b947d920b7", DENSE, "bfloat16", {"quantization": "int8"}),
    "int4 made on loading": Case("ecd60db948ab", DENSE, "bfloat16", {"quantization": "int4"}),
}


def digest_of(case: Case, isa: str, num_threads: int) -> str:
    """Of each step's last logits, and of a token that is sampled from them with its logprobs."""
    blocks = list(range(count_blocks(sum(_STEP_ROWS))))
    sizes = {"max_rows": max(_STEP_ROWS), "num_blocks": len(blocks)}
    backend = made_up_backend(
        {**_SIZES, **case.config}, case.format, isa=isa, num_threads=num_threads, **sizes, **case.options
    )
    digest, start = hashlib.sha256(), 0
    for num_rows in _STEP_ROWS:
        tokens = [position * position % _VOCAB for position in range(start, start + num_rows)]
        last = num_rows - 1
        readouts = [Readout(last, None, returns_row=True), Readout(last, 3, sampling=_SAMPLING, position=start)]
        for result in backend.step(Batch([Chunk(tokens, start, [blocks])], readouts)):
            digest.update(repr(result[:4] if isinstance(result, Sample) else result.tolist()).encode())
        start += num_rows
    return digest.hexdigest()[:12]


def differing_cases(isa: str, num_threads: int) -> list[str]:
    return [name for name, case in CASES.items() if digest_of(case, isa, num_threads) != case.digest]
