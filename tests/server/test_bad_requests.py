"""Bad input is a 4xx in the API's error shape, and never a 500."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.servers import HI

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 3}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
PARTS = [{"type": "text", "text": "Hi"}]
GOOD_BODIES = {
    TEXT: {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "stop": ["a"], "logit_bias": {"1": 1}, "n": 2, "seed": 1},
    CHAT: {
        "messages": [
            {"role": "user", "content": PARTS},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]},
        ],
        "tools": [TOOL],
        "tool_choice": {"function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True},
        "stream_options": {"include_usage": True},
        "top_logprobs": 2,
        "temperature": 1,
    },
    "/v1/responses": {
        "input": [*HI, {"type": "reasoning", "summary": []}, {"type": "function_call", "name": "f", "arguments": "{}"}],
        "tools": [{"type": "function", **TOOL["function"]}],
        "reasoning": {"effort": "low"},
        "structured_outputs": {"choice": ["a"]},
    },
    "/v1/messages": {
        "system": PARTS,
        "messages": [{"role": "user", "content": [{"type": "tool_result", "content": PARTS}]}],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "stop_sequences": ["a"],
    },
    "/tokenize": {"messages": HI, "tools": [TOOL], "return_token_strs": True},
    "/v1/embeddings": {"input": ["a"], "dimensions": 2},
    "/detokenize": {"tokens": [1]},
}
ODD_VALUES = [None, True, -1, 0, 1.5, 10**30, 1e308, "", "x", "\0", [], [None], [[]], [{}], {}, {"type": []}]


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, child in children for found in ((*path, key), *paths_in(child, (*path, key)))]


@pytest.mark.parametrize("route", GOOD_BODIES)
@settings(max_examples=200)
@given(data=st.data())
def test_any_value_anywhere(server, route, data):
    body = parent = json.loads(json.dumps(GOOD_BODIES[route]))
    *path, last = data.draw(st.sampled_from(paths_in(body)))
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(st.sampled_from(ODD_VALUES))
    response = server.http.post(
        route, json=body | {"max_tokens": 2, "max_output_tokens": 2, "stream": data.draw(st.booleans())}
    )
    assert response.status_code in (200, 400)
    assert response.status_code == 200 or response.json()["error"]["message"]
    assert response.status_code == 400 or '"error":{' not in response.text


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        (TEXT, {}, 400, "prompt is missing"),
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": "a", "model": "other"}, 404, "other"),
        (TEXT, {"prompt": "a", "temperature": "hot"}, 400, "temperature is 'hot'"),
        (TEXT, {"prompt": "a", "n": 129}, 400, "128"),
        (TEXT, {"prompt": ["a"] * 4097}, 400, "4096"),
        (TEXT, {"prompt": ["a"] * 100, "n": 100}, 400, "4096"),
        (TEXT, {"prompt": "a", "stop": ["a"] * 257}, 400, "256"),
        (TEXT, {"prompt": "a", "stop": "a" * 1025}, 400, "1024"),
        (TEXT, {"prompt": "a", "logprobs": 101}, 400, "100"),
        (TEXT, {"prompt": "a", "cache_salt": "s" * 2000}, 400, "cache_salt"),
        (TEXT, {"prompt": ["a"] * 4000, "guided_regex": "a" * 20_000}, 400, "all its sequences"),
        (TEXT, {"prompt": "a", "other": [[]] * 100_000}, 400, "lists and objects"),
        (TEXT, {"prompt": "a", "other": [""] * 500_000}, 400, "JSON strings"),
        (TEXT, {"prompt": [1] * 2_000_000}, 400, "JSON values"),
        (TEXT, {"prompt": ["a" * 1000] * 3000}, 400, "3000000 bytes of text,"),
        (TEXT, {"prompt": " " * 600_000}, 400, "text in one prompt"),
        (TEXT, {"prompt": "a", "n": 128, "logprobs": 100, "max_tokens": 100}, 400, "1292800 logprobs"),
        (TEXT, {"prompt": ["a"] * 4000, "bad_words": ["a" * 100]}, 400, "bad_words over all"),
        (TEXT, {"prompt": "a", "allowed_token_ids": [1] * 300_000}, 400, "allowed_token_ids"),
        (TEXT, {"prompt": "a", "guided_grammar": "\n" * 500_000}, 400, "bytes of GBNF"),
        (TEXT, {"prompt": "a", "guided_grammar": 'a ::= "a"\n' * 600}, 400, "600 GBNF rules"),
        ("/tokenize", {"prompt": "a" * 3_000_000}, 400, "bytes of text"),
        ("/detokenize", {"tokens": [1] * 300_000}, 400, "300000 tokens"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, 400, "embed_dtype"),
        (CHAT, {"messages": HI, "tools": [{"description": "a" * 2_000_000}]}, 400, "bytes of tools"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (TEXT, {"prompt": "a", "best_of": 3}, 400, "best_of"),
        (TEXT, {"prompt": "a", "guided_regex": "("}, 400, "unclosed"),
        (TEXT, {"prompt": "a", "guided_json": {"title": "a" * 2_000_000}}, 400, "limit"),
        (TEXT, {"prompt": "a " * 5_000_000}, 400, "maximum context length"),
        (TEXT, {"prompt": "a" * 68_000_000}, 413, "max-body-bytes"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        (CHAT, {"messages": HI, "tool_choice": "required"}, 400, "no tools"),
        (CHAT, {"messages": HI, "tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, 400, "'g'"),
        (CHAT, {"messages": HI, "response_format": {"type": "yaml"}}, 400, "yaml"),
        (CHAT, {"messages": HI, "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ("/v1/files", {}, 404, "--batch-dir"),
        ("/v1/batches/a/cancel", {}, 404, "--batch-dir"),
        ("/v1/absent", {}, 404, "no route"),
        ("/v1/models", {}, 405, "no route"),
    ],
)
def test_named_mistakes(server, route, body, status, message):
    response = server.http.post(route, json=body | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert message in error["message"]


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"\xff", b'{"prompt":"\\ud80"}', b'{"prompt":"a","top_p":NaN}', b'{"a":' + b"[" * 10**6]
)
def test_bodies_that_are_not_strict_json(server, data):
    assert server.http.post(TEXT, content=data).status_code == 400


def test_brackets_in_strings_are_not_nesting(server):
    data = json.dumps({"prompt": '\\"' + "[" * 500, "max_tokens": 1}).encode("utf-8-sig")
    assert server.http.post(TEXT, content=data).status_code == 200


def test_a_body_without_a_length_is_limited_too(server):
    assert server.http.post(TEXT, content=(b" " * 2**20 for _ in range(65))).status_code == 413
