"""A submission whose updates are awaited on an event loop."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from headrace.api.submission import Submission
from headrace.core.errors import HeadraceError
from headrace.core.request import Update
from headrace.frontend.outputs import Progress

_MAX_BACKLOG = 256  # updates that may wait to be read, beyond those of so many steps:
_BACKLOG_STEPS = 16
_MAX_AT_ONCE = 64  # updates in one `progress`, after which the loop's other tasks get a turn


class AsyncSubmission(Submission):
    """It belongs to the loop that made it. Leaving its `with` block cancels whatever has not finished."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.loop = asyncio.get_running_loop()
        self.inbox: asyncio.Queue[Update | HeadraceError | None] = asyncio.Queue()
        self._error: HeadraceError | None = None  # which waits until the progress before it has been used
        self._is_paused = False
        self._max_backlog = _MAX_BACKLOG + _BACKLOG_STEPS * len(self.outputs.requests)

    def __enter__(self) -> "AsyncSubmission":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.cancel("error" if isinstance(error, HeadraceError) else "abort")

    def receive(self, update: Update | HeadraceError) -> None:
        """A reader that falls behind has its requests paused, so that what waits for it is bounded."""
        self.inbox.put_nowait(update)
        if self.inbox.qsize() > self._max_backlog and not self._is_paused:
            self._is_paused = True
            self.set_paused(True)

    def nudge(self) -> None:
        """Makes `progress` return, with nothing if nothing has happened."""
        if self.inbox.empty():
            self.inbox.put_nowait(None)

    async def progress(self) -> AsyncIterator[Progress]:
        """Waits for an update, and yields the progress of those that have come."""
        if self._error:
            raise self._error
        if not self.inbox.empty():
            await asyncio.sleep(0)
        if self._is_paused and self.inbox.qsize() <= _MAX_AT_ONCE:
            self._is_paused = False
            self.set_paused(False)
        for count in range(_MAX_AT_ONCE):
            if count and (self.inbox.empty() or self.finished):
                return
            update = await self.inbox.get()
            if isinstance(update, HeadraceError):
                self._error = update
                return
            if update and update.prompt_scores and self.wants(update):
                # A prompt's scores can take seconds to process, which the other streams must not wait for.
                yield self.record(update, await asyncio.to_thread(self.outputs.process, update))
            elif update and (progress := self.process(update)):
                yield progress
