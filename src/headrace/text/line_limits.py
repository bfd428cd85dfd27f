"""llama.cpp's two ways to end a code completion at a line: by its indentation, and by the clock."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.text.detokenizer import Detokenizer


@dataclass(frozen=True, kw_only=True)
class LineLimits:
    min_indent: int  # in spaces and tabs, of every line but the first
    max_seconds: float  # from the first token, after which the current line is the last


class LineDetokenizer(Detokenizer):
    def __init__(self, limits: LineLimits, stops: Sequence[str], *, include_stop: bool) -> None:
        super().__init__(stops, include_stop=include_stop)
        self._limits = limits
        self._deadline: float | None = None
        self._indent = math.inf  # of the line so far, while it has only blanks

    def push(self, token: bytes, *, may_stop: bool = True) -> str:
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._limits.max_seconds
        is_late = now > self._deadline
        return self._within_limits(super().push(token, may_stop=may_stop), is_late)

    def flush(self) -> str:
        return "" if self.is_at_limit else self._within_limits(super().flush(), False)

    def _within_limits(self, text: str, is_late: bool) -> str:
        for index, character in enumerate(text):
            if character in " \t":
                self._indent += 1
            elif self._indent < self._limits.min_indent or (character == "\n" and is_late):
                self.is_at_limit, self.stopped_by = True, None
                return text[:index]
            else:
                self._indent = 0 if character == "\n" else math.inf
        return text
