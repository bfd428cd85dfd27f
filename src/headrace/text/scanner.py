"""Reads text that arrives in pieces. Each method is a generator that yields when it needs more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from headrace.text.detokenizer import num_undecided

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], object]

_JSON_STRING_STOP = re.compile(r'["\\]')
_JSON_STOP = re.compile(r'["{}\[\],<]')


class Scanner:
    """What a method reads does not depend on where the pieces were cut."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0  # what lies before it has been read
        self._ended = False
        self._recorded: list[str] | None = None

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def record(self) -> None:
        self._recorded = []

    def recorded(self) -> str:
        """What has been read since `record`, which this ends; nothing if it has ended."""
        pieces, self._recorded = self._recorded, None
        return "".join(pieces or ())

    def unread(self, text: str) -> None:
        """Takes back `text`, which is what was read last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def peek(self) -> Scan[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def skip(self, characters: str = " \t\r\n") -> Scan[None]:
        while (next_one := (yield from self.peek())) and next_one in characters:
            self._read_to(self._at + 1)

    def accept(self, marker: str) -> Scan[bool]:
        while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
            if self._ended or not marker.startswith(ahead):
                return False
            yield
        self._read_to(self._at + len(marker))
        return True

    def until(self, markers: tuple[str, ...], sink: Sink) -> Scan[str | None]:
        """Passes on all before the first marker, reads that too and returns it; or None at the end.

        No marker may lie inside another, unless at its end.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while not (found := pattern.search(self._text, self._at)):
            num_held = 0 if self._ended else num_undecided(self._text[self._at :], markers)
            sink(self._read_to(len(self._text) - num_held))
            if self._ended:
                return None
            yield
        sink(self._read_to(found.start()))
        return self._read_to(found.end())

    def json_value(self, sink: Sink) -> Scan[None]:
        """Passes on one value without checking it. A `<` outside a string ends it: the model has left its JSON."""
        depth = 0
        while (yield from self.peek()):
            stop = _JSON_STOP.search(self._text, self._at)
            sink(self._read_to(stop.start() if stop else len(self._text)))
            if not stop:
                continue
            if stop[0] == "<" or (depth == 0 and stop[0] in "}],"):
                return
            sink(self._read_to(stop.end()))
            if stop[0] == '"':
                yield from self._rest_of_string(sink)
            depth += (stop[0] in "{[") - (stop[0] in "}]")
            if depth == 0:
                return

    def _rest_of_string(self, sink: Sink) -> Scan[None]:
        while (yield from self.peek()):
            stop = _JSON_STRING_STOP.search(self._text, self._at)
            sink(self._read_to(stop.end() if stop else len(self._text)))
            if stop and stop[0] == '"':
                return
            if stop and (yield from self.peek()):
                sink(self._read_to(self._at + 1))

    def _read_to(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken
