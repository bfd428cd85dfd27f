"""adapter_config.json. A setting that changes the result is honoured or refused by name."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import SchemaError, SchemaValidator, core_schema

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.text_files import read_json_object

# These are read here, or the tensors show all that they do, or they matter only in training.
_UNDERSTOOD = """
    peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode runtime_config
    r lora_alpha use_rslora rank_pattern alpha_pattern bias init_lora_weights lora_dropout fan_in_fan_out
    target_modules target_parameters exclude_modules layers_to_transform layers_pattern modules_to_save
    megatron_config ensure_weight_tying megatron_core qalora_group_size
    loftq_config eva_config corda_config lora_ga_config astra_config
    num_virtual_tokens token_dim num_transformer_submodules num_attention_heads num_layers
    prompt_tuning_init prompt_tuning_init_text tokenizer_name_or_path tokenizer_kwargs
"""
# PEFT's settings that change the result. Its forks and later releases name their variants of LoRA in the same way.
_UNIMPLEMENTED = re.compile(
    r"lora_bias|layer_replication|trainable_token_indices|alora_invocation_tokens|arrow_config|kasa_config"
    r"|use_\w*ora|\w+ora_config"
)
_REMEDY = "Merge the adapter into its base with PEFT, and serve that model"
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")  # the others change the base too
_MAX_PATTERNS = 4096
_MAX_PATTERN_COST = 1 << 18  # about a second and 300 MB


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = values = {
            key: value for key, value in read_json_object(path, ModelError).items() if value is not None
        }
        self.check = check = Checker(ModelError, f"In {path}, ")
        self.is_lora = check.choice("peft_type", values.get("peft_type"), ("LORA", "PROMPT_TUNING")) == "LORA"
        others = values.keys() - set(_UNDERSTOOD.split())
        self.unknown_keys = [key for key in others if not _UNIMPLEMENTED.fullmatch(key)]
        for key in sorted(others.difference(self.unknown_keys)):
            if values[key]:
                self._refuse(key)
        if values.get("init_lora_weights", True) not in _HARMLESS_STARTS:
            self._refuse("init_lora_weights")
        self.base_name = values.get("base_model_name_or_path")
        self.num_virtual_tokens = (
            0 if self.is_lora else check.integer("num_virtual_tokens", values.get("num_virtual_tokens"), 1)
        )
        self._is_stabilized = check.flag("use_rslora", values.get("use_rslora", False))
        self._patterns = {key: self._compile(key) for key in ("rank_pattern", "alpha_pattern")}

    @property
    def covers_every_layer(self) -> bool:
        """Whether each layer that has a targeted module must have been adapted."""
        targets = self._values.get("target_modules")
        is_plain = isinstance(targets, list) and not re.search(r"(^|\.)\d+\.", " .".join(map(str, targets)))
        narrowing = self._values.keys() & {"layers_to_transform", "exclude_modules", "target_parameters"}
        return is_plain and not any(self._values[key] != [] for key in narrowing)

    def orients_experts(self, *, inputs_first: bool) -> bool:
        """Whether A is sure to read a fused expert's inputs.

        Up to 0.18, PEFT took the middle axis for the inputs in every model. 0.19 may have it either way round.
        """
        match = re.match(r"(\d{1,4})\.(\d{1,4})", str(self._values.get("peft_version")))
        version = (int(match[1]), int(match[2])) if match else (0, 0)
        return version >= (0, 20) or (inputs_first and version < (0, 19))

    def check_biases(self, tensor_names: Iterable[str]) -> None:
        """In a model without biases, the setting trains nothing."""
        if self._values.get("bias", "none") != "none" and any(name.endswith(".bias") for name in tensor_names):
            self._refuse("bias")

    def targets(self, module: str) -> bool:
        """Whether target_modules lists this module's name, or an end of it."""
        return self._lists("target_modules", module)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        name = f"{module}.weight" if self._lists("target_parameters", f"{module}.weight") else module

        def setting(key: str, pattern_key: str) -> Any:
            matching = (value for pattern, value in self._patterns[pattern_key] if pattern.isinstance_python(name))
            return next(matching, self._values.get(key, 8))

        rank = self.check.integer(f"the rank of {show(module)}", setting("r", "rank_pattern"), 1, 1 << 20)
        alpha = self.check.number(f"the alpha of {show(module)}", setting("lora_alpha", "alpha_pattern"), -1e30, 1e30)
        return rank, alpha / (math.sqrt(rank) if self._is_stabilized else rank)

    def _refuse(self, key: str) -> NoReturn:
        raise ModelError(
            f"{self._path} sets {show(key)} to {show(self._values[key])}, which Headrace does not implement. {_REMEDY}."
        )

    def _lists(self, key: str, name: str) -> bool:
        listed = self._values.get(key)
        return isinstance(listed, list) and any(f".{name}".endswith(f".{end}") for end in listed)

    def _compile(self, key: str) -> list[tuple[SchemaValidator, Any]]:
        """For pydantic's matcher, which takes linear time. Python's can take years over a short pattern."""
        if not isinstance(given := self._values.get(key, {}), Mapping) or len(given) > _MAX_PATTERNS:
            self.check.refuse(key, given, f"an object with up to {_MAX_PATTERNS} keys")
        compiled = []
        if sum(map(_cost, given)) > _MAX_PATTERN_COST:
            self.check.refuse(f"each key of {key}", max(given, key=_cost), "shorter, with fewer repetitions")
        for text, value in given.items():
            try:
                schema = core_schema.str_schema(pattern=rf"^(.*\.)?({text})$", regex_engine="rust-regex")
                compiled.append((SchemaValidator(schema), value))
            except (SchemaError, UnicodeError):
                expected = "a module's name, or a regular expression without look-around and back-references"
                self.check.refuse(f"each key of {key}", text, expected)
        return compiled


def _cost(pattern: str) -> float:
    """Of compiling it, in plain characters. A class takes as long as 100, and counted repetitions may be nested."""
    cost = float(len(pattern) + 100 * len(re.findall(r"\[|\\[wWpP]", pattern)))
    for counts in pattern.split("{")[1:]:
        cost *= max([1.0, *map(float, re.findall("[0-9]+", counts.partition("}")[0]))])
    return cost
