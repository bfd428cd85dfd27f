"""The fields of the option `pooler_config`, under vLLM's names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import OptionError
from headrace.core.pooling import POOLING_TASKS
from headrace.core.tokenize_params import check_truncation

_check = Checker(OptionError, "In pooler_config, ")

_SEQUENCE_MODES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}
_TOKEN_TYPES = ("ALL", "STEP")


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """None leaves a field to the model. A request's `PoolingParams` overrule the fields that they have too."""

    task: str | None = None  # of `encode` and /pooling
    pooling_type: str | None = None  # stands for whichever of the next two it fits
    seq_pooling_type: str | None = None  # CLS, LAST or MEAN
    tok_pooling_type: str | None = None  # ALL, or STEP for only the rows of `step_tag_id`
    use_activation: bool | None = None  # whether scores become probabilities, and embeddings get length 1
    normalize: bool | None = None
    dimensions: int | None = None
    step_tag_id: int | None = None
    logit_mean: float | None = None  # a classifier's scores become (score - logit_mean) / logit_sigma
    logit_sigma: float | None = None
    truncate_prompt_tokens: int | None = None  # not vLLM's: it is for clients that cannot ask for texts to be cut

    def __post_init__(self) -> None:
        choices = {
            "task": POOLING_TASKS,
            "pooling_type": (*_SEQUENCE_MODES, *_TOKEN_TYPES),
            "seq_pooling_type": tuple(_SEQUENCE_MODES),
            "tok_pooling_type": _TOKEN_TYPES,
        }
        for name, value in vars(self).items():
            if value is None:
                continue
            if name in choices:
                _check.choice(name, value, choices[name])
            elif name in ("use_activation", "normalize"):
                _check.flag(name, value)
            elif name in ("dimensions", "step_tag_id"):
                _check.integer(name, value, int(name == "dimensions"))
            elif name == "truncate_prompt_tokens":
                check_truncation(value, _check)
            elif _check.number(name, value, -math.inf) == 0 and name == "logit_sigma":
                _check.refuse(name, value, "other than 0")
        if self.pooling_type and (self.seq_pooling_type or self.tok_pooling_type):
            _check.refuse("pooling_type", self.pooling_type, "left out beside seq_pooling_type or tok_pooling_type")

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "PoolerConfig":
        known = [field.name for field in fields(cls)]
        for name in config.keys() - known:
            if config[name] not in (None, False):
                raise OptionError(f"pooler_config has no field {show(name)}. It has {', '.join(known)}.")
        return cls(**{name: config.get(name) for name in known})


def sequence_mode(config: PoolerConfig) -> str | None:
    """In the words of `Pooling.modes`."""
    return _SEQUENCE_MODES.get(config.seq_pooling_type or config.pooling_type or "")


def token_type(config: PoolerConfig) -> str | None:
    return config.tok_pooling_type or (config.pooling_type if config.pooling_type in _TOKEN_TYPES else None)
