"""Splits a reply into reasoning, content and tool calls as it arrives. An unstreamed reply goes the same way."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from headrace.text.scanner import Scan, Scanner
from headrace.text.thoughts import Thinking, ThoughtBlock
from headrace.text.tools import Toolbox

Kind = Literal["reasoning", "content", "call", "arguments"]


class Fragment(NamedTuple):
    """A "call" holds a function's whole name, and the "arguments" after it join to its JSON object."""

    kind: Kind
    text: str


class ReplyParser(ABC):
    """What all dialects' parsers share. What looks like a call and turns out not to be is content, so no text is lost.

    A dialect implements `read_calls`. One whose replies are not a thought and then an answer overrides `read_reply`.
    """

    def __init__(self, thoughts: ThoughtBlock, thinking: Thinking, toolbox: Toolbox | None) -> None:
        self.scanner = Scanner()
        self.is_in_call = False  # where stop strings do not apply
        self._fragments: list[tuple[Kind, list[str]]] = []
        self._blanks: list[str] = []  # whitespace that is dropped if a marker follows it
        self._num_calls = 0
        self._muted = False
        self._steps = self.read_reply(thoughts, thinking, toolbox)

    def feed(self, text: str, *, last: bool = False) -> list[Fragment]:
        self.scanner.feed(text, last=last)
        next(self._steps, None)
        fragments, self._fragments = self._fragments, []
        return [Fragment(kind, "".join(pieces)) for kind, pieces in fragments]

    def read_reply(self, thoughts: ThoughtBlock, thinking: Thinking, toolbox: Toolbox | None) -> Scan[None]:
        scanner = self.scanner
        if thinking == "open" or (thinking == "possible" and (yield from self._accept_after_blanks(thoughts.opening))):
            yield from scanner.skip("\n")
            yield from scanner.until((thoughts.closing,), lambda text: self._emit_trimmed("reasoning", text, "\n"))
            self._blanks.clear()
            yield from scanner.skip("\n")
        if toolbox:
            yield from self.read_calls(toolbox)
        self.emit("content", "".join(self._blanks))
        yield from scanner.until((), lambda text: self.emit("content", text))

    @abstractmethod
    def read_calls(self, toolbox: Toolbox) -> Scan[None]:
        """Reads the answer for as long as a call may come. What it leaves is content."""

    def read_marked_calls(self, opening: str, closing: str, read_call: Callable[[], Scan[None]]) -> Scan[None]:
        """For calls that stand between two markers, anywhere in the content."""
        while (yield from self.scanner.until((opening,), self._emit_content)):
            if (yield from self.attempt(read_call(), opening)):
                yield from self._accept_after_blanks(closing)
                yield from self.scanner.skip()

    def attempt(self, call: Scan[None], marker: str) -> Scan[bool]:
        """Runs `call`. Unless that names a function, what it read is content: reading it again could be quadratic."""
        num_calls = self._num_calls
        self.scanner.record()
        self.is_in_call = bool(marker)
        yield from call
        self.is_in_call = False
        if self._num_calls == num_calls:
            self._emit_content(marker + self.scanner.recorded())
        return self._num_calls > num_calls

    def begin_call(self, name: str, toolbox: Toolbox) -> None:
        self.scanner.recorded()
        self._muted = self._num_calls > 0 and not toolbox.parallel
        self._num_calls += 1
        self._blanks.clear()
        self.emit("call", name)

    def emit(self, kind: Kind, text: str) -> None:
        if not text or (self._muted and kind in ("call", "arguments")):
            return
        if kind == "call" or not self._fragments or self._fragments[-1][0] != kind:
            self._fragments.append((kind, []))
        self._fragments[-1][1].append(text)

    def _emit_trimmed(self, kind: Kind, text: str, blanks: str) -> None:
        if kept := text.rstrip(blanks):
            self.emit(kind, "".join(self._blanks) + kept)
            self._blanks.clear()
        self._blanks.append(text[len(kept) :])

    def _emit_content(self, text: str) -> None:
        self._emit_trimmed("content", text, " \t\r\n")

    def _accept_after_blanks(self, marker: str) -> Scan[bool]:
        self.scanner.record()
        yield from self.scanner.skip()
        blanks = self.scanner.recorded()
        if not (found := (yield from self.scanner.accept(marker))):
            self.scanner.unread(blanks)
        return found


def parse_json(text: str) -> Any:
    """None if `text` is not JSON that can be written again as UTF-8."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value
