"""The engine's options, declared once for `LLM(...)` and the command line."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar, cast

from headrace.core.batch import LOGPROBS_MODES
from headrace.core.checks import Checker, closest, show
from headrace.core.errors import OptionError
from headrace.core.ignored_options import (
    DEVICE_OPTIONS,
    IGNORED_OPTIONS,
    IGNORED_STRUCTURED_FIELDS,
    NEUTRAL_OPTIONS,
    note_ignored,
)
from headrace.core.media_options import (
    MAX_IMAGE_PIXELS,
    MAX_MEDIA_SECONDS,
    MAX_VIDEO_FRAMES,
    check_media_options,
    older_counts,
)
from headrace.core.pooler_config import PoolerConfig
from headrace.core.speculation import Speculation

T = TypeVar("T")

MAX_RANKS = 1024
MAX_TOKENS = 1 << 24  # positions up to here are exact in float32

# A checkpoint's method, by the names that its config and vLLM's `quantization` option use.
QUANTIZATION_METHODS = {
    **dict.fromkeys(("gptq", "gptq_marlin"), "gptq"),
    **dict.fromkeys(("awq", "awq_marlin"), "awq"),
    **dict.fromkeys(("fp8", "fbgemm_fp8", "modelopt", "modelopt_fp4"), "fp8"),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), "compressed-tensors"),
    **dict.fromkeys(("auto-round", "auto_round", "intel/auto-round", "inc"), "auto-round"),
    "mxfp4": "mxfp4",
    "gguf": "gguf",
}
_TEXT_OPTIONS = (
    "model",
    "tokenizer",
    "revision",
    "tokenizer_revision",
    "download_dir",
    "weight_cache_dir",
    "prefix_cache_dir",
    "chat_template",
    "ray_address",
)
JSON_OPTIONS = (
    "hf_overrides",
    "rope_scaling",
    "pooler_config",
    "override_generation_config",
    "speculative_config",
    "structured_outputs_config",
    "mm_processor_kwargs",
    "limit_mm_per_prompt",
)
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def option(default: T, description: str, *, opens: str = "", secret: bool = False) -> T:
    """A dataclass field that is also a command-line flag. `opens` titles a group in --help, up to the next."""
    return field(default=default, repr=not secret, metadata={"help": description, "opens": opens})


@dataclass(kw_only=True)
class EngineOptions:
    model: str
    tokenizer: str | None = option(
        None, "Hub name, folder or GGUF file of the tokenizer, if it is not the model's.", opens="Model"
    )
    revision: str | None = option(None, "Branch, tag or commit of a hub model.")
    tokenizer_revision: str | None = option(None, "The same for the tokenizer. Default: the model's, if it is its own.")
    hf_token: str | None = option(
        None, "The token for private hub models. Default: HF_TOKEN, or the saved login.", secret=True
    )
    download_dir: str | None = option(None, "Where hub files are cached, in place of the Hugging Face cache.")
    load_format: str = option("auto", "auto, safetensors, pt, or dummy for random weights from the config alone.")
    hf_overrides: str | None = option(None, "A JSON object of config fields to change.")
    rope_scaling: str | None = option(
        None, 'A JSON object such as {"rope_type": "yarn", "factor": 4}, for hf_overrides.'
    )
    runner: str = option("auto", "generate, or pooling to embed with a language model.")
    convert: str = option("auto", "embed, or classify to score with a language model's yes and no.")
    pooler_config: str | None = option(None, 'A JSON object that says how to pool: {"pooling_type": "MEAN"}.')
    chat_template: str | None = option(None, "A Jinja chat template, or a file of one, in place of the model's.")
    parse_special_tokens: bool = option(
        False, "Read special tokens in messages and tools as such, not as text. Their writers can then forge turns."
    )
    generation_config: str = option("auto", "auto takes sampling defaults from the model; none or vllm does not.")
    override_generation_config: str | None = option(None, 'A JSON object of sampling defaults: {"temperature": 0.6}.')
    structured_outputs_config: str | None = option(
        None, 'A JSON object. {"disable_any_whitespace": true} keeps structured JSON on one line.'
    )
    seed: int | None = option(None, "Makes the seeds of requests that bring none repeatable.")
    logprobs_mode: str = option(
        "raw_logprobs",
        "What logprobs hold: raw_logprobs, raw_logits, or after the sampling settings processed_logprobs or "
        "processed_logits.",
    )

    dtype: str = option(
        "auto",
        "auto keeps weights as stored; float16 or bfloat16 converts them; float32 makes activations and cache float32.",
        opens="Precision",
    )
    quantization: str | None = option(None, "int8 or int4: quantise the float weights while loading.")
    kv_cache_dtype: str = option("auto", "auto, float16, float32, int8 or fp8.")

    max_model_len: int | None = option(
        None, "Most tokens in a prompt and its output. Default: the model's context.", opens="Capacity"
    )
    max_num_seqs: int = option(256, "Most sequences that run at once.")
    max_num_batched_tokens: int = option(512, "Most tokens in one step. Longer prompts are read in chunks.")
    max_step_seconds: float | None = option(
        None, "How long a step may keep other requests waiting. 0 is no bound. Default: 0.25 on the CPU back end."
    )
    scheduling_policy: str = option("fcfs", "fcfs, or priority to serve the requests of lowest `priority` first.")
    kv_cache_tokens: int | None = option(None, "Cache capacity. Default: half of the memory that the weights leave.")
    kv_cache_memory_bytes: int | None = option(None, "Each rank's cache in bytes, in place of kv_cache_tokens.")
    swap_space: float | None = option(
        None, "GiB of host memory, for each rank, that keeps preempted requests' caches. Default: 4 on a GPU, else 0."
    )
    skip_memory_check: bool = option(
        False, "Load even if the weights or the cache exceed the free memory. The system may swap, or end the process."
    )
    enable_sleep_mode: bool = option(False, "Turns on a server's /sleep and /wake_up. Python can always call sleep.")

    num_threads: int | None = option(
        None, "Threads of each rank. Default: its share of the usable cores.", opens="Speed"
    )
    enable_prefix_caching: bool = option(True, "Reuse the keys and values of prefixes that were seen before.")
    prefix_cache_dir: str | None = option(
        None, "A folder in which cached prefixes outlive eviction and restarts. It stores what prompts hold."
    )
    prefix_cache_dir_bytes: int = option(16 * 10**9, "Most bytes in that folder. The least recently used give way.")
    speculative_config: str | None = option(
        None,
        'A JSON object: {"method": "none"} for no drafts, "mtp" for a built-in head, or a draft "model" and '
        '"num_speculative_tokens". Default: on a CPU, n-grams and any such head, whenever they pay.',
    )
    enable_head_screening: bool = option(
        True, "Find greedy tokens through a 5-bit copy of the head. They do not change."
    )
    weight_cache_dir: str | None = option(None, "Where packed weights are kept. Default: ~/.cache/headrace.")
    weight_cache_gb: float = option(32.0, "Most gigabytes of packed weights to keep. 0 turns that cache off.")

    backend: str = option(
        "auto", "cpu, torch, a plug-in's name, or reference. auto is cpu unless a device is named.", opens="Device"
    )
    device: str = option("auto", "A torch device, such as cuda or cuda:1. Any but cpu implies the torch back end.")
    gpu_memory_utilization: float | None = option(None, "The share of a device's memory to use. Default: 0.9.")
    enforce_eager: bool = option(False, "Capture no CUDA graphs.")
    async_scheduling: bool = option(True, "On the torch back end, begin each step before the last one has ended.")

    language_model_only: bool = option(
        False, "Refuse images, video and audio, so that no tower is ever loaded.", opens="Media"
    )
    mmproj: str | None = option(None, "The file with a GGUF model's tower. Default: the one that lies beside it.")
    encoder_cache_gb: float = option(0.5, "Most gigabytes of encoded images and audio to keep for later requests.")
    mm_processor_kwargs: str | None = option(None, 'A JSON object that says how to resize: {"max_pixels": 1000000}.')
    limit_mm_per_prompt: str | None = option(
        None, 'Most media in one prompt, as JSON: {"image": 4}. Default: 999 each.'
    )
    allowed_media_domains: list[str] | None = option(None, "Hosts from which a server fetches media. Default: none.")
    allowed_local_media_path: str | None = option(None, "A folder from which a server reads media. Default: none.")
    max_image_pixels: int = option(MAX_IMAGE_PIXELS, "Most pixels of an image or a frame, before it is shrunk.")
    max_video_frames: int = option(MAX_VIDEO_FRAMES, "Most frames of a video that are given or decoded.")
    max_media_seconds: float = option(MAX_MEDIA_SECONDS, "Most seconds of a sound or a video.")
    max_media_bytes: int = option(200 << 20, "Most bytes of a download, or of a local file that a server reads.")

    enable_lora: bool = option(False, "Let requests choose a PEFT adapter: LoRA or prompt tuning.", opens="Adapters")
    max_loras: int = option(8, "Most LoRA adapters in memory, and so in one step. Requests for others wait.")
    max_lora_rank: int = option(16, "Adapters of a higher rank are refused.")
    lora_dtype: str = option("auto", "auto is bfloat16 beside 8-bit activations, and else as stored; or a float type.")

    tensor_parallel_size: int = option(
        1, "Ranks that share each layer: any number up to the query heads.", opens="Parallelism"
    )
    pipeline_parallel_size: int = option(1, "Stages that each have some of the layers.")
    pipeline_layer_partition: str | None = option(
        None, "Each stage's count of layers, such as 14,10. Default: balanced."
    )
    context_parallel_size: int = option(1, "Copies of the model that share a long prompt's tokens.")
    decode_context_parallel_size: int = option(
        1, "Tensor ranks that split a KV head's cache along the sequence, in place of each keeping a copy."
    )
    enable_expert_parallel: bool = option(False, "Deal whole experts to the tensor ranks.")
    data_parallel_size: int = option(
        1, "Replicas: whole engines that share the requests, and take over for each other."
    )
    data_parallel_backend: str = option("mp", "mp runs the replicas on this host, and ray on a Ray cluster.")
    distributed_executor_backend: str = option("mp", "mp runs the ranks on this host, and ray on a Ray cluster.")
    ray_address: str | None = option(
        None, "HOST:PORT of the cluster's head. Default: RAY_ADDRESS, or this host's cluster."
    )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "EngineOptions":
        """None stands for an option's default."""
        check_option_names(keywords)
        given = {name: value for name, value in keywords.items() if value is not None}
        for name, value in list(given.items()):
            if name in IGNORED_OPTIONS:
                note_ignored(name, IGNORED_OPTIONS[name])
            elif name in NEUTRAL_OPTIONS and value not in NEUTRAL_OPTIONS[name]:
                raise OptionError(f"{name}={show(value)} is not supported. Leave it out.")
            if name in IGNORED_OPTIONS or name in NEUTRAL_OPTIONS:
                del given[name]
        if keywords.get("task") not in (None, "auto"):
            given.setdefault("runner", "generate" if keywords["task"] == "generate" else "pooling")
        if given.get("max_model_len") in (-1, "auto"):
            del given["max_model_len"]
        options = cls(model=given.pop("model", ""), **given)
        for name, reason in DEVICE_OPTIONS.items():
            if given.get(name) and options.backend in ("cpu", "reference"):
                note_ignored(name, reason)
        if options.swap_space and not options.can_copy_cache:
            note_ignored("swap_space", "this back end's preempted requests are computed again")
        for name in json.loads(options.structured_outputs_config or "{}").keys() & IGNORED_STRUCTURED_FIELDS:
            note_ignored(f"structured_outputs_config.{name}", IGNORED_STRUCTURED_FIELDS[name])
        return options

    @property
    def compact_json(self) -> bool:
        config = json.loads(self.structured_outputs_config or "{}")
        for name in config.keys() - {"disable_any_whitespace", *IGNORED_STRUCTURED_FIELDS}:
            if config[name]:
                raise OptionError(f"{show(name)} in structured_outputs_config is not supported. Leave it out.")
        return Checker(OptionError).flag("disable_any_whitespace", config.get("disable_any_whitespace", False))

    @property
    def speculation(self) -> Speculation | None:
        """What the user has asked for, if anything."""
        config = json.loads(self.speculative_config or "{}")
        return Speculation.of(config) if config else None

    @property
    def pooler(self) -> PoolerConfig:
        return PoolerConfig.of(json.loads(self.pooler_config or "{}"))

    @property
    def can_copy_cache(self) -> bool:
        """A plug-in may keep its cache anywhere, so the engine cannot."""
        return self.backend in ("cpu", "torch", "triton")

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.context_parallel_size

    @property
    def total_num_seqs(self) -> int:
        """That all the replicas run at once."""
        return self.max_num_seqs * self.data_parallel_size

    @property
    def has_replicas_on_ray(self) -> bool:
        return self.data_parallel_size > 1 and "ray" in (self.data_parallel_backend, self.distributed_executor_backend)

    @property
    def stage_layers(self) -> tuple[int, ...]:
        return tuple(map(int, self.pipeline_layer_partition.split(","))) if self.pipeline_layer_partition else ()

    def __post_init__(self) -> None:
        check = Checker(OptionError)
        for name in _TEXT_OPTIONS:
            value = getattr(self, name)
            if isinstance(value, os.PathLike):
                setattr(self, name, os.fspath(value))
            elif (value is not None or name == "model") and not (
                isinstance(value, str) and value and "\0" not in value
            ):
                check.refuse(name, value, "a name or a path")
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = check.choice("dtype", _DTYPE_ALIASES.get(dtype, dtype), ("auto", "float32", "float16", "bfloat16"))
        if self.quantization is not None:
            check.choice("quantization", self.quantization, ("int8", "int4", *QUANTIZATION_METHODS))
        self.encoder_cache_gb = check.number("encoder_cache_gb", self.encoder_cache_gb, 0, 1e9)
        self.weight_cache_gb = check.number("weight_cache_gb", self.weight_cache_gb, 0, 1e9)
        if self.max_step_seconds is not None:
            self.max_step_seconds = check.number("max_step_seconds", self.max_step_seconds, 0, 1e6)
        check.choice("scheduling_policy", self.scheduling_policy, ("fcfs", "priority"))
        check.choice("load_format", self.load_format, ("auto", "safetensors", "pt", "gguf", "dummy"))
        check.choice("runner", self.runner, ("auto", "generate", "pooling"))
        check.choice("convert", self.convert, ("auto", "none", "embed", "classify"))
        self._check_token()
        self._check_objects()
        check_media_options(self)
        cache = "fp8" if self.kv_cache_dtype == "fp8_e4m3" else self.kv_cache_dtype
        self.kv_cache_dtype = check.choice("kv_cache_dtype", cache, ("auto", "float16", "float32", "int8", "fp8"))
        check.choice("generation_config", self.generation_config, ("auto", "none", "vllm"))
        check.choice("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        self._check_device(check)
        self._check_prefix_cache(check)
        check.flag("enable_head_screening", self.enable_head_screening)
        check.flag("skip_memory_check", self.skip_memory_check)
        check.flag("enable_sleep_mode", self.enable_sleep_mode)
        check.flag("parse_special_tokens", self.parse_special_tokens)
        check.flag("enable_lora", self.enable_lora)
        lora_dtype = str(self.lora_dtype).removeprefix("torch.")
        self.lora_dtype = check.choice("lora_dtype", lora_dtype, ("auto", "float32", "float16", "bfloat16"))
        bounds = {
            "max_loras": (1, 4096),
            "max_lora_rank": (1, 4096),
            "max_model_len": (1, MAX_TOKENS),
            "max_num_seqs": (1, 1 << 16),
            "max_num_batched_tokens": (1, 1 << 20),
            "kv_cache_tokens": (1, 1 << 28),
            "kv_cache_memory_bytes": (1, 1 << 50),
            "num_threads": (1, 1024),
            "seed": (-(1 << 63), (1 << 64) - 1),
        }
        for name, (low, high) in bounds.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check.integer(name, value, low, high))
        if self.kv_cache_tokens and self.kv_cache_memory_bytes:
            raise OptionError(
                f"kv_cache_tokens={self.kv_cache_tokens} and kv_cache_memory_bytes={self.kv_cache_memory_bytes} "
                "both size the cache. Leave one of them out."
            )
        self._check_layout(check)

    def _check_token(self) -> None:
        if cast(object, self.hf_token) is True:  # vLLM's way to ask for the saved login
            self.hf_token = None
        if self.hf_token is not None:
            if not (isinstance(self.hf_token, str) and re.fullmatch(r"\s*[!-~]+\s*", self.hf_token)):
                raise OptionError("hf_token must be one word of ASCII characters. Copy it again, or leave it out.")
            self.hf_token = self.hf_token.strip()

    def _check_objects(self) -> None:
        if isinstance(given := cast(object, self.pooler_config), PoolerConfig):
            self.pooler_config = json.dumps(asdict(given))
        self.limit_mm_per_prompt = older_counts(self.limit_mm_per_prompt)
        for name in JSON_OPTIONS:
            setattr(self, name, _object_as_json(name, getattr(self, name)))
        if self.rope_scaling is not None:  # from here on it is one of the overrides
            overrides = json.loads(self.hf_overrides or "{}")
            if "rope_scaling" in overrides:
                raise OptionError("rope_scaling is given both by itself and in hf_overrides. Keep one.")
            self.hf_overrides = json.dumps(overrides | {"rope_scaling": json.loads(self.rope_scaling)})
            self.rope_scaling = None
        if self.max_model_len is None:  # vLLM's examples give it here
            self.max_model_len = json.loads(self.hf_overrides or "{}").get("max_model_len")
        _ = self.speculation, self.pooler, self.compact_json  # which checks them

    def _check_device(self, check: Checker) -> None:
        self.device = str(self.device)  # which may be torch's object
        if check.text("backend", self.backend) == "auto":
            self.backend = "cpu" if self.device in ("auto", "cpu") else "torch"
        if self.backend in ("cpu", "reference") and self.device not in ("auto", "cpu"):
            check.refuse("backend", self.backend, f"'torch' or left out for the device {show(self.device)}")
        if (share := self.gpu_memory_utilization) is not None:
            self.gpu_memory_utilization = check.number("gpu_memory_utilization", share, 0, 1, above=True)
        for name in ("enforce_eager", "async_scheduling"):
            check.flag(name, getattr(self, name))

    def _check_prefix_cache(self, check: Checker) -> None:
        check.flag("enable_prefix_caching", self.enable_prefix_caching)
        self.prefix_cache_dir_bytes = check.integer("prefix_cache_dir_bytes", self.prefix_cache_dir_bytes, 1, 1 << 60)
        if self.prefix_cache_dir and not self.enable_prefix_caching:
            check.refuse("enable_prefix_caching", False, "True or left out when prefix_cache_dir is given")
        if self.prefix_cache_dir and not self.can_copy_cache:
            check.refuse("backend", self.backend, "'cpu' or 'torch' when prefix_cache_dir is given")
        if self.swap_space is not None:
            self.swap_space = check.number("swap_space", self.swap_space, 0, 1e9)

    def _check_layout(self, check: Checker) -> None:
        for kind in ("tensor", "pipeline", "context", "decode_context"):
            name = f"{kind}_parallel_size"
            setattr(self, name, check.integer(name, getattr(self, name), 1, MAX_RANKS))
        check.integer("the product of the parallel sizes", self.num_ranks, 1, MAX_RANKS)
        check.flag("enable_expert_parallel", self.enable_expert_parallel)
        launcher = "mp" if self.distributed_executor_backend == "uni" else self.distributed_executor_backend
        self.distributed_executor_backend = check.choice("distributed_executor_backend", launcher, ("mp", "ray"))
        self.data_parallel_size = check.integer("data_parallel_size", self.data_parallel_size, 1, MAX_RANKS)
        check.choice("data_parallel_backend", self.data_parallel_backend, ("mp", "ray"))
        if self.ray_address and "ray" not in (launcher, self.data_parallel_backend):
            check.refuse("distributed_executor_backend", launcher, "'ray' when ray_address is given")
        if self.backend == "reference" and self.num_ranks > 1:
            check.refuse("backend", self.backend, "'cpu' or 'torch' with parallel sizes above 1")
        if (given := cast(object, self.pipeline_layer_partition)) is not None:
            text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given).replace(" ", "")
            if not re.fullmatch(rf"([1-9][0-9]{{0,5}},){{{self.pipeline_parallel_size}}}", f"{text},"):
                expected = f"a count of layers for each of the {self.pipeline_parallel_size} stages, between commas"
                if re.fullmatch(r"([1-9][0-9]{0,5},)+", f"{text},"):
                    expected += f" (this one goes with pipeline_parallel_size={text.count(',') + 1})"
                check.refuse("pipeline_layer_partition", given, expected)
            self.pipeline_layer_partition = text


def check_option_names(names: Iterable[str]) -> None:
    known = [declared.name for declared in fields(EngineOptions)]
    for name in names:
        if name not in known and name not in IGNORED_OPTIONS and name not in NEUTRAL_OPTIONS:
            close = closest(name, known)
            remedy = f"Did you mean {close!r}?" if close else f"The options are {', '.join(known)}."
            raise OptionError(f"There is no option {name!r}. {remedy}")


def _object_as_json(name: str, given: object) -> str | None:
    """Python gives a dict, and the command line its text."""
    if given is None:
        return None
    try:
        if isinstance(values := json.loads(given) if isinstance(given, str) else given, dict):
            return json.dumps(values, default=os.fspath)
    except (TypeError, ValueError, RecursionError):
        pass
    Checker(OptionError).refuse(name, given, "a JSON object")
