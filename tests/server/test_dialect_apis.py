"""A call, its result and an answer, through each API."""

import json

import pytest
from support.dialects import copy_in_dialect
from support.servers import Server, force

GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION = {"role": "user", "content": "What is the weather in Boston?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "get_weather", "description": "Get the current weather in a city."}
FUNCTION = ABOUT | {"parameters": CITY}
RESULT = '{"temperature": "17 C", "sky": "foggy"}'


def through_chat(server, first, second):
    tools = [{"type": "function", "function": FUNCTION}]
    with server.openai.chat.completions.stream(model="m", messages=[QUESTION], tools=tools, extra_body=first) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    messages = [QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = server.openai.chat.completions.create(model="m", messages=messages, tools=tools, extra_body=second)
    return call.function.name, json.loads(call.function.arguments), answer.choices[0].message.content


def through_responses(server, first, second):
    create, tools = server.openai.responses.create, [{"type": "function", **FUNCTION}]
    *_, call = output = create(model="m", input=[QUESTION], tools=tools, extra_body=first).output
    items = [QUESTION, *output, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    answer = create(model="m", input=items, tools=tools, extra_body=second)
    return call.name, json.loads(call.arguments), answer.output_text


def through_messages(server, first, second):
    options = {"model": "m", "max_tokens": 300, "tools": [ABOUT | {"input_schema": CITY}]}
    with server.anthropic.messages.stream(messages=[QUESTION], extra_body=first, **options) as stream:
        *_, call = blocks = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    answer = server.anthropic.messages.create(messages=messages, extra_body=second, **options)
    return call.name, call.input, answer.content[-1].text


APIS = (through_chat, through_responses, through_messages)


def test_granite_calls_a_tool_by_itself_and_uses_the_result(real):
    with Server(real(GRANITE), "--kv-cache-tokens", 4096, "--max-model-len", 1024) as server:
        for through in APIS:
            name, arguments, answer = through(server, {"temperature": 0}, {"temperature": 0})
            assert (name, arguments) == ("get_weather", {"city": "Boston"})
            assert "17" in answer
            assert "fog" in answer


@pytest.mark.parametrize(
    ("name", "calling", "answering"),
    [
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get_weather<|message|>{"city": "Boston"}',
            "<|channel|>final<|message|>Fog",
        ),
        ("bracket_args", '[THINK]Hm[/THINK][TOOL_CALLS]get_weather[ARGS]{"city": "Boston"}', "Fog"),
    ],
)
def test_markers_that_are_special_tokens_reach_no_client(tiny, tmp_path, name, calling, answering):
    with Server(copy_in_dialect(tiny("qwen2"), tmp_path, name), "--num-threads", 1) as server:
        for through in APIS:
            assert through(server, force(calling), force(answering)) == ("get_weather", {"city": "Boston"}, "Fog")
