"""Reads the simple Go templates that clients send as `template`: fields, and conditions on them."""

import re
from collections.abc import Mapping
from typing import NoReturn

from headrace.core.checks import show
from headrace.server.errors import ApiError

_ACTION = re.compile(r"\{\{(-\s)?([^{}]*?)(\s-)?\}\}")
_RESPONSE = ".Response"


def form_of(template: str, values: Mapping[str, str]) -> str:
    """A template for `str.format`, which ends where the response would begin. `values` are by name, such as Prompt."""
    fields = {f".{name}": name for name in values}
    pieces: list[str] = []
    conditions: list[bool] = []  # of the open blocks
    num_false, position, trims = 0, 0, False

    def write(text: str) -> None:
        if "{{" in text:
            _refuse(text[text.index("{{") :])
        if not num_false:
            pieces.append((text.lstrip() if trims else text).replace("{", "{{").replace("}", "}}"))

    for action in _ACTION.finditer(template):
        text = template[position : action.start()]
        write(text.rstrip() if action[1] else text)
        position, trims = action.end(), bool(action[3])
        match action[2].split():
            case [field] if field == _RESPONSE:
                if not num_false:
                    return "".join(pieces)
            case [field] if field in fields:
                pieces += [] if num_false else [f"{{{fields[field]}}}"]
            case ["if", field] if field in fields or field == _RESPONSE:
                conditions.append(bool(values.get(field[1:])))
                num_false += not conditions[-1]
            case ["else"] if conditions:
                conditions[-1] = not conditions[-1]
                num_false += -1 if conditions[-1] else 1
            case ["end"] if conditions:
                num_false -= not conditions.pop()
            case _:
                _refuse(action[0])
    write(template[position:])
    if conditions:
        _refuse("an if without an end")
    return "".join(pieces)


def _refuse(found: str) -> NoReturn:
    message = (
        f"template has {show(found)}, but only .System, .Prompt, .Suffix and .Response are supported, with if, else "
        "and end. Leave template out, or write the whole prompt and set raw."
    )
    raise ApiError(400, message, param="template")
