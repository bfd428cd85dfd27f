"""The FastAPI application."""

import time
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from headrace import __version__
from headrace.core.checks import Checker, show
from headrace.core.errors import HeadraceError, RequestError
from headrace.server import request_id
from headrace.server.audio_routes import AudioRoutes
from headrace.server.batch.background import Background
from headrace.server.batch.jobs import BatchJobs
from headrace.server.batch.routes import BatchRoutes
from headrace.server.errors import ApiError
from headrace.server.guards import KeyGuard, OriginGuard
from headrace.server.metrics import render
from headrace.server.options import ServerOptions
from headrace.server.post_handler import PostHandler, error_response, interactive_sizes, json_response
from headrace.server.protocols import responses_state
from headrace.server.protocols.routes import ADAPTER_ROUTES, ROUTES, Route
from headrace.server.protocols.tokens import tokenizer_info
from headrace.server.request_body import BodyReader
from headrace.server.served_model import ServedModel

_NUM_WAITING = 512
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


def create_app(service: ServedModel, options: ServerOptions, jobs: BatchJobs | None, *, is_local: bool) -> FastAPI:
    """`is_local` says that only this machine can reach it."""
    max_num_seqs = service.inputs.model.options.max_num_seqs
    # Without its own document, FastAPI has no documentation pages, which would load scripts from elsewhere.
    app = FastAPI(title="Headrace", version=__version__, openapi_url=None, redirect_slashes=False)
    bodies, queued = BodyReader(options.max_body_bytes), options.max_num_queued_reqs
    max_sequences, interval = max_num_seqs + _NUM_WAITING if queued is None else queued, options.sse_keep_alive_interval
    background = jobs.background if jobs else None

    def post(route: Route) -> Callable[[], Awaitable[Response]]:
        async def endpoint() -> Response:
            return PostHandler(
                route, service, bodies, background, max_sequences=max_sequences, keep_alive_seconds=interval
            )

        return endpoint

    routes = ROUTES | (ADAPTER_ROUTES if options.lora_root else {})
    for path, route in routes.items():
        app.post(path, name=path.strip("/"))(post(route))

    AudioRoutes(service, options, background, max_sequences=max_sequences).add_to(app)

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        from headrace.server.openapi import describe

        return json_response(describe(app.openapi(), routes, service, options))

    for path, (filename, media_type) in _PAGE_FILES.items():
        app.get(path, include_in_schema=False)(_page_file(filename, media_type))
    _add_status_routes(app, service, background)
    _add_stored_response_routes(app, service)
    if jobs:
        BatchRoutes(jobs, service, options, bodies).add_to(app)
    else:
        for path in ("/v1/files", "/v1/files/{rest:path}", "/v1/batches", "/v1/batches/{rest:path}"):
            app.add_route(path, _needs_batch_dir, ["GET", "POST", "DELETE"], include_in_schema=False)

    app.exception_handler(HTTPException)(_on_error)
    app.exception_handler(HeadraceError)(_on_error)
    app.exception_handler(ClientDisconnect)(_on_disconnect)
    if options.api_key:
        app.add_middleware(KeyGuard, keys=options.api_key, open_paths=_PAGE_FILES)
    if options.cors["allow_origins"]:  # outside the guard, since a preflight carries no key
        settings: dict[str, Any] = {**options.cors, "allow_credentials": options.allow_credentials}
        app.add_middleware(CORSMiddleware, expose_headers=[request_id.HEADER], **settings)
    if is_local and not options.api_key:
        app.add_middleware(OriginGuard, allowed_origins=options.cors["allow_origins"])
    app.add_middleware(request_id.RequestIds)
    return app


def _add_status_routes(app: FastAPI, service: ServedModel, background: Background | None) -> None:
    facts = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "headrace",
        "max_model_len": service.inputs.max_length,
    }

    def card(name: str) -> dict[str, Any]:
        return {"id": name, **facts, "parent": None if name in service.model_names else service.model_names[0]}

    @app.get("/health", response_class=Response)
    @app.get("/ping", response_class=Response)
    @app.post("/ping", response_class=Response)
    async def health() -> Response:
        await service.llm.check_health()
        return Response()

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": len(interactive_sizes(service, background))})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        given = request.query_params.get("reset_external", "false").lower()
        on_disk_too = Checker(RequestError).choice("reset_external", given, ("true", "false", "1", "0")) in (
            "true",
            "1",
        )
        return json_response({"success": await service.llm.reset_prefix_cache(reset_connector=on_disk_too)})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(render(service.metrics()), media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(
            {"object": "list", "data": list(map(card, [*service.model_names, *service.adapters.by_name]))}
        )

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(card(service.for_model(name).model_name(name)))

    @app.get("/tokenizer_info")
    async def tokenizer() -> Response:
        return json_response(tokenizer_info(service))


def _add_stored_response_routes(app: FastAPI, service: ServedModel) -> None:
    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Response:
        stored = responses_state.find(service.for_tenant(request.scope.get("tenant", 0)), response_id)
        if request.query_params.get("stream", "false") != "false":
            raise ApiError(400, "A stored response cannot be streamed again. Leave stream out.", param="stream")
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        return json_response(responses_state.delete(service.for_tenant(request.scope.get("tenant", 0)), response_id))


def _page_file(filename: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (resources.files("headrace.server") / "static" / filename).read_bytes()

    async def endpoint() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return endpoint


async def _needs_batch_dir(request: Request) -> Response:
    message = "The Files and Batches APIs are off. Start the server with --batch-dir FOLDER, for their data."
    raise ApiError(404, message, code="batches_not_enabled")


async def _on_disconnect(request: Request, error: Exception) -> Response:
    """A client has left in the middle of its body, so nobody reads this."""
    return Response(status_code=400)


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return error_response(ApiError.of(error), path)
    message = f"There is no route {request.method} {show(path)}. /openapi.json lists them."
    response = error_response(ApiError(error.status_code, message), path)
    response.headers.update(error.headers or {})  # a 405 names the methods that are allowed
    return response
