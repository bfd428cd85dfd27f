"""A submission whose updates are awaited on an event loop."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from headrace.api.submission import Submission
from headrace.core.errors import HeadraceError
from headrace.core.request import Update
from headrace.frontend.outputs import Progress


class AsyncSubmission(Submission):
    """It belongs to the loop that made it. Leaving its `with` block cancels whatever has not finished."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.loop = asyncio.get_running_loop()
        self.inbox: asyncio.Queue[Update | HeadraceError | None] = asyncio.Queue()

    def __enter__(self) -> "AsyncSubmission":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.cancel("error" if isinstance(error, HeadraceError) else "abort")

    def nudge(self) -> None:
        """Makes `progress` return, with nothing if nothing has happened."""
        if self.inbox.empty():
            self.inbox.put_nowait(None)

    async def progress(self) -> AsyncIterator[Progress]:
        """Waits for an update, and yields the progress of all that have come."""
        update = await self.inbox.get()
        while True:
            if isinstance(update, HeadraceError):
                raise update
            if update and update.prompt_scores and self.wants(update):
                # A prompt's scores can take seconds to process, which the other streams must not wait for.
                yield self.record(update, await asyncio.to_thread(self.outputs.process, update))
            elif update and (progress := self.process(update)):
                yield progress
            if self.inbox.empty() or self.finished:
                return
            update = self.inbox.get_nowait()
