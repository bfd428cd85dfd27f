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
from starlette.types import Receive, Scope, Send

from headrace.server import limits
from headrace.server.batch.background import Background
from headrace.server.errors import ApiError, overloaded
from headrace.server.options import ServerOptions
from headrace.server.post_handler import (
    STREAM_HEADERS,
    Handler,
    check_room,
    header_fields,
    keep_alive_period,
    unless_disconnected,
)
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

    def __init__(
        self, service: ServedModel, options: ServerOptions, background: Background | None, *, max_sequences: int
    ) -> None:
        self._service, self._background, self._max_sequences = service, background, max_sequences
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

    async def handle(self, scope: Scope, receive: Receive, send: Send, *, translates: bool) -> Response | None:
        async with self._uploads.form(Request(scope, receive)) as form:
            upload = file_of(form)
            self._uploads.check_size(upload.size or 0)
            body = TranscriptionBody.of_form(form.multi_items(), header_fields(scope))
            check_room(self._service, self._background, 1, self._max_sequences)
            service = self._service.for_tenant(scope.get("tenant", 0)).with_priority(body.priority)
            transcription = await asyncio.get_running_loop().run_in_executor(
                self._decoders, _open, service.for_model(body.model), body, upload.file, translates
            )
        # A small file can hold hours, so the bound on uploads does not bound their samples.
        seconds = sum(one.duration for one in self._held)
        if seconds + transcription.duration > limits.MAX_LONG_SOUNDS * service.inputs.media.limits.max_media_seconds:
            raise overloaded(f"{seconds:.0f} seconds of sound are being transcribed.")
        self._held.add(transcription)
        try:
            with self._background.making_way() if self._background else contextlib.nullcontext():
                answer = self._stream(transcription, send) if body.stream else self._whole(transcription, body)
                return await unless_disconnected(answer, receive)
        finally:
            self._held.remove(transcription)

    async def _whole(self, transcription: "Transcription", body: TranscriptionBody) -> Response:
        from headrace.api.transcribing import run_async

        async for _ in run_async(self._service.llm, transcription):
            pass
        form = FORMATS[body.response_format]
        content = await asyncio.to_thread(lambda: form.write(transcription.result()))
        return Response(content, media_type=form.media_type)

    async def _stream(self, transcription: "Transcription", send: Send) -> None:
        from headrace.api.transcribing import run_async

        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            while self._keep_alive_seconds < math.inf:
                await asyncio.sleep(self._keep_alive_seconds)
                await write(b": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        events, pinging = TranscriptEvents(), asyncio.create_task(keep_alive())
        try:
            async with contextlib.aclosing(run_async(self._service.llm, transcription, is_streamed=True)) as windows:
                async for segments in windows:
                    await write(events.deltas(segments))
            ending = events.closing()
        except Exception as error:
            ending = events.failure(ApiError.of(error))
        finally:
            pinging.cancel()
        await write(ending, more=False)


class _Handler(Handler):
    def __init__(self, routes: AudioRoutes, translates: bool) -> None:
        super().__init__()
        self._routes, self._translates = routes, translates

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> Response | None:
        return await self._routes.handle(scope, receive, send, translates=self._translates)


def _open(service: ServedModel, body: TranscriptionBody, file: BinaryIO, translates: bool) -> "Transcription":
    from headrace.frontend.transcription import Transcriber

    return Transcriber(service.inputs, body.params(translates=translates)).open("file", file.read())
