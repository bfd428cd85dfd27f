"""A job while the engine has it."""

import asyncio
from collections.abc import AsyncIterator

from headrace.core.request import Update
from headrace.server.engine_client import EngineClient
from headrace.server.errors import ApiError
from headrace.server.job import Job, Progress
from headrace.server.metrics import Metrics, SequenceClock


class Run:
    """Leaving its `with` block cancels whatever has not finished."""

    def __init__(self, job: Job, engine: EngineClient, metrics: Metrics) -> None:
        self._job = job
        self._engine = engine
        self._inbox: asyncio.Queue[Update | ApiError | None] = asyncio.Queue()
        requests = [request for generation in job.generations for request in generation.requests]
        self._clocks = {request.id: SequenceClock(metrics, request, job.arrived) for request in requests}
        engine.add(requests, self._inbox.put_nowait)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._engine.cancel(list(self._clocks))
        for clock in self._clocks.values():
            clock.stop("error" if kind is ApiError else "abort")
        self._clocks.clear()

    @property
    def finished(self) -> bool:
        return not self._clocks

    def nudge(self) -> None:
        """Makes `progress` return, with nothing if nothing has happened."""
        if self._inbox.empty():
            self._inbox.put_nowait(None)

    async def progress(self) -> AsyncIterator[Progress]:
        """Waits for an update, and yields all that have come."""
        update = await self._inbox.get()
        while True:
            if isinstance(update, ApiError):
                raise update
            if update and (step := await self._apply(update)):
                self._clocks[update.request_id].tick(update)
                if step.delta.finish_reason:
                    self._clocks.pop(update.request_id).stop(step.delta.finish_reason)
                    self._engine.cancel([update.request_id])  # it does not know of stop strings
                yield step
            if self._inbox.empty() or self.finished:
                return
            update = self._inbox.get_nowait()

    async def finish(self) -> None:
        while not self.finished:
            async for _ in self.progress():
                pass

    async def _apply(self, update: Update) -> Progress | None:
        """A prompt's scores can take seconds, which the other streams must not wait for."""
        return await asyncio.to_thread(self._job.apply, update) if update.prompt_scores else self._job.apply(update)
