"""Requests in the shapes that coding agents send, on a hybrid model whose template is as strict as Qwen3.5's."""

import base64
import json
import re
from itertools import pairwise

import anthropic
import openai
import pytest
from openai.types.responses import Response
from support import checkpoints, templates
from support.servers import HI, Server, force

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CONTEXT = 8192
PATH = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
GRAMMAR = {"syntax": "lark", "definition": 'start: "BEGIN" /.+/'}
READ = {"type": "function", "name": "read", "strict": False, "parameters": PATH}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": {"type": "grammar", **GRAMMAR}}
NOTES = {"type": "namespace", "name": "notes", "description": "Kept notes.", "tools": [READ, PATCH | {"name": "jot"}]}
SEARCH = {"type": "web_search", "external_web_access": False}
TOOLS = [READ, PATCH, NOTES, SEARCH]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = checkpoints.write_tiny(tmp_path_factory.mktemp("agent"), "qwen3.5", max_position_embeddings=CONTEXT)
    flags = ["--chat-template", templates.STRICT, "--api-key", "k", "other", "--max-stored-response-bytes", 50_000]
    with Server(folder, *flags, "--sse-keep-alive-interval", 0.01, "--num-threads", 1, key="k") as running:
        yield running


def says(text):
    return force(f"Hm.\n</think>\n\n{text}")


def call(name, **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>\n"


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def prompt_of(served, messages, **body):
    tokens = served.post(CHAT, messages=messages, max_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]
    return served.post("/detokenize", tokens=tokens)["prompt"]


def assert_prompt(served, path, body, messages, **chat_body):
    """These routes do not show their prompt. It is that of `messages` if it is as long and finds all of it cached."""
    salted = {"max_tokens": 1, "cache_salt": str(hash(json.dumps([path, body])))}
    length = served.post(CHAT, messages=messages, **chat_body, **salted)["usage"]["prompt_tokens"]
    usage = served.post(path, **body, **salted)["usage"]
    cached = usage["input_tokens_details"]["cached_tokens"] if path == RESPONSES else usage["cache_read_input_tokens"]
    assert (usage["input_tokens"] + cached * (path == MESSAGES), cached) == (length, (length - 1) // 16 * 16)


def refusal(served, path, status=400, **body):
    response = served.http.post(path, json={"max_tokens": 1} | body)
    assert response.status_code == status, response.text
    return response.json()["error"]


def events_of(served, path, **body):
    text = served.http.post(path, json=body | {"stream": True}).text
    assert all(line.startswith(("event: ", "data: ")) for line in text.split("\n") if line), text
    return [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: ")]


def test_calls_come_back_under_their_own_kind_and_namespace(served):
    patch = 'BEGIN\n"a" \\ 世'
    calls = call("read", line=1) + call("patch", input=patch) + call("notes__read", line=2) + call("jot", input="b")
    request = {"model": "m", "input": "Go", "tools": TOOLS, "extra_body": says(calls)}
    whole = served.openai.responses.create(**request)
    Response.model_validate(whole.model_dump(by_alias=True, exclude_unset=True))
    with served.openai.responses.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_response()
    for response in (whole, streamed):
        items = [item.to_dict() for item in response.output[1:]]
        assert [
            (i["type"], i.get("namespace"), i["name"], i.get("input") or json.loads(i["arguments"])) for i in items
        ] == [
            ("function_call", None, "read", {"line": 1}),
            ("custom_tool_call", None, "patch", patch),
            ("function_call", "notes", "read", {"line": 2}),
            ("custom_tool_call", "notes", "jot", "b"),
        ]
    assert "".join(e.delta for e in events if e.type == "response.custom_tool_call_input.delta") == patch + "b"
    assert "left out: ['web_search']" in served.log
    assert "described to the model, but not enforced" in served.log


def test_a_custom_tool_s_input_that_is_cut_short_is_still_plain_text(served):
    body = {"input": "Go", "tools": [PATCH], **says(call("patch", input='a "b"\n' * 40))}
    length = served.post(RESPONSES, **body)["usage"]["output_tokens"]
    item = served.post(RESPONSES, max_output_tokens=length // 2, **body)["output"][-1]
    assert (item["status"], item["input"][:7]) == ("incomplete", 'a "b"\na')


def test_every_kind_of_tool_and_past_call_reaches_the_prompt(served):
    text = "The tool's whole input, as plain text."
    parameters = {"type": "object", "properties": {"input": {"type": "string", "description": text}}}
    about = "About all the tools named notes__*: Kept notes."
    parameters |= {"required": ["input"], "additionalProperties": False}
    jot = {"name": "notes__jot", "parameters": parameters, "description": about}
    functions = [jot, {"name": "read", "strict": False, "parameters": PATH}]
    items = [
        *HI,
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "custom_tool_call", "namespace": "notes", "name": "jot", "call_id": "1", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "ok"}]},
        {"type": "additional_tools", "role": "developer", "tools": [READ]},
    ]
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "notes__jot", "arguments": '{"input":"x"}'}}]}
    body = {"input": items, "tools": [NOTES | {"tools": [{"type": "custom", "name": "jot"}]}, SEARCH]}
    messages = [*HI, past, {"role": "tool", "content": "ok"}]
    assert_prompt(served, RESPONSES, body, messages, tools=[{"type": "function", "function": f} for f in functions])


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "jot"},
        {"type": "custom", "name": "jot", "namespace": "notes"},
        {"type": "allowed_tools", "mode": "required", "tools": [SEARCH, {"type": "custom", "name": "jot"}]},
    ],
)
@pytest.mark.parametrize("grammar", [{"syntax": "regex", "definition": "a{3}"}, {"definition": 'start: "a"~3..3'}])
def test_a_custom_tool_can_be_forced(served, choice, grammar):
    jot = {"type": "custom", "name": "jot", "format": {"type": "grammar", "syntax": "lark", **grammar}}
    body = {"tools": [READ, NOTES | {"tools": [jot]}], "reasoning": {"effort": "none"}, "parallel_tool_calls": False}
    (item,) = served.post(RESPONSES, input="Go", tool_choice=choice, max_tokens=300, temperature=0, **body)["output"]
    assert (item["type"], item["namespace"], item["name"]) == ("custom_tool_call", "notes", "jot")
    assert item["input"] == "aaa"


