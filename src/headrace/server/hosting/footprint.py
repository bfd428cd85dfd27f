"""What a model will take, from its config and its files' headers, and the cache that it gets beside others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.backends.cpu.backend import CpuBackend
from headrace.core.batch import BLOCK_TOKENS, count_blocks
from headrace.core.errors import HeadraceError, ModelError
from headrace.core.options import EngineOptions
from headrace.core.resources import format_bytes
from headrace.core.weight import WeightSource
from headrace.engine.drafting import open_draft_model
from headrace.loading.adapter_chat import chat_version
from headrace.loading.match_tensors import bind, bind_ties
from headrace.loading.model import Model
from headrace.loading.precision import apply_precision
from headrace.loading.prepare import declared_dtype
from headrace.loading.readers import GgufFiles
from headrace.loading.towers import ModelTower
from headrace.program.program import Program
from headrace.server.hosting.capabilities import media_capabilities, text_capabilities
from headrace.server.hosting.room import MEMORY, MODELS, Claim, equal_shares
from headrace.server.hosting.specs import ModelSpec
from headrace.weights.adapters.folder import AdapterFiles, open_folder
from headrace.weights.dummy import DummyWeights

_WORKING_BYTES = 128 << 20  # as the engine allows each rank for a step
_PROCESS_BYTES, _TORCH_BYTES = 64 << 20, 1 << 30
_TOKENIZER_BYTES_PER_TOKEN = 600
_SCREEN_BYTES_PER_WEIGHT = 0.7  # of the head's 5-bit copy
_WANTED_TOKENS, _LEAST_TOKENS = 32768, 4096
_WANTED_STATES = 64  # the engine gives recurrent states a quarter of the cache, so this many make room for 16
_DEVICE_SHARE = 0.9
_OPTIONAL = ("max_model_len", "speculative_config", "pooler_config")


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The sizes are those of one replica."""

    options: EngineOptions
    capabilities: tuple[str, ...]
    max_model_len: int
    is_causal: bool
    weight_bytes: int  # with a draft model's
    other_bytes: int  # the tokenizer, the head's screening copy, and a tower with its cache
    token_bytes: int
    state_bytes: int

    def fitted(self, name: str, budget: int, others: "Sequence[Footprint] | None") -> tuple[EngineOptions, Claim]:
        """The options to load it with, and what it may then take, where all the models have `budget` bytes.

        Its cache does not depend on which of the `others` are loaded, so a prompt that fits once fits always.
        """
        options, count = self.options, self.options.data_parallel_size
        if not self._is_in_memory:
            claim = {MODELS: 1.0, MEMORY: min(budget, self._total_bytes(0))}
            if not is_on_ray(options):  # whose ranks may be anywhere
                device = "cuda:0" if options.device in ("auto", "cuda") else options.device
                claim[device] = options.gpu_memory_utilization or _DEVICE_SHARE
            return options, claim
        leeway = budget // count - self._needed_bytes
        least = max(2 * BLOCK_TOKENS * self.token_bytes + self.state_bytes, self._given_cache)
        if least > leeway and not options.skip_memory_check:
            raise ModelError(
                f"{name} needs {format_bytes((self._needed_bytes + least) * count)} of memory, but all the models "
                f"together may have only {format_bytes(budget)}. Use a smaller model or cache, or "
                "--quantization int4, or give the server more memory (see --max-memory-bytes).",
                code="model_too_large",
            )
        if cache_bytes := self._given_cache:
            cache_bytes += self.state_bytes * options.max_num_seqs * bool(options.kv_cache_tokens)
        else:
            cache_bytes = max(least, self._default_cache(budget, leeway, others))
            if self.is_causal:
                options = replace(options, kv_cache_memory_bytes=cache_bytes // options.num_ranks)
            else:
                options = replace(options, kv_cache_tokens=cache_bytes // self.token_bytes)
        return options, {MODELS: 1, MEMORY: min(budget, self._total_bytes(cache_bytes))}

    def _default_cache(self, budget: int, leeway: int, others: "Sequence[Footprint] | None") -> int:
        """Models that all fit at once share half of what they leave. Otherwise each takes a third of its own rest."""
        count = self.options.data_parallel_size
        everyone = [self, *(others or ())]
        left = budget - sum(one._total_bytes(one._small_cache) for one in everyone)
        if others is not None and left >= 0:
            wishes = {
                index: (one._wanted_cache - one._small_cache) * one.options.data_parallel_size
                for index, one in enumerate(everyone)
            }
            return self._small_cache + equal_shares(left // 2, wishes)[0] // count
        spare = (budget - self._total_bytes(0)) // count
        return min(self._wanted_cache, max(spare // 3, min(self._small_cache, max(spare, leeway // 2))))

    @property
    def _is_in_memory(self) -> bool:
        return not is_on_device(self.options) and not is_on_ray(self.options)

    @property
    def _needed_bytes(self) -> int:
        """As the engine checks before it loads."""
        return self.weight_bytes + _WORKING_BYTES * self.options.num_ranks

    def _total_bytes(self, cache_bytes: int) -> int:
        """Of all its replicas, on this host."""
        options = self.options
        process_bytes = _PROCESS_BYTES if options.backend in ("cpu", "reference") else _TORCH_BYTES
        overhead = process_bytes * (options.num_ranks + (options.num_ranks > 1))
        own = self._needed_bytes + self.other_bytes + cache_bytes if self._is_in_memory else 0
        return (overhead + own) * options.data_parallel_size

    @property
    def _given_cache(self) -> int:
        options = self.options
        return (options.kv_cache_memory_bytes or 0) * options.num_ranks + (
            options.kv_cache_tokens or 0
        ) * self.token_bytes

    @property
    def _small_cache(self) -> int:
        """Enough for a short context, or for the one that an option asks for."""
        length = self.max_model_len if self.options.max_model_len else min(self.max_model_len, _LEAST_TOKENS)
        return self._given_cache or self._cache_for(length) + self.state_bytes

    @property
    def _wanted_cache(self) -> int:
        if self._given_cache or not self._is_in_memory:
            return self._small_cache
        length = max(self.max_model_len, _WANTED_TOKENS if self.is_causal else self.options.max_num_batched_tokens)
        return max(self._small_cache, self._cache_for(length), _WANTED_STATES * self.state_bytes)

    def _cache_for(self, num_tokens: int) -> int:
        token_bytes = self.token_bytes * 4 // 3 + 1 if self.state_bytes else self.token_bytes
        return count_blocks(num_tokens) * BLOCK_TOKENS * token_bytes


def is_on_ray(options: EngineOptions) -> bool:
    return options.has_replicas_on_ray or options.distributed_executor_backend == "ray"


def is_on_device(options: EngineOptions) -> bool:
    return options.backend not in ("cpu", "reference") and options.device != "cpu"


def measure(spec: ModelSpec) -> Footprint:
    """It reads no weights."""
    model = _open(spec)
    draft = open_draft_model(model)
    programs = [_stored_program(one) for one in (model, draft) if one]
    token_bytes = max(1, sum(program.cache_bytes_per_token for program in programs))
    if not model.program.is_causal:  # any prompt is one step, with about four buffers of each width
        token_bytes += 4 * 4 * sum({op.out.width for op in model.program.ops})
    vocab_size, of_media = model.shape.vocab.size, media_capabilities(model)
    screen_weights = vocab_size * model.shape.hidden.size if model.task.head == "generate" else 0
    other_bytes = _TOKENIZER_BYTES_PER_TOKEN * vocab_size + int(_SCREEN_BYTES_PER_WEIGHT * screen_weights)
    return Footprint(
        options=model.options,
        capabilities=text_capabilities(model.facts) + of_media,
        max_model_len=model.max_model_len,
        is_causal=model.program.is_causal,
        weight_bytes=sum(CpuBackend.weight_bytes(weight) for program in programs for weight in program.weights),
        other_bytes=other_bytes + (_tower_bytes(model) if of_media else 0),
        token_bytes=token_bytes,
        state_bytes=sum(program.state_bytes for program in programs),
    )


def download(spec: ModelSpec) -> None:
    """Whatever of the hub a load would read, since no request may start a download."""
    model = _open(spec)
    for one in filter(None, (model, open_draft_model(model))):
        one.origin.generation_config(one.tokenizer)
        _stored_program(one)
    media_capabilities(model)
    if isinstance(model.origin, GgufFiles) and model.family.draft_head:
        model.origin.mtp_contents()
    for _, path in spec.server.adapter_paths:
        AdapterFiles.of(folder := open_folder(path, spec.engine.download_dir, spec.engine.hf_token))
        chat_version(folder)


def _open(spec: ModelSpec) -> Model:
    """Without the shared options that are of no use to it."""
    given = {name: value for name in _OPTIONAL if name in spec.shared and (value := getattr(spec.engine, name))}
    model = Model(replace(spec.engine, **dict.fromkeys(given)))  # type: ignore[arg-type]
    generates = model.task.head == "generate"
    given.pop("pooler_config" if generates else "speculative_config", None)
    if given.get("max_model_len", 0) >= model.max_model_len:
        del given["max_model_len"]
    return Model(replace(model.options, **given)) if given else model


def _stored_program(model: Model) -> Program:
    source: WeightSource
    if model.options.load_format == "dummy":
        source, program = DummyWeights(declared_dtype(model)), bind_ties(model.program)
    else:
        source = model.open_checkpoint()
        program = bind(model.program, source, model.family.other_tensor_names)
    return apply_precision(program, source, model.options)


def _tower_bytes(model: Model) -> int:
    try:
        found = ModelTower(model)
        programs = found.programs().values()
    except HeadraceError:  # a request with media is told why
        return 0
    weights = sum(CpuBackend.weight_bytes(weight) for program in programs for weight in program.weights)
    caches = sum(program.cache_bytes_per_token for program in programs)
    widths = max(sum({op.out.width for op in program.ops}) for program in programs)
    return weights + found.tower.max_rows * (caches + 4 * widths) + int(model.options.encoder_cache_gb * 10**9)
