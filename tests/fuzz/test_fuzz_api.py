"""Schemathesis on the server's own OpenAPI document, with bodies that fit it and bodies that do not."""

import functools
import json
from collections import Counter
from contextlib import ExitStack

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance
from support import checkpoints, templates
from support.adapters import write_adapter
from support.campaigns import campaign
from support.servers import HI, Server

CHAT = "/v1/chat/completions"
ROUTES = {
    "generating": [
        *(CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
        "/v1/responses/input_tokens",
        *("/infill", "/api/chat", "/api/generate"),
        *("/tokenize", "/detokenize", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    ],
    "pooling": ["/v1/embeddings", "/pooling", "/score", "/rerank", "/api/embed"],
    "classifying": ["/classify", "/pooling", "/rerank"],
}
# Where chance would seldom get past a check. Each replaces the generated value in most cases.
NAMES = {"name": "f", "lora_name": "spare", "lora_path": "lora"}
CONSTRAINTS = [
    "structured_outputs",
    "response_format",
    "guided_json",
    "guided_choice",
    "guided_regex",
    "guided_grammar",
    "grammar",
    "json_schema",
]


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    model = checkpoints.copy_with_infill_tokens(tiny("qwen2"), root / "coder")
    write_adapter(model, root / "lora")
    adapted = ["--enable-lora", "--lora-root", root, "--lora-modules", f"a={root / 'lora'}"]
    flags = {
        "generating": [model, *adapted, "--chat-template", templates.TAG_CALLS],
        "pooling": [model, *adapted, "--runner", "pooling"],
        "classifying": [checkpoints.write_tiny(root / "base", "qwen2", kind="SequenceClassification")],
    }
    with ExitStack() as stack:
        yield functools.cache(
            lambda kind: stack.enter_context(Server(*flags[kind], "--max-model-len", 1024, "--num-threads", 1))
        )


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def made_acceptable(value):
    if isinstance(value, float) and value.is_integer():  # JSON Schema takes 3.0 for an integer, and the server does not
        return int(value)
    if isinstance(value, dict):
        return {
            key: NAMES.get(key, one) if isinstance(one, str) else made_acceptable(one) for key, one in value.items()
        }
    return list(map(made_acceptable, value)) if isinstance(value, list) else value


@st.composite
def cases(draw, operation, required):
    """Of dozens of random fields one is nearly always refused, so most cases keep only a few."""
    mode = draw(st.sampled_from([GenerationMode.POSITIVE] * 3 + [GenerationMode.NEGATIVE]))
    case = draw(operation.as_strategy(generation_mode=mode))
    if isinstance(case.body, dict):
        rng = draw(st.randoms(use_true_random=True))
        share = rng.choice([0.2, 0.5, 0.5, 1]) if mode.is_positive else 1
        body = {key: value for key, value in case.body.items() if key in required or rng.random() < share}
        for name in [name for name in CONSTRAINTS if name in body][1:] if share < 1 else ():
            del body[name]
        if share < 1 and operation.path in ("/v1/embeddings", "/pooling", "/classify"):  # which take one of the two
            body = {key: value for key, value in body.items() if key != "messages"}
            body["input"] = case.body.get("input") or "a"
        case.body = made_acceptable(body) if rng.random() < 0.8 else body
        for name in (
            "max_tokens",
            "max_completion_tokens",
            "max_output_tokens",
            "n_predict",
        ):  # n times the context takes seconds
            if type(length := case.body.get(name)) is int and length > 30 and case.body.get("n") not in (None, 1):
                case.body[name] = length % 30
        case.body.setdefault("max_tokens", 30)
    return case


@pytest.mark.parametrize(("kind", "path"), [(kind, path) for kind, paths in ROUTES.items() for path in paths])
def test_generated_requests(servers, kind, path):
    served = servers(kind)
    document, statuses = served.http.get("/openapi.json").json(), Counter()
    reference = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    required = document["components"]["schemas"][reference.rpartition("/")[2]].get("required", [])
    schema = schemathesis.openapi.from_dict(document, config=schemathesis.Config())

    @campaign(
        12,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(schema[path]["POST"], [*required, "prompt", "messages"]))
    def send(case):
        if "unload" in path:
            served.post("/v1/load_lora_adapter", lora_name="spare", lora_path="lora", load_inplace=True)
        elif "load" in path:
            served.http.post("/v1/unload_lora_adapter", json={"lora_name": "spare"})
        data = case.body if isinstance(case.body, bytes) else json.dumps(case.body, default=repr)
        response = served.http.post(path, content=data)
        statuses[response.status_code] += 1
        assert response.status_code in (200, 400, 404), response.text
        case.validate_response(response, checks=[content_type_conformance, response_schema_conformance])
        if response.headers["content-type"] == "application/x-ndjson":
            *_, last = map(strict_json, response.text.removesuffix("\n").split("\n"))
            assert last.get("done") or "grammar" in last["error"] or "No token is left" in last["error"]
            return
        if not response.headers["content-type"].startswith("text/event-stream"):
            answer = strict_json(response.text)  # /infill gives a list for n above 1, as llama.cpp does
            assert (isinstance(answer, dict) and bool(answer.get("error"))) == response.is_error
            return
        *events, rest = (event.partition("data: ")[2] for event in response.text.split("\n\n"))
        errors = [strict_json(event).get("error") for event in events if event not in ("", "[DONE]")]
        assert (rest, bool(errors)) == ("", True)
        # A grammar can prove impossible only as it is followed, as when min_tokens forbids its end.
        assert all("grammar" in error["message"] for error in errors if error), errors

    send()
    print(kind, path, dict(statuses))
    assert statuses[200], statuses
    assert served.http.get("/health").status_code == 200


words = st.sampled_from(
    ["a", "b", "é\n", '"', "</parameter>", "/", "\\", "^a+$", "(", "date", "#", "#/properties/a", ""]
)
types = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
numbers = st.integers(-2, 5) | st.sampled_from([0.1, 1e-9, 1e300, 2**63, -(2**70)])
BOUNDS = [
    "minimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
]


def keywords(inner):
    shapes = {
        "type": types | st.lists(types, max_size=3),
        "const": words | numbers | inner,
        **dict.fromkeys(["$ref", "pattern", "format"], words),
        **dict.fromkeys(["required", "enum"], st.lists(words, max_size=3)),
        **dict.fromkeys(["items", "additionalProperties"], inner),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], st.lists(inner, max_size=3)),
        **dict.fromkeys(["properties", "patternProperties", "$defs"], st.dictionaries(words, inner, max_size=3)),
        **dict.fromkeys(BOUNDS, numbers),
    }
    entries = st.sampled_from(list(shapes)).flatmap(lambda key: st.tuples(st.just(key), shapes[key]))
    return st.lists(entries | st.tuples(st.sampled_from(list(shapes)), inner | words), max_size=3).map(dict)


