"""vLLM's routes that put an engine to sleep and wake it, and one that gives it new weights from a folder."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import ClassVar, Literal

import pydantic
from fastapi import FastAPI, Request, Response

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError, RequestError
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.hosting.collection import ModelCard, ModelCollection
from headrace.server.json_body import parse_object
from headrace.server.options import ServerOptions
from headrace.server.post_handler import json_response
from headrace.server.protocols.common import Body
from headrace.server.request_body import BodyReader
from headrace.server.served_model import ServedModel

UPDATE_PATH = "/update_weights"

_check = Checker(RequestError)


class UpdateBody(Body):
    unsupported: ClassVar[tuple[str, ...]] = ("update_info",)  # vLLM's, which describes a transfer between GPUs

    model_path: str = pydantic.Field(max_length=limits.MAX_PATH_CHARACTERS)
    mode: Literal["wait", "abort"] = "wait"


class TrainingRoutes:
    """Each is refused unless its flag was given. On a server with several models, `model` chooses one."""

    def __init__(self, models: ModelCollection, options: ServerOptions, bodies: BodyReader) -> None:
        self._models, self._root, self._bodies = models, options.weights_root, bodies

    def add_to(self, app: FastAPI) -> None:
        may_sleep = self._models.common_options.enable_sleep_mode
        app.post("/sleep", include_in_schema=may_sleep)(self.sleep)
        app.post("/wake_up", include_in_schema=may_sleep)(self.wake_up)
        app.get("/is_sleeping", include_in_schema=may_sleep)(self.is_sleeping)
        app.post(UPDATE_PATH, include_in_schema=bool(self._root))(self.update_weights)

    async def sleep(self, request: Request) -> Response:
        card, query = await self._sleeper(request), request.query_params
        level = int(_check.choice("level", query.get("level", "1"), ("0", "1", "2")))
        async with self._lend(card) as served:
            await served.llm.sleep(level, query.get("mode", "abort"))
        return json_response({"status": "sleeping", "level": level})

    async def wake_up(self, request: Request) -> Response:
        card, tags = await self._sleeper(request), request.query_params.getlist("tags") or None
        async with self._lend(card) as served:
            is_awake = await served.llm.wake_up(tags)
        return json_response({"status": "awake" if is_awake else "sleeping", "tags": tags})

    async def is_sleeping(self, request: Request) -> Response:
        served = (await self._sleeper(request)).served
        return json_response({"is_sleeping": served is not None and await served.llm.is_sleeping()})

    async def update_weights(self, request: Request) -> Response:
        if not self._root:
            message = "Updates of the weights are off. Start the server with --weights-root FOLDER, to read them from."
            raise ApiError(404, message, code="updates_not_enabled")
        data = await self._bodies.read(request)
        try:
            body = await self._bodies.prepare(data, lambda given: UpdateBody.read(parse_object(given)))
        finally:
            self._bodies.release(data)
        path = await asyncio.to_thread(_inside, self._root, body.model_path)
        async with self._lend(await self._models.card(body.model, ())) as served:
            await served.llm.update_weights(path, mode=body.mode)
            return json_response({"message": "Weights updated", "system_fingerprint": served.fingerprint})

    async def _sleeper(self, request: Request) -> ModelCard:
        card = await self._models.card(request.query_params.get("model"), ())
        if not card.options.enable_sleep_mode:
            message = "Sleep mode is off. Start the server with --enable-sleep-mode."
            raise ApiError(404, message, code="sleep_mode_not_enabled")
        return card

    @asynccontextmanager
    async def _lend(self, card: ModelCard) -> AsyncIterator[ServedModel]:
        """Weights that cannot be loaded are here the client's to mend."""
        async with self._models.lend(card.name, ()) as served:
            try:
                yield served
            except ModelError as error:
                raise ApiError(400, str(error), code="invalid_weights") from None


def _inside(root: str, given: str) -> str:
    """Links count as what they lead to. The message is the same whether or not something is there."""
    real_root = Path(os.path.realpath(root))
    try:
        path = Path(os.path.realpath(real_root / given))
    except ValueError:  # no file can have such a name
        path = None
    if not (path and path.is_relative_to(real_root) and os.path.exists(path)):
        raise RequestError(f"model_path {show(given)} is not inside the server's --weights-root. Put it there.")
    is_gguf = path.suffix.lower() == ".gguf" and path.is_file()  # whose other parts and draft head lie beside it
    pending = [path, *(path.parent.glob("*.[gG][gG][uU][fF]") if is_gguf else ())]
    seen = set()
    while pending:
        real = Path(os.path.realpath(one := pending.pop()))
        if not real.is_relative_to(real_root):
            link = show(str(one.relative_to(real_root)))
            raise RequestError(f"{link} is a link that leaves the server's --weights-root. Copy its target there.")
        if real not in seen:
            seen.add(real)
            pending += real.glob("*")
    return str(path)
