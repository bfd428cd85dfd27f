"""/v1/chat/completions, through the official client."""

import json

import jsonschema
import openai
import pydantic
import pytest
from support import templates
from support.servers import HI, Server, force

PARAMETERS = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in "fg"]
ARGUMENTS = '{"a":[1,42],"s":"世\\"}"}'
CALL = f'<tool_call>\n{{"name":"f","arguments":{ARGUMENTS}}}\n</tool_call>'


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    assert len({call.id for call in message.tool_calls or ()}) == len(calls)
    assert getattr(message, "reasoning", None) == getattr(message, "reasoning_content", None)
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason


def chat(server, **body):
    """The reply's reasoning, content, calls and finish reason, which must be the same streamed and not."""
    request = {"model": "m", "messages": body.pop("messages", HI), "seed": 0, "extra_body": body}
    whole = summary(server.openai.chat.completions.create(**request).choices[0])
    with server.openai.chat.completions.stream(**request) as stream:
        stream.until_done()
        assert summary(stream.current_completion_snapshot.choices[0]) == whole
    return whole


def test_a_real_model_answers(smol_server):
    question = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]
    _, content, _, reason = chat(
        smol_server, messages=question, temperature=0, user="u", metadata={}, top_p=None, odd=1
    )
    assert ("Paris" in content, reason) == (True, "stop")


def test_max_completion_tokens_and_logprobs(smol_server):
    reply = smol_server.openai.chat.completions.create(
        model="m",
        messages=HI,
        temperature=0,
        max_completion_tokens=3,
        logprobs=True,
        top_logprobs=2,
        extra_body={"ignore_eos": True},
    )
    choice = reply.choices[0]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, choice.finish_reason) == (31, 3, "length")
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2, 2, 2]
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content


def test_the_role_is_sent_once_for_each_choice(server):
    chunks = server.chunks("/v1/chat/completions", messages=HI, n=2, max_tokens=4)
    assert [chunk["choices"][0]["index"] for chunk in chunks if "role" in chunk["choices"][0]["delta"]] == [0, 1]


def test_null_content_in_a_tool_history(smol_server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city":"北京"}'}}
    history = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "sunny"}]
    reply = smol_server.post("/v1/chat/completions", messages=history, max_tokens=1, return_token_ids=True)
    prompt = smol_server.post("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]
    assert ("sunny" in prompt, "None" in prompt) == (True, False)


def test_tool_calls(server):
    assert chat(server, tools=TOOLS, **force(CALL)) == (None, None, [("f", ARGUMENTS)], "tool_calls")
    assert chat(server, tools=TOOLS, **force(f"So:\n{CALL}\n{CALL}")) == (
        None,
        "So:",
        [("f", ARGUMENTS)] * 2,
        "tool_calls",
    )
    assert chat(server, tools=TOOLS, max_tokens=33, **force(CALL))[2:] == ([("f", ARGUMENTS[:7])], "length")
    assert chat(server, tools=TOOLS, **force("See <tool")) == (None, "See <tool", [], "stop")
    assert chat(server, tools=TOOLS, tool_choice="none", **force(CALL)) == (None, CALL, [], "stop")


def test_reasoning(server):
    assert chat(server, chat_template_kwargs={"enable_thinking": True}, **force("a</think>b"))[:2] == ("a", "b")
    assert chat(server, reasoning_effort="none", **force("b"))[:2] == (None, "b")
    assert chat(server, **force("<think>\na\n</think>\n\nb"))[:2] == ("a", "b")
    begun = [*HI, {"role": "assistant", "content": "<think>so"}]
    assert chat(server, messages=begun, continue_final_message=True, **force("a</think>b"))[:2] == ("a", "b")


@pytest.mark.parametrize("template", [templates.JSON_CALLS, templates.TAG_CALLS, templates.LLAMA_CALLS])
def test_tool_choice_is_enforced(tiny, template):
    with Server(tiny("qwen2"), "--chat-template", template) as server:
        for thinking in (False, True):
            options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinking}}
            _, content, calls, reason = chat(
                server, tool_choice={"type": "function", "function": {"name": "g"}}, **options
            )
            assert (content, [name for name, _ in calls], reason) == (None, ["g"], "tool_calls")
            _, _, calls, reason = chat(server, tool_choice="required", parallel_tool_calls=False, **options)
            assert (len(calls), reason) == (1, "tool_calls")
            jsonschema.validate(json.loads(calls[0][1]), PARAMETERS)


