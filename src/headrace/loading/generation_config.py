"""Reads the defaults for requests from a generation config, and from `override_generation_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError, OptionError, RequestError
from headrace.core.sampling_params import SamplingParams
from headrace.models.config import Fields

INHERITED_PARAMETERS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# transformers' names for the other parameters, and those that `SamplingParams` has for them.
_OTHER_PARAMETERS = {
    **{name: name for name in ("presence_penalty", "frequency_penalty", "skip_special_tokens")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_HONOURED = (*INHERITED_PARAMETERS, *_OTHER_PARAMETERS, "do_sample", "eos_token_id", "suppress_tokens", "bad_words_ids")
# Fields that would change the output and are not implemented, each with the values that ask for nothing.
_SAMPLING_FILTERS = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    **_SAMPLING_FILTERS,
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), (0,)),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "force_words_ids", "forced_decoder_ids"), ([], {})),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config"), ()),
    "min_length": (0, 1),
    "token_healing": (False,),
}


@dataclass(frozen=True)
class GenerationDefaults:
    inherited: dict[str, Any]  # for the parameters that are None unless a request sets them
    others: dict[str, Any]  # for the other parameters
    banned: tuple[tuple[int, ...], ...]  # runs of tokens
    max_tokens_ceiling: int | None  # as in vLLM, the option's max_new_tokens also bounds what a server's clients ask


def read_defaults(generation: Fields, overrides: Mapping[str, Any]) -> GenerationDefaults:
    """An override replaces the model's field, and with null removes it."""
    for name in overrides.keys() - {*_HONOURED, *_UNIMPLEMENTED}:
        raise OptionError(f"override_generation_config cannot set {show(name)}. It takes {', '.join(_HONOURED)}.")
    own = {name: value for name, value in generation.values.items() if name not in overrides}
    try:
        given = _read(overrides)
    except RequestError as error:
        raise OptionError(f"In override_generation_config, {error}") from None
    try:
        merged = _read({**own, **overrides}, has_own_temperature=overrides.get("temperature") is not None)
    except RequestError as error:
        raise ModelError(
            f"In {generation.origin}, {error} Replace it with override_generation_config, "
            "or pass generation_config='none'."
        ) from None
    return GenerationDefaults(merged.inherited, merged.others, merged.banned, given.others.get("max_tokens"))


def _read(config: Mapping[str, Any], *, has_own_temperature: bool = False) -> GenerationDefaults:
    check, values = Checker(RequestError), {name: value for name, value in config.items() if value is not None}
    is_greedy = not check.flag("do_sample", values.get("do_sample", True)) and not has_own_temperature
    for name, neutral in _UNIMPLEMENTED.items():
        if name in values and values[name] not in neutral and not (is_greedy and name in _SAMPLING_FILTERS):
            raise RequestError(f"{name} is {show(values[name])}, which Headrace does not implement.")
    inherited = {name: values[name] for name in INHERITED_PARAMETERS if name in values}
    if is_greedy:
        inherited["temperature"] = 0.0
    others = {new: values[old] for old, new in _OTHER_PARAMETERS.items() if old in values}
    SamplingParams(**{"max_tokens": None, **inherited, **others})

    def listed(name: str, given: Any) -> list[Any]:
        return given if isinstance(given, list) else check.refuse(name, given, "a list")

    runs = [[token] for token in listed("suppress_tokens", values.get("suppress_tokens", []))]
    runs += [listed("each of bad_words_ids", run) for run in listed("bad_words_ids", values.get("bad_words_ids", []))]
    banned = tuple(tuple(check.token_ids("suppress_tokens or bad_words_ids", run, 1 << 31)) for run in runs if run)
    return GenerationDefaults(inherited, others, banned, None)
