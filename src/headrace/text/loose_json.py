"""Reads JSON as models write it, and passes it on mended. Valid JSON is passed on exactly as it came.

It mends Python's quotes and words, bare keys, raw line breaks and stray quotes or backslashes in strings, trailing
commas, doubled braces and missing closing brackets. Any other fault is passed on, for the client to report.
"""

import json
import re
from collections.abc import Mapping, Set
from typing import Any

from headrace.text.scanner import BLANKS, Scan, Scanner, Sink
from headrace.text.tools import json_type

Types = Mapping[str, Set[str]]  # the JSON types of an object's values, by key

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_CLOSING = {"{": "}", "[": "]"}
_WORD_END = re.compile(r"""[ \t\r\n"'{}\[\],:<()]""")
_STRING_STOP = re.compile(r"""["'\\\x00-\x1f]""")
_CALL_END = re.compile(r"[\s}\]]*(</tool|</function|\Z)")
_MAX_CALL_END = 32
_CODE_POINT = re.compile("u[0-9a-fA-F]{4}")


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str) -> Any:
    """None if `text` is not JSON that can be written again as UTF-8."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value


def mended(text: str, types: Types | None = None) -> str:
    """`text` itself, unless it is one value."""
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(text.strip(BLANKS), last=True)

    def read() -> Scan[None]:
        if not (yield from read_value(scanner, pieces.append, types)) or (yield from scanner.peek()):
            pieces[:] = [text]

    next(read(), None)
    return "".join(pieces)


def as_one_of(types: Set[str], text: str) -> str | None:
    """The JSON of a value of one of `types`, other than a string, that `text` spells. Empty `types` allow any."""
    source = PYTHON_WORDS.get(text.strip(), text.strip())
    if types & {"array", "object"} and parse_json(source) is None:
        source = mended(source)
    value = parse_json(source)
    kinds = {"integer", "number"} if json_type(value) in ("integer", "number") else {json_type(value)}
    fits = kinds != {"string"} and (not types or kinds & types)
    return dump(value) if fits and (value is not None or source == "null") else None


def read_value(scanner: Scanner, sink: Sink, types: Types | None = None) -> Scan[bool]:
    """Returns whether the value ended. A string in an object is unquoted where `types` want what it holds instead."""
    brackets: list[str] = []  # that will close what is open; empty for a brace that was doubled
    previous, held, key = "", "", ""  # a comma is held until it is known not to be the last
    while next_one := (yield from scanner.peek()):
        expects_key = previous in ("{", ",") and brackets[-1] != "]"
        if next_one in BLANKS:
            blanks = yield from scanner.skip()
            sink("" if held else blanks)
            held += blanks if held else ""
            continue
        if not brackets and next_one in "}],:<()":
            return False
        if next_one == "<":  # the model has left its JSON
            sink("".join(reversed(brackets)) if previous != ":" else "")
            return previous != ":"
        if next_one in "}]":
            closing, held = brackets.pop(), ""
            sink(closing)
            if next_one == (closing or "}"):
                scanner.take()
        else:
            sink(held)
            held = ""
            if next_one == ",":
                held = scanner.take()
            elif next_one == "{" and previous == "{":
                scanner.take()
                brackets.append("")
            elif next_one in _CLOSING:
                sink(scanner.take())
                brackets.append(_CLOSING[next_one])
            elif next_one in ":()":
                sink(scanner.take())
            elif expects_key:
                key = yield from _scalar_text(scanner, is_key=True)
                sink(key)
            elif types and len(brackets) == 1 and next_one in "\"'" and _wants_no_string(types, key):
                text = yield from _scalar_text(scanner)
                sink(as_one_of(types[parse_json(key)], parse_json(text) or "") or text)
            elif not (yield from _read_scalar(scanner, sink, is_nested=bool(brackets))):
                return False
        if not brackets:
            return True
        previous = next_one
    sink(held)
    return False


def _wants_no_string(types: Types, key: str) -> bool:
    wanted = types.get(parse_json(key))
    return wanted is not None and bool(wanted) and "string" not in wanted


def _scalar_text(scanner: Scanner, *, is_key: bool = False) -> Scan[str]:
    pieces: list[str] = []
    yield from _read_scalar(scanner, pieces.append, is_key=is_key)
    return "".join(pieces)


def _read_scalar(scanner: Scanner, sink: Sink, *, is_key: bool = False, is_nested: bool = False) -> Scan[bool]:
    if (yield from scanner.peek()) in "\"'":
        return (yield from _read_string(scanner, sink, is_nested))
    word = yield from scanner.text_up_to(_WORD_END)
    sink(dump(word) if is_key else PYTHON_WORDS.get(word, word))
    return True


def _read_string(scanner: Scanner, sink: Sink, is_nested: bool) -> Scan[bool]:
    """Inside brackets, a quote that does not end the value is a stray one, and is escaped."""
    quote, num_strays = scanner.take(), 0
    sink('"')
    while stop := (yield from scanner.up_to(_STRING_STOP, sink)):
        scanner.take()
        if stop == "\\":
            sink((yield from _escape(scanner)))
        elif stop == quote and (not is_nested or (yield from _value_has_ended(scanner, num_strays))):
            sink('"')
            return True
        else:
            num_strays += stop == quote
            sink(dump(stop)[1:-1])
    return False


def _value_has_ended(scanner: Scanner, num_strays: int) -> Scan[bool]:
    """After a quote. Stray ones come in pairs: to end at the second would cut `f({a: "b"})` short, as valid JSON."""
    if num_strays % 2:
        return num_strays == 1 and bool(_CALL_END.match((yield from scanner.peek(_MAX_CALL_END))))
    blanks = yield from scanner.skip()
    next_one = yield from scanner.peek()
    has_left = yield from scanner.sees("</tool", "</function")
    scanner.unread(blanks)
    return next_one in ",:}]" or bool(has_left) or (bool(blanks) and next_one in "\"'")


def _escape(scanner: Scanner) -> Scan[str]:
    """After a backslash."""
    next_one = yield from scanner.peek()
    if next_one == "'":
        return scanner.take()
    if next_one in '"\\/bfnrt' or (next_one == "u" and _CODE_POINT.match((yield from scanner.peek(5)))):
        return "\\" + scanner.take()
    return "\\\\"
