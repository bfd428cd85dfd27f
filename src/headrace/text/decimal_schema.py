"""Rewrites the schema of Pydantic's Decimal, a number or a text, so that a grammar allows only what it accepts.

Pydantic 2.12 and 2.13 give the text a pattern with lookaheads. Earlier and later versions give it none.
"""

import re
from collections.abc import Mapping
from typing import Any

from headrace.text.tools import NUMBER_KEYWORDS

_BEGINNING = "^(?!^[-+.]*$)[+-]?0*"
_WHOLE_DIGITS = re.compile(r"\(\?:\\d\{0,(\d{1,2})\}")
_PLACES = re.compile(r"\\\.\??\\d\{0,(\d{1,2})\}")
_USUAL_DIGITS = 28  # the precision of Python's decimals
_MAX_NUMBER_DIGITS, _MAX_NUMBER_PLACES = 15, 8  # that llguidance can count in a number


def without_decimal_pattern(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """`schema`, or for a Decimal one that allows only values which Pydantic accepts."""
    if _is_decimal(schema):
        forms = [
            (f"[0-9]{{1,{whole}}}" if whole else "0") + (rf"(\.[0-9]{{1,{places}}})?" if places else "")
            for whole, places in _digits(schema["pattern"])
        ]
        return {**schema, "pattern": f"^[+-]?({'|'.join(forms)})$"}
    branches = schema.get("anyOf")
    if not isinstance(branches, list) or len(branches) < 2:
        return schema
    number, text, *others = branches
    if not (isinstance(number, Mapping) and number.get("type") == "number"):
        return schema
    # Only the number states the bounds, and only the text states the digits.
    has_bounds = any(key in number for key in NUMBER_KEYWORDS)
    if has_bounds and text == {"type": "string"} and "title" in schema:  # without bounds it could be `float | str`
        return {**schema, "anyOf": [number, *others]} if others in ([], [{"type": "null"}]) else schema
    if not _is_decimal(text):
        return schema
    numbers = [{"allOf": [number, _number_of(*digits)]} for digits in _digits(text["pattern"])]
    texts = [] if has_bounds else [without_decimal_pattern(text)]
    return {**schema, "anyOf": [*numbers, *texts, *others]}


def _is_decimal(schema: Any) -> bool:
    return isinstance(schema, Mapping) and str(schema.get("pattern")).startswith(_BEGINNING)


def _digits(pattern: str) -> list[tuple[int, int]]:
    """The ways to share the digits: how many may come before the point, and how many after it."""
    whole, places = _WHOLE_DIGITS.search(pattern), _PLACES.search(pattern)
    if whole and not places:  # max_digits alone
        return [(int(whole[1]) - count, count) for count in range(min(int(whole[1]), _MAX_NUMBER_PLACES) + 1)]
    return [(int(whole[1]) if whole else _USUAL_DIGITS, int(places[1]) if places else _USUAL_DIGITS)]


def _number_of(whole: int, places: int) -> dict[str, Any]:
    limit = 10 ** min(whole, _MAX_NUMBER_DIGITS)
    bounds = {"type": "number", "exclusiveMinimum": -limit, "exclusiveMaximum": limit}
    return (
        bounds if places >= _USUAL_DIGITS else bounds | {"multipleOf": float(f"1e-{min(places, _MAX_NUMBER_PLACES)}")}
    )
