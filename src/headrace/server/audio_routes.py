"""Transcriptions and translations, each from its upload to its last byte."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, BinaryIO

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope

from headrace.server import limits
from headrace.server.admission import Admission
from headrace.server.errors import ApiError, overloaded
from headrace.server.hosting.capabilities import needed_by
from headrace.server.hosting.collection import ModelCollection
from headrace.server.options import ServerOptions
from headrace.server.outlet import Outlet, keep_alive_period
from headrace.server.post_handler import Handler, header_fields, path_of, unless_disconnected
from headrace.server.protocols.audio import AUDIO_PATHS, TranscriptEvents, TranscriptionBody
from headrace.server.served_model import ServedModel
from headrace.server.upload import Uploads, file_of
from headrace.text.transcript_formats import FORMATS

if TYPE_CHECKING:  # a server of text never imports what hears
    from headrace.frontend.transcription import Transcription

_MAX_FIELDS = 32
_NUM_DECODERS = 2  # so that a short sound need not wait for a long one


class AudioRoutes:
    """Everything is checked before the status is sent, and a client that leaves takes its work with it."""

    def __init__(self, models: ModelCollection, options: ServerOptions, admission: Admission) -> None:
        self._models, self._admission = models, admission
        self._keep_alive_seconds = keep_alive_period(options.sse_keep_alive_interval)
        self._uploads = Uploads(options.max_file_bytes, max_fields=_MAX_FIELDS, needed="the field file")
        self._decoders = ThreadPoolExecutor(_NUM_DECODERS)
        self._held: set[Transcription] = set()

    def add_to(self, app: FastAPI) -> None:
        def post(translates: bool) -> Callable[[], Awaitable[Response]]:
            async def endpoint() -> Response:
                return _Handler(self, translates)

            return endpoint

        for path, translates in AUDIO_PATHS.items():
            app.post(path, name=path.strip("/"))(post(translates))

    async def handle(self, scope: Scope, receive: Receive, outlet: Outlet, *, translates: bool) -> Response | None:
        async with contextlib.AsyncExitStack() as upload:
            form = await upload.enter_async_context(self._uploads.form(Request(scope, receive)))
            file = file_of(form)
            self._uploads.check_size(file.size or 0)
            body = TranscriptionBody.of_form(form.multi_items(), header_fields(scope))

            async def answer() -> Response | None:
                async with contextlib.AsyncExitStack() as loan:
                    with outlet.pinging(self._keep_alive_seconds if body.stream else math.inf):
                        lent = await loan.enter_async_context(self._models.lend(body.model, needed_by(path_of(scope))))
                    self._admission.check(lent, 1)
                    served = lent.for_tenant(scope.get("tenant", 0)).with_priority(body.priority).for_model(body.model)
                    transcription = await asyncio.get_running_loop().run_in_executor(
                        self._decoders, _open, served, body, file.file, translates
                    )
                    await upload.aclose()
                    return await self._transcribe(served, transcription, body, outlet)

            return await unless_disconnected(answer(), receive)

    async def _transcribe(
        self, served: ServedModel, transcription: "Transcription", body: TranscriptionBody, outlet: Outlet
    ) -> Response | None:
        # A small file can hold hours, so the bound on uploads does not bound their samples.
        seconds = sum(one.duration for one in self._held)
        if seconds + transcription.duration > limits.MAX_LONG_SOUNDS * served.inputs.media.limits.max_media_seconds:
            raise overloaded(f"{seconds:.0f} seconds of sound are being transcribed.")
        self._held.add(transcription)
        try:
            with self._admission.interactive():
                if not body.stream:
                    return await _whole(served, transcription, body)
                await self._stream(served, transcription, outlet)
                return None
        finally:
            self._held.remove(transcription)

    async def _stream(self, served: ServedModel, transcription: "Transcription", outlet: Outlet) -> None:
        from headrace.api.transcribing import run_async

        await outlet.open_stream()
        events = TranscriptEvents()
        try:
            with outlet.pinging(self._keep_alive_seconds):
                async with contextlib.aclosing(run_async(served.llm, transcription, is_streamed=True)) as windows:
                    async for segments in windows:
                        await outlet.write(events.deltas(segments))
            ending = events.closing()
        except Exception as error:
            ending = events.failure(ApiError.of(error))
        await outlet.write(ending, more=False)


class _Handler(Handler):
    def __init__(self, routes: AudioRoutes, translates: bool) -> None:
        super().__init__()
        self._routes, self._translates = routes, translates

    async def respond(self, scope: Scope, receive: Receive, outlet: Outlet) -> Response | None:
        return await self._routes.handle(scope, receive, outlet, translates=self._translates)


async def _whole(served: ServedModel, transcription: "Transcription", body: TranscriptionBody) -> Response:
    from headrace.api.transcribing import run_async

    async for _ in run_async(served.llm, transcription):
        pass
    form = FORMATS[body.response_format]
    content = await asyncio.to_thread(lambda: form.write(transcription.result()))
    return Response(content, media_type=form.media_type)


def _open(service: ServedModel, body: TranscriptionBody, file: BinaryIO, translates: bool) -> "Transcription":
    from headrace.frontend.transcription import Transcriber

    return Transcriber(service.inputs, body.params(translates=translates)).open("file", file.read())
