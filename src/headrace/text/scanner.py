"""Reads text that arrives in pieces. Each method is a generator that yields when it needs more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], object]

BLANKS = " \t\r\n"


def num_undecided(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that more text could complete to one of `markers`.

    Each try that fails lets one character go, so over a stream there is one for each character.
    """
    for length in range(min(len(text), max(map(len, markers), default=1) - 1), 0, -1):
        end = text[-length:]
        if any(len(marker) > length and marker.startswith(end) for marker in markers):
            return length
    return 0


class Scanner:
    """What a method reads does not depend on where the pieces were cut."""

    def __init__(self) -> None:
        self.is_cut = False  # whether the text ended at a limit, and not where the model ended it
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
        excess = len(text)
        while self._recorded and excess > 0:
            piece = self._recorded.pop()
            if len(piece) > excess:
                self._recorded.append(piece[:-excess])
            excess -= len(piece)

    def peek(self, length: int = 1) -> Scan[str]:
        """The next characters, of which there are fewer only at the end."""
        while self._at + length > len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + length]

    def take(self) -> str:
        """Reads the character that `peek` has shown."""
        return self._read_to(min(self._at + 1, len(self._text)))

    def skip(self, characters: str = BLANKS) -> Scan[str]:
        """Returns what it has skipped."""
        skipped = []
        while (next_one := (yield from self.peek())) and next_one in characters:
            skipped.append(self.take())
        return "".join(skipped)

    def sees(self, *markers: str) -> Scan[str]:
        """The first of `markers` that comes next, if any. It is not read."""
        for marker in markers:
            while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
                if self._ended or not marker.startswith(ahead):
                    break
                yield
            else:
                return marker
        return ""

    def accept(self, *markers: str) -> Scan[str]:
        """Reads the first of `markers` that comes next, if any."""
        marker = yield from self.sees(*markers)
        return self._read_to(self._at + len(marker))

    def accept_after_blanks(self, *markers: str) -> Scan[str]:
        """The blanks are read only if a marker follows them."""
        blanks = yield from self.skip()
        if not (marker := (yield from self.accept(*markers))):
            self.unread(blanks)
        return marker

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

    def up_to(self, character: re.Pattern[str], sink: Sink) -> Scan[str]:
        """Passes on all before the first such character, which it returns without reading it; or nothing at the end."""
        while not (found := character.search(self._text, self._at)):
            sink(self._read_to(len(self._text)))
            if self._ended:
                return ""
            yield
        sink(self._read_to(found.start()))
        return found[0]

    def text_up_to(self, character: re.Pattern[str]) -> Scan[str]:
        pieces: list[str] = []
        yield from self.up_to(character, pieces.append)
        return "".join(pieces)

    def _read_to(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken
