"""Runs a file of requests in OpenAI's batch format, or of plain prompts."""

import asyncio
import contextlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from headrace.api.async_llm import AsyncLLM
from headrace.core.errors import HeadraceError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.progress import progress_bar
from headrace.frontend.reply import new_id
from headrace.server.batch.input_file import BatchFile, Line
from headrace.server.batch.journal import Journal, Length, journal_path
from headrace.server.batch.lengths import length_needed, still_holds
from headrace.server.batch.migration import Migration
from headrace.server.batch.output_file import OutputStream, open_output, replace_file
from headrace.server.batch.row_keys import RowKeys
from headrace.server.errors import ApiError
from headrace.server.main import start_engine
from headrace.server.options import ServiceOptions
from headrace.server.protocols.common import Json, Reply
from headrace.server.served_model import ServedModel

_LINE_LABEL = re.compile(rb'(?<="custom_id":"line-)[0-9]+')


def run_batch(batch: BatchFile, output_name: str, engine_options: EngineOptions, options: ServiceOptions) -> None:
    output = open_output(output_name, batch.path)
    # Nobody waits for any one line, so steps are as full as they can be.
    engine_options = replace(engine_options, max_step_seconds=engine_options.max_step_seconds or 0)
    with contextlib.ExitStack() as stack:
        stream = None if isinstance(output, Path) else stack.enter_context(contextlib.closing(output))
        journal = stack.enter_context(Journal(journal_path(output, batch.path) if isinstance(output, Path) else None))
        try:
            with start_engine(engine_options, options) as client:
                service = ServedModel(AsyncLLM(client), options)
                _accept_other_spellings(service, batch)
                run = _Run(batch, journal, service, stream)
                asyncio.run(run.finish())
        except KeyboardInterrupt:
            if journal.path:
                logger.info("Stopped. The same command goes on from %s.", journal.path)
            raise
        if not run.num_results:  # a wrong flag is the likely cause, so an earlier run's work stays
            if isinstance(output, Path) and not output.exists():
                replace_file(output, run.rows())
                outcome = f"{output_name} has the errors"
            else:
                outcome = "no row has a result" if stream else f"{output_name} is left as it was"
            first = msgspec.json.decode(next(run.rows()))["error"]["message"]
            raise HeadraceError(f"Every line failed, and {outcome}. {first}")
        if isinstance(output, Path):
            replace_file(output, run.rows())
        journal.discard()
    num_errors = batch.num_lines - run.num_results
    logger.info("Wrote %d rows to %s, of which %d are errors.", batch.num_lines, output_name, num_errors)


def _accept_other_spellings(service: ServedModel, batch: BatchFile) -> None:
    """The lines may name the model's folder as `model`, and the command as `./model/`."""
    named, (served, *_) = batch.named_model, service.model_names
    if named and named != served and not service.options.served_model_name and named not in service.adapters.by_name:
        with contextlib.suppress(OSError, ValueError):
            if os.path.samefile(os.path.expanduser(named), os.path.expanduser(served)):
                service.model_names = [served, named]


class _Run:
    """Gives every line a row in the journal. `stream` gets each as soon as it has had all those before it."""

    def __init__(self, batch: BatchFile, journal: Journal, service: ServedModel, stream: OutputStream | None) -> None:
        self._batch = batch
        self._journal = journal
        self._service = service
        self._stream = stream
        self._keys = RowKeys(batch, service)
        self._finished: set[int] = set()  # line numbers, as are those below
        self._unsent = deque(self._keys.by_number if stream else ())
        self.num_results = 0  # of the finished rows, those that are not errors

    async def finish(self) -> None:
        await self._take_over()
        lines = self._batch.lines()

        async def work(advance: Callable[..., None]) -> None:
            for line in lines:
                if line.number not in self._finished:
                    self._record(line, *await self._run_line(line))
                advance(1)

        num_workers = self._service.inputs.model.options.max_num_seqs + 4
        with progress_bar("Running", self._batch.num_lines) as advance:
            workers = [asyncio.create_task(work(advance)) for _ in range(num_workers)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()

    def rows(self) -> Iterator[bytes]:
        return map(self._row_of, self._keys.by_number)

    async def _take_over(self) -> None:
        """Keeps the journal's results that still hold. Errors always run again, since their cause may have gone."""
        journal, service = self._journal, self._service
        if journal.old_keys:
            await Migration(journal, self._batch, self._keys, service).run(self._run_line)
        num_longer = 0
        for number, key in self._keys.by_number.items():
            if (length := journal.length_of_result(key)) and still_holds(service, length):
                self._finished.add(number)
                num_longer += length.num_tokens > service.inputs.max_length
        self.num_results = len(self._finished)
        if not journal.num_results:
            return
        logger.info(
            "Keeping %d finished rows from %s, and running %d of the %d lines.",
            *(self.num_results, journal.path, self._batch.num_lines - self.num_results, self._batch.num_lines),
        )
        if num_stale := journal.num_results - self.num_results:
            logger.info(
                "%d finished rows no longer hold, since their line, the model or a flag has changed.", num_stale
            )
        if num_longer:
            logger.info("%d of the kept rows had more room than the KV cache has now.", num_longer)

    def _record(self, line: Line, row: Json, length: Length) -> None:
        self._journal.append(self._keys.by_number[line.number], row, length)
        self._finished.add(line.number)
        self.num_results += row["error"] is None
        while self._stream and self._unsent and self._unsent[0] in self._finished:
            self._stream.write(self._row_of(self._unsent.popleft()))

    def _row_of(self, number: int) -> bytes:
        """A line that has moved keeps its row. If it is named by its number, that is the new one."""
        row = self._journal.read(self._keys.by_number[number])
        return _LINE_LABEL.sub(b"%d" % number, row, count=1) if number in self._keys.unnamed else row

    async def _run_line(self, line: Line) -> tuple[Json, Length]:
        batch, service = self._batch, self._service
        row: Json = {"id": new_id("batch_req_"), "custom_id": f"line-{line.number}"}
        try:
            request = batch.request(line)
            if request.get("custom_id") is not None:
                row["custom_id"] = request["custom_id"]
            reply, job = batch.prepare(service, line, request), None
            if isinstance(reply, Reply):
                await service.finish(job := reply.job)
                reply = reply.whole()
        except Exception as failure:
            service.llm.client.check_alive()  # its death is not this line's fault, so the line is left to do
            error = ApiError.of(failure)
            described = {"code": error.code, "message": f"Line {line.number}: {error}", "line": line.number}
            return row | {"response": None, "error": described}, Length()
        body = batch.body(line, request)
        is_truncated = body.get("truncate_prompt_tokens") == -1
        if body.get("truncation") == "auto":  # which turns it keeps depends on the context, however few they are
            job = None
        response = {"status_code": 200, "request_id": new_id("req_"), "body": reply}
        return row | {"response": response, "error": None}, length_needed(service, job, is_truncated=is_truncated)
