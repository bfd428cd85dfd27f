"""Reads a request's JSON, having first measured it: decoding holds the GIL, and makes 25 bytes of objects from one."""

from typing import Any

import msgspec
import numpy as np

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.server import limits
from headrace.text.surrogates import without_lone_surrogates

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def parse_object(data: bytes) -> dict[str, Any]:
    """A reply could hold neither NaN nor a lone surrogate, so the first is refused and the second becomes U+FFFD."""
    if len(data) > limits.MAX_CONTAINERS or data.count(b"[") + data.count(b"{") > limits.MAX_NESTING:
        _check_structure(data)
    try:
        value = _decode(data.decode("utf-8-sig"))
    except (msgspec.DecodeError, ValueError) as error:
        raise RequestError(f"The request is not valid JSON in UTF-8 ({error}). Correct it.") from None
    if not isinstance(value, dict):
        raise RequestError(f"The request must be a JSON object, but is {show(value)}.")
    return value


def _decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return msgspec.json.decode(without_lone_surrogates(text))


def _check_structure(data: bytes) -> None:
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    limits.at_most("JSON strings", int(np.count_nonzero(quotes)) // 2, limits.MAX_STRINGS)
    outside = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    brackets = outside[outside != ord(",")]
    limits.at_most("JSON values", 1 + len(outside) - len(brackets), limits.MAX_VALUES)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    limits.at_most("JSON lists and objects", int(np.count_nonzero(opens)), limits.MAX_CONTAINERS)
    steps = np.where(opens[: 2 * limits.MAX_CONTAINERS], 1, -1)  # with more brackets than that, it is not JSON
    limits.at_most("levels of nesting", int(steps.cumsum().max(initial=0)), limits.MAX_NESTING)
