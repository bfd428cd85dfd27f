"""Values with bare keys, whose strings stand between two copies of a marker and have no escapes: {a:QtextQ,b:[1]}"""

import re

from headrace.text.loose_json import PYTHON_WORDS, Types, as_one_of, dump, parse_json, read_value
from headrace.text.scanner import BLANKS, Scan, Scanner, Sink

_CLOSING = {"{": "}", "[": "]"}
_KEY_END, _WORD_END = re.compile(r"[:,}\]<]"), re.compile(r"[,}\]<]")


def read_quoted_object(scanner: Scanner, quote: str, sink: Sink, types: Types | None) -> Scan[None]:
    """From its opening brace, as JSON. Strings in JSON's own quotes are read too."""
    closings: list[str] = []
    previous, comma, key = "", "", ""  # a comma is held until it is known not to be the last
    while True:
        yield from scanner.skip()
        is_quoted = bool((yield from scanner.accept(quote)))
        next_one = quote if is_quoted else (yield from scanner.peek())
        if next_one in ("", "<"):  # the model has left its call
            if next_one or not scanner.is_cut:
                sink("null" * (previous == ":") + "".join(reversed(closings)))
            return
        if next_one in ("}", "]"):
            scanner.take()
            sink("null" * (previous == ":") + closings.pop())
            comma = ""
            if not closings:
                return
        elif next_one == ",":
            scanner.take()
            comma = ", "
        elif next_one == ":" and previous == "key":
            sink(scanner.take() + " ")
        else:
            sink(comma)
            comma = ""
            if next_one in _CLOSING:
                sink(scanner.take())
                closings.append(_CLOSING[next_one])
            elif closings[-1] == "}" and previous in ("{", ","):
                key, next_one = (yield from _whole_text(scanner, quote, next_one, _KEY_END)), "key"
                sink(dump(key))
            else:
                wanted = types.get(key) if types and len(closings) == 1 else None
                yield from _read_scalar(scanner, quote, next_one, sink, set(wanted or ()))
        previous = next_one


def _read_scalar(scanner: Scanner, quote: str, first: str, sink: Sink, wanted: set[str]) -> Scan[None]:
    if first == quote and (not wanted or "string" in wanted):
        sink('"')
        is_closed = yield from scanner.until((quote,), lambda text: sink(dump(text)[1:-1]))
        sink('"' if is_closed or not scanner.is_cut else "")
        return
    text = yield from _whole_text(scanner, quote, first, _WORD_END)
    if first in (quote, '"', "'"):
        sink((as_one_of(wanted, text) if wanted and "string" not in wanted else None) or dump(text))
    else:
        word = PYTHON_WORDS.get(text, text)
        sink(word if word == "null" or parse_json(word) is not None else dump(text))


def _whole_text(scanner: Scanner, quote: str, first: str, end: re.Pattern[str]) -> Scan[str]:
    """A string's content, or a bare word. If `first` is the marker, that has been read."""
    pieces: list[str] = []
    if first == quote:
        yield from scanner.until((quote,), pieces.append)
        return "".join(pieces)
    if first in "\"'":
        yield from read_value(scanner, pieces.append)
        return text if isinstance(text := parse_json("".join(pieces)), str) else "".join(pieces)
    return (scanner.take() + (yield from scanner.text_up_to(end))).strip(BLANKS)
