"""Turns tokens into text as they come, holding back only what may still change."""

import codecs
from collections.abc import Iterator, Sequence

from headrace.text.scanner import num_undecided
from headrace.text.thoughts import ThoughtSplitter


class Detokenizer:
    """The pieces that `push` and `flush` return join to the whole text, up to the first stop string to end.

    With `thoughts`, stop strings apply only to the answer.
    """

    def __init__(
        self, stops: Sequence[str] = (), *, include_stop: bool = False, thoughts: ThoughtSplitter | None = None
    ) -> None:
        self.stopped_by: str | None = None
        self.is_at_limit = False  # a subclass may end the text by a rule of its own
        self._stops = stops
        self._include_stop = include_stop
        self._thoughts = thoughts
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: bytes, *, may_stop: bool = True) -> str:
        thought, answer = self._split(self._decoder.decode(token))
        text = self._held + answer
        if may_stop and (found := list(self._matches(text))):
            end, start = min(found)
            self.stopped_by = text[start:end]
            return thought + text[: end if self._include_stop else start]
        cut = len(text) - num_undecided(text, self._stops)
        self._held = text[cut:]
        return thought + text[:cut]

    def flush(self) -> str:
        if self.stopped_by:
            return ""
        return self._held + "".join(self._split(self._decoder.decode(b"", final=True), last=True))

    def _split(self, text: str, *, last: bool = False) -> tuple[str, str]:
        return self._thoughts.split(text, last=last) if self._thoughts else ("", text)

    def _matches(self, text: str) -> Iterator[tuple[int, int]]:
        """Ends and starts. A match that lies within the held text was there before, when stopping was not allowed."""
        for stop in self._stops:
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0:
                yield start + len(stop), start
