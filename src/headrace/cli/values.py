"""Flags' values in the forms that vLLM takes: counts such as 32k, and a YAML file of them."""

import json
import re
from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

import typer

from headrace.core.checks import show
from headrace.core.text_files import read_text, without_code_fence

_MODELS = "models"
_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}


def count(given: Any) -> int:
    if not (match := re.fullmatch(r"(-?[0-9]{1,30})|([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmMgG])", str(given))):
        raise typer.BadParameter(f"{show(given)} is not an integer, or a count such as 32k (32000) or 32K (32768).")
    return int(match[1]) if match[1] else round(float(match[2]) * _UNITS[match[3]])


def count_or_auto(given: Any) -> int:
    return -1 if given == "auto" else count(given)


def number(given: Any) -> float:
    try:
        return float(str(given))
    except ValueError:
        raise typer.BadParameter(f"{show(given)} is not a number, such as 0.5.") from None


def _use_as_defaults(context: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    settings = _read_config(path)
    if any(flag.name == _MODELS for flag in context.command.params):
        context.meta[_MODELS] = [_typed(context, path, own) for own in settings.pop(_MODELS, ())]
    context.default_map = _by_flag(context, path, settings)


def model_flags(context: typer.Context) -> list[dict[str, Any]]:
    """Those of each model that the config file lists, with `model` among them."""
    return list(context.meta.get(_MODELS, ()))


def _typed(context: typer.Context, path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    if not (isinstance(model := settings.pop("model", None), str) and model):
        raise typer.BadParameter(f"{path} lists a model without `model:`. Give each its hub name or folder.")
    flags = {flag.name: flag for flag in context.command.params}
    values: dict[str, Any] = {"model": model}
    for name, text in _by_flag(context, path, settings).items():
        try:
            value = flags[name].process_value(context, text)
        except typer.BadParameter as error:
            raise typer.BadParameter(f"In {path}, {flags[name].opts[0][2:]} of {model}: {error.message}") from None
        values[name] = list(value) if flags[name].multiple else value
    return values


def _by_flag(context: typer.Context, path: Path, settings: dict[str, Any]) -> dict[Any, Any]:
    flags = {name.removeprefix("--"): flag for flag in context.command.params for name in flag.opts}
    negations = {name.removeprefix("--"): flag for flag in context.command.params for name in flag.secondary_opts}
    texts: dict[Any, Any] = {}
    for key, value in settings.items():
        name = key.strip().removeprefix("--").replace("_", "-")
        if (flag := negations.get(name)) and value is not None:
            texts[flag.name] = not _truth(key, value)
            continue
        if not (flag := (flags | negations).get(name)) or flag.is_eager or name == _MODELS:
            word = re.split(r"[^\w.-]", key)[0]  # the rest may be a key whose colon or space was left out
            raise typer.BadParameter(f"{path} has {show(word)}, which is not a flag. --help lists them.")
        several = value if isinstance(value, list) else [value]
        if flag.name == "api_key" and not (several and all(several)):
            raise typer.BadParameter(f"{path} has a blank {key}, which would guard nothing. Give one in quotes.")
        if name == "model" and not (several and all(several)):  # or `serve` would offer all that is on this machine
            raise typer.BadParameter(f"{path} has a blank {key}. Name one, or take the line out.")
        if value is not None:
            texts[flag.name] = list(map(_as_text, several)) if flag.multiple else _as_text(value)
    return texts


def _read_config(path: Path) -> dict[str, Any]:
    """A flag's value is the text that was typed, since YAML would make 83 of 0123 and 1.1 of 1.10."""
    import yaml

    def value_of(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == "tag:yaml.org,2002:null" else node.value
        if isinstance(node, yaml.SequenceNode):
            return list(map(value_of, node.value))
        return json.loads(json.dumps(loader.construct_document(node), default=str))

    def children_of(node: yaml.MappingNode) -> dict[str, yaml.Node]:
        names = Counter(str(key.value).replace("_", "-") for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [name for name, count in names.items() if count > 1 and re.fullmatch(r"[\w./-]+", name)]:
            raise typer.BadParameter(f"{path} has {show(repeated[0])} twice. Give it once, with a list if need be.")
        loader.flatten_mapping(node := deepcopy(node))  # an anchor's mapping may be read again
        return {str(value_of(key)): value for key, value in node.value}

    def settings_of(node: yaml.Node) -> dict[str, Any]:
        """A model's. One that has none may be given as its name alone."""
        if isinstance(node, yaml.MappingNode):
            return {key: value_of(value) for key, value in children_of(node).items()}
        return {} if (model := value_of(node)) is None else {"model": model}

    def models_of(node: yaml.Node) -> list[dict[str, Any]]:
        if isinstance(node, yaml.MappingNode):
            named = {name: settings_of(own) for name, own in children_of(node).items()}
            models = [{"model": name, "served-model-name": name} | own for name, own in named.items()]
        else:
            models = list(map(settings_of, node.value if isinstance(node, yaml.SequenceNode) else [node]))
        if not any(models):
            raise typer.BadParameter(f"{path} has nothing under `models:`. List some, or leave it out to serve all.")
        return models

    try:
        loader = yaml.SafeLoader(without_code_fence(read_text(path, typer.BadParameter)))
        if (root := loader.get_single_node()) is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise typer.BadParameter(f"{path} must have a line such as `port: 8000` for each flag, with a plain space.")
        return {key: (models_of if key == _MODELS else value_of)(node) for key, node in children_of(root).items()}
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a key.
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        advice = "Check its quotes and indentation, and that it has plain spaces, not tabs or no-break spaces."
        raise typer.BadParameter(f"{path} is not valid YAML{place}. {advice}") from None


def _truth(key: str, value: object) -> bool:
    if (word := _as_text(value).lower()) not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise typer.BadParameter(f"{key} must be true or false, but is {show(value)}.")
    return word in ("true", "yes", "on", "1")


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


CONFIG_OPTION = typer.Option(
    callback=_use_as_defaults, is_eager=True, help="A YAML file of flags. The command line overrules it."
)
