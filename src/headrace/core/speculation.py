"""The fields of `speculative_config`, under vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import OptionError

MAX_DRAFT_TOKENS = 32
HEAD_DRAFT_TOKENS = 3  # the default for the method "mtp"
_MAX_LOOKUP = 64
_NEUTRAL = {"draft_tensor_parallel_size": 1, "parallel_drafting": False}
_IGNORED = ("enforce_eager", "disable_logprobs", "disable_padded_drafter_batch", "code_revision")
_check = Checker(OptionError, "In speculative_config, ")


@dataclass(frozen=True)
class Speculation:
    method: str  # "ngram", "mtp" or "draft_model"
    num_speculative_tokens: int  # the most for one sequence and step
    prompt_lookup_min: int
    prompt_lookup_max: int
    disable_by_batch_size: int | None = None
    # The draft model's.
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Speculation | None":
        """None for the method "none", which any of the other fields may accompany."""
        given = {name: value for name, value in config.items() if value is not None}
        for name, neutral in _NEUTRAL.items():
            if given.pop(name, neutral) != neutral:
                _check.refuse(name, config[name], show(neutral))
        for name in given.keys() & _IGNORED:
            del given[name]
        if given.get("model") not in (None, "ngram", "[ngram]"):
            given = {name: value for name, value in given.items() if not name.startswith("prompt_lookup")}
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - known:
            raise OptionError(f"speculative_config has no field {show(min(unknown))}. It has {', '.join(known)}.")
        if given.get("method") == "none":
            return None
        if given.get("model") in ("ngram", "[ngram]"):
            given = {"method": "ngram", **given, "model": None}
        named = given.get("method", "draft_model" if given.get("model") else None)
        if isinstance(named, str) and named.endswith("_mtp"):  # vLLM also has a name for each family's head
            named = "mtp"
        method = given["method"] = _check.choice("method", named, ("ngram", "mtp", "draft_model", "none"))
        if method == "mtp":
            given.setdefault("num_speculative_tokens", HEAD_DRAFT_TOKENS)
        elif (method == "draft_model") != isinstance(given.get("model"), str):
            _check.refuse("model", given.get("model"), "absent for ngram" if method == "ngram" else "a name or a path")
        _check.integer("num_speculative_tokens", given.get("num_speculative_tokens"), 1, MAX_DRAFT_TOKENS)
        _check.integer("disable_by_batch_size", given.get("disable_by_batch_size", 1), 1)
        longest = _check.integer("prompt_lookup_max", given.get("prompt_lookup_max", 8), 1, _MAX_LOOKUP)
        shortest = given.setdefault("prompt_lookup_min", min(2, longest))
        _check.integer("prompt_lookup_min", shortest, 1, given.get("prompt_lookup_max", _MAX_LOOKUP))
        return cls(**{"prompt_lookup_max": max(shortest, longest), **given})


# With the token before them, 15 drafts make 16 rows, which are whole tiles of the kernels.
DEFAULT_SPECULATION = Speculation("ngram", num_speculative_tokens=15, prompt_lookup_min=1, prompt_lookup_max=8)
