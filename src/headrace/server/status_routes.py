"""The routes without a body that show the models and the server's state."""

import time
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.responses import PlainTextResponse

from headrace import __version__
from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.server.admission import Admission
from headrace.server.hosting.capabilities import needed_by
from headrace.server.hosting.collection import ModelCard, ModelCollection
from headrace.server.hosting.names import match_name
from headrace.server.metrics import render
from headrace.server.post_handler import json_response
from headrace.server.protocols.tokens import tokenizer_info


def add_to(app: FastAPI, models: ModelCollection, admission: Admission) -> None:
    created = int(time.time())

    def described(name: str, card: ModelCard) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "headrace",
            "max_model_len": card.max_model_len,
            "parent": card.name if match_name(name, [*card.names, *card.adapters]) in card.adapters else None,
            "capabilities": card.capabilities,
            "loaded": card.served is not None,
        }

    @app.get("/health", response_class=Response)
    @app.get("/ping", response_class=Response)
    @app.post("/ping", response_class=Response)
    async def health() -> Response:
        if models.only:  # one of several that fails is loaded again, so the server stays healthy
            await models.only.llm.check_health()
        return Response()

    @app.get("/load")
    async def load() -> Response:
        num_running = sum(len(admission.interactive_sizes(served)) for served in models.loaded())
        return json_response({"server_load": num_running + models.num_waiting})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        given = request.query_params.get("reset_external", "false").lower()
        on_disk_too = Checker(RequestError).choice("reset_external", given, ("true", "false", "1", "0")) in (
            "true",
            "1",
        )
        name = request.query_params.get("model")
        for card in [await models.card(name)] if name else await models.cards():
            if card.served or (on_disk_too and card.options.prefix_cache_dir):
                async with models.lend(card.name) as served:
                    await served.llm.reset_prefix_cache(reset_connector=on_disk_too)
        return json_response({"success": True})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(render(models.metrics()), media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/models", name="models")
    async def all_models() -> Response:
        data = [described(name, card) for card in await models.cards() for name in (*card.names, *card.adapters)]
        return json_response({"object": "list", "data": data})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        card = await models.card(name)
        return json_response(described(name or card.name, card))

    @app.get("/tokenizer_info")
    async def tokenizer(request: Request) -> Response:
        name = request.query_params.get("model")
        async with models.lend(name, needed_by("/tokenizer_info")) as served:
            return json_response(tokenizer_info(served.for_model(name)))
