"""The grammar of a schema's values in the form that `quoted_values` reads."""

import json
import re
from collections.abc import Mapping
from typing import Any

from headrace.text.enforced_schema import enforced_schema
from headrace.text.exclusive_schema import exclusive_schema
from headrace.text.grammar import literal, text_without
from headrace.text.loose_json import dump
from headrace.text.patterns import for_whole_text
from headrace.text.tool_grammar import CallWriter
from headrace.text.tools import NUMBER_KEYWORDS, Function, Schema, json_type

_BARE_KEY = re.compile(r"""[^\s"'{}\[\]:,<]+(?: +[^\s"'{}\[\]:,<]+)*""")
_ANNOTATIONS = frozenset(["title", "description", "default", "examples", "deprecated", "$schema", "$defs", "$comment"])
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    "number": set(NUMBER_KEYWORDS),
}
_KNOWN = frozenset(["type", *(keyword for keywords in _KEYWORDS.values() for keyword in keywords)])
_SCALARS = {
    "null": '"null"',
    "boolean": "/true|false/",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/",
}
_MAX_DEPTH = 32  # below which values are written as JSON


class QuotedGrammar:
    """Writes one function's arguments. A part of its schema with keywords that are not known here is written as JSON.

    Keys come in alphabetical order, as in the history that the models are trained on.
    """

    def __init__(self, writer: CallWriter, function: Function, quote: str) -> None:
        self._writer, self._function, self._quote = writer, function, quote
        self._root: Schema = {}
        self._rule_names: dict[str, str] = {}  # by reference

    def arguments(self, schema: Schema) -> str:
        strict = self._function.strict
        self._writer.counted(json.dumps(schema))
        exclusive = exclusive_schema(schema) if strict else schema
        self._root = enforced_schema(exclusive, strict=strict, trials=self._writer.trials)
        if strict:  # no rule refers to this schema, but llguidance refuses what it could not enforce
            self._writer.json_value(schema, self._function)
        return self._value(self._root, 0)

    def _value(self, schema: Any, depth: int) -> str:
        keywords = {key for key in schema if key not in _ANNOTATIONS} if isinstance(schema, Mapping) else None
        if schema is True or keywords == set():
            return self._anything()
        written = None if keywords is None or depth > _MAX_DEPTH else self._natively(schema, keywords, depth + 1)
        if written is not None:
            return written
        inside = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
        definitions = {"$defs": self._root["$defs"]} if "$defs" in self._root else {}
        return self._writer.json_value({**inside, **definitions}, self._function)

    def _natively(self, schema: Schema, keywords: set[str], depth: int) -> str | None:
        named = schema.get("type")
        kinds = named if isinstance(named, list) else [named] if named else []
        if keywords - {"type"} == {"$ref"} and (not kinds or schema is self._root):
            return self._reference(schema["$ref"], depth)
        if keywords in ({"anyOf"}, {"oneOf"}) and isinstance(branches := schema[min(keywords)], list) and branches:
            return "(" + " | ".join(self._value(branch, depth) for branch in branches) + ")"
        if keywords - {"type"} in ({"enum"}, {"const"}):
            return self._constants([schema["const"]] if "const" in schema else schema["enum"], kinds)
        if not kinds and "properties" in keywords:
            kinds = ["object"]
        if not kinds or not keywords <= _KNOWN:
            return None
        choices = [self._of_type(str(kind), schema, depth) for kind in kinds]
        return None if None in choices else "(" + " | ".join(filter(None, choices)) + ")"

    def _reference(self, reference: str, depth: int) -> str:
        if reference not in self._rule_names:
            self._rule_names[reference] = name = self._writer.new_rule_name()
            value = self._value(self._root["$defs"][reference.rpartition("/")[2]], depth)
            self._writer.definitions.append(f"{name}: {value}")
        return self._rule_names[reference]

    def _constants(self, values: Any, kinds: list[Any]) -> str | None:
        if not isinstance(values, list) or any(
            isinstance(one, list | dict) or self._quote in str(one) for one in values
        ):
            return None
        kinds = [*kinds, "integer"] if "number" in kinds else kinds
        texts = [
            self._quote + value + self._quote if isinstance(value, str) else dump(value)
            for value in values
            if not kinds or json_type(value) in kinds
        ]
        return self._writer.terminal(" | ".join(map(literal, texts))) if texts else None

    def _of_type(self, kind: str, schema: Schema, depth: int) -> str | None:
        if kind in _SCALARS:
            is_bounded = kind in ("integer", "number") and not _KEYWORDS["number"].isdisjoint(schema)
            return self._writer.json_value({**schema, "type": kind}, self._function) if is_bounded else _SCALARS[kind]
        if kind == "string":
            return self._string(schema)
        if kind == "array":
            return self._array(schema, depth)
        return self._object(schema, depth) if kind == "object" else None

    def _string(self, schema: Schema) -> str | None:
        """llguidance runs out of room if a long count is joined with the condition that a text has no marker.

        So a counted string ends lazily, at the first marker that its least length allows, and none can begin sooner.
        """
        from llguidance import regex_to_lark

        quote, pattern = literal(self._quote), schema.get("pattern", "")
        counts = _counts(schema, "minLength", "maxLength")
        if counts is None or not isinstance(pattern, str) or "<" in pattern:
            return None
        low, high = counts

        def repeated(characters: str, least: int, num_before: int) -> str:
            return f"{characters}{{{least},{'' if high is None else high - num_before}}}"

        if pattern:
            text = f"/{regex_to_lark(for_whole_text(pattern), 'dw')}/ & /{repeated('[^<]', low, 0)}/"
            return self._writer.terminal(f"{quote} ({text}) {quote}")
        if counts == (0, None):
            return self._writer.terminal(f"{quote} ({text_without(self._quote)}) {quote}")
        texts = [f"[^<]{{{low}}}{repeated('.', 0, low)}"]
        if low and high != 1:
            num_first = max(low, 2)
            texts.append(f"<[^|<][^<]{{{num_first - 2}}}{repeated('.', 0, num_first)}")
        name = self._writer.new_rule_name()
        self._writer.definitions.append(f"{name}[lazy]: {quote} /(?s:{'|'.join(texts)})/ {quote}")
        return name

    def _array(self, schema: Schema, depth: int) -> str | None:
        counts, items = _counts(schema, "minItems", "maxItems"), schema.get("items", True)
        if counts is None or counts[1] == 0 or not (items is True or isinstance(items, Mapping)):
            return None
        (low, high), item = counts, self._writer.rule(self._value(items, depth))
        later = "" if high == 1 else f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}'
        return f'"[" ({item} {later}){"" if low else "?"} "]"'

    def _object(self, schema: Schema, depth: int) -> str | None:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        if not (isinstance(properties, Mapping) and isinstance(required, list)):
            return None
        if others is not False:
            return None if properties or required else self._mapping(self._value(others, depth))
        names = sorted((name for name in properties if properties[name] is not False), key=str.lower)
        if not all(name in names for name in required) or not all(map(_BARE_KEY.fullmatch, names)):
            return None
        entries, may_be_empty = "", True  # an expression for one or more of the properties so far
        for name in names:
            entry = self._writer.rule(f"{literal(name + ':')} {self._value(properties[name], depth)}")
            if not entries:
                entries = entry
            elif not may_be_empty:
                entries += f' ("," {entry})' + "?" * (name not in required)
            elif name in required:
                entries = f'({entries} ",")? {entry}'
            else:
                entries = self._writer.rule(f'{entries} ("," {entry})? | {entry}')
            may_be_empty = may_be_empty and name not in required
        return f'"{{" ({entries}){"?" * may_be_empty} "}}"' if entries else '"{" "}"'

    def _mapping(self, value: str) -> str:
        entry = self._writer.rule(rf"/[\w.$@-]{{1,64}}:/ {value}")
        return f'"{{" ({entry} ("," {entry})*)? "}}"'

    def _anything(self) -> str:
        if "" not in self._rule_names:
            self._rule_names[""] = name = self._writer.new_rule_name()
            scalars = [_SCALARS[kind] for kind in ("null", "boolean", "number")]
            choices = [*scalars, self._string({}), f'"[" ({name} ("," {name})*)? "]"', self._mapping(name)]
            self._writer.definitions.append(f"{name}: {' | '.join(filter(None, choices))}")
        return self._rule_names[""]


def _counts(schema: Schema, least: str, most: str) -> tuple[int, int | None] | None:
    """Nothing if they are malformed."""
    low, high = schema.get(least, 0), schema.get(most)
    is_usual = type(low) is int and low >= 0 and (high is None or (type(high) is int and high >= low))
    return (low, high) if is_usual else None
