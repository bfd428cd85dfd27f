"""From a model's files to the program that a back end gets, and the source of its weights."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from headrace.core import resources
from headrace.core.options import EngineOptions
from headrace.core.weight import FloatFormat, Format, Quantized, Weight, WeightSource
from headrace.loading.int4_rescale import Balanced, balance
from headrace.loading.match_tensors import bind, bind_ties
from headrace.loading.model import Model, with_zeros
from headrace.loading.ngram_tables import bind_ngram_tables
from headrace.loading.precision import apply_precision
from headrace.program import ops
from headrace.program.passes import take_rows_early
from headrace.program.patterns import Junction
from headrace.program.program import Program
from headrace.weights.cache import WeightCache
from headrace.weights.dummy import DummyWeights
from headrace.weights.floats import Floats
from headrace.weights.identity import Digests, digest_of_fields

if TYPE_CHECKING:
    from headrace.weights.snapshot import Snapshot

_NUMERICS_REVISION = 2  # raise it with any change to the results of a family, a kernel, a quantiser or the sampler
_PROVENANCE_FIELDS = ("_name_or_path", "transformers_version")  # of a config


def prepare(model: Model, *, show_progress: bool = False) -> tuple[Program, WeightSource]:
    options = model.options
    source: WeightSource
    if options.load_format == "dummy":
        source, program = DummyWeights(declared_dtype(model)), bind_ties(model.program)
    else:
        source = model.open_checkpoint()
        program = bind_ngram_tables(bind(model.program, source, model.family.other_tensor_names), source)
    program = apply_precision(program, source, options)
    if options.quantization == "int4" and options.load_format != "dummy":
        program, source = balance(
            program, source, weight_cache(model), own_threads(options), show_progress=show_progress
        )
    return take_rows_early(program), source


def source_opener(model: Model, source: WeightSource, copy: "Snapshot | None" = None) -> Callable[[], WeightSource]:
    """Gives another process the `source` that `prepare` made, without its work. It can be pickled.

    `copy` is the model's snapshot, as that process can read it.
    """
    if isinstance(source, DummyWeights):
        return partial(DummyWeights, declared_dtype(model))
    factors = source.scaling.factors if isinstance(source, Balanced) else {}
    if snapshot := copy or model.snapshot:
        return partial(_open_snapshot, snapshot, model.absent_weights, factors)
    name = os.path.expanduser(model.options.model)
    options = replace(model.options, model=os.path.abspath(name)) if os.path.exists(name) else model.options
    return partial(_open_source, options, model.digests, factors)


def _open_source(options: EngineOptions, digests: Digests, factors: Mapping[Junction, Floats]) -> WeightSource:
    checkpoint = Model(options, digests=digests).open_checkpoint()
    return Balanced(checkpoint, factors) if factors else checkpoint


def _open_snapshot(snapshot: "Snapshot", absent: list[Weight], factors: Mapping[Junction, Floats]) -> WeightSource:
    checkpoint = with_zeros(snapshot.open(), absent)
    return Balanced(checkpoint, factors) if factors else checkpoint


def declared_dtype(model: Model) -> FloatFormat:
    named = model.fields.get("dtype", model.fields.get("torch_dtype"))
    stored: FloatFormat = named if named in ("float32", "float16") else "bfloat16"
    return stored


def own_threads(options: EngineOptions) -> int:
    """For work in this process, while any ranks on its host are idle."""
    if options.num_threads is None:
        return resources.usable_cores()
    return max(options.num_threads, min(options.num_threads * options.num_ranks, resources.usable_cores()))


def weight_cache(model: Model) -> WeightCache | None:
    """Weights that are not on disk already are not put there."""
    is_on_disk = model.snapshot.description.files_identity if model.snapshot else model.has_weight_files
    return WeightCache.of(model.options, _NUMERICS_REVISION) if is_on_disk else None


def fingerprint(model: Model, program: Program, source: WeightSource, backend: str) -> str:
    """The loaded model's identity. It changes with whatever can change a token id, a logprob or where an output ends.

    Stored work is keyed by it, so it describes what the program was made from and not the ops, whose form may change.
    Leave a new entry out where it has its usual value, so that existing fingerprints stay as they are.
    """
    return digest_of_fields(computation_fields(model, program, source, backend) | model.text_fields)[:12]


def computation_fields(model: Model, program: Program, source: WeightSource, backend: str) -> dict[str, object]:
    """All that decides the numbers which the model computes from given token ids."""
    attentions = [op for op in program.ops if isinstance(op, ops.Attention)]
    return {
        "numerics": _NUMERICS_REVISION,
        "backend": backend,
        "config": {name: value for name, value in model.fields.values.items() if name not in _PROVENANCE_FIELDS},
        "head": [model.task.head, *map(model.token_id, model.task.label_tokens)],
        "float32_activations": model.options.dtype == "float32",
        "caches": [[cache.number, cache.scale] for op in attentions for cache in (op.keys, op.values)],
        "formats": sorted({(weight.name, _spelled(weight.format)) for weight in program.weights}),
        "weights": source.identity,
    }


def _spelled(format: Format) -> str:
    if isinstance(format, Quantized):
        return f"{format.values} {format.scales} {format.span} {format.offsets}"
    return format
