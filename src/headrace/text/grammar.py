"""Writes llguidance grammars for structured outputs, and checks the size of any grammar."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.core.structured import StructuredOutputsParams
from headrace.text.enforced_schema import Trials, enforced_schema, objects_in
from headrace.text.exclusive_schema import exclusive_schema
from headrace.text.gbnf import gbnf_as_lark
from headrace.text.messages import plain_data

MAX_GRAMMAR_BYTES = 1 << 20
# llguidance recurses along references, and takes quadratic time in an object's properties.
_MAX_RULES, _MAX_REFERENCES, _MAX_OBJECT_PROPERTIES, _MAX_PROPERTIES = 4096, 1024, 1024, 10_000
# Its converter of GBNF is in Python, and passes over the whole grammar up to once for each rule.
_MAX_GBNF_BYTES, _MAX_GBNF_RULES = 1 << 16, 512
# Its own test for Lark is quadratic in blank lines, and holds the GIL.
_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|\??start[ \t]*:)", re.MULTILINE)
ANY_TEXT = "/(?s:.*)/"

# A Lark grammar that refers to others as @name, and those others. The first is the whole.
Grammars = list[dict[str, Any]]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(*markers: str) -> str:
    """An expression for a terminal: any text that holds none of them."""
    # With one complement for each of four markers, llguidance's lexer runs out of room.
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(literal, markers))}) {ANY_TEXT})" if markers else ANY_TEXT


def lark(name: str, *rules: str) -> dict[str, Any]:
    return {"name": name, "lark_grammar": "\n".join(rules)}


def json_grammar(
    name: str, schema: Mapping[str, Any], *, compact: bool = False, strict: bool = True, trials: Trials | None = None
) -> dict[str, Any]:
    """Without `strict`, keywords that cannot be enforced are passed over, not refused. oneOf is read as anyOf."""
    # Unbounded whitespace would let a model that is stuck write it until max_tokens.
    spacing: dict[str, Any] = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,16}"}
    if compact:
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    options = {**spacing, "coerce_one_of": True, "lenient": not strict}
    return {
        "name": name,
        "json_schema": enforced_schema(schema, strict=strict, trials=trials) | {"x-guidance": options},
    }


def structured_grammar(params: StructuredOutputsParams) -> Grammars:
    from llguidance import regex_to_lark

    check_size(len(params.regex or params.grammar or "") + sum(len(one) + 5 for one in params.choice or ()))
    if params.regex is not None:
        return [lark("output", f"start: /{regex_to_lark(params.regex)}/" if params.regex else 'start: ""')]
    if params.choice is not None:
        return [lark("output", "start: CHOICE", "CHOICE: " + " | ".join(map(literal, params.choice)))]
    if params.grammar is not None:
        return [lark("output", _as_lark(params.grammar))]
    schema = exclusive_schema(_schema_of(params), strict=params.strict)
    return [json_grammar("output", schema, compact=params.disable_any_whitespace, strict=params.strict)]


def serialize(grammars: Grammars) -> str:
    check_size(len(text := json.dumps({"grammars": grammars})))
    objects = list(objects_in(grammars))
    properties = [len(one["properties"]) for one in objects if isinstance(one.get("properties"), dict)]
    _at_most("lines of rules", sum(grammar.get("lark_grammar", "").count("\n") for grammar in grammars), _MAX_RULES)
    _at_most("different $refs", len({str(one["$ref"]) for one in objects if "$ref" in one}), _MAX_REFERENCES)
    _at_most("properties in one object", max(properties, default=0), _MAX_OBJECT_PROPERTIES)
    _at_most("properties", sum(properties), _MAX_PROPERTIES)
    return text


def check_size(num_bytes: int) -> None:
    _at_most("bytes or more", num_bytes, MAX_GRAMMAR_BYTES)


def _at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"The schema or grammar has {count} {what}, but the limit is {limit}. Simplify it.")


@functools.lru_cache(maxsize=4)  # each prompt of a request asks again
def _as_lark(source: str) -> str:
    if _LARK_START.search(source):
        return source
    _at_most("bytes of GBNF", len(source), _MAX_GBNF_BYTES)
    _at_most("GBNF rules", source.count("::="), _MAX_GBNF_RULES)
    return gbnf_as_lark(source)


def _schema_of(params: StructuredOutputsParams) -> Mapping[str, Any]:
    if params.json is None:
        return {"type": "object"}
    if not isinstance(params.json, str):
        schema = plain_data("The schema", params.json)
    else:
        check_size(len(params.json))
        try:
            schema = json.loads(params.json)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The schema is not valid JSON ({error}). Correct it.") from None
    if not isinstance(schema, dict):
        raise RequestError(f"The schema must be a JSON object, but is {show(schema)}.")
    return schema
