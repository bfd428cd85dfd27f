"""Command-line flags made from the fields of the options' dataclasses."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Annotated, Any, get_type_hints

import typer

from headrace.core.options import IGNORED_OPTIONS, EngineOptions
from headrace.core.sampling_params import SamplingParams

Command = Callable[..., None]
ModelArgument = Annotated[str, typer.Argument(help="A hub name such as Qwen/Qwen3-0.6B, or a checkpoint's folder.")]

_LIST_TYPES = {"stop": list[str] | None, "stop_token_ids": list[int] | None}
_SHORT_FLAGS = {"quantization": ["-q"], "tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}
_IGNORED_SWITCHES = {
    "trust_remote_code",
    "enforce_eager",
    "enable_chunked_prefill",
    "disable_log_stats",
    "disable_custom_all_reduce",
}


def engine_flags(command: Command) -> Command:
    """Replaces the command's `engine` parameter by a flag for each engine option. It receives a dict of them."""
    ignored = [_ignored_flag(name) for name in IGNORED_OPTIONS]
    return _expand(command, "engine", [*_flags(EngineOptions, "Engine", {}), *ignored])


def sampling_flags(command: Command) -> Command:
    """The same for `sampling` and the sampling parameters. Output is not cut at vLLM's 16 tokens.

    Apply it first: its --seed then takes the place of the engine's.
    """
    flags = _flags(SamplingParams, "Sampling", {"max_tokens": None})
    return _expand(command, "sampling", flags)


def _parameter(name: str, kind: Any, default: Any, option: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _flags(options: type[Any], panel: str, defaults: Mapping[str, Any]) -> list[inspect.Parameter]:
    kinds = get_type_hints(options) | _LIST_TYPES
    flags = []
    for field in fields(options):
        if "help" in field.metadata:
            flag = field.name.replace("_", "-")
            names = [
                f"--{flag}/--no-{flag}" if field.default is True else f"--{flag}",
                *_SHORT_FLAGS.get(field.name, []),
            ]
            option = typer.Option(*names, help=field.metadata["help"], rich_help_panel=panel)
            flags.append(_parameter(field.name, kinds[field.name], defaults.get(field.name, field.default), option))
    return flags


def _ignored_flag(name: str) -> inspect.Parameter:
    return _parameter(name, bool | None if name in _IGNORED_SWITCHES else str | None, None, typer.Option(hidden=True))


def _expand(command: Command, target: str, flags: list[inspect.Parameter]) -> Command:
    def expanded(**arguments: Any) -> None:
        values = {flag.name: arguments.pop(flag.name) for flag in flags}
        given = {name: value for name, value in values.items() if value is not None or name not in IGNORED_OPTIONS}
        command(**arguments, **{target: given})

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != target]
    flags = [flag for flag in flags if flag.name not in (parameter.name for parameter in own)]
    expanded.__name__, expanded.__doc__ = command.__name__, command.__doc__
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
    expanded.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return expanded
