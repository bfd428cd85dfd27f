"""Those of Ollama's routes that run no model: lists, descriptions, downloads and probes."""

import asyncio
import functools
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace import __version__
from headrace.core.errors import ModelError
from headrace.server.errors import ApiError
from headrace.server.hosting.collection import ModelCollection
from headrace.server.json_body import parse_object
from headrace.server.options import ServerOptions
from headrace.server.post_handler import json_response
from headrace.server.protocols.common import Body, BodyType
from headrace.server.protocols.ollama.bodies import NamedBody, OllamaPullBody, OllamaShowBody
from headrace.server.request_body import BodyReader

if TYPE_CHECKING:
    from headrace.server.ollama_downloads import Downloads
    from headrace.server.protocols.ollama.catalog import Catalog

BODIES: dict[str, type[Body]] = {
    "/api/show": OllamaShowBody,
    "/api/pull": OllamaPullBody,
    "/api/delete": NamedBody,
}

# Clients turn features on by the version, so this is that of the release whose API is served.
_VERSION = {"version": "0.32.15", "headrace_version": __version__}
_PORT = 11434
_LOCAL_ORIGINS = (
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0)(:[0-9]+)?|(app|file|tauri|vscode-webview|vscode-file)://.*"
)
_NO_CREATING = (
    "Headrace does not create models. Serve a checkpoint or a GGUF file, with its options in a --config file."
)
_REFUSALS = {
    "/api/create": _NO_CREATING,
    "/api/blobs/{digest}": _NO_CREATING,
    "/api/copy": "Headrace does not copy models. Give a model more names with --served-model-name.",
    "/api/push": "Headrace does not upload models. Use `hf upload`, or Ollama itself.",
}


def add_to(app: FastAPI, models: ModelCollection, options: ServerOptions, bodies: BodyReader) -> None:
    """What reads models' files is imported at the first request, so that no other server's start waits for it."""

    @functools.cache
    def catalog() -> "Catalog":
        from headrace.server.protocols.ollama.catalog import Catalog

        return Catalog()

    @functools.cache
    def downloads() -> "Downloads":
        from headrace.server.ollama_downloads import Downloads

        return Downloads(models, options)

    async def read(request: Request, body_type: type[BodyType]) -> BodyType:
        data = await bodies.read(request)
        try:
            return await bodies.prepare(data, lambda given: body_type.read(parse_object(given)))
        finally:
            bodies.release(data)

    @app.head("/api/version", include_in_schema=False)
    @app.get("/api/version")
    async def ollama_version() -> Response:
        return json_response(_VERSION)

    @app.head("/api/tags", include_in_schema=False)
    @app.get("/api/tags")
    async def tags() -> Response:
        return json_response(await asyncio.to_thread(catalog().tags, await models.cards()))

    @app.get("/api/ps")
    async def running() -> Response:
        return json_response(await asyncio.to_thread(catalog().running, await models.cards()))

    @app.post("/api/show")
    async def show(request: Request) -> Response:
        name = (await read(request, OllamaShowBody)).model
        try:
            return json_response(await asyncio.to_thread(catalog().show, await models.card(name), name))
        except ModelError as error:
            raise ApiError(400, str(error)) from None

    @app.post("/api/pull")
    async def pull(request: Request) -> Response:
        return downloads().pull_handler(await read(request, OllamaPullBody))

    @app.delete("/api/delete", response_class=Response)
    async def delete(request: Request) -> Response:
        await downloads().delete((await read(request, NamedBody)).model)
        return Response()

    for path, message in _REFUSALS.items():
        app.add_route(path, _Refusal(message).respond, ["POST"], include_in_schema=False)
    app.add_route("/api/blobs/{digest}", _no_blob, ["HEAD"], include_in_schema=False)
    app.router.routes.insert(0, _Probe("/", _is_running, include_in_schema=False))
    if not options.allowed_origins:
        app.add_middleware(_LocalPages)


def _is_on_ollama_s_port(scope: Scope) -> bool:
    """As the client sees it, which in a container need not be the port that the server listens on."""
    return Headers(scope=scope).get("host", "").endswith(f":{_PORT}")


class _LocalPages:
    """Ollama lets desktop apps and pages from this machine read its replies, and they expect that of its port."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._with_cors = CORSMiddleware(
            app, allow_origin_regex=_LOCAL_ORIGINS, allow_methods=["*"], allow_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._with_cors if _is_on_ollama_s_port(scope) else self._app)(scope, receive, send)


class _Refusal:
    def __init__(self, message: str) -> None:
        self._message = message

    async def respond(self, request: Request) -> Response:
        raise ApiError(400, self._message)


class _Probe(Route):
    """Programs look for Ollama by the text at its root. On other ports, and for browsers, the chat page is there."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        is_probe = _is_on_ollama_s_port(scope) and "text/html" not in Headers(scope=scope).get("accept", "")
        return super().matches(scope) if is_probe else (Match.NONE, {})


async def _is_running(request: Request) -> Response:
    return PlainTextResponse("Ollama is running", headers={"Cache-Control": "no-store"})


async def _no_blob(request: Request) -> Response:
    """The client then sends it, and so reads why that is refused."""
    return Response(status_code=404)
