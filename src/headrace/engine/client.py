"""The one interface to an engine, wherever it runs."""

from collections.abc import Sequence
from typing import Any, Protocol

from headrace.core.request import Request, Update


class EngineClient(Protocol):
    """Any thread may call `add`, `set_paused` and `abort`. They take effect in order, between steps."""

    def add(self, requests: Sequence[Request]) -> None:
        """They count as one caller's, which takes turns with the others."""

    def set_paused(self, request_ids: Sequence[int], is_paused: bool) -> None:
        """For requests whose updates are not being read."""

    def abort(self, request_ids: Sequence[int]) -> None:
        """Frees their blocks. Updates that are on their way may still arrive. It is safe in a finalizer."""

    def call(self, name: str, *arguments: Any) -> Any:
        """The result of that method of the engine core, which runs between steps."""

    def updates(self) -> list[Update]:
        """What the next step adds to the requests, which may be nothing. For one thread at a time."""

    def close(self) -> None: ...
