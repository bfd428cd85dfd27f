"""The functions that a request offers, and the form in which a chat template has the model call them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

# json:  <tool_call>{"name": ..., "arguments": {...}}</tool_call>           Qwen2.5 and Qwen3
# tags:  <tool_call><function=f><parameter=p>...</parameter></function>...  Qwen3.5
# llama: {"name": ..., "parameters": {...}}                                 Llama 3
CallForm = Literal["json", "tags", "llama"]
Schema = Mapping[str, Any]

_MAX_REFERENCES = 16
_MAX_BRANCHES = 32


def call_form_of(template: str) -> CallForm:
    """A template that knows no tools gets the JSON form, which a grammar can still enforce."""
    if "<tool_call>" in template:
        return "tags" if "<function=" in template else "json"
    return "llama" if '"parameters"' in template.replace("\\", "") and "ipython" in template else "json"


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Schema
    strict: bool = False

    def resolve(self, schema: Any) -> Schema:
        """`schema`, a part of the parameters, with a local $ref at its top followed."""
        for _ in range(_MAX_REFERENCES):
            if not (isinstance(schema, dict) and str(schema.get("$ref")).startswith("#")):
                break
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
        parts = [[part] for part in branches_of(schema, "allOf")] + [branches_of(schema, "anyOf", "oneOf")]
        for choices in filter(None, parts if depth < 2 else ()):
            others = [form for choice in choices for form in self.forms(choice or {}, depth + 1)][:_MAX_BRANCHES]
            forms = [(a | b, [*needs, *more]) for a, needs in forms for b, more in others][:_MAX_BRANCHES]
        return forms

    @cached_property
    def properties(self) -> dict[str, Schema]:
        return {name: schema for properties, _ in self.forms() for name, schema in properties.items()}

    def types_of(self, schema: Schema, depth: int = 0) -> set[str]:
        """The JSON types that `schema` names; empty if it leaves them open."""
        if named := schema.get("type"):
            return set(map(str, named)) if isinstance(named, list) else {str(named)}
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            return set(map(json_type, values))
        branches = branches_of(schema, "anyOf", "oneOf", "allOf") if depth < 2 else []
        return {name for branch in branches for name in self.types_of(self.resolve(branch), depth + 1)}


def branches_of(schema: Schema, *keywords: str) -> list[Any]:
    return next((schema[key][:_MAX_BRANCHES] for key in keywords if isinstance(schema.get(key), list)), [])


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


@dataclass(frozen=True)
class Toolbox:
    functions: Mapping[str, Function]  # those that may be called
    form: CallForm
    required: bool = False
    parallel: bool = True
