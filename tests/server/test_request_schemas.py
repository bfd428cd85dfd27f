"""One declaration of each body: what it lets through, how it refuses, and what /openapi.json shows of it."""

import json
import subprocess
import sys

import pytest
from support.servers import HI, Server

from headrace.core.sampling_params import RANGES

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
LEAST = {
    CHAT: {"messages": HI},
    TEXT: {"prompt": "a"},
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": HI},
    f"{MESSAGES}/count_tokens": {"messages": HI},
}
IMAGE = {"type": "input_image"}


@pytest.fixture(scope="module")
def served(tiny):
    """Its prompt is what its template was given."""
    with Server(tiny("qwen2"), "--chat-template", "{{ [messages, tools] | tojson }}", "--max-model-len", 512) as server:
        yield server


def post(served, route, fields):
    return served.http.post(route, json=LEAST[route] | {"max_tokens": 1} | fields)


def test_the_template_gets_unknown_keys_in_their_order(served):
    call = {"extra": 1, "function": {"arguments": '{"b": 1, "a": 2}', "name": "f"}}
    messages = [
        {"z": [1], "content": ["a", {"text": "b"}], "name": None, "role": "critic"},
        {"tool_calls": [call, {"name": "g"}], "role": "assistant"},
    ]
    tools = [{"y": None, "function": {"strict": "no", "x": 1, "name": "f", "parameters": []}}]
    reply = served.post(CHAT, messages=messages, tools=tools, max_tokens=1, return_token_ids=True)
    call["function"]["arguments"] = {"b": 1, "a": 2}
    expected = [
        {"z": [1], "content": "a\nb", "role": "critic"},
        {"role": "assistant", "content": "", "tool_calls": [call, {"name": "g", "arguments": {}}]},
    ]
    assert served.post("/detokenize", tokens=reply["prompt_token_ids"])["prompt"] == json.dumps([expected, tools])


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (TEXT, {"n": None, "stop": "", "temperature": "0.5", "stream_options": {"include_usage": "yes"}}),
        (TEXT, {"truncate_prompt_tokens": 0}),
        (TEXT, {"structured_outputs": {"json": None, "json_object": False}, "guided_regex": "a"}),
        (TEXT, {"max_tokens": -1, "max_completion_tokens": 1}),
        (CHAT, {"messages": [{"role": "assistant", "content": None, "tool_calls": ""}], "modalities": []}),
        (RESPONSES, {"input": [], "instructions": "a"}),
        (RESPONSES, {"input": [{"type": "reasoning", "content": "a", "summary": 1}]}),
        (MESSAGES, {"tool_choice": {}, "thinking": {}, "output_config": {"format": {}}}),
        (MESSAGES, {"messages": [{"role": "user", "content": {"type": "tool_result", "content": None}}]}),
        (f"{MESSAGES}/count_tokens", {"temperature": -1, "stop": [1], "tools": [{"input_schema": 1}]}),
    ],
)
def test_loose_requests_pass(served, route, fields):
    response = post(served, route, fields)
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("route", "fields", "param", "message"),
    [
        (TEXT, {"stop": 5}, "stop", "stop is 5. Input should be a valid string or a valid list."),
        (TEXT, {"stop": ["a", 5]}, None, "stop[1] is 5."),
        (TEXT, {"top_p": 2}, None, "top_p must be a finite number above 0 and at most 1, but is 2."),
        (TEXT, {"prompt": ["a", [1, True]]}, None, "prompt[1][1] is True."),
        (TEXT, {"max_tokens": "x", "max_completion_tokens": 1}, "max_tokens", "max_tokens is 'x'."),
        (CHAT, {"stream_options": 1}, "stream_options", "Input should be an object."),
        (CHAT, {"tool_choice": 1}, "tool_choice", '"required", a named function or allowed tools, but is 1.'),
        (CHAT, {"tool_choice": "any"}, None, "but is 'any'."),
        (CHAT, {"messages": [{"role": "user"}]}, None, "messages[0].content is missing."),
        (CHAT, {"tools": [{"function": {}}]}, None, "tools[0].function.name is missing."),
        (CHAT, {"tools": [{"function": {"name": "<"}}]}, None, "without angle brackets, but is '<'."),
        (RESPONSES, {"input": [{"type": "other"}]}, None, "input[0] must be a message,"),
        (RESPONSES, {"input": [{"role": "user", "content": ["a", IMAGE]}]}, None, "input[0].content[1] (input_image)"),
        (RESPONSES, {"input": [{"role": "user", "content": [1], "MessageItem": 1}]}, None, "input[0]"),
    ],
)
def test_a_refusal_names_the_place(served, route, fields, param, message):
    response = post(served, route, fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, param, "invalid_request_error")
    assert message in error["message"]


@pytest.mark.parametrize("prompt", [[1] * 600, "a" * 600, "a" * 300_000, "a" * 600_000], ids=len)
def test_every_refusal_for_length_has_its_code(served, prompt):
    assert post(served, TEXT, {"prompt": prompt}).json()["error"]["code"] == "context_length_exceeded"


def test_words_in_a_message_do_not_decide_its_code(served):
    error = post(served, CHAT, {"tool_choice": {"type": "function", "name": "maximum context length"}}).json()["error"]
    assert ("maximum context length" in error["message"], error["code"]) == (True, "invalid_request_error")


@pytest.mark.parametrize("name", [name for name in RANGES if "logprobs" not in name])
def test_the_document_has_the_bounds_that_are_enforced(served, name):
    schemas = served.http.get("/openapi.json").json()["components"]["schemas"]
    shown = schemas["CompletionBody"]["properties"][name]["anyOf"][0]
    lowest = shown["minimum"] if "minimum" in shown else shown["exclusiveMinimum"] + 1
    statuses = {lowest: 200, lowest - 1: 400}
    if "maximum" in shown:
        statuses |= {shown["maximum"]: 200, shown["maximum"] + 1: 400}
    assert {value: post(served, TEXT, {name: value}).status_code for value in statuses} == statuses


def test_the_document_has_the_media_type_of_each_route_without_a_body(served):
    for path, item in served.http.get("/openapi.json").json()["paths"].items():
        for method, operation in item.items():
            if "requestBody" not in operation:
                sent = served.http.request(method, path.replace("{name}", "m")).headers.get("content-type")
                assert list(operation["responses"]["200"]["content"]) == ([sent.split(";")[0]] if sent else [])


def test_plain_messages_do_not_import_pydantic(tiny):
    program = f"import sys, headrace; headrace.LLM(sys.argv[1]).chat({HI}); print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, tiny("qwen2")], text=True) == "False\n"
