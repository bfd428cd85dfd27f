"""The functions that a request offers."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from headrace.core.errors import RequestError

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool
Schema = Mapping[str, Any]

_MAX_REFERENCES = 16
_MAX_BRANCHES = 32
MAX_EXPANDED_ENTRIES = 500_000
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Expansion:
    """Counts the work of following references and unions, which can multiply a small schema. Tools share one."""

    def __init__(self) -> None:
        self._num_entries = 0

    def count(self, num_entries: int) -> None:
        self._num_entries += num_entries
        if self._num_entries > MAX_EXPANDED_ENTRIES:
            raise RequestError(
                f"The schemas' references and unions expand beyond the limit of {MAX_EXPANDED_ENTRIES} entries. "
                "Simplify them."
            )


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Schema
    strict: bool = False
    expansion: Expansion = field(default_factory=Expansion)
    input_grammar: str = ""  # in Lark, of a custom tool's input

    def resolve(self, schema: Any) -> Schema:
        """`schema`, a part of the parameters, with a local $ref at its top followed."""
        for _ in range(_MAX_REFERENCES):
            self.expansion.count(1 + len(schema) if isinstance(schema, dict) else 1)
            if not (isinstance(schema, dict) and is_local_reference(schema.get("$ref"))):
                break
            self.expansion.count(len(schema["$ref"]) // 4)
            target: Any = self.parameters
            for key in schema["$ref"].split("/")[1:]:
                target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            if not isinstance(target, dict):
                break
            schema = target | {key: value for key, value in schema.items() if key != "$ref"}
        return schema if isinstance(schema, dict) else {}

    def forms(self, schema: Any = None, depth: int = 0) -> list[tuple[dict[str, Schema], list[str]]]:
        """The properties and the required names of each alternative that the parameters allow."""
        schema = self.resolve(self.parameters if schema is None else schema)
        listed, required = schema.get("properties"), schema.get("required")
        own = {name: self.resolve(one) for name, one in listed.items()} if isinstance(listed, dict) else {}
        forms = [(own, [name for name in required if isinstance(name, str)] if isinstance(required, list) else [])]
        self.expansion.count(len(required) if isinstance(required, list) else 0)
        parts = [[part] for part in branches_of(schema, "allOf")] + [branches_of(schema, "anyOf", "oneOf")]
        for choices in filter(None, parts if depth < 2 else ()):
            others = [form for choice in choices for form in self.forms(choice or {}, depth + 1)][:_MAX_BRANCHES]
            pairs = list(itertools.islice(itertools.product(forms, others), _MAX_BRANCHES))
            self.expansion.count(sum(len(part) for pair in pairs for form in pair for part in form))
            forms = [(a | b, [*needs, *more]) for (a, needs), (b, more) in pairs]
        return forms

    def parameter_types(self) -> dict[str, set[str]]:
        types: dict[str, set[str]] = {}
        for properties, _ in self.forms():
            for name, schema in properties.items():
                types.setdefault(name, set()).update(self.types_of(schema))
        return types

    def types_of(self, schema: Schema, depth: int = 0) -> set[str]:
        """The JSON types that `schema` names; empty if it leaves them open."""
        if named := schema.get("type"):
            names = named[:_MAX_BRANCHES] if isinstance(named, list) else [named]
            return {name for name in names if isinstance(name, str)}
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            self.expansion.count(len(values))
            return set(map(json_type, values))
        branches = branches_of(schema, "anyOf", "oneOf", "allOf") if depth < 2 else []
        return {name for branch in branches for name in self.types_of(self.resolve(branch), depth + 1)}


def is_local_reference(target: Any) -> bool:
    return isinstance(target, str) and target.startswith("#")


def branches_of(schema: Schema, *keywords: str) -> list[Any]:
    return next((schema[key][:_MAX_BRANCHES] for key in keywords if isinstance(schema.get(key), list)), [])


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


@dataclass(frozen=True)
class Toolbox:
    functions: Mapping[str, Function]  # those that may be called
    required: bool = False
    parallel: bool = True
    is_narrowed: bool = False  # whether the prompt shows other functions too

    @property
    def forced_custom(self) -> Function | None:
        """The function that must be called, if there is only one and its input has a grammar."""
        if not self.required or len(self.functions) != 1:
            return None
        (function,) = self.functions.values()
        return function if function.input_grammar else None

    def find(self, written: str) -> Function | None:
        """The function that a model means by this name, which may have the wrong prefix, namespace or case."""
        if written in self.functions:
            return self.functions[written]
        plain = written.strip().removeprefix("functions.").casefold()
        alike = self._by_folded_name.get(plain, [])
        return alike[0] if len(alike) == 1 else None

    @cached_property
    def _by_folded_name(self) -> dict[str, list[Function]]:
        found: dict[str, list[Function]] = {}
        for name, function in self.functions.items():
            found.setdefault(name.casefold(), []).append(function)
        shortened: dict[str, list[Function]] = {}
        for name, function in self.functions.items():
            namespace, _, member = name.casefold().rpartition("__")
            for spelling in (member, f"{namespace}.{member}") if namespace and member else ():
                shortened.setdefault(spelling, []).append(function)
        return shortened | found

    @cached_property
    def parameter_types(self) -> dict[str, dict[str, set[str]]]:
        """By function and parameter, for values that are written as untyped text."""
        return {name: one.parameter_types() for name, one in self.functions.items()}
