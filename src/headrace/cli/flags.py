"""Command-line flags made from the fields of the options' dataclasses."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from headrace.cli.values import CONFIG_OPTION, count, count_or_auto, number
from headrace.core.ignored_options import IGNORED_OPTIONS, note_ignored
from headrace.core.options import EngineOptions
from headrace.core.sampling_params import SamplingParams

Command = Callable[..., None]

_MODEL_HELP = "A hub name such as Qwen/Qwen3-0.6B, a folder, a GGUF file, owner/name:Q4_K_M, or a name of Ollama's."
ModelArgument = Annotated[str, typer.Argument(help=_MODEL_HELP)]
OptionalModelArgument = Annotated[str | None, typer.Argument(help=_MODEL_HELP, show_default=False)]

_LIST_TYPES = {"stop": list[str] | None, "stop_token_ids": list[int] | None}
_TWO_WAY_FLAGS = ("symmetric", "enforce_eager", "enable_lora", "enable_expert_parallel")
_SHORT_FLAGS = {
    "quantization": ["-q"],
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "decode_context_parallel_size": ["-dcp"],
}
_SWITCH_PREFIXES = ("enable_", "disable_", "trust_", "use_", "calculate_", "fully_")


def dataclass_flags(
    options: type[Any],
    target: str,
    panel: str,
    *,
    ignored: Mapping[str, str] = {},
    defaults: Mapping[str, Any] = {},
    only: Collection[str] = (),
) -> Callable[[Command], Command]:
    """Replaces a command's `target` parameter by a flag for each field of `options`; it receives a dict of them.

    The `ignored` flags are accepted with their notice. Where two decorators bring one flag, the inner one gets it.
    """

    def decorate(command: Command) -> Command:
        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != target]
        config = _parameter("config", Path | None, None, CONFIG_OPTION)
        flags = [config, *_flags(options, panel, defaults), *map(_ignored_flag, ignored)]
        flags = [flag for flag in flags if flag.name in only] or flags
        flags = [flag for flag in flags if flag.name not in (parameter.name for parameter in own)]

        def expanded(**arguments: Any) -> None:
            values = {flag.name: arguments.pop(flag.name) for flag in flags}
            values.pop("config", None)  # which has already set the others' defaults
            for name, reason in ignored.items():
                if values.pop(name, None) is not None:
                    note_ignored("--" + name.replace("_", "-"), reason)
            command(**arguments, **{target: values})

        expanded.__name__, expanded.__doc__ = command.__name__, command.__doc__
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
        expanded.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return expanded

    return decorate


engine_flags = dataclass_flags(EngineOptions, "engine", "Engine", ignored=IGNORED_OPTIONS)
sampling_flags = dataclass_flags(SamplingParams, "sampling", "Sampling", defaults={"max_tokens": None})


def _parameter(name: str, kind: Any, default: Any, option: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _flags(options: type[Any], panel: str, defaults: Mapping[str, Any]) -> list[inspect.Parameter]:
    kinds = get_type_hints(options) | _LIST_TYPES
    flags = []
    for field in fields(options):
        if "help" in field.metadata:
            flag, panel = field.name.replace("_", "-"), field.metadata["opens"] or panel
            names = [
                f"--{flag}/--no-{flag}" if field.default is True or field.name in _TWO_WAY_FLAGS else f"--{flag}",
                *_SHORT_FLAGS.get(field.name, []),
            ]
            parsing = _parsing(field.name, kinds[field.name])
            option = typer.Option(*names, help=field.metadata["help"], rich_help_panel=panel, **parsing)
            flags.append(_parameter(field.name, kinds[field.name], defaults.get(field.name, field.default), option))
    return flags


def _parsing(name: str, kind: Any) -> dict[str, Any]:
    if kind in (int, int | None):
        return {"parser": count_or_auto if name == "max_model_len" else count, "metavar": "<int>"}
    return {"parser": number, "metavar": "<float>"} if kind in (float, float | None) else {}


def _ignored_flag(name: str) -> inspect.Parameter:
    kind = bool | None if name.startswith(_SWITCH_PREFIXES) else str | None
    return _parameter(name, kind, None, typer.Option(hidden=True))