def test_the_chat_api_has_custom_tools_too(served):
    custom = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    tools = [custom, {"function": {"name": "read"}}, SEARCH]
    body = {"messages": HI, "tools": tools, **says(call("patch", input="a") + call("read") + call("patch", input="b"))}
    message = served.post(CHAT, **body)["choices"][0]["message"]
    fragments = [
        one for chunk in served.chunks(CHAT, **body) for one in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    for calls in (message["tool_calls"], [one for one in fragments if "id" in one]):
        inputs = [one.get("custom") for one in calls]
        assert inputs == [{"name": "patch", "input": "a"}, None, {"name": "patch", "input": "b"}]
    prompt = prompt_of(served, [*HI, message, {"role": "tool", "content": "ok"}], tools=tools)
    assert ('patch{"input": "a"}' in prompt, "BEGIN" in prompt, "web_search" in prompt) == (True, True, False)


def test_a_hosted_tool_is_left_out_unless_it_is_forced(served):
    hosted = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
    assert_prompt(served, MESSAGES, {"messages": HI, "tools": [hosted]}, HI)
    for path, body in (
        (RESPONSES, {"input": "a", "tools": TOOLS, "tool_choice": {"type": "web_search"}}),
        (RESPONSES, {"input": "a", "tools": [SEARCH], "tool_choice": "required"}),
        (MESSAGES, {"messages": HI, "tools": [hosted], "tool_choice": {"type": "tool", "name": "web_search"}}),
        (MESSAGES, {"messages": HI, "tools": [hosted], "tool_choice": {"type": "any"}}),
    ):
        assert "hosted tool 'web_search" in refusal(served, path, **body)["message"]
    assert "'fuction'" in refusal(served, RESPONSES, input="a", tools=[READ | {"type": "fuction"}])["message"]
    clash = [NOTES, READ | {"name": "notes__read"}]
    assert "'notes__read'" in refusal(served, RESPONSES, input="a", tools=clash)["message"]


def test_tools_come_and_go_in_the_middle_of_a_conversation(served):
    def tool(name):
        return {"name": name, "input_schema": PATH, "defer_loading": True}

    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("c")}},
    ]
    found = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "b"}]}
    body = {"tools": [tool("a"), tool("b")], "messages": [*HI, user([found]), {"role": "system", "content": changes}]}
    result = "The tool b is available.\n\nThe tool a is no longer available.\nThe tool c is now available."
    functions = [{"type": "function", "function": {"name": name, "parameters": PATH}} for name in "bc"]
    assert_prompt(served, MESSAGES, body, [*HI, {"role": "tool", "content": result}], tools=functions)


