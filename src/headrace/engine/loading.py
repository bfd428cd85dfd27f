"""From a model's files to an engine that fits this machine."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from headrace.backends.protocol import Backend, Capacity
from headrace.core import resources
from headrace.core.batch import BLOCK_TOKENS
from headrace.core.errors import ModelError, OptionError
from headrace.core.log import logger
from headrace.core.options import MAX_TOKENS, EngineOptions
from headrace.core.progress import progress_bar
from headrace.core.resources import format_bytes
from headrace.core.weight import FloatFormat, Weight, WeightSource
from headrace.engine.balancing import balance
from headrace.engine.binding import bind, bind_ties
from headrace.engine.draft_model import DraftModel
from headrace.engine.engine import Engine
from headrace.engine.model import Model
from headrace.engine.precision import apply_precision
from headrace.engine.speculation import draft_cost, new_speculator, open_draft_model
from headrace.program.passes import take_rows_early
from headrace.program.program import Program
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.speculation import Drafter
from headrace.scheduler.state_pool import MAX_SNAPSHOTS
from headrace.weights.cache import WeightCache, default_folder
from headrace.weights.dummy import DummyWeights

_NUMERICS_REVISION = 2  # raise it with any change to a kernel's, a quantiser's or the sampler's results
_DRAFT_STATES = 8  # of a recurrent draft model: more sequences than that make a step compute-bound
_WORKING_BYTES = 128 << 20  # a step's activations and logits, and a piece of a weight while it loads


def load_engine(model: Model, *, show_progress: bool = True, meanwhile: Callable[[], object] | None = None) -> Engine:
    """`meanwhile` is called once, when the back end has begun to read the weights on its own threads."""
    options = model.options
    backend_class = _backend_class(options.backend)
    draft = open_draft_model(model, speculation) if (speculation := options.speculation) else None
    program, source = prepare(model, show_progress=show_progress)
    drafting = prepare(draft, show_progress=show_progress) if draft else None
    weight_bytes = sum(map(backend_class.weight_bytes, program.weights))
    draft_bytes = sum(map(backend_class.weight_bytes, drafting[0].weights)) if drafting else 0
    num_blocks, num_states = _size_caches(model, program, weight_bytes + draft_bytes, drafting[0] if drafting else None)
    budget = min(options.max_num_batched_tokens, num_blocks * BLOCK_TOKENS)
    capacity = Capacity(
        max_rows=budget if program.is_causal else max(budget, min(model.max_model_len, num_blocks * BLOCK_TOKENS)),
        num_states=num_states,
        num_blocks=num_blocks,
        num_threads=_num_threads(options),
        may_screen_head=options.enable_head_screening and _has_room_for_screen(model, weight_bytes + draft_bytes),
        weight_cache=_weight_cache(options),
    )
    drafter: Drafter | None = None
    chores = [meanwhile] if meanwhile else []
    try:
        with progress_bar("Loading", weight_bytes + draft_bytes, enabled=show_progress, delay=0.5) as advance:

            def on_loaded(weight: Weight) -> None:
                while chores:
                    chores.pop()()
                advance(backend_class.weight_bytes(weight))

            backend = backend_class(program, source, capacity, on_loaded)
            if speculation and draft and drafting:
                own = replace(capacity, num_states=_DRAFT_STATES if drafting[0].state_bytes else 0, beside=backend)
                cost = draft_cost(drafting[0], program, capacity.num_threads)
                drafter = DraftModel(
                    draft,
                    backend_class(*drafting, own, on_loaded),
                    own,
                    speculation.num_speculative_tokens,
                    cost,
                    model.shape.vocab.size,
                )
    except MemoryError:
        raise ModelError(
            f"The system refused the memory for {options.model}. "
            "Lower kv_cache_tokens or max_num_batched_tokens, or use quantization='int4'."
        ) from None
    cache_tokens = num_blocks * BLOCK_TOKENS
    facts = {
        "backend": options.backend,
        "isa": backend.isa,
        "num_threads": capacity.num_threads,
        "num_ranks": 1,
        "fingerprint": _fingerprint(program, source, options.backend),
        "max_model_len": model.max_model_len,
        "vocab_size": model.shape.vocab.size,
        "weight_bytes": weight_bytes,
        "num_recurrent_states": num_states,
        "kv_cache_tokens": cache_tokens,
        "kv_cache_bytes_per_token": program.cache_bytes_per_token,
    }
    logger.info(
        "%s of weights, %d thread%s (%s), a KV cache of %d tokens (up to %s, committed as it is used).",
        format_bytes(weight_bytes),
        capacity.num_threads,
        "" if capacity.num_threads == 1 else "s",
        backend.isa,
        cache_tokens,
        format_bytes(cache_tokens * program.cache_bytes_per_token),
    )
    scheduler = Scheduler(
        num_blocks=num_blocks,
        max_model_len=model.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=budget,
        num_states=num_states,
        whole_prompts=not program.is_causal,
        prefix_caching=options.enable_prefix_caching,
        speculator=new_speculator(speculation, drafter, program, capacity.num_threads) if speculation else None,
    )
    return Engine(backend, scheduler, facts, pools=model.task.head != "generate")


def prepare(model: Model, *, show_progress: bool = False) -> tuple[Program, WeightSource]:
    """The program as a back end gets it, and the source of its weights."""
    source: WeightSource
    if model.options.load_format == "dummy":
        named = model.fields.get("dtype", model.fields.get("torch_dtype"))
        stored: FloatFormat = named if named in ("float32", "float16") else "bfloat16"
        source, program = DummyWeights(stored), bind_ties(model.program)
    else:
        source = model.open_checkpoint()
        program = bind(model.program, source)
    program = apply_precision(program, source, model.options)
    if model.options.quantization == "int4" and model.options.load_format != "dummy":
        options = model.options
        program, source = balance(
            program, source, _weight_cache(options), _num_threads(options), show_progress=show_progress
        )
    return take_rows_early(program), source


def _has_room_for_screen(model: Model, weight_bytes: int) -> bool:
    """It has under a byte for each weight of the head, and may take a quarter of what the weights leave."""
    return 4 * model.shape.vocab.size * model.shape.hidden.size < resources.available_memory() - weight_bytes


def _num_threads(options: EngineOptions) -> int:
    return options.num_threads or resources.usable_cores()


def _weight_cache(options: EngineOptions) -> WeightCache | None:
    folder = Path(os.path.expanduser(options.weight_cache_dir or default_folder()))
    return WeightCache(folder, int(options.weight_cache_gb * 1e9)) if options.weight_cache_gb else None


def _fingerprint(program: Program, source: WeightSource, backend: str) -> str:
    """Changes with whatever can change a logprob. Of each weight it reads only a sample."""
    digest = hashlib.blake2b(repr((_NUMERICS_REVISION, backend, program.ops)).encode(), digest_size=6)
    for weight in program.weights:
        digest.update(source.sample(weight))
    return digest.hexdigest()


def _backend_class(name: str) -> type[Backend]:
    if name == "reference":
        from headrace.backends.reference.backend import ReferenceBackend

        return ReferenceBackend
    from headrace.backends.cpu.backend import CpuBackend

    return CpuBackend


def _size_caches(model: Model, program: Program, weight_bytes: int, draft: Program | None) -> tuple[int, int]:
    """The counts of KV blocks and of recurrent states."""
    options, available = model.options, resources.available_memory()
    block_bytes = BLOCK_TOKENS * max(1, program.cache_bytes_per_token + (draft.cache_bytes_per_token if draft else 0))
    if not program.is_causal:  # any prompt that the cache takes is one step, with about four buffers of each width
        block_bytes += BLOCK_TOKENS * 4 * 4 * sum({op.out.width for op in program.ops})
    spare = available - weight_bytes - _WORKING_BYTES - (_DRAFT_STATES * draft.state_bytes if draft else 0)
    if spare < 2 * block_bytes + program.state_bytes:
        smaller = "" if options.quantization == "int4" else "quantization='int4', "
        raise ModelError(
            f"{options.model} needs {format_bytes(weight_bytes + _WORKING_BYTES)} of memory, but only "
            f"{format_bytes(available)} is available. Use {smaller}a smaller model or more memory."
        )
    # States get up to a quarter: one for each running sequence, and the rest for snapshots.
    num_states = program.state_bytes and max(
        1, min(options.max_num_seqs + MAX_SNAPSHOTS, spare // 4 // program.state_bytes)
    )
    spare -= num_states * program.state_bytes
    usable = min(MAX_TOKENS, options.max_num_seqs * math.ceil(model.max_model_len / BLOCK_TOKENS))
    if options.kv_cache_tokens is None:
        return min(usable, spare // 2 // block_bytes), num_states
    num_blocks = math.ceil(options.kv_cache_tokens / BLOCK_TOKENS)
    if num_blocks * block_bytes > spare:
        raise OptionError(
            f"kv_cache_tokens={options.kv_cache_tokens} needs {format_bytes(num_blocks * block_bytes)}, but the "
            f"weights leave {format_bytes(spare)}. Lower it to at most {spare // block_bytes * BLOCK_TOKENS}."
        )
    return num_blocks, num_states
