"""`headrace run-batch`: loads the model, runs the input's lines, and writes the output."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from headrace.api.async_llm import AsyncLLM
from headrace.core.errors import HeadraceError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.server.batch.input_file import BatchFile
from headrace.server.batch.journal import Journal, journal_path
from headrace.server.batch.output_file import OutputStream, open_output, replace_file
from headrace.server.batch.report import Report
from headrace.server.batch.run import Run, rows_of
from headrace.server.batch.table_output import OutputFormat, check_output_name
from headrace.server.job import Job
from headrace.server.main import start_engine
from headrace.server.options import ServiceOptions
from headrace.server.protocols.common import Json, Reply
from headrace.server.served_model import ServedModel

# By the model's head.
_POOLING_URLS = {"embed": "/v1/embeddings", "classify": "/classify", "classify_pooled": "/classify"}


def run_batch(batch: BatchFile, output_name: str, engine_options: EngineOptions, options: ServiceOptions) -> None:
    check_output_name(output_name, batch.options)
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
                _fit_prompts(service, batch)
                form = OutputFormat(batch, output_name)
                run = Run(batch, journal, service, partial(_answer, service))
                report = asyncio.run(_finish(run, batch, service, _streaming(run, form, stream)))
        except KeyboardInterrupt:
            if journal.path:
                logger.info("Stopped. The same command goes on from %s.", journal.path)
            raise
        failed, has_results = run.tally.failed, run.tally.num_results > 0
        first_error = msgspec.json.decode(run.row_of(min(failed)))["error"]["message"] if failed else None
        if isinstance(output, OutputStream):
            output.write(form.ending())
            outcome = "no row has a result"
        elif has_results or not output.exists():
            replace_file(output, form.whole(rows_of([run], {})))
            outcome = f"{output_name} has the errors"
        else:  # a wrong flag is the likely cause, so an earlier run's work stays
            outcome = f"{output_name} is left as it was"
        if not has_results:
            raise HeadraceError(f"Every line failed, and {outcome}. {first_error}")
        journal.discard()
    report.summarise(output_name, first_error)


def _accept_other_spellings(service: ServedModel, batch: BatchFile) -> None:
    """The lines may name the model's folder as `model`, and the command as `./model/`."""
    named, (served, *_) = batch.named_model, service.model_names
    if named and named != served and not service.options.served_model_name and named not in service.adapters.by_name:
        with contextlib.suppress(OSError, ValueError):
            if os.path.samefile(os.path.expanduser(named), os.path.expanduser(served)):
                service.model_names = [served, named]


def _fit_prompts(service: ServedModel, batch: BatchFile) -> None:
    """A model that does not generate embeds or classifies the prompts."""
    head, tokenizer = service.inputs.model.task.head, service.inputs.tokenization.tokenizer
    batch.pooling_url = _POOLING_URLS.get(head)
    is_chat_model = head == "generate" and tokenizer is not None and bool(tokenizer.chat_template)
    if is_chat_model and batch.kind == "records" and not batch.options.chat:
        logger.info("Prompts that are text are continued as they are. --chat sends them as users' messages.")


async def _answer(service: ServedModel, prepare: Callable[[], Reply | Json]) -> tuple[Json, Job | None]:
    if not isinstance(reply := prepare(), Reply):
        return reply, None
    await service.finish(reply.job)
    return reply.whole(), reply.job


def _streaming(run: Run, form: OutputFormat, stream: OutputStream | None) -> Callable[[], None]:
    """What to call after each row. A stream gets a row as soon as it has had all those before it."""
    unsent = deque(run.numbers if stream else ())

    def send() -> None:
        while stream and unsent and unsent[0] in run.finished:
            stream.write(form.next_row(run.row_of(unsent.popleft())))

    return send


async def _finish(run: Run, batch: BatchFile, service: ServedModel, on_row: Callable[[], None]) -> Report:
    await run.migrate()
    run.take_over()
    report = Report(run.tally, batch.num_lines, batch.unit)
    following = asyncio.create_task(report.follow())
    try:
        await run.finish(service.inputs.model.options.total_num_seqs + 4, on_row)
    finally:
        following.cancel()
        await asyncio.wait([following])
    return report
