"""Reads the defaults for requests from a generation config, and from `override_generation_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError, OptionError, RequestError
from headrace.core.ignored_options import note_ignored
from headrace.core.sampling_params import SamplingParams
from headrace.models.config import Fields
from headrace.weights.unknown_keys import pass_over

INHERITED_PARAMETERS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "repeat_last_n")
# transformers' names for the other parameters, and those that `SamplingParams` has for them.
_OTHER_PARAMETERS = {
    **{name: name for name in ("presence_penalty", "frequency_penalty", "skip_special_tokens")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_HONOURED = (*INHERITED_PARAMETERS, *_OTHER_PARAMETERS, "do_sample", "eos_token_id", "suppress_tokens", "bad_words_ids")
# Fields that would change the output and are not implemented, each with the values that ask for nothing.
_SAMPLING_FILTERS: dict[str, tuple[object, ...]] = {
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
}
_SAMPLING_FILTERS |= {"mirostat": (0,), "xtc_probability": (0,)}  # of GGUF files
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    **_SAMPLING_FILTERS,
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), (0,)),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "force_words_ids", "forced_decoder_ids"), ([], {})),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "constraints"), ([],)),
    "min_length": (0, 1),
    "token_healing": (False,),
}
# These say how transformers computes or reports, or matter only beside a field that is refused.
_WITHOUT_EFFECT = """
    transformers_version bos_token_id pad_token_id decoder_start_token_id use_cache cache_implementation cache_config
    max_cache_len compile_config disable_compile prefill_chunk_size continuous_batching_config low_memory
    output_attentions output_hidden_states output_logits output_scores return_dict_in_generate renormalize_logits
    remove_invalid_values early_stopping length_penalty diversity_penalty is_assistant num_assistant_tokens
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight
    assistant_lookbehind target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size speculation_type use_mtp
    trust_remote_code attn_implementation mirostat_tau mirostat_eta xtc_threshold
"""
# As in vLLM, each request decides these.
_LEFT_TO_REQUESTS = {
    "max_length": "max_tokens and max_model_len bound a reply",
    "max_time": "max_tokens bounds a reply",
    "num_return_sequences": "a request's n counts its replies",
    "penalty_last_n": "the repetition penalty covers the whole sequence unless repeat_last_n is set",
    "sequence": "samplers have one order",
}
# A speech model's markers, and how its output begins. A plain prompt spells those, and a transcription has its rules.
_OF_TRANSCRIPTION = """
    forced_decoder_ids begin_suppress_tokens language task return_timestamps is_multilingual lang_to_id task_to_id
    no_timestamps_token_id prev_sot_token_id max_initial_timestamp_index alignment_heads max_length
"""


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
    if own.get("decoder_start_token_id") is not None:
        own = {name: value for name, value in own.items() if name not in _OF_TRANSCRIPTION.split()}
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
    _note_unused(own, generation.origin)
    return GenerationDefaults(merged.inherited, merged.others, merged.banned, given.others.get("max_tokens"))


def _note_unused(config: Mapping[str, Any], origin: str) -> None:
    known = {*_HONOURED, *_UNIMPLEMENTED, *_WITHOUT_EFFECT.split()}
    unused = {name for name, value in config.items() if value is not None and not name.startswith("_")} - known
    for name in sorted(unused & _LEFT_TO_REQUESTS.keys()):
        note_ignored(f"{name} in {origin}", _LEFT_TO_REQUESTS[name])
    pass_over(unused - _LEFT_TO_REQUESTS.keys(), origin)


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
