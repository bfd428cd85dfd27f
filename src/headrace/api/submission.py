"""One call's requests, from when the engine gets them until they end or are cancelled."""

import time
from typing import Any

from headrace.core.request import Update
from headrace.engine.client import EngineClient
from headrace.frontend.metrics import Metrics, SequenceClock
from headrace.frontend.outputs import OutputProcessor, Progress


class Submission:
    """`routes` is shared by all of an engine's submissions. It tells whose each request is, until that one ends."""

    def __init__(
        self, outputs: OutputProcessor, client: EngineClient, routes: dict[int, Any], metrics: Metrics
    ) -> None:
        self.outputs = outputs
        self._client = client
        self._routes = routes
        self._metrics = metrics
        self._clocks: dict[int, SequenceClock] = {}  # of the requests that have not ended

    @property
    def finished(self) -> bool:
        return not self._clocks

    def begin(self) -> None:
        """If this raises, the engine has none of the requests."""
        requests = self.outputs.requests
        self._clocks = {request.id: SequenceClock(self._metrics, request, self.outputs.arrived) for request in requests}
        self._routes.update(dict.fromkeys(self._clocks, self))
        try:
            self._client.add(requests)
        except BaseException:
            self.cancel("error")
            raise

    def process(self, update: Update) -> Progress | None:
        """None if that request has ended, as when a stop string comes before its other accepted drafts."""
        return self.record(update, self.outputs.process(update)) if self.wants(update) else None

    def wants(self, update: Update) -> bool:
        return update.request_id in self._clocks

    def record(self, update: Update, progress: Progress) -> Progress:
        """Times the request, and lets go of it once it has ended."""
        request_id, reason = update.request_id, progress.delta.finish_reason
        if (clock := self._clocks.get(request_id)) and reason != "abort":
            clock.tick(update)
        if reason:
            self._forget(request_id, reason)
        if reason and not update.finish_reason:  # the engine does not know of stop strings
            self._client.abort([request_id])
        return progress

    @property
    def num_unfinished(self) -> int:
        return len(self._clocks)

    def set_paused(self, is_paused: bool) -> None:
        self._client.set_paused(list(self._clocks), is_paused)

    def abort(self) -> list[Update]:
        """Stops the engine's work. Processing the updates that it returns ends the completions with "abort"."""
        request_ids = list(self._clocks)
        self._client.abort(request_ids)
        return [Update(request_id, [], 0, time.monotonic(), finish_reason="abort") for request_id in request_ids]

    def cancel(self, reason: str = "abort") -> None:
        """Ends whatever has not ended. It takes no lock, since a finalizer may call it in the middle of a step."""
        if request_ids := list(self._clocks):
            self._client.abort(request_ids)
        for request_id in request_ids:
            self._forget(request_id, reason)

    def _forget(self, request_id: int, reason: str) -> None:
        self._routes.pop(request_id, None)
        if clock := self._clocks.pop(request_id, None):
            clock.stop(reason)
