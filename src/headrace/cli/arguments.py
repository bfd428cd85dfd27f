"""Rewrites the forms of flags that vLLM takes and Typer's parser does not."""

import contextlib
import json
from typing import Any

import typer

from headrace.cli.values import count
from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.core.options import JSON_OPTIONS

_VARIADIC_FLAGS = ("--served-model-name", "--api-key", "--lora-modules", "--labels", "--allowed-media-domains")
_JSON_NAMES = (
    *JSON_OPTIONS,
    *("default_chat_template_kwargs", "compilation_config"),
)
_JSON_FLAGS = {"--" + name.replace("_", "-") for name in _JSON_NAMES}


def rewrite(arguments: list[str]) -> list[str]:
    return _repeat_variadic_flags(_join_dotted_flags(_drop_bare_token_flag(arguments)))


def _drop_bare_token_flag(arguments: list[str]) -> list[str]:
    """`--hf-token` without a value asks for the saved login, which is the default."""
    pairs = zip(arguments, [*arguments[1:], "--"], strict=False)
    return [word for word, following in pairs if word.replace("_", "-") != "--hf-token" or following[:1] != "-"]


def _join_dotted_flags(arguments: list[str]) -> list[str]:
    """`--flag.a.b 1 --flag.c+ x,y` becomes `--flag '{"a": {"b": 1}, "c": ["x", "y"]}'`, merged with any `--flag`."""
    heads = [word.partition("=")[0].partition(".") for word in arguments]
    dotted = {flag.replace("_", "-") for flag, dot, _ in heads if dot} & _JSON_FLAGS
    objects: dict[str, dict[str, Any]] = {flag: {} for flag in sorted(dotted)}
    others, words = [], iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        flag, *keys = name.removesuffix("+").split(".")
        if (target := objects.get(flag.replace("_", "-"))) is None:
            others.append(word)
            continue
        if not equals and (value := next(words, "--")).startswith("--"):
            raise OptionError(f"{name} needs a value. Put one after it.")
        given = value.split(",") if name.endswith("+") else _parse(value)
        for key in reversed(keys):
            given = {key: given}
        if not isinstance(given, dict):
            raise OptionError(f"{name} must be a JSON object, but is {show(value)}.")
        _merge(target, given)
    return others + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def _parse(value: str) -> Any:
    """JSON, or a count such as 32k, or else the text itself."""
    for parse in (json.loads, count):
        with contextlib.suppress(ValueError, RecursionError, typer.BadParameter):
            return parse(value)
    return value


def _merge(target: dict[str, Any], given: dict[str, Any]) -> None:
    for key, value in given.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge(target[key], value)
        else:
            target[key] = value


def _repeat_variadic_flags(arguments: list[str]) -> list[str]:
    """vLLM's `--served-model-name a b` as the parser needs it, unless the last word may be the model."""
    if len(arguments) < 2 or (arguments[1].startswith("-") and "--model" not in arguments):
        return arguments
    result: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("-"):
            flag = argument if argument.replace("_", "-") in _VARIADIC_FLAGS else None
        elif flag and result[-1] != flag:
            result.append(flag)
        result.append(argument)
    return result
