"""Which models `headrace serve` is asked for, and the options of each."""

from dataclasses import fields, replace
from typing import Any

import typer

from headrace.cli.values import model_flags
from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.core.ignored_options import IGNORED_OPTIONS, note_ignored
from headrace.core.options import EngineOptions
from headrace.server.hosting.specs import ModelSpec, ServingPlan
from headrace.server.options import IGNORED_SERVER_OPTIONS, ServerOptions, ServiceOptions

Flags = dict[str, Any]

_SERVER_FLAGS_OF_A_MODEL = {*(field.name for field in fields(ServiceOptions)), "keep_alive"}
_NEVER_SHARED = ("tokenizer", "mmproj", "lora_modules", "served_model_name")
_CACHE_SIZES = ("kv_cache_tokens", "kv_cache_memory_bytes")
_IGNORED = {**IGNORED_OPTIONS, **IGNORED_SERVER_OPTIONS}


def plan_serving(context: typer.Context, names: list[str], engine: Flags, server: Flags) -> ServingPlan:
    """`engine` and `server` are for all the models. A model's own flags, from the config file, overrule them."""
    if len(names) > 1:
        _check_no_key_among(names, context.meta["words"])
    listed = model_flags(context)
    chosen = [_entry_for(name, listed) for name in dict.fromkeys(names)] or listed
    if len(chosen) > 1 and len(served_names := server["served_model_name"] or ()) == len(chosen):
        chosen = [own | {"served_model_name": [name]} for own, name in zip(chosen, served_names, strict=True)]
        server = server | {"served_model_name": None}
    if len(chosen) != 1:
        _check_shared(engine | server)
    options = ServerOptions(**server)
    specs = [_spec(own, engine, options, is_alone=len(chosen) == 1) for own in chosen]
    if specs and (plan := ServingPlan(specs, specs[0].engine, options)).only:  # or its notices would come twice
        return plan
    common = (engine | dict.fromkeys(("tokenizer", "mmproj", "revision", "tokenizer_revision"))) | {"model": "any"}
    return ServingPlan(specs, EngineOptions.from_keywords(common), options)


def _check_no_key_among(names: list[str], words: list[str]) -> None:
    """A second key that was taken for a model would be sent to the hub, and listed."""
    for flag, following in zip(words, words[2:], strict=False):
        if flag.replace("_", "-") == "--api-key" and following in names:
            raise OptionError("A word after --api-key could be a key or a model. Put the models right after `serve`.")


def _entry_for(name: str, listed: list[Flags]) -> Flags:
    """The command line may pick some of the file's models."""
    by_name = (own for own in listed if name in own.get("served_model_name", ()))
    return next(by_name, None) or next((own for own in listed if own["model"] == name), {"model": name})


def _check_shared(flags: Flags) -> None:
    for name in _NEVER_SHARED:
        if flags[name]:
            other_way = ", or give one name for each model" if name == "served_model_name" else ""
            remedy = f"Put it beside that model, under `models:` in a --config file{other_way}."
            raise OptionError(f"{_flag(name)} is for one model. {remedy}")


def _spec(own: Flags, engine: Flags, options: ServerOptions, *, is_alone: bool) -> ModelSpec:
    for name in own.keys() - {"model", *engine, *_SERVER_FLAGS_OF_A_MODEL}:
        if name not in _IGNORED:
            raise OptionError(f"{_flag(name)} is for the whole server. Move it from {show(own['model'])} to the top.")
        note_ignored(_flag(name), _IGNORED[name])
    if own.keys() & _CACHE_SIZES:
        engine = engine | dict.fromkeys(_CACHE_SIZES)
    try:
        return ModelSpec(
            EngineOptions.from_keywords(engine | {name: own[name] for name in own.keys() & {"model", *engine}}),
            replace(options, **{name: own[name] for name in own.keys() & _SERVER_FLAGS_OF_A_MODEL}),
            shared=() if is_alone else engine.keys() - own.keys(),
        )
    except OptionError as error:
        raise error if is_alone else OptionError(f"For {own['model']}: {error}") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
