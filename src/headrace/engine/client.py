"""The one interface to an engine, wherever it runs."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from headrace.core.errors import HeadraceError
from headrace.core.request import Request, Update

if TYPE_CHECKING:
    from headrace.loading.tokenization import Tokenization


class NoReplicaError(HeadraceError):
    """Every replica is down, which may pass. If `updates` raises it, the requests that it names have ended."""

    def __init__(self, message: str, request_ids: Sequence[int] = ()) -> None:
        super().__init__(message, code="engine_stalled")
        self.request_ids = request_ids


class EngineClient(Protocol):
    """Any thread may call `add`, `set_paused` and `abort`. They take effect in order, between steps."""

    def add(self, requests: Sequence[Request]) -> None:
        """They count as one caller's, which takes turns with the others."""

    def set_paused(self, request_ids: Sequence[int], is_paused: bool) -> None:
        """For requests whose updates are not being read."""

    def abort(self, request_ids: Sequence[int]) -> None:
        """Frees their blocks. Updates that are on their way may still arrive. It is safe in a finalizer."""

    def call(self, name: str, *arguments: Any) -> Any:
        """The result of that method of the engine core, which runs between steps. It raises what that does."""

    def updates(self) -> list[Update]:
        """What the next step adds to the requests, which may be nothing. For one thread at a time."""

    def close(self) -> None: ...


@runtime_checkable
class RemoteClient(EngineClient, Protocol):
    """Its engines step by themselves. Once they have loaded, one thread must call `updates` until EngineDeadError."""

    ended: Future[str]  # with the reason

    @property
    def stats(self) -> Mapping[str, Any]:
        """As of the latest step."""

    @property
    def process_ids(self) -> list[int]:
        """Of its engines on this host."""

    def wait_until_loaded(self) -> "Tokenization":
        """It raises what the load raised."""

    def check_alive(self) -> None:
        """It raises if a new request could not be run, even after a wait."""

    def check_health(self) -> None:
        """It also raises if a new request would have to wait for an engine to recover."""
