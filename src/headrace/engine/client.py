"""The one interface to an engine, wherever it runs."""

from collections.abc import Sequence
from typing import Any, Protocol

from headrace.core.request import Request, Update


class EngineClient(Protocol):
    """`add` and `abort` may be called from any thread at any time. They take effect in order, between steps."""

    def add(self, requests: Sequence[Request]) -> None: ...

    def abort(self, request_ids: Sequence[int]) -> None:
        """Frees their blocks. Updates that are on their way may still arrive. It is safe in a finalizer."""

    def call(self, name: str, *arguments: Any) -> Any:
        """The result of that method of the engine core, which runs between steps."""

    def updates(self) -> list[Update]:
        """What the next step adds to the requests, which may be nothing. For one thread at a time."""

    def close(self) -> None: ...