schemas = st.recursive(keywords(st.booleans()), keywords, max_leaves=5)


@campaign(40, suppress_health_check=list(HealthCheck))
@given(
    schemas, st.dictionaries(words, schemas, max_size=2), st.sampled_from(["format", "auto", "required"]), st.booleans()
)
def test_any_schema_as_a_format_or_a_tool(servers, schema, properties, use, strict):
    schema = {"properties": properties, "required": list(properties)} | schema
    body = {"tools": [{"function": {"name": "f", "parameters": schema, "strict": strict}}], "tool_choice": use}
    body = {"guided_json": schema} if use == "format" else body
    response = servers("generating").http.post(CHAT, json={"messages": HI, "max_tokens": 80, "seed": 0, **body})
    assert response.status_code in (200, 400), response.text
    assert bool(strict_json(response.text).get("error")) == response.is_error


def test_the_document_is_valid_and_describes_every_field(servers):
    served = servers("generating")
    document = served.http.get("/openapi.json").json()
    schemathesis.openapi.from_dict(document, config=schemathesis.Config()).validate()
    for name, schema in document["components"]["schemas"].items():
        for field, shape in schema["properties"].items() if name.endswith("Body") else ():
            assert not any(vague in json.dumps(shape) for vague in ('"items": {}', '"additionalProperties": true')), (
                field
            )
    for path, item in document["paths"].items():
        for name in ("m", "%00", "%ff", "a/b", "%0A") if "get" in item else ():
            assert served.http.get(path.replace("{name}", name)).status_code in (200, 404)
        refused = served.http.put(path.replace("{name}", "m"))
        assert refused.status_code == 405
        assert refused.headers["allow"].lower().replace("get, head", "get") in item  # a GET route takes HEAD too
