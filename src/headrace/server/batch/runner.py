"""Runs a file of requests in OpenAI's batch format, or of plain prompts."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.progress import progress_bar
from headrace.frontend.reply import new_id
from headrace.server.batch.input_file import BatchFile, Line
from headrace.server.batch.journal import Journal
from headrace.server.batch.migration import Migration
from headrace.server.batch.row_keys import RowKeys
from headrace.server.errors import ApiError
from headrace.server.options import ServiceOptions
from headrace.server.protocols.common import Json, Reply
from headrace.server.served_model import ServedModel


def run_batch(batch: BatchFile, output: Path, engine_options: EngineOptions, options: ServiceOptions) -> None:
    if output.exists() and output.samefile(batch.path):
        raise OptionError(f"{output} is the input file. Name another --output-file.")
    with Journal(output) as journal:
        try:
            with ServedModel.open(engine_options, options) as service:
                keys = asyncio.run(_fill(batch, journal, service))
        except KeyboardInterrupt:
            logger.info("Stopped. The same command goes on from %s.", journal.path)
            raise
        num_errors = journal.publish(map(keys.of, batch.lines()))
    logger.info("Wrote %d rows to %s, of which %d are errors.", batch.num_lines, output, num_errors)


async def _fill(batch: BatchFile, journal: Journal, service: ServedModel) -> RowKeys:
    engine_options = service.inputs.model.options
    keys = RowKeys(batch, service, engine_options)
    if journal.old_keys:
        await Migration(journal, batch, keys, service, engine_options).run(partial(_row, service, batch))
    if num_finished := sum(keys.of(line) in journal for line in batch.lines()):
        logger.info("Going on from %d finished rows of %d.", num_finished, batch.num_lines)
    lines = batch.lines()

    async def work(advance: Callable[..., None]) -> None:
        for line in lines:
            if (key := keys.of(line)) not in journal:
                journal.append(key, await _row(service, batch, line))
            advance(1)

    with progress_bar("Running", batch.num_lines) as advance:
        workers = [asyncio.create_task(work(advance)) for _ in range(engine_options.max_num_seqs + 4)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
    return keys


async def _row(service: ServedModel, batch: BatchFile, line: Line) -> Json:
    row: Json = {"id": new_id("batch_req_"), "custom_id": f"line-{line.number}"}
    try:
        request = batch.request(line)
        if request.get("custom_id") is not None:
            row["custom_id"] = request["custom_id"]
        reply = batch.prepare(service, line, request)
        if isinstance(reply, Reply):
            await service.finish(reply.job)
            reply = reply.whole()
    except Exception as failure:
        service.llm.client.check_alive()  # its death is not this line's fault, so the line is left to do
        error = ApiError.of(failure)
        return row | {
            "response": None,
            "error": {"code": error.code, "message": f"Line {line.number}: {error}", "line": line.number},
        }
    return row | {"response": {"status_code": 200, "request_id": new_id("req_"), "body": reply}, "error": None}