def test_every_turn_of_a_long_conversation_reads_the_last_from_the_cache(served):
    """The template drops a turn's thoughts at the next user turn, and a late instruction comes in each."""
    items, usages = [{"role": "developer", "content": "Work with care. " * 200}], []
    for turn in range(10):
        items += [{"role": "developer", "content": f"Day {turn}."}, user(f"Task {turn}")]
        for reply in (call("read", path="a"), "Done."):
            response = served.post(RESPONSES, input=items, tools=TOOLS, store=False, **says(reply))
            items += response["output"]
            items += [{"type": "function_call_output", "output": "ok"}] * (reply != "Done.")
            usages.append(response["usage"])
    shares = [now["input_tokens_details"]["cached_tokens"] / last["input_tokens"] for last, now in pairwise(usages)]
    assert min(shares) >= 0.95


def test_a_response_goes_on_from_a_stored_one(served):
    create = served.openai.responses.create
    first = create(model="m", input="One", instructions="Old.", extra_body=says("A"))
    second = create(model="m", input="Two", previous_response_id=first.id, stream=True, extra_body=says("B"))
    second = list(second)[-1].response
    assert (second.previous_response_id, served.openai.responses.retrieve(second.id)) == (first.id, second)
    by_reference = [user("One"), *({"type": "item_reference", "id": item.id} for item in first.output), user("Two")]
    assert_prompt(served, RESPONSES, {"input": by_reference}, [user("One"), assistant("A"), user("Two")])

    served.openai.responses.delete(first.id)
    body = {"input": "Three", "instructions": "New.", "previous_response_id": second.id}
    turns = [user("One"), assistant("A"), user("Two"), assistant("B"), user("Three")]
    messages = [{"role": "system", "content": "New."}, *turns]
    assert_prompt(served, RESPONSES, body, messages)
    count = served.openai.responses.input_tokens.count(**body).input_tokens
    assert count == served.post("/tokenize", messages=messages)["count"]

    for gone in (first.id, "resp_unknown", create(model="m", input="a", store=False, max_output_tokens=1).id):
        with pytest.raises(openai.NotFoundError, match=gone) as failure:
            create(model="m", input="a", previous_response_id=gone, stream=True)
        assert (failure.value.code, failure.value.param) == ("previous_response_not_found", "previous_response_id")
    assert first.output[0].id in refusal(served, RESPONSES, 404, input=by_reference)["message"]


def test_a_stored_response_is_visible_only_to_its_key(served):
    mine = served.post(RESPONSES, input="a", **says("b"))
    url, others = f"{RESPONSES}/{mine['id']}", {"headers": {"x-api-key": "other"}}
    bodies = [{"input": "c", "previous_response_id": mine["id"]}, {"input": [{"id": mine["output"][1]["id"]}]}]
    tries = [
        served.http.post(path, json=body, **others)
        for body in bodies
        for path in (RESPONSES, RESPONSES + "/input_tokens")
    ]
    tries += [served.http.get(url, **others), served.http.delete(url, **others)]
    assert {response.status_code for response in tries} == {404}
    assert served.http.get(url).json() == mine


def test_stored_responses_are_bounded_and_the_largest_holder_gives_way(served):
    def create(key, num_bytes):
        body = {"input": "a", "max_tokens": 1, "metadata": {"padding": "x" * num_bytes}}
        return served.http.post(RESPONSES, json=body, headers={"x-api-key": key}).json()

    def is_kept(key, response):
        return served.http.get(f"{RESPONSES}/{response['id']}", headers={"x-api-key": key}).status_code == 200

    theirs, mine = create("other", 1), [create("k", 20_000) for _ in range(3)]
    too_large = create("k", 50_000)
    assert [is_kept("k", response) for response in (*mine, too_large)] == [False, True, True, False]
    assert (is_kept("other", theirs), theirs["store"], too_large["store"]) == (True, True, False)


def test_truncation_drops_whole_old_turns_and_keeps_the_cache(served):
    turns = [one(f"{index} " + "x" * 400) for index in range(12) for one in (user, assistant)]
    system = {"role": "system", "content": "Rules."}
    body = {"input": [*turns, *HI], "instructions": "Rules.", "truncation": "auto"}
    assert_prompt(served, RESPONSES, body, [system, *turns[8:], *HI])
    longer = body | {"input": [*turns, *HI, assistant("b"), user("c")]}
    assert_prompt(served, RESPONSES, longer, [system, *turns[8:], *longer["input"][-3:]])
    assert_prompt(served, RESPONSES, body | {"input": HI}, [system, *HI])


def test_truncation_keeps_the_request_and_each_call_with_its_result(served):
    sizes = range(2900, 2903)
    items = [
        one
        for size in sizes
        for one in (
            {"type": "function_call", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "output": "x" * size},
        )
    ]
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    kept = [one for size in sizes[1:] for one in (past, {"role": "tool", "content": "x" * size})]
    assert_prompt(served, RESPONSES, {"input": [*HI, *items], "truncation": "auto"}, [*HI, *kept])


