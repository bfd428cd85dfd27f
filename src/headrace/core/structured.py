"""Constraints on an output's form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from headrace.core.checks import Checker
from headrace.core.errors import RequestError

_check = Checker(RequestError, "structured_outputs.")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one of these. The output then ends as soon as the constraint allows nothing more."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    disable_any_whitespace: bool = False  # JSON on one line, with one space after each comma and colon
    strict: bool = True  # otherwise what a schema has that cannot be enforced is passed over, not refused

    def __post_init__(self) -> None:
        kinds = ("json", "json_object", "regex", "choice", "grammar")
        given = [kind for kind in kinds if getattr(self, kind) is not None and getattr(self, kind) is not False]
        if len(given) != 1:
            raise RequestError(
                f"structured_outputs has {' and '.join(given) or 'no constraint'}. Give one of {', '.join(kinds)}."
            )
        if self.json is not None and not isinstance(self.json, Mapping | str):
            _check.refuse("json", self.json, "a JSON schema, as a mapping or as text")
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or not self.choice:
                _check.refuse("choice", self.choice, "a list of at least one string")
            for choice in self.choice:
                _check.text("choice", choice)
        for name in ("regex", "grammar"):
            if getattr(self, name) is not None:
                _check.text(name, getattr(self, name))

    @classmethod
    def of(cls, given: object) -> "StructuredOutputsParams":
        if isinstance(given, cls):
            return given
        names = [field.name for field in fields(cls)]
        if not isinstance(given, Mapping) or any(key not in names and value for key, value in given.items()):
            Checker(RequestError).refuse("structured_outputs", given, f"an object with one of {', '.join(names)}")
        return cls(**{name: given[name] for name in names if given.get(name) is not None})


def asks_for_json(params: StructuredOutputsParams | None) -> bool:
    return params is not None and (params.json is not None or bool(params.json_object))
