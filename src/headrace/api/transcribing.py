"""Runs transcriptions, on an engine in this process or on one in another."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from headrace.api.local_engine import LocalEngine, LocalSubmission
from headrace.core.errors import RequestError
from headrace.core.progress import progress_bar
from headrace.core.transcript import Segment, Transcript
from headrace.frontend.media import listed_media
from headrace.frontend.outputs import Generation, OutputProcessor
from headrace.frontend.transcription import Transcriber, Transcription

if TYPE_CHECKING:
    from headrace.api.async_llm import AsyncLLM

_MAX_WINDOWS = 16  # of one call at a time. More hardly add to a CPU's throughput, and each holds 1,500 tokens of cache


def transcribe(engine: LocalEngine, audio: Any, params: object, *, show_progress: bool) -> list[Transcript]:
    """All the sounds are read before any runs."""
    transcriber = Transcriber(engine.inputs, params)
    if audio is None:
        raise RequestError("audio is None. Give a path, a file's bytes or (samples, rate), or a list of those.")
    given = listed_media({"audio": audio})
    transcriptions = [
        transcriber.open(f"Sound {index}" if len(given) > 1 else "The sound", one.source)
        for index, one in enumerate(given)
    ]
    with (
        engine.controls.same_weights(),
        progress_bar("Transcribing", len(given), enabled=show_progress and bool(given)) as advance,
    ):
        for _ in run_local(engine, transcriptions, advance):
            pass
    return [transcription.result() for transcription in transcriptions]


def run_local(
    engine: LocalEngine, transcriptions: Iterable[Transcription], advance: Callable[[float, str], None]
) -> Generator[Transcription, None, None]:
    """Yields each as it finishes, and takes the next only when there is room. `advance` is a progress bar's."""
    waiting, started, seconds = iter(transcriptions), time.perf_counter(), 0.0
    shares: dict[Transcription, float] = {}  # of those that are open, what the bar has been told
    running: dict[LocalSubmission, Transcription] = {}

    def submit(transcription: Transcription, generations: Sequence[Generation]) -> None:
        for generation in generations:
            submission = engine.submission([generation])
            running[submission] = transcription
            submission.begin()

    try:
        while True:
            for transcription, share in list(shares.items()):
                submit(transcription, transcription.begin(_MAX_WINDOWS - len(running)))
                shares[transcription] = transcription.share_done
                seconds += (transcription.share_done - share) * transcription.duration
                speed = f"{seconds / (time.perf_counter() - started):.0f}x real time" if seconds else ""
                advance(transcription.share_done - share, speed)
                if transcription.finished:
                    del shares[transcription]
                    yield transcription
            # Windows that wait for their language count too, or sixteen long sounds would be decoded at once.
            if sum(one.num_windows_left for one in shares) < _MAX_WINDOWS and (following := next(waiting, None)):
                shares[following] = 0.0
                continue
            if not running:
                return
            engine.step()
            for submission in [submission for submission in running if submission.finished]:
                transcription = running.pop(submission)
                submit(transcription, transcription.advance(submission.outputs.generations[0]))
    finally:
        for submission in running:
            submission.cancel()


async def transcribe_async(llm: "AsyncLLM", audio: Any, params: object) -> Transcript:
    transcription = await asyncio.to_thread(lambda: Transcriber(llm.inputs, params).open("The sound", audio))
    async for _ in run_async(llm, transcription):
        pass
    return transcription.result()


async def run_async(
    llm: "AsyncLLM", transcription: Transcription, *, is_streamed: bool = False
) -> AsyncGenerator[list[Segment], None]:
    """Yields the segments in order. A stream begins with one window at a time, so that its first text comes soon."""

    async def finish(generation: Generation) -> Generation:
        with llm.submit(OutputProcessor([generation])) as submission:
            while not submission.finished:
                async for _ in submission.progress():
                    pass
        check_weights()
        return generation

    def following(ended: list[Generation], num_running: int) -> list[Generation]:
        generations = [generation for one in ended for generation in transcription.advance(one)]
        most = min(_MAX_WINDOWS, 1 + transcription.num_windows_done) if is_streamed else _MAX_WINDOWS
        return generations + transcription.begin(most - num_running - len(generations))

    tasks: set[asyncio.Task[Generation]] = set()
    try:
        async with llm.controls.same_weights_async() as check_weights:
            while True:
                ended = {task for task in tasks if task.done()}
                generations = await asyncio.to_thread(following, [task.result() for task in ended], len(tasks - ended))
                tasks = (tasks - ended) | {asyncio.create_task(finish(generation)) for generation in generations}
                if segments := transcription.take_segments():
                    yield segments
                if not tasks:
                    return
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # which asyncio would otherwise log, though the first failure has been raised
