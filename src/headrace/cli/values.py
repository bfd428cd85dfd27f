"""Flags' values in the forms that vLLM takes: counts such as 32k, and a YAML file of them."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import typer

from headrace.core.checks import show
from headrace.core.text_files import read_text, without_code_fence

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
    flags = {name.removeprefix("--"): flag for flag in context.command.params for name in flag.opts}
    negations = {name.removeprefix("--"): flag for flag in context.command.params for name in flag.secondary_opts}
    context.default_map = {}
    for key, value in _read_config(path):
        name = key.strip().removeprefix("--").replace("_", "-")
        if (flag := negations.get(name)) and value is not None:
            context.default_map[flag.name] = not _truth(key, value)
            continue
        if not (flag := (flags | negations).get(name)) or flag.is_eager:
            word = re.split(r"[^\w.-]", key)[0]  # the rest may be a key whose colon or space was left out
            raise typer.BadParameter(f"{path} has {show(word)}, which is not a flag. --help lists them.")
        several = value if isinstance(value, list) else [value]
        if flag.name == "api_key" and not (several and all(several)):
            raise typer.BadParameter(f"{path} has a blank {key}, which would guard nothing. Give one in quotes.")
        if value is not None:
            context.default_map[flag.name] = list(map(_as_text, several)) if flag.multiple else _as_text(value)


def _read_config(path: Path) -> list[tuple[str, Any]]:
    """A flag's value is the text that was typed, since YAML would make 83 of 0123 and 1.1 of 1.10."""
    import yaml

    def value_of(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == "tag:yaml.org,2002:null" else node.value
        if isinstance(node, yaml.SequenceNode):
            return list(map(value_of, node.value))
        return json.loads(json.dumps(loader.construct_document(node), default=str))

    try:
        loader = yaml.SafeLoader(without_code_fence(read_text(path, typer.BadParameter)))
        if (root := loader.get_single_node()) is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise typer.BadParameter(f"{path} must have a line such as `port: 8000` for each flag, with a plain space.")
        names = Counter(str(key.value).replace("_", "-") for key, _ in root.value if isinstance(key, yaml.ScalarNode))
        if repeated := [name for name, count in names.items() if count > 1 and re.fullmatch(r"[\w-]+", name)]:
            raise typer.BadParameter(f"{path} has {show(repeated[0])} twice. Give it once, with a list if need be.")
        loader.flatten_mapping(root)
        return [(str(value_of(key)), value_of(value)) for key, value in root.value]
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
