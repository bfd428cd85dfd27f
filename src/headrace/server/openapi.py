"""The OpenAPI document. It is made when asked for, and has the models and limits of that moment."""

from collections.abc import Mapping

from headrace.server import shapes
from headrace.server.options import ServerOptions
from headrace.server.protocols.common import Body, Json
from headrace.server.protocols.routes import Route
from headrace.server.served_model import ServedModel

_JSON = "application/json"


def describe(outline: Json, routes: Mapping[str, Route], service: ServedModel, options: ServerOptions) -> Json:
    """`outline` is FastAPI's own document, which has the paths and knows nothing of their bodies."""
    models = shapes.words(*service.model_names, *service.adapters.by_name)
    paths = {
        path: {method: operation | _operation(path, routes.get(path)) for method, operation in item.items()}
        for path, item in outline["paths"].items()
    }
    most = options.max_logprobs
    schemas = {
        **{route.body_type.__name__: _body_schema(route.body_type) for route in routes.values()},
        "Model": models,
        "TokenId": shapes.integer(0, service.inputs.tokenization.vocab_size - 1),
        "NumAlternatives": shapes.integer(0, most) if most >= 0 else shapes.integer(-1),
        "JsonSchema": shapes.COMMON_KEYWORDS,
    }
    document = outline | {"paths": paths, "components": {"schemas": schemas}}
    if options.root_path:
        document["servers"] = [{"url": options.root_path}]
    if options.api_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _operation(path: str, route: Route | None) -> Json:
    reply: Json = {} if path == "/health" else {"text/plain": {}} if path == "/metrics" else _json(shapes.OBJECT)
    if route and route.uses_engine and "stream" in route.body_type.model_fields:
        reply["text/event-stream"] = {}
    error = shapes.ANTHROPIC_ERROR if path.startswith("/v1/messages") else shapes.OPENAI_ERROR
    responses = {
        "200": {"description": "The reply.", "content": reply},
        "default": {"description": "A refusal, with its cause and a remedy.", "content": _json(error)},
    }
    if route is None:
        return {"responses": responses}
    body = {"required": True, "content": _json(_reference(route.body_type.__name__))}
    return {"requestBody": body, "responses": responses}


def _body_schema(body_type: type[Body]) -> Json:
    schema = body_type.model_json_schema()
    known = {**shapes.FIELDS, "model": _reference("Model"), **shapes.OWN_FIELDS.get(body_type.__name__, {})}
    for name, given in schema["properties"].items():
        default = {} if given.get("default") is None else {"default": given["default"]}
        own = known.get(name) or {key: value for key, value in given.items() if key not in ("title", "default")}
        is_complete = name in schema.get("required", ()) or shapes.NULL in own.get("anyOf", ())
        schema["properties"][name] = (own if is_complete else shapes.either(own, shapes.NULL)) | default
    return schema


def _reference(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(schema: Json) -> Json:
    return {_JSON: {"schema": schema}}
