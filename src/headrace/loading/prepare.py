"""From a model's files to the program that a back end gets, and the source of its weights."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import xxhash

from headrace.core import resources
from headrace.core.options import EngineOptions
from headrace.core.weight import FloatFormat, Format, Quantized, WeightSource
from headrace.loading.int4_rescale import Balanced, balance
from headrace.loading.match_tensors import bind, bind_ties
from headrace.loading.model import Model
from headrace.loading.precision import apply_precision
from headrace.program import ops
from headrace.program.passes import take_rows_early
from headrace.program.patterns import Junction
from headrace.program.program import Program
from headrace.weights.cache import WeightCache, default_folder
from headrace.weights.dummy import DummyWeights
from headrace.weights.floats import Floats

_NUMERICS_REVISION = 2  # raise it with any change to the results of a family, a kernel, a quantiser or the sampler
_PROVENANCE_FIELDS = ("_name_or_path", "transformers_version")  # of a config


def prepare(model: Model, *, show_progress: bool = False) -> tuple[Program, WeightSource]:
    options = model.options
    source: WeightSource
    if options.load_format == "dummy":
        source, program = DummyWeights(declared_dtype(model)), bind_ties(model.program)
    else:
        source = model.open_checkpoint()
        program = bind(model.program, source, model.family.other_tensor_names)
    program = apply_precision(program, source, options)
    if options.quantization == "int4" and options.load_format != "dummy":
        program, source = balance(
            program, source, weight_cache(options), own_threads(options), show_progress=show_progress
        )
    return take_rows_early(program), source


def source_opener(model: Model, source: WeightSource) -> Callable[[], WeightSource]:
    """Gives another process the `source` that `prepare` made, without its work. It can be pickled."""
    if isinstance(source, DummyWeights):
        return partial(DummyWeights, declared_dtype(model))
    name = os.path.expanduser(model.options.model)
    options = replace(model.options, model=os.path.abspath(name)) if os.path.exists(name) else model.options
    return partial(_open_source, options, source.scaling.factors if isinstance(source, Balanced) else {})


def _open_source(options: EngineOptions, factors: Mapping[Junction, Floats]) -> WeightSource:
    checkpoint = Model(options).open_checkpoint()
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


def weight_cache(options: EngineOptions) -> WeightCache | None:
    folder = Path(os.path.expanduser(options.weight_cache_dir or default_folder())).absolute()
    max_bytes = int(options.weight_cache_gb * 1e9)
    return WeightCache(folder, max_bytes, _NUMERICS_REVISION) if options.weight_cache_gb else None


def fingerprint(model: Model, program: Program, source: WeightSource, backend: str) -> str:
    """Changes with whatever can change a logprob. Of each weight it reads only a sample.

    Stored work is keyed by it, so it describes what the program was made from and not the ops, whose form may change.
    Leave a new entry out where it has its usual value, so that existing fingerprints stay as they are.
    """
    attentions = [op for op in program.ops if isinstance(op, ops.Attention)]
    samples = {weight.name: xxhash.xxh3_64_hexdigest(source.sample(weight)) for weight in program.weights}
    described = {
        "numerics": _NUMERICS_REVISION,
        "backend": backend,
        "config": {name: value for name, value in model.fields.values.items() if name not in _PROVENANCE_FIELDS},
        "head": [model.task.head, *map(model.token_id, model.task.label_tokens)],
        "float32_activations": model.options.dtype == "float32",
        "caches": [[cache.number, cache.scale] for op in attentions for cache in (op.keys, op.values)],
        "formats": sorted({(weight.name, _spelled(weight.format)) for weight in program.weights}),
        "samples": samples,
    }
    return hashlib.blake2b(json.dumps(described, sort_keys=True).encode(), digest_size=6).hexdigest()


def _spelled(format: Format) -> str:
    if isinstance(format, Quantized):
        return f"{format.values} {format.scales} {format.span} {format.offsets}"
    return format
