"""Rewrites a JSON schema into the one that a grammar enforces.

An object gets only the keys that it declares, since a model that may invent keys often never stops. Formats become
exact patterns. Unless the schema is strict, what llguidance would refuse is relaxed.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.core.log import log_rarely
from headrace.text.decimal_schema import without_decimal_pattern
from headrace.text.patterns import FORMATS, FORMATS_OF_ANY_TEXT, without_lookarounds
from headrace.text.tools import NUMBER_KEYWORDS, Expansion, Schema

_UNIONS = ("allOf", "anyOf", "oneOf")
_INNER = ("items", "prefixItems", "additionalItems", "additionalProperties")
_FOR_REFERENCES = ("$defs", "definitions", "$id", "$anchor")
_ASKING_FOR_MORE = ("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames")
_NAMING_KEYS_OTHERWISE = ("if", "dependencies", "dependentRequired", "dependentSchemas", "const", "enum")
_PASSED_OVER = ("uniqueItems", "contains", "not", "if", "dependentRequired", "dependentSchemas", "propertyNames")
_MAX_TRIALS = 256
_TRIAL_FUEL = 100_000
_MAX_ARRANGEMENTS = 512  # of a set's values. Five have 326


def enforced_schema(schema: Schema, *, strict: bool, trials: "Trials | None" = None) -> dict[str, Any]:
    try:
        return _Rewriter(schema, strict, trials or Trials()).whole()
    except RecursionError:
        raise RequestError("The schema is nested too deeply. Simplify it.") from None


class Trials:
    """Asks llguidance whether it can enforce a few keywords. Each answer takes time, so a request gets only so many."""

    def __init__(self) -> None:
        self._asked: set[str] = set()

    def passes(self, schema: Schema) -> bool:
        text = json.dumps({"grammars": [{"json_schema": schema}]})
        if text not in self._asked and len(self._asked) >= _MAX_TRIALS:
            return False
        self._asked.add(text)
        return _compiles(text)

    def relaxed_pattern(self, pattern: Any) -> str | None:
        """As much of it as can be enforced, if any."""
        relaxed = without_lookarounds(pattern) if isinstance(pattern, str) else None
        if relaxed is not None and not self.passes({"type": "string", "pattern": relaxed}):
            relaxed = None
        if relaxed != pattern:
            _notice(f"all of the pattern {show(pattern)}")
        return relaxed


def _compiles(grammar: str) -> bool:
    import llguidance

    limits = llguidance.LLParserLimits(initial_lexer_fuel=_TRIAL_FUEL)
    return not llguidance.LLMatcher.validate_grammar(grammar, limits=limits)


def _notice(what: str) -> None:
    log_rarely("A schema that is not strict is followed without %s, which cannot be enforced.", what)


class _Rewriter:
    """Malformed keywords are left for llguidance to refuse.

    A schema that is joined with others, as by allOf, must allow their keys, so it is not closed. A definition may be
    used both ways, and so the result has definitions of its own: one for each reference and way.
    """

    def __init__(self, root: Schema, strict: bool, trials: Trials) -> None:
        self._root = root
        self._strict = strict
        self._trials = trials
        self._expansion = Expansion()
        self._names: dict[tuple[int, bool], str] = {}
        self._pending: list[tuple[str, Any, bool]] = []

    def whole(self) -> dict[str, Any]:
        result, definitions = self._rewrite(self._root, closes=True), {}
        while self._pending:  # a chain of references may be longer than the stack is deep
            name, target, closes = self._pending.pop()
            definitions[name] = self._rewrite(target, closes=closes)
        return {**result, "$defs": definitions} if definitions else dict(result)

    def _rewrite(self, schema: Any, *, closes: bool) -> Any:
        if isinstance(schema, list):
            return [self._rewrite(one, closes=closes) for one in schema]
        if not isinstance(schema, Mapping):
            return schema
        if schema == {"not": {}}:  # as Zod writes a value that is left out
            return False
        schema = self._with_listed_keys(without_decimal_pattern(schema))
        result = {key: value for key, value in schema.items() if key not in _FOR_REFERENCES}
        is_joined = _num_descriptions(schema) > 1
        parts = list(self._parts(schema)) if is_joined and closes else [schema]
        shared = {name for part in parts[1:] for name in _properties(part)}
        for key, value in schema.items():
            if key in ("properties", "patternProperties") and isinstance(value, Mapping):
                result[key] = {
                    name: self._rewrite(one, closes=closes and name not in shared) for name, one in value.items()
                }
            elif key in _INNER or key in _UNIONS:
                result[key] = self._rewrite(value, closes=closes and not is_joined)
            elif key == "$ref":
                self._refer(result, closes=closes and not is_joined)
        if closes:
            _close(result, parts)
        if not self._strict:
            self._relax(result)
        elif result.pop("uniqueItems", False):
            self._keep_unique(schema, result)
        _spell_out_format(result)
        return result

    def _with_listed_keys(self, schema: Schema) -> Schema:
        """A mapping whose propertyNames are an enum, as for Dict[Literal[...], int], has optional properties."""
        names = schema.get("propertyNames")
        if isinstance(names, Mapping) and names.keys() == {"$ref"}:
            names = self._target(names["$ref"])
        if not isinstance(names, Mapping) or "properties" in schema or "patternProperties" in schema:
            return schema
        keys = [names["const"]] if "const" in names else names.get("enum")
        is_plain = names.keys() <= {"const", "enum", "type", "title", "description"}
        if not (is_plain and isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
            return schema
        rest = {key: value for key, value in schema.items() if key != "propertyNames"}
        values = schema.get("additionalProperties", True)
        self._expansion.count(len(keys) * len(json.dumps(values)) // 4)
        return rest | {"properties": dict.fromkeys(keys, values), "additionalProperties": False}

    def _keep_unique(self, schema: Schema, result: dict[str, Any]) -> None:
        """A grammar cannot remember which items it has had, so each arrangement of them is listed."""
        longest = schema["maxItems"] if type(schema.get("maxItems")) is int else None
        if longest in (0, 1):
            return
        items = schema.get("items")
        if isinstance(items, Mapping) and "$ref" in items:
            items = self._target(items["$ref"])
        values = items.get("enum") if isinstance(items, Mapping) else None
        is_plain = schema.get("type") == "array" and not schema.keys() & {"enum", "prefixItems"}
        if is_plain and isinstance(values, list) and all(type(value) in (str, int) for value in values):
            values = list(dict.fromkeys(values))
            lengths = range(len(values) + 1)[: None if longest is None else longest + 1]
            every = (list(one) for length in lengths for one in itertools.permutations(values, length))
            if len(arrangements := list(itertools.islice(every, _MAX_ARRANGEMENTS + 1))) <= _MAX_ARRANGEMENTS:
                self._expansion.count(len(arrangements) * len(json.dumps(values)) // 16)
                result["enum"] = arrangements
                return
        raise RequestError(
            "A strict schema can have uniqueItems, as for a Python set, only on an enum of up to five values. "
            "Use a list, or set strict to false, under which items may repeat."
        )

    def _refer(self, result: dict[str, Any], *, closes: bool) -> None:
        if (target := self._target(result["$ref"])) is not None:
            if (key := (id(target), closes)) not in self._names:
                self._names[key] = f"d{len(self._names)}"
                self._pending.append((self._names[key], target, closes))
            result["$ref"] = f"#/$defs/{self._names[key]}"
        elif not self._strict:
            _notice(f"the $ref {show(result.pop('$ref'))}")
        else:
            raise RequestError(
                f"The schema's $ref {show(result['$ref'])} is not within it. Add that part to its $defs."
            )

    def _target(self, reference: Any) -> Any:
        base, _, pointer = str(reference).partition("#")
        if pointer and not pointer.startswith("/"):
            return self._named.get(f"#{pointer}")
        target = self._named.get(base) if base else self._root
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if step.isdecimal() and int(step[:9]) < len(target) else None
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        return target if isinstance(target, Mapping | bool) else None

    @functools.cached_property
    def _named(self) -> dict[str, Any]:
        """The parts that have an $id or an $anchor, by the reference that names them."""
        keys = (("$id", ""), ("$anchor", "#"))
        return {
            mark + one[key]: one for one in objects_in(self._root) for key, mark in keys if type(one.get(key)) is str
        }

    def _parts(self, schema: Schema) -> Iterator[Schema]:
        """`schema`, and all that may describe the same value."""
        pending, seen = [schema], set()
        while pending:
            if isinstance(part := pending.pop(), Mapping) and id(part) not in seen:
                seen.add(id(part))
                yield part
                others = [one for key in _UNIONS if isinstance(part.get(key), list) for one in part[key]]
                self._expansion.count(1 + len(others) + len(_properties(part)) + len(_required(part)))
                pending += reversed([self._target(part["$ref"]), *others] if "$ref" in part else others)

    def _relax(self, result: dict[str, Any]) -> None:
        for key in [key for key, value in result.items() if value is None and key != "const"]:
            del result[key]
        if "pattern" in result and (pattern := self._trials.relaxed_pattern(result.pop("pattern"))):
            result["pattern"] = pattern
        for key in NUMBER_KEYWORDS:
            is_usual = key != "multipleOf" and type(result.get(key)) is int and abs(result[key]) < 1 << 53
            if key in result and not is_usual and not self._trials.passes({"type": "number", key: result[key]}):
                _notice(f"{key} {show(result.pop(key))}")
        if isinstance(patterns := result.get("patternProperties"), dict):
            trial = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
            if not self._trials.passes(trial):
                result["additionalProperties"] = {"anyOf": list(result.pop("patternProperties").values())}
                _notice("the patterns of patternProperties")
        for key in _PASSED_OVER:
            if result.pop(key, None):
                _notice(key)


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _properties(schema: Schema) -> Mapping[str, Any]:
    return listed if isinstance(listed := schema.get("properties"), Mapping) else {}


def _required(schema: Schema) -> list[str]:
    return (
        [name for name in names if isinstance(name, str)] if isinstance(names := schema.get("required"), list) else []
    )


def _num_descriptions(schema: Schema) -> int:
    """Of the shape of one value, all of which must hold."""
    has_own = any(key in schema for key in ("properties", "required", "minProperties", *_INNER, *_ASKING_FOR_MORE))
    num_joined = len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0
    return has_own + num_joined + sum(key in schema for key in ("$ref", "anyOf", "oneOf"))


def asks_for_more_keys(schema: Schema) -> bool:
    least = schema.get("minProperties")
    has_too_few = type(least) is int and least > len(_required(schema))
    keywords = (*_ASKING_FOR_MORE, *_NAMING_KEYS_OTHERWISE)
    return has_too_few or any(schema.get(key) not in (False, None) for key in keywords)


def _close(result: dict[str, Any], parts: list[Schema]) -> None:
    if "additionalProperties" in result or any(map(asks_for_more_keys, parts)) or not any(map(_properties, parts)):
        return
    names = [name for listed in (_properties, _required) for part in parts for name in listed(part)]
    own = _properties(result)
    result["properties"] = {name: own.get(name, True) for name in names}
    result["additionalProperties"] = False


def _spell_out_format(result: dict[str, Any]) -> None:
    name = str(result.get("format"))
    if name in FORMATS or name in FORMATS_OF_ANY_TEXT:
        del result["format"]
    if name in FORMATS and "pattern" not in result:
        result["pattern"] = FORMATS[name]
    elif name in FORMATS and isinstance(others := result.get("allOf", []), list):
        result["allOf"] = [*others, {"pattern": FORMATS[name]}]
