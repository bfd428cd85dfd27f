"""Makes sure that output which fits a JSON schema's grammar is valid under the schema.

A grammar reads `oneOf` as `anyOf`, which is the same only if no value fits two branches. Where that cannot be shown, a
branch for objects is narrowed, by forbidding a key that the other requires. What is still in doubt is refused.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from headrace.core.errors import RequestError
from headrace.text.tools import json_type

Parts = Sequence[Mapping[str, Any]]  # schemas that all hold of one value

_TYPES = frozenset(["null", "boolean", "number", "string", "array", "object"])
_NOTHING: Mapping[str, Any] = {"enum": []}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_VALUES = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_MAX_DEPTH = 6
_MAX_STEPS = 200_000


def exclusive_schema(schema: Mapping[str, Any], *, strict: bool = True) -> Mapping[str, Any]:
    """`schema`, or one that allows less. Without `strict`, only a oneOf is ever refused."""
    try:
        return dict(_Prover(schema, strict).narrowed(schema, "#"))
    except RecursionError:
        raise RequestError("The schema is nested too deeply. Simplify it.") from None


class _Prover:
    """Each answer errs towards saying that a value may fit. Malformed keywords are left for llguidance to refuse."""

    def __init__(self, root: Mapping[str, Any], strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._num_steps = 0

    def narrowed(self, schema: Any, place: str) -> Any:
        if isinstance(schema, list):
            return [self.narrowed(one, f"{place}/{index}") for index, one in enumerate(schema)]
        if not isinstance(schema, Mapping):
            return schema
        result = dict(schema)
        for key, value in schema.items():
            if key in _SCHEMA_MAPS and isinstance(value, dict):
                result[key] = {name: self.narrowed(one, f"{place}/{key}/{name}") for name, one in value.items()}
            elif key in _SCHEMA_VALUES:
                result[key] = self.narrowed(value, f"{place}/{key}")
        if isinstance(schema.get("oneOf"), list):
            result["oneOf"] = list(map(_without_keys, result["oneOf"], self._keys_to_forbid(schema, place)))
        # A grammar counts a key that is written twice as two.
        if self._strict and _largest([schema], "minProperties", 0) > 1 + len(_required(self._parts(schema))):
            raise RequestError(f"minProperties at {place[:200]} cannot be enforced. List the keys under required.")
        return result

    def _keys_to_forbid(self, schema: Mapping[str, Any], place: str) -> list[set[str]]:
        """For each branch of its `oneOf`."""
        shared = self._parts({key: value for key, value in schema.items() if key != "oneOf"})
        branches = [[*shared, *self._parts(branch)] for branch in schema["oneOf"]]
        forbidden: list[set[str]] = [set() for _ in branches]
        listed = list(map(_values, branches))
        if None not in listed:  # a long list of constants need not be compared in pairs
            values = [value for one in listed for value in one or ()]
            if len(set(values)) == len(values):
                return forbidden
        for (index, own), (other_index, other) in itertools.permutations(enumerate(branches), 2):
            if self._are_disjoint(own, other, _MAX_DEPTH):
                continue
            telling = _required(other) - _required(own)
            if not telling or _types(own) & _types(other) != {"object"}:
                raise RequestError(
                    f"Branches {index} and {other_index} of the oneOf at {place[:200]} may both fit one value, which "
                    "cannot be ruled out. Use anyOf, or give each a required property with a const of its own."
                )
            declared = {name for part in own for name in _mapping(part, "properties")}
            forbidden[index].add(min(telling - declared or telling))
        return forbidden

    def _parts(self, schema: Any, depth: int = _MAX_DEPTH) -> list[Mapping[str, Any]]:
        self._count(1)
        if not isinstance(schema, Mapping) or not depth:
            return [_NOTHING] if schema is False else []
        others = [self._target(schema.get("$ref")), *_list(schema, "allOf")]
        return [schema, *(part for other in others if other is not None for part in self._parts(other, depth - 1))]

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        target: Any = self._root
        for key in unquote(reference).split("/")[1:]:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        return target

    def _count(self, num_steps: int) -> None:
        self._num_steps += num_steps
        if self._num_steps > _MAX_STEPS:
            raise RequestError("The schema's oneOf has too many branches to compare. Use anyOf.")

    def _are_disjoint(self, first: Parts, second: Parts, depth: int) -> bool:
        both = [*first, *second]
        self._count(1 + sum(1 + (len(_list(part, "enum")) + len(_list(part, "required"))) // 16 for part in both))
        values = _values(both)
        kinds = _types(both) if values is None else {kind for kind, _ in values}
        if not any(self._may_fit(kind, first, second, depth) for kind in kinds):
            return True
        return bool(depth) and any(
            all(self._are_disjoint(case, other, depth - 1) for case in cases)
            for own, other in ((first, second), (second, first))
            for cases in self._unions(own)
        )

    def _unions(self, parts: Parts) -> Iterator[Iterator[Parts]]:
        """For each union among `parts`, the cases that it splits them into."""
        for part, keyword in itertools.product(parts, ("anyOf", "oneOf")):
            if branches := _list(part, keyword):
                rest = [{**one, keyword: None} if one is part else one for one in parts]
                yield iter([[*rest, *self._parts(branch)] for branch in branches])

    def _may_fit(self, kind: str, first: Parts, second: Parts, depth: int) -> bool:
        """Whether a value of this type may fit both."""
        both = [*first, *second]
        if kind == "number":
            low, high = _largest(both, "minimum", -math.inf), _smallest(both, "maximum")
            above, below = _largest(both, "exclusiveMinimum", -math.inf), _smallest(both, "exclusiveMaximum")
            return low <= high and low < below and above < min(high, below)
        if kind == "string":
            return _largest(both, "minLength", 0) <= _smallest(both, "maxLength")
        if kind == "array":
            return _largest(both, "minItems", 0) <= _smallest(both, "maxItems")
        if kind == "object" and depth:
            return not any(
                self._are_disjoint(self._property(first, name), self._property(second, name), depth - 1)
                for name in sorted(_required(both))
            )
        return True

    def _property(self, parts: Parts, name: str) -> Parts:
        def schema_in(part: Mapping[str, Any]) -> Any:
            other = True if "patternProperties" in part else part.get("additionalProperties")
            return _mapping(part, "properties").get(name, other)

        return [found for part in parts for found in self._parts(schema_in(part))]


def _without_keys(branch: Any, keys: set[str]) -> Any:
    if not keys:
        return branch
    branch = branch if isinstance(branch, dict) else {}
    return {**branch, "allOf": [*_list(branch, "allOf"), {"properties": dict.fromkeys(sorted(keys), False)}]}


def _list(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _mapping(schema: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    return value if isinstance(value := schema.get(keyword), Mapping) else {}


def _required(parts: Parts) -> set[str]:
    return {name for part in parts for name in _list(part, "required") if isinstance(name, str)}


def _largest(parts: Parts, keyword: str, default: float) -> float:
    return max((part[keyword] for part in parts if type(part.get(keyword)) in (int, float)), default=default)


def _smallest(parts: Parts, keyword: str) -> float:
    return min((part[keyword] for part in parts if type(part.get(keyword)) in (int, float)), default=math.inf)


def _kind(name: object) -> str:
    return "number" if name == "integer" else str(name)


def _types(parts: Parts) -> frozenset[str]:
    named = (_list(part, "type") or [part["type"]] for part in parts if "type" in part)
    return _TYPES.intersection(*(map(_kind, names) for names in named))


def _values(parts: Parts) -> set[tuple[str, object]] | None:
    """The only values that may fit, each with its type. None if they are not listed."""
    lists = [part["enum"] for part in parts if isinstance(part.get("enum"), list)]
    lists += [[part["const"]] for part in parts if "const" in part]
    if not lists:
        return None
    types = _types(parts)
    return {value for value in set.intersection(*(set(map(_key, one)) for one in lists)) if value[0] in types}


def _key(value: Any) -> tuple[str, object]:
    """Equal for values that JSON Schema calls equal, such as [1] and [1.0]."""
    if isinstance(value, list | dict):
        return json_type(value), json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
    return _kind(json_type(value)), value
