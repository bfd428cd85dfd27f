"""All that is known of a model without reading its weights."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import ModelError, OptionError
from headrace.core.options import MAX_TOKENS, EngineOptions
from headrace.core.text_files import read_json_object
from headrace.engine.task import choose_task
from headrace.models.registry import build_program, language_fields
from headrace.text.tokenizer import Tokenizer
from headrace.text.tokenizer_files import load_tokenizer
from headrace.weights import pytorch, tensorrt
from headrace.weights.checkpoint import Checkpoint, read_files
from headrace.weights.files import ModelFiles

_ROPE_SECTIONS = {"rope_parameters", "rope_scaling"}
_ROPE_FIELDS = {
    **dict.fromkeys(("rope_theta", "rotary_emb_base"), "rope_theta"),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), "partial_rotary_factor"),
}
_WINDOW_FIELDS = {"use_sliding_window", "max_window_layers", "full_attention_interval"}


class Model:
    """A checkpoint's files, config and program. `module` is a transformers model that stands in for the files."""

    def __init__(self, options: EngineOptions, module: Any = None) -> None:
        self.options = options
        self._module = module
        self.files = ModelFiles(options.model, revision=options.revision, download_dir=options.download_dir)
        config = read_json_object(self.files.require("config.json"), ModelError)
        self._is_tensorrt = tensorrt.is_tensorrt(config)
        config = tensorrt.original_config(config) if self._is_tensorrt else config
        overrides = json.loads(options.hf_overrides or "{}")
        self.fields = language_fields(_override(config, overrides), f"config.json of {options.model}")
        self.task = choose_task(options, self.fields, self.files)
        self.program, trunk = build_program(
            self.fields, self.task.head, list(map(self.token_id, self.task.label_tokens))
        )
        self.shape, self.rotary = trunk.shape, trunk.rotary
        self.max_model_len = options.max_model_len or self.rotary.context_length
        if self.max_model_len > (MAX_TOKENS if self.rotary.extends else self.rotary.context_length):
            raise OptionError(
                f"max_model_len is {self.max_model_len}, but the context of {options.model} is "
                f"{self.rotary.context_length} tokens. Lower it, or add a rope scaling with hf_overrides."
            )

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        options = self.options
        files = ModelFiles(options.tokenizer, download_dir=options.download_dir) if options.tokenizer else self.files
        tokenizer = load_tokenizer(files.find)
        if tokenizer is None and options.tokenizer:
            files.refuse_missing("tokenizer.json")
        return tokenizer

    def token_id(self, token: str) -> int:
        token_id = None if self.tokenizer is None else self.tokenizer.convert_tokens_to_ids(token)
        if token_id is None or token_id >= self.fields.size("vocab_size", MAX_TOKENS):
            raise ModelError(
                f"{self.options.model} needs the token {show(token)}, which its tokenizer lacks. Name another."
            )
        return int(token_id)

    def open_checkpoint(self) -> Checkpoint:
        if quantization := self.fields.section("quantization_config") or self.fields.section("compression_config"):
            raise ModelError(
                f"{self.options.model} is quantised with {show(quantization.get('quant_method'))}, which Headrace "
                "cannot read. Load the original float checkpoint with quantization='int4' or 'int8'."
            )
        if self._module is not None:
            tensors = pytorch.from_state_dict(self._module.state_dict())
            self._module = None  # the caller may want its memory back
        elif self._is_tensorrt:
            sizes = {"vocab_size": self.shape.vocab.size, "hidden_size": self.shape.hidden.size}
            heads = {"num_attention_heads": self.shape.num_heads, "num_key_value_heads": self.shape.num_kv_heads}
            tensors = tensorrt.Ranks(self.files, {**self.fields.values, **sizes, **heads}).tensors()
        else:
            tensors = read_files(self.files, self.options.load_format)
        return Checkpoint(self.options.model, tensors, self.shape.hidden.size)


def _override(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override wins over both spellings of its field, and reaches into a multimodal model's text_config."""
    result = {**config, **overrides}
    moved = {new: overrides[old] for old, new in _ROPE_FIELDS.items() if old in overrides}
    if (moved or _ROPE_SECTIONS & overrides.keys()) and all(
        isinstance(source.get(name) or {}, dict) for source in (config, overrides) for name in _ROPE_SECTIONS
    ):
        unscaled = {"rope_type": "default"} if overrides.get("rope_scaling", True) is None else {}
        layers = [
            config.get("rope_parameters"),
            config.get("rope_scaling"),
            unscaled,
            moved,
            *map(overrides.get, sorted(_ROPE_SECTIONS)),
        ]
        merged = {
            "rope_type" if name == "type" else name: value for layer in layers for name, value in (layer or {}).items()
        }
        result |= {"rope_parameters": merged, "rope_scaling": None}
    if overrides.get("use_sliding_window") and "text_config" not in config and not result.get("sliding_window", True):
        raise OptionError(
            "hf_overrides turns use_sliding_window on, but the config has no size. Override sliding_window too."
        )
    if _WINDOW_FIELDS & overrides.keys() and "layer_types" not in overrides:
        result["layer_types"] = None
    if "num_experts" in overrides:
        result["num_local_experts"] = overrides["num_experts"]
    if isinstance(text := config.get("text_config"), dict) and isinstance(
        nested := overrides.get("text_config", {}), dict
    ):
        shared = {name: value for name, value in overrides.items() if name not in ("text_config", "model_type")}
        result["text_config"] = _override(text, shared | nested)
    return result