def test_truncation_cuts_one_long_message_but_never_the_instructions(served):
    count = served.post(RESPONSES + "/input_tokens", input="x" * 600_000, truncation="auto", max_output_tokens=100)
    assert 0.85 * CONTEXT < count["input_tokens"] <= CONTEXT - 100
    error = refusal(served, RESPONSES, input="a", instructions="x" * 9000, truncation="auto")
    assert error["code"] == "context_length_exceeded"


def test_logprobs_are_those_of_the_text(served):
    reply = says("t 世 <b\n" + call("read", path="a"))
    body = {"input": "Hi", "tools": [READ], "include": ["message.output_text.logprobs"], "top_logprobs": 2, **reply}
    whole = served.post(RESPONSES, **body)
    Response.model_validate(whole)
    ((part,), events) = whole["output"][1]["content"], events_of(served, RESPONSES, **body)
    assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode() == part["text"] == "t 世 <b"
    deltas = [entry for e in events if e["type"] == "response.output_text.delta" for entry in e["logprobs"]]
    assert deltas == events[-1]["response"]["output"][1]["content"][0]["logprobs"] == part["logprobs"]
    tools = [{"type": "function", "function": {key: READ[key] for key in ("name", "strict", "parameters")}}]
    everything = served.post(CHAT, messages=HI, tools=tools, top_logprobs=2, **reply)["choices"][0]["logprobs"][
        "content"
    ]
    start = [entry["token"] for entry in everything].index(" ") - 1
    assert everything[start : start + len(deltas)] == deltas


def test_a_thought_comes_back_from_clients_that_keep_only_what_is_sealed(served):
    thought, _ = served.post(RESPONSES, input=HI, include=["reasoning.encrypted_content"], **says("a"))["output"]
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    foreign = sealed | {"encrypted_content": "gAAAA"}
    body = {"input": [*HI, sealed, foreign, assistant("a")]}
    assert_prompt(served, RESPONSES, body, [*HI, assistant("a") | {"reasoning": "Hm."}])
    request = {"model": "m", "messages": HI, "max_tokens": 99, "extra_body": says("a")}
    with served.anthropic.messages.stream(**request) as stream:
        signature = stream.get_final_message().content[0].signature
    assert signature == served.anthropic.messages.create(**request).content[0].signature != ""


def test_text_documents_reach_the_prompt(served):
    encoded = base64.b64encode("Tea 世".encode()).decode()
    expected = [user('<document name="a.txt">\nTea 世\n</document>\nWhy?')]
    for data in (encoded, f"data:text/plain;base64,{encoded}", "data:,Tea%20%E4%B8%96"):
        file = {"filename": "a.txt", "file_data": data}
        assert_prompt(served, RESPONSES, {"input": [user([{"type": "input_file", **file}, "Why?"])]}, expected)
        assert expected[0]["content"] in prompt_of(served, [user([{"type": "file", "file": file}, "Why?"])])
    parts = [{"type": "text", "text": "Tea 世"}]
    for block in (
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Tea 世"}},
        {"type": "document", "source": {"type": "content", "content": parts}},
        {"type": "document", "source": {"type": "base64", "data": encoded}},
        {"type": "search_result", "content": parts},
    ):
        assert_prompt(served, MESSAGES, {"messages": [user([block | {"title": "a.txt"}, "Why?"])]}, expected)


def test_what_is_not_text_is_refused_from_a_user_and_named_in_a_result(served):
    pdf = base64.b64encode(b"%PDF-1.4").decode()
    files = [{"file_data": pdf}, {"file_data": "*"}, {"file_url": "http://127.0.0.1/a"}, {"file_id": "a"}]
    for part in (IMAGE, *({"type": "input_file", **file} for file in files)):
        assert "only text" in refusal(served, RESPONSES, input=[user([part])])["message"]
    for source in ({"type": "base64", "data": pdf}, {"type": "url", "url": "http://127.0.0.1/a"}):
        document = {"type": "document", "source": source}
        assert "only text" in refusal(served, MESSAGES, messages=[user([document])])["message"]

    result = {"role": "tool", "content": [{"type": "image_url"}]}
    assert "An image is left out" in prompt_of(served, [*HI, result])
    assert_prompt(
        served, RESPONSES, {"input": [*HI, {"type": "function_call_output", "output": [IMAGE]}]}, [*HI, result]
    )
    block = {"type": "tool_result", "content": [{"type": "image", "source": {}}]}
    assert_prompt(served, MESSAGES, {"messages": [*HI, user([block])]}, [*HI, result])


