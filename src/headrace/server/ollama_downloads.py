"""Ollama's /api/pull and /api/delete, which change what is on the disk only where a flag allows that."""

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace

from starlette.responses import Response
from starlette.types import Receive, Scope

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.loading.pull import Progress, pull
from headrace.loading.removal import plan_removal
from headrace.server.errors import ApiError
from headrace.server.hosting.collection import ModelCollection
from headrace.server.hosting.names import match_name
from headrace.server.options import ServerOptions
from headrace.server.outlet import Outlet
from headrace.server.post_handler import Handler, json_response, unless_disconnected
from headrace.server.protocols.common import Json
from headrace.server.protocols.ollama.bodies import OllamaPullBody
from headrace.server.protocols.ollama.lines import LINES_MEDIA_TYPE, line
from headrace.weights.hub import hub_name

_MAX_PULLS = 2  # at once. Others wait
_REPORT_SECONDS = 0.1
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:\w[\w.-]*)?", re.ASCII)
_STATUSES = {"model_not_found": 404, "read_only": 403, "hub_unreachable": 502, "download_failed": 502, "disk_full": 507}


class Downloads:
    def __init__(self, models: ModelCollection, options: ServerOptions) -> None:
        self._models = models
        self._options = options
        self._lane = ThreadPoolExecutor(_MAX_PULLS)

    def pull_handler(self, body: OllamaPullBody) -> "PullHandler":
        return PullHandler(self, body)

    async def pull(self, asked: str, latest: dict[str, Progress]) -> None:
        """It keeps each file's progress in `latest`. Programs pull their model each time they start."""
        name = hub_name(asked)
        known = match_name(asked, names := await self._models.names()) or match_name(name, names)
        if known and (await self._models.card(known)).capabilities:  # one whose files are missing has none
            return
        if not self._options.allow_pull:
            remedy = "Run `headrace pull` on its machine, or start it with --allow-pull"
            raise ApiError(403, f"This server lacks {show(asked)}, and may not download it. {remedy}.")
        if not _HUB_NAME.fullmatch(name) or os.path.lexists(name.partition(":")[0]):
            message = (
                f"{show(asked)} is not a name on the Hugging Face Hub, such as owner/name or owner/name-GGUF:Q4_K_M. "
                "Models of Ollama's own registry are served once Ollama has downloaded them."
            )
            raise ApiError(404, message)
        is_abandoned = threading.Event()

        def report(progress: Progress) -> None:
            if is_abandoned.is_set():
                raise CancelledError
            latest[progress.filename] = progress

        options = replace(self._models.common_options, model=name)
        try:
            with _as_refusal():
                await asyncio.get_running_loop().run_in_executor(self._lane, pull, options, report)
        finally:
            is_abandoned.set()
        await self._models.rescan()

    async def delete(self, asked: str) -> None:
        """A request that is running on the model still finishes."""
        if not self._options.allow_delete:
            remedy = "Run `headrace rm` on its machine, or start it with --allow-delete"
            raise ApiError(403, f"This server may not delete {show(asked)}. {remedy}.")
        options = self._models.common_options
        with _as_refusal():
            removal = await asyncio.to_thread(plan_removal, asked, download_dir=options.download_dir)
            if served_name := match_name(removal.names[0], await self._models.names()):
                await self._models.unload(served_name)
            await asyncio.to_thread(removal.execute)
        await self._models.rescan()


class PullHandler(Handler):
    """Until a file has begun, a refusal has its status. A client that leaves ends the download, which can resume."""

    def __init__(self, downloads: Downloads, body: OllamaPullBody) -> None:
        super().__init__()
        self._downloads = downloads
        self._body = body

    async def respond(self, scope: Scope, receive: Receive, outlet: Outlet) -> Response | None:
        return await unless_disconnected(self._answer(outlet), receive)

    async def _answer(self, outlet: Outlet) -> Response | None:
        latest: dict[str, Progress] = {}
        sent: dict[str, Progress] = {}
        pulling = asyncio.create_task(self._downloads.pull(self._body.model, latest))
        try:
            while self._body.stream and not pulling.done():
                await asyncio.wait([pulling], timeout=_REPORT_SECONDS)
                for progress in [one for one in latest.copy().values() if one != sent.get(one.filename)]:
                    if not sent:
                        await outlet.open_stream(LINES_MEDIA_TYPE)
                    sent[progress.filename] = progress
                    await outlet.write(line(_status(progress)))
            await pulling
            ending: Json = {"status": "success"}
        except Exception as error:
            if not sent:
                raise
            ending = ApiError.of(error).ollama()
        finally:
            pulling.cancel()
        if not self._body.stream:
            return json_response(ending)
        if not sent:
            await outlet.open_stream(LINES_MEDIA_TYPE)
        await outlet.write(line(ending), more=False)
        return None


def _status(progress: Progress) -> Json:
    return {
        "status": f"pulling {progress.filename}",
        "digest": f"sha256:{progress.digest}",
        "total": progress.total,
        "completed": progress.completed,
    }


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ApiError(_STATUSES.get(error.code or "", 400), str(error)) from None
