"""A sequence's media: where the items lie in its chunks, and their rows until those have been read."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import Chunk
from headrace.core.media import MediaItem

if TYPE_CHECKING:
    from headrace.scheduler.sequence import TokenSequence

Rows = NDArray[np.float32]


class SequenceMedia:
    def __init__(self, items: Sequence[MediaItem], holds_back: Callable[["TokenSequence"], bool]) -> None:
        """`holds_back` is asked before each admission, since a preemption or an eviction makes items needed again.

        It either fills `held` with all that the prefix cache lacks, or pauses the sequence and returns True.
        """
        self.items = items
        self.held: dict[MediaItem, Rows] = {}
        self.holds_back = holds_back

    def name(self, start: int, end: int) -> bytes:
        """What the media add to the hash of those tokens."""
        return b"".join(item.digest + item.start.to_bytes(4, "little") for item in self._within(start, end))

    def span_end(self, position: int) -> int:
        """Where a chunk must go on to, if it would end before this position."""
        return next((item.end for item in self._within(position - 1, position) if item.is_span), position)

    def attach(self, chunk: Chunk) -> None:
        end, parts = chunk.start + len(chunk.token_ids), []
        indices: list[int] = []
        for item in (items := list(self._within(chunk.start, end))):
            first, last = max(item.start, chunk.start), min(item.end, end)
            parts.append(self.held[item][first - item.start : last - item.start].data)
            indices += range(first - chunk.start, last - chunk.start)
            if item.stand_in is not None:
                chunk.token_ids[first - chunk.start : last - chunk.start] = [item.stand_in] * (last - first)
        chunk.media_rows, chunk.media = indices, b"".join(parts)
        chunk.spans = [(item.start, item.end) for item in items if item.is_span]
        self.held = {item: rows for item, rows in self.held.items() if item.end > end}

    def _within(self, start: int, end: int) -> Iterator[MediaItem]:
        for index in range(bisect_right(self.items, start, key=lambda item: item.end), len(self.items)):
            if self.items[index].start >= end:
                return
            yield self.items[index]
