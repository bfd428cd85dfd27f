"""Takes each batch of the Batches API from its creation to its output files, and on after a restart."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import filterfalse
from typing import Any, TypeVar

import msgspec

from headrace.core.checks import show
from headrace.core.errors import EngineDeadError, HeadraceError, OptionError
from headrace.core.log import logger
from headrace.server.batch.background import Background, max_rows
from headrace.server.batch.input_file import BatchFile
from headrace.server.batch.journal import Journal, is_error
from headrace.server.batch.options import BatchOptions
from headrace.server.batch.run import Run, refused_rows, rows_of
from headrace.server.batch.store import BatchRecord, BatchStore, FileRecord, new_record_id
from headrace.server.batch.tally import Tally
from headrace.server.errors import ApiError
from headrace.server.hosting.capabilities import needed_by
from headrace.server.hosting.collection import ModelCollection
from headrace.server.options import ServerOptions
from headrace.server.served_model import ServedModel
from headrace.server.tenants import tenant_names

T = TypeVar("T")
Shares = dict[str, set[int] | None]  # the numbers of each model's lines, or None for all

_LOAD_FAILURES = ("model_load_failed", "model_too_large")
_MAX_RUNNING = 4  # batches of one key. Its others wait, with the status validating
_RETRY_SECONDS = 30  # as after a full disk
_SWEEP_SECONDS = 60


class BatchJobs:
    def __init__(self, store: BatchStore, models: ModelCollection, options: ServerOptions) -> None:
        self.store = store
        self.background = Background()
        self.owners = tenant_names(options.api_key or [], is_stored=True)  # by the index of the key
        self._models = models
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_MAX_RUNNING))
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._waits: dict[str, asyncio.Future[Any]] = {}  # by batch, what a cancellation interrupts
        self._tallies: dict[str, Tally] = {}  # of the batches that run
        self._is_stopped = False
        for record in store.unfinished():  # so that no count falls back while its batch is taken up again
            with contextlib.suppress(HeadraceError), Journal(store.journal_path(record)) as journal:
                record.num_completed, record.num_failed = journal.num_results, 0

    async def keep_running(self) -> None:
        """Goes on with the stored batches, and deletes files as they expire, until it is cancelled."""
        for record in self.store.unfinished():
            if record.owner in self.owners:
                self.start(record)
            else:
                logger.warning("%s waits, since the API key that made it is not among this server's.", record.id)
        while True:
            with contextlib.suppress(OSError):
                self.store.delete_expired()
            await asyncio.sleep(_SWEEP_SECONDS)

    def start(self, record: BatchRecord) -> None:
        if not self._is_stopped and record.id not in self._tasks:
            self._tasks[record.id] = asyncio.create_task(self._see_through(record))

    def stop(self) -> None:
        """Every batch stays as it is, for the next server."""
        self._is_stopped = True
        for task in self._tasks.values():
            task.cancel()

    def cancel(self, record: BatchRecord) -> None:
        self._set_status(record, "cancelling")
        if waiting := self._waits.get(record.id):
            waiting.cancel()

    def current(self, record: BatchRecord) -> BatchRecord:
        """With the counts of this moment."""
        if (tally := self._tallies.get(record.id)) is not None:
            record.num_completed, record.num_failed = tally.num_results, len(tally.failed)
            record.usage = {
                "input_tokens": tally.num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": tally.num_cached_tokens},
                "output_tokens": tally.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": tally.num_reasoning_tokens},
                "total_tokens": tally.num_prompt_tokens + tally.num_output_tokens,
            }
        return record

    async def _see_through(self, record: BatchRecord) -> None:
        while not record.has_ended:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    await self._unless_cancelled(record, lambda: stack.enter_async_context(self._turns[record.owner]))
                    await self._work_on(record, stack)
            except Exception as error:  # its finished rows are safe, and the cause may pass
                if isinstance(error, EngineDeadError) and self._models.only:  # then the server ends too
                    return
                is_expected = isinstance(error, HeadraceError | OSError)
                logger.error("%s goes on in %d s. %s", record.id, _RETRY_SECONDS, error, exc_info=not is_expected)
                pause = partial(asyncio.sleep, _RETRY_SECONDS)
                await (pause() if record.status == "cancelling" else self._unless_cancelled(record, pause))
            finally:
                self._tallies.pop(record.id, None)
        del self._tasks[record.id]

    async def _work_on(self, record: BatchRecord, stack: contextlib.AsyncExitStack) -> None:
        if record.status == "cancelling" and "in_progress" not in record.times:
            return self._set_status(record, "cancelled")
        try:
            batch = stack.enter_context(contextlib.closing(await asyncio.to_thread(self._read, record)))
        except OptionError as error:
            return self._set_status(record, "failed", error=str(error))
        journal = stack.enter_context(await asyncio.to_thread(Journal, self.store.journal_path(record)))
        names, model = await self._models.names(), batch.named_model or record.default_model
        if model in record.served_names and model not in names:
            # Every row would fail, and the finished ones would be lost.
            logger.warning("%s waits for a server that has %s.", record.id, show(model))
            await self._unless_cancelled(record, asyncio.Event().wait)
            return await self._publish(record, journal.rows)
        try:
            shares, refusals = await self._lines_by_model(batch, record.endpoint)
        except ApiError as error:
            return self._set_status(record, "failed", error=str(error))
        record.model = model if model and model in names else next(iter(shares))
        await self._run_shares(record, batch, journal, shares, refusals)

    async def _run_shares(
        self, record: BatchRecord, batch: BatchFile, journal: Journal, shares: Shares, refusals: dict[int, ApiError]
    ) -> None:
        """One model after the other. Lines whose model cannot be had fail, unless finished rows would be lost."""
        runs: list[Run] = []
        tally, failure = Tally(), None
        for name, numbers in shares.items():
            async with contextlib.AsyncExitStack() as loan:
                try:
                    lent = await self._borrow(record, name, loan)
                except ApiError as error:
                    if error.code not in _LOAD_FAILURES:
                        raise
                    failure = error
                    refusals |= dict.fromkeys(numbers or (), error)
                    continue
                if not lent:  # and without their models, nothing tells which rows still hold
                    return await self._publish(record, journal.rows)
                served = lent.for_tenant(self.owners.index(record.owner))
                answer = partial(self.background.answer, served.llm)
                runs.append(await asyncio.to_thread(Run, batch, journal, served, answer, numbers, tally))
                await asyncio.to_thread(runs[-1].take_over)
                self._tallies[record.id] = tally
                if record.status == "validating":
                    self._set_status(record, "in_progress", num_requests=batch.num_lines)
                await self._unless_cancelled(record, partial(self._finish, runs[-1], lent))
        if failure and journal.num_results > tally.num_results:
            raise failure
        if not runs:
            return self._set_status(record, "failed", error=str(failure))
        tally.failed += refusals
        refused = await asyncio.to_thread(refused_rows, batch, refusals) if refusals else {}
        await self._publish(record, partial(rows_of, runs, refused))

    async def _borrow(self, record: BatchRecord, name: str, loan: contextlib.AsyncExitStack) -> ServedModel | None:
        """None if the batch is cancelled first. It may wait for hours, behind another batch."""
        return self._models.only or await self._unless_cancelled(
            record, lambda: loan.enter_async_context(self._models.lend(name, is_background=True))
        )

    async def _lines_by_model(self, batch: BatchFile, endpoint: str) -> tuple[Shares, dict[int, ApiError]]:
        """Also the refusal of each line whose model is unknown."""
        if only := self._models.only:
            return {only.model_names[0]: None}, {}
        shares: defaultdict[str, set[int]] = defaultdict(set)
        refusals: dict[int, ApiError] = {}
        for asked, numbers in (await asyncio.to_thread(batch.lines_by_model)).items():
            try:
                shares[(await self._models.card(asked, needed_by(endpoint))).name] |= numbers
            except ApiError as error:
                refusals |= dict.fromkeys(numbers, error)
        if not shares:
            raise refusals[min(refusals)]
        return dict(shares), refusals

    async def _finish(self, run: Run, served: ServedModel) -> None:
        """A batch can take hours, so it gives its model up to a request that needs the memory."""
        finishing = asyncio.create_task(run.finish(max_rows(served.llm)))
        giving_way = asyncio.create_task(self._models.wanted_back(served))
        try:
            await asyncio.wait([finishing, giving_way], return_when=asyncio.FIRST_COMPLETED)
            if not finishing.done():
                raise HeadraceError("Another model needs its memory.")
            finishing.result()
        finally:
            finishing.cancel()
            giving_way.cancel()

    async def _unless_cancelled(self, record: BatchRecord, begin: Callable[[], Awaitable[T]]) -> T | None:
        """Awaits what `begin` returns, but only until the batch is cancelled."""
        if record.status == "cancelling":
            return None
        waiting = self._waits[record.id] = asyncio.ensure_future(begin())
        try:
            await asyncio.wait([waiting])
        finally:
            waiting.cancel()
            del self._waits[record.id]
        return None if waiting.cancelled() else waiting.result()

    def _read(self, record: BatchRecord) -> BatchFile:
        defaults = {"model": record.default_model} if record.default_model else {}
        return BatchFile(
            self.store.content_path(record.input_file_id), defaults, BatchOptions(), endpoint=record.endpoint
        )

    async def _publish(self, record: BatchRecord, rows: Callable[[], Iterable[bytes]]) -> None:
        """It can be done again after a kill, since the files' ids are saved first."""
        is_cancelled = record.status == "cancelling"
        output_id, error_id = ids = record.result_ids or (new_record_id("file-"), new_record_id("file-"))
        self._set_status(record, "cancelling" if is_cancelled else "finalizing", result_ids=ids)
        self._set_status(
            record,
            "cancelled" if is_cancelled else "completed",
            output_file_id=await self._add_file(record, output_id, "output", filterfalse(is_error, rows())),
            error_file_id=await self._add_file(record, error_id, "error", filter(is_error, rows())),
        )

    async def _add_file(self, record: BatchRecord, file_id: str, kind: str, rows: Iterable[bytes]) -> str | None:
        """None if it would be empty."""
        if not (size := await asyncio.to_thread(self.store.write_content, file_id, rows)):
            if earlier := self.store.files.get(file_id):  # from before a kill. Its errors have since run again
                self.store.delete(earlier)
            self.store.release_content(file_id)
            return None
        now = int(time.time())
        file = FileRecord(
            id=file_id,
            owner=record.owner,
            filename=f"{record.id}_{kind}.jsonl",
            purpose="batch_output",
            bytes=size,
            created_at=now,
            expires_at=record.output_seconds and now + record.output_seconds,
        )
        self.store.save(file)
        return file_id

    def _set_status(self, record: BatchRecord, status: str, **others: object) -> None:
        """Nobody sees a status that is not on the disk."""
        changes = others | {"status": status, "times": {status: int(time.time())} | record.times}
        before = msgspec.structs.asdict(self.current(record))
        try:
            _assign(record, changes)
            self.store.save(record)
        except HeadraceError:
            _assign(record, before)
            raise


def _assign(record: BatchRecord, values: dict[str, object]) -> None:
    for name, value in values.items():
        setattr(record, name, value)