def test_a_strict_tool_is_enforced_once_the_model_begins_a_call(server):
    strict = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS, "strict": True}}]
    assert chat(server, tools=strict, logit_bias={"97": 100}, max_tokens=3)[1:3] == ("aaa", [])
    (opening,) = server.post("/tokenize", prompt="<tool_call>")["tokens"]
    _, _, calls, _ = chat(
        server, tools=strict, logit_bias={opening: 100, 256: 50}, parallel_tool_calls=False, max_tokens=150
    )
    jsonschema.validate(json.loads(calls[0][1]), PARAMETERS)


def test_parse_returns_a_typed_object(smol_server):
    class City(pydantic.BaseModel):
        name: str
        is_capital: bool

    messages = [{"role": "user", "content": "Describe Paris."}]
    reply = smol_server.openai.chat.completions.parse(model="m", messages=messages, response_format=City, temperature=0)
    assert "Paris" in reply.choices[0].message.parsed.name


def test_large_bounds_patterns_and_references(smol_server):
    properties = {"a": {"type": "string", "maxLength": 65536}, "b": {"type": "string", "pattern": "\\S"}}
    item = {"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": False}
    schema, brief = (
        {"$ref": "#/$defs/item", "$defs": {"item": item}},
        {"temperature": 0, "logit_bias": {"18": 12}},
    )  # 18 is "
    _, content, _, _ = chat(
        smol_server, response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **brief
    )
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    _, _, calls, _ = chat(smol_server, tools=tools, tool_choice="required", parallel_tool_calls=False, **brief)
    for text in (content, calls[0][1]):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_is_refused_before_any_event(smol_server, stream):
    with pytest.raises(openai.BadRequestError, match=r"90\d\d tokens.*maximum context length is 8192") as failure:
        smol_server.openai.chat.completions.create(
            model="m", messages=[{"role": "user", "content": " a" * 9000}], stream=stream
        )
    assert failure.value.code == "context_length_exceeded"


def test_reasoning_can_be_left_out(server):
    body = {"messages": HI, "include_reasoning": False, **force("<think>a</think>b")}
    message = server.post("/v1/chat/completions", **body)["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.chunks("/v1/chat/completions", **body)]
    assert message == {"role": "assistant", "content": "b"}
    assert {key for delta in deltas for key in delta} == {"role", "content"}


def test_a_stop_string_spares_the_thought_and_a_call_may_end_it(server):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    said = force("I will end with DONE.\n</think>\n\nFour. DONE")
    assert chat(server, stop=["DONE"], **thinking, **said) == ("I will end with DONE.", "Four. ", [], "stop")
    called = chat(server, tools=TOOLS, **force(f"<think>So.\n{CALL}"))
    assert called == ("So.", None, [("f", ARGUMENTS)], "tool_calls")


def test_required_calls_end_though_the_model_would_repeat_them(server):
    (opening,) = server.post("/tokenize", prompt="<tool_call>")["tokens"]
    tools = [{"type": "function", "function": {"name": "f"}}]
    options = {"tools": tools, "tool_choice": "required", "reasoning_effort": "none", "max_tokens": 200}
    for favourite in (opening, ord("a"), ord("\n")):
        _, content, calls, reason = chat(server, logit_bias={favourite: 100, ord("}"): 50}, **options)
        assert (content, [json.loads(arguments) for _, arguments in calls], reason) == (None, [{}], "tool_calls")


def test_only_a_strict_format_is_refused_what_cannot_be_enforced(server):
    schema = {"type": "array", "uniqueItems": True}
    for strict, status in ((None, 200), (False, 200), (True, 400)):
        form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        body = {"messages": HI, "max_tokens": 1, "response_format": form}
        assert server.http.post("/v1/chat/completions", json=body).status_code == status
