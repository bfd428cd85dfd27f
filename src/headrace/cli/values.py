"""Flags' values in the forms that vLLM takes: counts such as 32k, and a YAML file of them."""

import json
import re
from pathlib import Path
from typing import Any

import typer

from headrace.core.checks import show
from headrace.core.text_files import read_text

_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def count(given: Any) -> int:
    if not (match := re.fullmatch(r"(-?[0-9]{1,30})|([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", str(given))):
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
    import yaml

    try:
        values = json.loads(json.dumps(yaml.safe_load(read_text(path, typer.BadParameter)), default=str))
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise typer.BadParameter(f"{path} is not valid YAML. Repair it: {error}") from None
    if not isinstance(values, dict | None):
        raise typer.BadParameter(f"{path} must have a line such as `port: 8000` for each flag.")
    flags = {name.removeprefix("--"): flag for flag in context.command.params for name in flag.opts}
    context.default_map = {}
    for key, value in (values or {}).items():
        if not (flag := flags.get(key.replace("_", "-"))) or flag.is_eager:
            raise typer.BadParameter(f"{path} has {show(key)}, which is not a flag. --help lists them.")
        if value is not None:
            several = value if isinstance(value, list) else [value]
            context.default_map[flag.name] = list(map(_as_typed, several)) if flag.multiple else _as_typed(value)


def _as_typed(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


CONFIG_OPTION = typer.Option(
    callback=_use_as_defaults, is_eager=True, help="A YAML file of flags. The command line overrules it."
)
