"""Says which requests' own code an engine is running, in memory that can still be read when the engine has died."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headrace.core.request import LogitsProcessor

NUM_BYTES = 32
BEING_PREPARED = -1  # in place of the length of an output
_STEPPING, _PREPARING = 0, 2  # where each thread has its request's id plus 1, and then the length of the output


class Marks:
    def __init__(self, descriptor: int) -> None:
        self._numbers = memoryview(mmap.mmap(descriptor, NUM_BYTES)).cast("q")

    def read(self) -> dict[int, int]:
        """By the request's id, the length of its output, or BEING_PREPARED."""
        numbers = self._numbers
        return {numbers[at] - 1: numbers[at + 1] for at in (_STEPPING, _PREPARING) if numbers[at]}

    @contextmanager
    def preparing(self, request_id: int) -> Iterator[None]:
        self._numbers[_PREPARING + 1], self._numbers[_PREPARING] = BEING_PREPARED, request_id + 1
        try:
            yield
        finally:
            self._numbers[_PREPARING] = 0

    def around(self, processor: LogitsProcessor, request_id: int) -> LogitsProcessor:
        """If it raises what ends the engine, such as SystemExit, its mark stays."""

        def marked(output_ids: list[int], logits: Any) -> Any:
            self._numbers[_STEPPING + 1], self._numbers[_STEPPING] = len(output_ids), request_id + 1
            try:
                result = processor(output_ids, logits)
            except Exception:
                self._numbers[_STEPPING] = 0
                raise
            self._numbers[_STEPPING] = 0
            return result

        return marked
