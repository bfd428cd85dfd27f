"""What `LLM.stream` returns."""

from collections.abc import Generator
from typing import Any, NoReturn

from headrace.api.local_engine import LocalEngine
from headrace.core.errors import GenerationError
from headrace.core.outputs import CompletionOutput
from headrace.frontend.outputs import Generation


class Stream(Generator[CompletionOutput, None, None]):
    """A generator that, unlike Python's own, another thread may close while it runs. That ends its iteration.

    Its request begins with the first `next`.
    """

    def __init__(self, engine: LocalEngine, generation: Generation) -> None:
        self._has_begun = False
        self._engine: LocalEngine | None = engine
        self._submission = engine.submission([generation])

    def send(self, value: None) -> CompletionOutput:
        try:
            return self._next_delta()
        except BaseException:
            self.close()
            raise

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> NoReturn:
        self.close()
        raise kind if value is None else value

    def close(self) -> None:
        self._engine = None
        self._submission.cancel()

    def __del__(self) -> None:
        self.close()

    def _next_delta(self) -> CompletionOutput:
        if self._engine and not self._has_begun:
            self._has_begun = True
            self._submission.begin()
        engine = self._engine  # read after `begin`, since a close just before that would have cancelled nothing
        progress = engine.next_progress(self._submission) if engine else None
        if progress is None or self._engine is None:
            raise StopIteration
        if progress.generation.error:
            raise GenerationError(progress.generation.error, [progress.generation.result])
        return progress.delta
