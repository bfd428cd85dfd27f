"""Stands before an engine client, so that requests can be held back or refused while the engine changes."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from headrace.core.errors import HeadraceError
from headrace.core.locks import ForkSafeLock
from headrace.core.request import Request, Update
from headrace.engine.client import EngineClient

_ASLEEP = "The engine is asleep. Call wake_up first."
ABORTED = "The request was aborted by a call of sleep or update_weights. Send it again."
_FROZEN_SECONDS = 0.005  # that an empty step takes while requests are kept, so that their callers do not spin


class Gate:
    """An `EngineClient`. It knows which requests the engine still has, whether or not anybody reads their updates."""

    def __init__(self, client: EngineClient, on_pass: Callable[[Sequence[Request]], None] | None = None) -> None:
        """`on_pass` is told of requests as they go to the engine, whose weights they then have until they end."""
        self._client, self._on_pass = client, on_pass
        self._lock = ForkSafeLock()  # which `abort` does not take, since a finalizer may call it
        self._running: dict[int, Request] = {}  # those that have been let through
        self._held: dict[int, Request] = {}
        self._held_calls: list[Sequence[Request]] = []
        self._paused: set[int] = set()  # by their callers
        self._forced_pause: bool | None = None  # for all, whatever their callers ask
        self._holds = self._refuses = False

    @property
    def is_drained(self) -> bool:
        return not self._running

    def add(self, requests: Sequence[Request]) -> None:
        with self._lock:
            if self._refuses:
                raise HeadraceError(_ASLEEP, code="engine_sleeping")
            (self._held if self._holds else self._running).update((request.id, request) for request in requests)
            if self._holds:
                self._held_calls.append(requests)
                return
        self._pass(requests)

    def set_paused(self, request_ids: Sequence[int], is_paused: bool) -> None:
        with self._lock:
            (self._paused.update if is_paused else self._paused.difference_update)(request_ids)
            self._send_pauses(request_ids)

    def abort(self, request_ids: Sequence[int]) -> None:
        self._client.abort(request_ids)
        for request_id in request_ids:
            self._held.pop(request_id, None)
            self._forget(request_id)

    def call(self, name: str, *arguments: Any) -> Any:
        return self._client.call(name, *arguments)

    def updates(self) -> list[Update]:
        updates = self._client.updates()
        for update in updates:
            if update.finish_reason:
                self._forget(update.request_id)
        if self._forced_pause and not updates:
            time.sleep(_FROZEN_SECONDS)
        return updates

    def close(self) -> None:
        self._client.close()

    def shut(self, *, refuses: bool, freezes: bool) -> None:
        """New requests are refused, or else held. The others are frozen, or else go on even if nobody reads them."""
        with self._lock:
            self._holds, self._refuses, self._forced_pause = True, refuses, freezes
            self._send_pauses(list(self._running))

    def open(self) -> list[Update]:
        """Returns the ends of the held requests that cannot be added."""
        with self._lock:
            self._holds, self._refuses, self._forced_pause = False, False, None
            self._send_pauses(list(self._running))
        return self.release_held()

    def release_held(self) -> list[Update]:
        """Likewise."""
        with self._lock:
            calls, self._held_calls = self._held_calls, []
            self._running |= self._held.copy()
        failures = []
        for call in calls:
            requests = [request for request in call if self._held.pop(request.id, None)]
            for request_id in {request.id for request in call} - {request.id for request in requests}:
                self._forget(request_id)  # which has been aborted meanwhile
            try:
                if requests:
                    self._pass(requests)
            except HeadraceError as error:
                self.abort([request.id for request in requests])
                failures += [_end(request, "error", str(error)) for request in requests]
        return failures

    def refuse_held(self) -> list[Update]:
        """Returns their ends."""
        with self._lock:
            held, self._held, self._held_calls = self._held.copy(), {}, []
        return [_end(request, "abort", _ASLEEP) for request in held.values()]

    def abort_running(self) -> list[Update]:
        """Returns their ends. A request that has no partial result fails."""
        running = self._running.copy()
        self.abort(list(running))
        return [
            _end(one, "abort", ABORTED if one.pooling or one.endings or one.is_beam else None)
            for one in running.values()
        ]

    def _pass(self, requests: Sequence[Request]) -> None:
        """An abort or a pause may come from another thread before the engine has the requests."""
        if self._on_pass:
            self._on_pass(requests)
        self._client.add(requests)
        if aborted := [request.id for request in requests if request.id not in self._running]:
            self._client.abort(aborted)
        if self._forced_pause or self._paused:
            with self._lock:
                self._send_pauses([request.id for request in requests])

    def _send_pauses(self, request_ids: Iterable[int]) -> None:
        by_state: dict[bool, list[int]] = {}
        for request_id in request_ids:
            is_paused = request_id in self._paused if self._forced_pause is None else self._forced_pause
            by_state.setdefault(is_paused, []).append(request_id)
        for is_paused, own in by_state.items():
            self._client.set_paused(own, is_paused)

    def _forget(self, request_id: int) -> None:
        self._running.pop(request_id, None)
        self._paused.discard(request_id)


def _end(request: Request, reason: str, error: str | None) -> Update:
    return Update(request.id, [], 0, time.monotonic(), finish_reason=reason, error=error)