def test_half_an_emoji_becomes_a_replacement_character(served):
    def post(path, **body):
        return served.http.post(path, content=json.dumps(body | {"max_tokens": 1}))

    for path in (CHAT, RESPONSES, MESSAGES):
        assert post(path, messages=[user("notes \ud83c")], input="notes \ud83c").status_code == 200
    echoed = post("/v1/completions", prompt="notes \ud83c", echo=True).json()["choices"][0]["text"]
    assert echoed.startswith("notes \ufffd")
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps({"a": "\ud83c"})}}]}
    assert 'f{"a": "\ufffd"}' in prompt_of(served, [*HI, past])


def test_the_billing_header_does_not_spoil_the_cache(served):
    header = "x-anthropic-billing-header: cc_version=9.9.9; cch={};".format
    plain = [{"role": "system", "content": "Rules."}, *HI]
    blocks = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in (header(1), "Rules.")]
    assert_prompt(served, MESSAGES, {"system": blocks, "messages": HI}, plain)
    assert_prompt(served, MESSAGES, {"system": header(2), "messages": HI}, HI)
    assert_prompt(served, RESPONSES, {"instructions": header(3) + "Rules.", "input": HI}, plain)
    assert prompt_of(served, [{"role": "system", "content": header(4)}, *plain]) == prompt_of(served, plain)
    assert header(5) in prompt_of(served, [user(header(5))])


def test_a_late_system_turn_keeps_its_place(served):
    late, turns = {"role": "system", "content": "Later."}, [*HI, assistant("a")]
    expected = [{"role": "system", "content": "First."}, *turns, user("Later.\n\nb")]
    assert_prompt(served, MESSAGES, {"system": "First.", "messages": [*turns, late, user("b")]}, expected)
    body = {"instructions": "First.", "input": [*turns, late | {"role": "developer"}, user("b")]}
    assert_prompt(served, RESPONSES, body, expected)
    # Among calls it must not begin a user turn, at which the template would drop the thoughts before it.
    working = [*HI, assistant("a") | {"reasoning": "Hm."}, {"role": "tool", "content": "ok"}]
    assert prompt_of(served, [*working, late]) == prompt_of(served, working).replace("\nok<", "\nok\n\nLater.<")


@pytest.mark.parametrize("length", [9000, 300_000, 600_000])
def test_an_overflow_is_in_each_api_s_own_words(served, length):
    turns = [user("a" * length)]
    with pytest.raises(anthropic.BadRequestError) as failure:
        served.anthropic.messages.create(model="m", messages=turns, max_tokens=1, stream=True)
    counts = re.match(rf"prompt is too long: (\d+) tokens > {CONTEXT} maximum", failure.value.body["error"]["message"])
    assert int(counts[1]) > CONTEXT
    if length == 9000:
        assert int(counts[1]) == served.post(MESSAGES + "/count_tokens", messages=turns)["input_tokens"]
    for path, words in (
        (RESPONSES, "exceeds the context window"),
        (CHAT, f"maximum context length is {CONTEXT} tokens"),
    ):
        error = refusal(served, path, input=turns, messages=turns, stream=True)
        assert (error["code"], words in error["message"]) == ("context_length_exceeded", True)


def test_effort_is_the_nearest_that_the_template_knows(served):
    meant = {"chat_template_kwargs": {"reasoning_effort": "xhigh"}}
    assert "Effort: xhigh" in prompt_of(served, HI, reasoning_effort="high")
    assert_prompt(served, RESPONSES, {"input": HI, "reasoning": {"effort": "high", "summary": "auto"}}, HI, **meant)
    body = {"messages": HI, "thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
    assert_prompt(served, MESSAGES, body, HI, **meant)
    count = served.post(MESSAGES + "/count_tokens", **body)["input_tokens"]
    assert count == served.post("/tokenize", messages=HI, reasoning_effort="max")["count"]


@pytest.mark.parametrize(
    ("path", "opening", "heartbeat"),
    [
        (RESPONSES, ["response.created", "response.in_progress"], "response.in_progress"),
        (MESSAGES, ["message_start"], "ping"),
    ],
)
def test_a_stream_has_real_events_before_and_during_a_long_prefill(served, path, opening, heartbeat):
    turns = [user("a" * 8000)]
    events = events_of(served, path, input=turns, messages=turns, max_tokens=2, cache_salt=path)
    assert [event["type"] for event in events[: len(opening) + 1]] == [*opening, heartbeat]
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    else:
        assert events[0]["message"]["usage"]["input_tokens"] > 8000
