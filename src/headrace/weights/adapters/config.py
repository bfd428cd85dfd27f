"""adapter_config.json. A setting that changes the result is honoured or refused by name."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.text_files import read_json_object

# These are read here, or the tensors show all that they do, or they matter only in training.
_UNDERSTOOD = """
    peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode runtime_config
    r lora_alpha use_rslora rank_pattern alpha_pattern bias init_lora_weights lora_dropout fan_in_fan_out
    target_modules target_parameters exclude_modules layers_to_transform layers_pattern modules_to_save
    ensure_weight_tying megatron_core qalora_group_size loftq_config eva_config corda_config lora_ga_config astra_config
    num_virtual_tokens token_dim num_transformer_submodules num_attention_heads num_layers
    prompt_tuning_init prompt_tuning_init_text tokenizer_name_or_path tokenizer_kwargs
"""
_REMEDY = "Merge the adapter into its base with PEFT, and serve that model"
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # the others also change the base's weights
_MAX_REPEATS = 3


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        self._values = values = {
            key: value for key, value in read_json_object(path, ModelError).items() if value is not None
        }
        self.check = check = Checker(ModelError, f"In {path}, ")
        self.is_lora = check.choice("peft_type", values.get("peft_type"), ("LORA", "PROMPT_TUNING")) == "LORA"
        refused = [key for key in values.keys() - set(_UNDERSTOOD.split()) if values[key]]
        refused += ["bias"] * (values.get("bias", "none") != "none")
        refused += ["init_lora_weights"] * (values.get("init_lora_weights", True) not in _HARMLESS_STARTS)
        if refused:
            key = min(refused)
            raise ModelError(
                f"{path} sets {show(key)} to {show(values[key])}, which Headrace does not implement. {_REMEDY}."
            )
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

    @property
    def orients_experts(self) -> bool:
        """Whether a recent PEFT wrote it. Early ones took a fused expert's outputs for its inputs."""
        match = re.match(r"(\d{1,4})\.(\d{1,4})", str(self._values.get("peft_version")))
        return match is not None and (int(match[1]), int(match[2])) >= (0, 20)

    def rank_and_scale(self, names: Sequence[str]) -> tuple[int, float]:
        """For the module that has one of these names."""

        def setting(key: str, pattern_key: str) -> Any:
            matching = (value for pattern, value in self._patterns[pattern_key] if any(map(pattern.match, names)))
            return next(matching, self._values.get(key, 8))

        rank = self.check.integer(f"the rank of {show(names[0])}", setting("r", "rank_pattern"), 1, 1 << 20)
        alpha = self.check.number(f"the alpha of {show(names[0])}", setting("lora_alpha", "alpha_pattern"), -1e30, 1e30)
        return rank, alpha / (math.sqrt(rank) if self._is_stabilized else rank)

    def _compile(self, key: str) -> list[tuple[re.Pattern[str], Any]]:
        if not isinstance(given := self._values.get(key, {}), Mapping):
            self.check.refuse(key, given, "an object")
        compiled = []
        for text, value in given.items():
            # Nested or many repeats can make a match take years.
            is_tame = not re.search(r"\)[*+{]", text) and len(re.findall(r"[*+{?]", text)) <= _MAX_REPEATS
            try:
                compiled.append((re.compile(rf"(.*\.)?({text})$"), value))
            except (re.error, RecursionError, OverflowError):
                is_tame = False
            if not is_tame:
                expected = (
                    f"a module's name, or a regular expression with up to {_MAX_REPEATS} repeats, none of a group"
                )
                self.check.refuse(f"each key of {key}", text, expected)
        return compiled
