"""Runs the rows of the Batches API in the time that interactive requests leave.

A low priority alone would not do: the rows' prompts would fill every step, and so slow each stream many times over.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from weakref import WeakKeyDictionary

from headrace.api.async_llm import AsyncLLM
from headrace.api.async_submission import AsyncSubmission
from headrace.core.errors import HeadraceError
from headrace.core.request import PRIORITY_RANGE
from headrace.server.job import Job, check_progress
from headrace.server.protocols.common import Json, Reply

_LAST_PRIORITY = int(PRIORITY_RANGE.high or 0)
_MAX_CPU_ROWS = 32  # more would hardly be faster, but would lengthen the step that a new request waits for
_QUIET_SECONDS = 0.2  # after the last interactive request, since a client often sends its next at once
_MAX_PAUSE_SECONDS, _TURN_SECONDS = 20.0, 2.0  # so that batches still end on a server that is never idle


def max_rows(llm: AsyncLLM) -> int:
    options = llm.inputs.model.options
    each = min(options.max_num_seqs, _MAX_CPU_ROWS) if options.backend == "cpu" else options.max_num_seqs
    return each * options.data_parallel_size


class Background:
    """Paused rows give up their memory, and later go on from the prefix cache with the same output.

    A request for any model pauses the rows of all, since they share the cores.
    """

    def __init__(self) -> None:
        self._places: WeakKeyDictionary[AsyncLLM, asyncio.Semaphore] = WeakKeyDictionary()
        self._reader = ThreadPoolExecutor(1)
        self._submissions: dict[AsyncSubmission, AsyncLLM] = {}
        self._num_interactive = 0
        self._may_run = asyncio.Event()
        self._may_run.set()
        self._timer: asyncio.TimerHandle | None = None
        self._turn_due = 0.0  # by the loop's clock, while the rows are paused

    def submission_sizes(self, llm: AsyncLLM) -> list[int]:
        return [one.num_unfinished for one, owner in self._submissions.items() if owner is llm and not one.finished]

    @contextlib.contextmanager
    def making_way(self) -> Iterator[None]:
        """For the time of one interactive request."""
        self._num_interactive += 1
        if self._may_run.is_set() and not self._timer:
            self._pause()
        elif not self._may_run.is_set():
            self._call_at(self._turn_due, self._resume)
        try:
            yield
        finally:
            self._num_interactive -= 1
            if not self._num_interactive and not self._may_run.is_set():
                self._call_at(min(self._turn_due, _now() + _QUIET_SECONDS), self._resume)

    async def answer(self, llm: AsyncLLM, prepare: Callable[[], Reply | Json]) -> tuple[Json, Job | None]:
        """A row that meets a sleeping engine, or is aborted for one, runs again once that is awake."""
        while True:
            try:
                return await self._answer(llm, prepare)
            except HeadraceError as error:
                if error.code != "engine_sleeping":
                    raise
            await asyncio.sleep(_QUIET_SECONDS)
            while await llm.is_sleeping():
                await asyncio.sleep(_QUIET_SECONDS)

    async def _answer(self, llm: AsyncLLM, prepare: Callable[[], Reply | Json]) -> tuple[Json, Job | None]:
        loop = asyncio.get_running_loop()
        async with self._places.setdefault(llm, asyncio.Semaphore(max_rows(llm))):
            await self._may_run.wait()
            if not isinstance(reply := await loop.run_in_executor(self._reader, prepare), Reply):
                return reply, None
            job = reply.job
            job.requests = [replace(request, priority=_LAST_PRIORITY) for request in job.requests]
            while not self._may_run.is_set():
                await self._may_run.wait()
            with llm.submit(job) as submission:
                self._submissions[submission] = llm
                try:
                    while not submission.finished:
                        async for progress in submission.progress():
                            check_progress(progress)
                finally:
                    del self._submissions[submission]
            return await loop.run_in_executor(self._reader, reply.whole), job

    def _pause(self) -> None:
        self._timer = None
        if self._num_interactive:
            self._set_paused(True)
            self._turn_due = _now() + _MAX_PAUSE_SECONDS
            self._call_at(self._turn_due, self._resume)

    def _resume(self) -> None:
        self._timer = None
        self._set_paused(False)
        if _now() + _QUIET_SECONDS >= self._turn_due:  # the rows have waited long, so nothing cuts their turn short
            self._call_at(_now() + _TURN_SECONDS, self._pause)

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused:
            self._may_run.clear()
        else:
            self._may_run.set()
        for submission in self._submissions:
            submission.set_paused(is_paused)

    def _call_at(self, when: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(when, action)


def _now() -> float:
    return asyncio.get_running_loop().time()
