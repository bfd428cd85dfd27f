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
        self.text = ""  # what has arrived and is not yet read
        self.ended = False
        self._recorded: list[str] | None = None

    def record(self) -> None:
        """Remembers what is read from here on, for `rewind`."""
        self._recorded = []

    def rewind(self) -> None:
        self.text = "".join(self._recorded or ()) + self.text
        self.commit()

    def commit(self) -> None:
        self._recorded = None

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken

    def peek(self) -> Scan[str]:
        """The next character, or nothing at the end."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def skip(self, characters: str = " \t\r\n") -> Scan[None]:
        while (next_one := (yield from self.peek())) and next_one in characters:
            self.take(len(self.text) - len(self.text.lstrip(characters)))

    def accept(self, marker: str) -> Scan[bool]:
        while len(self.text) < len(marker) and marker.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(marker) and bool(self.take(len(marker)))

    def until(self, markers: tuple[str, ...], sink: Sink) -> Scan[str | None]:
        """Passes on all before the first marker, reads that too and returns it; or None at the end.

        No marker may lie inside another, unless at its end.
        """
        while True:
            if found := [(start, marker) for marker in markers if (start := self.text.find(marker)) >= 0]:
                start, marker = min(found)
                sink(self.take(start))
                return self.take(len(marker))
            sink(self.take(len(self.text) - (0 if self.ended else num_undecided(self.text, markers))))
            if self.ended:
                return None
            yield

    def json_value(self, sink: Sink) -> Scan[None]:
        """Passes on one value without checking it. A `<` outside a string ends it: the model has left its JSON."""
        depth = 0
        while (yield from self.peek()):
            stop = _JSON_STOP.search(self.text)
            sink(self.take(stop.start() if stop else len(self.text)))
            if not stop:
                continue
            if stop[0] == "<" or (depth == 0 and stop[0] in "}],"):
                return
            sink(self.take(1))
            if stop[0] == '"':
                yield from self._rest_of_string(sink)
            depth += (stop[0] in "{[") - (stop[0] in "}]")
            if depth == 0:
                return

    def _rest_of_string(self, sink: Sink) -> Scan[None]:
        while (yield from self.peek()):
            stop = _JSON_STRING_STOP.search(self.text)
            sink(self.take(stop.end() if stop else len(self.text)))
            if stop and stop[0] == '"':
                return
            if stop:
                yield from self.peek()
                sink(self.take(1))
