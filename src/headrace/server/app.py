"""The FastAPI application."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from headrace import __version__
from headrace.core.checks import show
from headrace.core.errors import HeadraceError
from headrace.server import ollama_routes, page_routes, request_id, status_routes
from headrace.server.admission import Admission
from headrace.server.audio_routes import AudioRoutes
from headrace.server.batch.jobs import BatchJobs
from headrace.server.batch.routes import BatchRoutes
from headrace.server.errors import ApiError
from headrace.server.guards import KeyGuard, OriginGuard
from headrace.server.hosting.collection import ModelCollection
from headrace.server.options import ServerOptions
from headrace.server.post_handler import PostHandler, error_response, json_response
from headrace.server.protocols import responses_state
from headrace.server.protocols.routes import ADAPTER_ROUTES, OLLAMA_ROUTES, ROUTES, Route
from headrace.server.request_body import BodyReader
from headrace.server.response_store import ResponseStore
from headrace.server.training_routes import TrainingRoutes


def create_app(models: ModelCollection, options: ServerOptions, jobs: BatchJobs | None, *, is_local: bool) -> FastAPI:
    """`is_local` says that only this machine can reach it."""
    # Without its own document, FastAPI has no documentation pages, which would load scripts from elsewhere.
    app = FastAPI(title="Headrace", version=__version__, openapi_url=None, redirect_slashes=False)
    bodies = BodyReader(options.max_body_bytes)
    admission = Admission(options.max_num_queued_reqs, jobs.background if jobs else None)

    def post(route: Route) -> Callable[[], Awaitable[Response]]:
        async def endpoint() -> Response:
            return PostHandler(route, models, bodies, admission, keep_alive_seconds=options.sse_keep_alive_interval)

        return endpoint

    routes = ROUTES | OLLAMA_ROUTES | (ADAPTER_ROUTES if options.lora_root else {})
    for path, route in routes.items():
        app.post(path, name=path.strip("/"))(post(route))

    AudioRoutes(models, options, admission).add_to(app)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        names = await models.names()

        def document() -> Response:
            from headrace.server.openapi import describe

            return json_response(describe(app.openapi(), routes, names, models.only, options))

        return await asyncio.to_thread(document)

    TrainingRoutes(models, options, bodies).add_to(app)
    page_routes.add_to(app, bodies)
    ollama_routes.add_to(app, models, options, bodies)
    status_routes.add_to(app, models, admission)
    _add_stored_response_routes(app, models.responses)
    if jobs:
        BatchRoutes(jobs, models, options, bodies).add_to(app)
    else:
        for path in ("/v1/files", "/v1/files/{rest:path}", "/v1/batches", "/v1/batches/{rest:path}"):
            app.add_route(path, _needs_batch_dir, ["GET", "POST", "DELETE"], include_in_schema=False)

    app.exception_handler(HTTPException)(_on_error)
    app.exception_handler(HeadraceError)(_on_error)
    app.exception_handler(ClientDisconnect)(_on_disconnect)
    if options.api_key:
        app.add_middleware(KeyGuard, keys=options.api_key, open_paths=page_routes.OPEN_PATHS)
    if options.cors["allow_origins"]:  # outside the guard, since a preflight carries no key
        settings: dict[str, Any] = {**options.cors, "allow_credentials": options.allow_credentials}
        app.add_middleware(CORSMiddleware, expose_headers=[request_id.HEADER], **settings)
    if is_local and not options.api_key:
        app.add_middleware(OriginGuard, allowed_origins=options.cors["allow_origins"])
    app.add_middleware(request_id.RequestIds)
    return app


def _add_stored_response_routes(app: FastAPI, store: ResponseStore) -> None:
    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Response:
        stored = responses_state.find(store, request.scope.get("tenant", 0), response_id)
        if request.query_params.get("stream", "false") != "false":
            raise ApiError(400, "A stored response cannot be streamed again. Leave stream out.", param="stream")
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        return json_response(responses_state.delete(store, request.scope.get("tenant", 0), response_id))


async def _needs_batch_dir(request: Request) -> Response:
    message = "The Files and Batches APIs are off. Start the server with --batch-dir FOLDER, for their data."
    raise ApiError(404, message, code="batches_not_enabled")


async def _on_disconnect(request: Request, error: Exception) -> Response:
    """A client has left in the middle of its body, so nobody reads this."""
    return Response(status_code=400)


async def _on_error(request: Request, error: Exception) -> Response:
    scope = request.scope
    if not isinstance(error, HTTPException):
        return error_response(ApiError.of(error), scope)
    message = f"There is no route {request.method} {show(scope['path'])}. /openapi.json lists them."
    response = error_response(ApiError(error.status_code, message), scope)
    response.headers.update(error.headers or {})  # a 405 names the methods that are allowed
    return response
