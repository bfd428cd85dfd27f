"""Turns tokens into text as they come, holding back only what may still change."""

import codecs
from collections.abc import Iterator, Sequence


def num_undecided(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that more text could complete to one of `markers`.

    Each try that fails lets one character go, so over a stream there is one for each character.
    """
    for length in range(min(len(text), max(map(len, markers), default=1) - 1), 0, -1):
        end = text[-length:]
        if any(len(marker) > length and marker.startswith(end) for marker in markers):
            return length
    return 0


class Detokenizer:
    """The pieces that `push` and `flush` return join to the whole text, up to the first stop string to end."""

    def __init__(self, stops: Sequence[str] = (), *, include_stop: bool = False) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: bytes, *, may_stop: bool = True) -> str:
        text = self._held + self._decoder.decode(token)
        if may_stop and (found := list(self._matches(text))):
            end, start = min(found)
            self.stopped_by = text[start:end]
            return text[: end if self._include_stop else start]
        cut = len(text) - num_undecided(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return "" if self.stopped_by else self._held + self._decoder.decode(b"", final=True)

    def _matches(self, text: str) -> Iterator[tuple[int, int]]:
        """Ends and starts. A match that lies within the held text was there before, when stopping was not allowed."""
        for stop in self._stops:
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0:
                yield start + len(stop), start
