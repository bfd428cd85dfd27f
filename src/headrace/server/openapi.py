"""The OpenAPI document. It is made when asked for, and has the models and limits of that moment."""

from collections.abc import Mapping

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import TaggedUnionSchema

from headrace.core.schema import building
from headrace.server import ollama_routes
from headrace.server.batch.routes import BatchBody
from headrace.server.errors import OllamaRefusal, refusal_type
from headrace.server.options import ServerOptions
from headrace.server.protocols.audio import AUDIO_PATHS, TranscriptionBody
from headrace.server.protocols.common import Json
from headrace.server.protocols.ollama.lines import LINES_MEDIA_TYPE
from headrace.server.protocols.routes import Route
from headrace.server.served_model import ServedModel
from headrace.server.training_routes import UPDATE_PATH, UpdateBody

_JSON = "application/json"
_AUDIO_REPLIES = ("text/plain", "text/vtt", "text/event-stream")
_NULL = {"type": "null"}
_REFERENCE = "#/components/schemas/{model}"


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # it would only repeat the field's name

    def tagged_union_schema(self, schema: TaggedUnionSchema) -> Json:
        """A function chooses the member, so more than one may fit, which oneOf would forbid."""
        return {"anyOf": [self.generate_inner(member) for member in schema["choices"].values()]}


def describe(
    outline: Json, routes: Mapping[str, Route], names: list[str], only: ServedModel | None, options: ServerOptions
) -> Json:
    """`outline` is FastAPI's own document. It has the paths and each one's `response_class`, but none of the bodies."""
    paths = {
        path: {method: operation | _operation(path, operation, routes.get(path)) for method, operation in item.items()}
        for path, item in outline["paths"].items()
    }
    bodies = dict.fromkeys(route.body_type for route in routes.values())
    bodies[TranscriptionBody] = None
    for path in AUDIO_PATHS:
        paths[path]["post"]["requestBody"] = _audio_form()
        paths[path]["post"]["responses"]["200"]["content"] |= {kind: {} for kind in _AUDIO_REPLIES}
    for path, body_type in ollama_routes.BODIES.items():
        bodies[body_type] = None
        (operation,) = paths[path].values()
        operation["requestBody"] = {"required": True, "content": _content(body_type)}
    paths["/api/pull"]["post"]["responses"]["200"]["content"][LINES_MEDIA_TYPE] = {}
    if options.batch_dir:
        bodies[BatchBody] = None
        paths["/v1/batches"]["post"]["requestBody"] = {"required": True, "content": _content(BatchBody)}
    if options.weights_root:
        bodies[UpdateBody] = None
        paths[UPDATE_PATH]["post"]["requestBody"] = {"required": True, "content": _content(UpdateBody)}
    schemas = _schemas([*bodies, *dict.fromkeys(map(refusal_type, paths))])
    for body_type in bodies:
        _allow_nulls(schemas[body_type.__name__])
    most = options.max_logprobs
    if names:
        schemas["Model"]["enum"] = names
    schemas["TokenId"] |= {"minimum": 0} | ({"maximum": only.inputs.tokenization.vocab_size - 1} if only else {})
    schemas["NumAlternatives"] |= {"minimum": 0, "maximum": most} if most >= 0 else {"minimum": -1}
    document = outline | {"paths": paths, "components": {"schemas": schemas}}
    if options.root_path:
        document["servers"] = [{"url": options.root_path}]
    if options.api_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _operation(path: str, outline: Json, route: Route | None) -> Json:
    media_types = outline["responses"]["200"].get("content", {})
    schema = {"type": ["object", "array"] if route and route.may_answer_with_list else "object"}
    reply: Json = {kind: {"schema": schema} if kind == _JSON else {} for kind in media_types}
    if route and route.uses_engine and "stream" in route.body_type.model_fields:
        reply[LINES_MEDIA_TYPE if refusal_type(path) is OllamaRefusal else "text/event-stream"] = {}
    responses = {
        "200": {"description": "The reply.", "content": reply},
        "default": {"description": "A refusal, with its cause and a remedy.", "content": _content(refusal_type(path))},
    }
    if route is None:
        return {"responses": responses}
    return {"requestBody": {"required": True, "content": _content(route.body_type)}, "responses": responses}


def _audio_form() -> Json:
    file = {"type": "object", "properties": {"file": {"type": "string", "format": "binary"}}, "required": ["file"]}
    schema = {"allOf": [file, _content(TranscriptionBody)[_JSON]["schema"]]}
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}


def _schemas(types: list[type]) -> Json:
    """By name, with those of the types that are nested in them."""
    with building:
        _, document = TypeAdapter.json_schemas(
            [(kind, "validation", TypeAdapter(kind)) for kind in types],
            ref_template=_REFERENCE,
            schema_generator=_Generator,
        )
    return dict(document["$defs"])


def _allow_nulls(body: Json) -> None:
    """`Body.read` takes null for omitted, whatever the field's type."""
    for name, field in body["properties"].items():
        if name not in body.get("required", ()) and _NULL not in field.get("anyOf", ()):
            default = field.pop("default", None)
            body["properties"][name] = {"anyOf": [field, _NULL], "default": default}


def _content(kind: type) -> Json:
    return {_JSON: {"schema": {"$ref": _REFERENCE.format(model=kind.__name__)}}}
