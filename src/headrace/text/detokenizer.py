"""Turns tokens into text as they come, holding back only what may still change."""

import codecs
from collections.abc import Sequence


def num_undecided(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that more text could complete to one of `markers`."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class Detokenizer:
    """The pieces that `push` and `flush` return join to the whole text, up to the first stop string."""

    def __init__(self, stops: Sequence[str] = (), *, include_stop: bool = False) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: bytes, *, may_stop: bool = True) -> str:
        text = self._held + self._decoder.decode(token)
        # A match that lies within the held text was there before, when stopping was not allowed.
        starts = [(text.find(stop, max(0, len(self._held) - len(stop) + 1)), len(stop), stop) for stop in self._stops]
        if may_stop and (found := [match for match in starts if match[0] >= 0]):
            start, length, self.stopped_by = min(found)
            return text[: start + length if self._include_stop else start]
        cut = len(text) - num_undecided(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return "" if self.stopped_by else self._held + self._decoder.decode(b"", final=True)
