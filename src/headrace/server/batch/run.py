"""Gives every line of a batch a row in its journal. `run-batch` and the Batches API both do that."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping, Sequence

import msgspec

from headrace.core.errors import RequestError
from headrace.core.log import logger
from headrace.frontend.reply import new_id
from headrace.server.batch.input_file import BatchFile, Line
from headrace.server.batch.journal import Journal, Length
from headrace.server.batch.lengths import length_needed, still_holds
from headrace.server.batch.migration import Migration
from headrace.server.batch.row_keys import RowKeys
from headrace.server.batch.tally import Tally
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.common import Json, Reply
from headrace.server.served_model import ServedModel

# Given what prepares a line's reply, it returns the answer, and the job that made it if there was one.
Answer = Callable[[Callable[[], Reply | Json]], Awaitable[tuple[Json, Job | None]]]

_LINE_LABEL = re.compile(rb'(?<="custom_id":"line-)[0-9]+')


class Run:
    """Where a batch has several models, each has a run for the lines in `numbers`, and they share one `tally`."""

    def __init__(
        self,
        batch: BatchFile,
        journal: Journal,
        service: ServedModel,
        answer: Answer,
        numbers: Container[int] | None = None,
        tally: Tally | None = None,
    ) -> None:
        self._batch = batch
        self._journal = journal
        self._service = service
        self._answer = answer
        self._keys = RowKeys(batch, service, numbers)
        self.finished: set[int] = set()  # line numbers
        self.tally = tally or Tally()

    @property
    def numbers(self) -> list[int]:
        """Of all the lines, in order."""
        return list(self._keys.by_number)

    async def migrate(self) -> None:
        if self._journal.old_keys:
            await Migration(self._journal, self._batch, self._keys, self._service).run(self._run_line)

    def take_over(self) -> None:
        """Keeps the journal's results that still hold. Errors always run again, since their cause may have gone."""
        journal, service, num_lines = self._journal, self._service, len(self._keys.by_number)
        num_longer = 0
        for number, key in self._keys.by_number.items():
            if (length := journal.length_of_result(key)) and still_holds(service, length):
                self.finished.add(number)
                self.tally.add(number, journal.read(key))
                num_longer += length.num_tokens > service.inputs.max_length
        if not journal.num_results or num_lines < self._batch.num_lines:
            return
        num_kept = len(self.finished)
        logger.info(
            "Keeping %d finished rows from %s, and running %d of the %d lines.",
            *(num_kept, journal.path, num_lines - num_kept, num_lines),
        )
        if num_stale := journal.num_results - num_kept:
            logger.info(
                "%d finished rows no longer hold, since their line, the model or a flag has changed.", num_stale
            )
        if num_longer:
            logger.info("%d of the kept rows had more room than the KV cache has now.", num_longer)

    async def finish(self, num_workers: int, on_row: Callable[[], None] = lambda: None) -> None:
        lines = self._batch.lines()

        async def work() -> None:
            for line in lines:
                if line.number in self._keys.by_number and line.number not in self.finished:
                    row, length = await self._run_line(line)
                    self._journal.append(self._keys.by_number[line.number], row, length)
                    self.finished.add(line.number)
                    self.tally.add(line.number, row)
                    on_row()

        workers = [asyncio.create_task(work()) for _ in range(num_workers)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    def row_of(self, number: int) -> bytes:
        """A line that has moved keeps its row. If it is named by its number, that is the new one."""
        row = self._journal.read(self._keys.by_number[number])
        return _LINE_LABEL.sub(b"%d" % number, row, count=1) if number in self._keys.unnamed else row

    async def _run_line(self, line: Line) -> tuple[Json, Length]:
        batch, service = self._batch, self._service
        row = _new_row(line)
        request: Json = {}

        def prepare() -> Reply | Json:
            request.update(batch.request(line))
            if request.get("custom_id") is not None:
                row["custom_id"] = request["custom_id"]
            return batch.prepare(service, line, request)

        try:
            reply, job = await self._answer(prepare)
        except Exception as failure:
            service.llm.client.check_alive()  # its death is not this line's fault, so the line is left to do
            return row | _failed(batch, line, ApiError.of(failure)), Length()
        body = batch.body(line, request)
        is_truncated = body.get("truncate_prompt_tokens") == -1
        if body.get("truncation") == "auto":  # which turns it keeps depends on the context, however few they are
            job = None
        response = {"status_code": 200, "request_id": new_id("req_"), "body": reply}
        return row | {"response": response, "error": None}, length_needed(service, job, is_truncated=is_truncated)


def rows_of(runs: Sequence[Run], refused: Mapping[int, bytes]) -> Iterator[bytes]:
    """Those that are finished, in the order of their lines."""
    owners = {number: run for run in runs for number in run.finished}
    return (refused.get(number) or owners[number].row_of(number) for number in sorted({*owners, *refused}))


def refused_rows(batch: BatchFile, refusals: Mapping[int, ApiError]) -> dict[int, bytes]:
    """By line number, for the lines that no model has seen."""
    rows = {}
    for line in batch.lines():
        if refusal := refusals.get(line.number):
            row = _new_row(line)
            with contextlib.suppress(RequestError):
                if (custom_id := batch.request(line).get("custom_id")) is not None:
                    row["custom_id"] = custom_id
            rows[line.number] = msgspec.json.encode(row | _failed(batch, line, refusal)) + b"\n"
    return rows


def _new_row(line: Line) -> Json:
    return {"id": new_id("batch_req_"), "custom_id": f"line-{line.number}"}


def _failed(batch: BatchFile, line: Line, error: ApiError) -> Json:
    message = f"{batch.unit} {line.number}: {error}"
    return {"response": None, "error": {"code": error.code, "message": message, "line": line.number}}
