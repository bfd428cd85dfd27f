"""The Responses API and Anthropic's, through the official clients."""

import anthropic
import openai
import pytest
from support.servers import HI, Server, force

SCHEMA = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"], "additionalProperties": False}
EVERYTHING = force('<think>a</think>b\n<tool_call>\n{"name":"f","arguments":{"s":"世"}}\n</tool_call>')
CHAT_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
CHAT_HISTORY = [
    {"role": "system", "content": "Be brief."},
    *HI,
    {
        "role": "assistant",
        "reasoning": "a",
        "content": "b",
        "tool_calls": [{"function": {"name": "f", "arguments": '{"s":"世"}'}}],
    },
    {"role": "tool", "content": "sunny"},
]


def test_responses_round_trip(server):
    request = {
        "model": "m",
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
    }
    whole = server.openai.responses.create(input="Hi", extra_body=EVERYTHING, **request)
    openai.types.responses.Response.model_validate(whole.model_dump(by_alias=True, exclude_unset=True))
    with server.openai.responses.stream(input=HI, extra_body=EVERYTHING, **request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, call.name, call.arguments) == (
            "a",
            "b",
            "f",
            '{"s":"世"}',
        )
        assert response.status == "completed"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.function_call_arguments.delta") == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    later = server.openai.responses.create(
        input=[*HI, *whole.output, result], max_output_tokens=1, extra_body=force("ab"), **request
    )
    assert later.usage.input_tokens == server.post("/tokenize", messages=CHAT_HISTORY, tools=CHAT_TOOLS)["count"]
    assert (later.status, later.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_responses_formats_and_state(server):
    text = {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}
    reply = server.openai.responses.create(model="m", input="Hi", text=text, reasoning={"effort": "none"})
    assert "".join(reply.output_text.split()) == '{"n":1}'
    later = server.openai.responses.create(model="m", input="Hi", previous_response_id=reply.id, max_output_tokens=1)
    history = [*HI, {"role": "assistant", "content": reply.output_text}, *HI]
    assert later.usage.input_tokens == server.post("/tokenize", messages=history)["count"]


def test_messages_round_trip(server):
    request = {"model": "m", "system": "Be brief.", "tools": [{"name": "f", "input_schema": SCHEMA}]}
    whole = server.anthropic.messages.create(messages=HI, max_tokens=200, extra_body=EVERYTHING, **request)
    with server.anthropic.messages.stream(messages=HI, max_tokens=200, extra_body=EVERYTHING, **request) as stream:
        streamed = stream.get_final_message()
    count = server.anthropic.messages.count_tokens(messages=HI, **request).input_tokens
    for message in (whole, streamed):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.name, call.input, message.stop_reason) == (
            "a",
            "b",
            "f",
            {"s": "世"},
            "tool_use",
        )
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens > 0
    assert streamed.usage.output_tokens == whole.usage.output_tokens

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}]}
    history = [*HI, {"role": "assistant", "content": whole.content}, result]
    count = server.anthropic.messages.count_tokens(messages=history, **request).input_tokens
    assert count == server.post("/tokenize", messages=CHAT_HISTORY, tools=CHAT_TOOLS)["count"]


def test_messages_endings_and_prefill(server):
    def create(**request):
        return server.anthropic.messages.create(**{"model": "m", "messages": HI, "max_tokens": 200} | request)

    stopped = create(stop_sequences=["bc"], extra_body=force("abcd"))
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a", "stop_sequence", "bc")
    assert create(max_tokens=2, extra_body=force("abcd")).stop_reason == "max_tokens"
    plain, begun = (
        create(messages=turns, extra_body=force("c")) for turns in (HI, [*HI, {"role": "assistant", "content": "ab"}])
    )
    totals = [reply.usage.input_tokens + reply.usage.cache_read_input_tokens for reply in (plain, begun)]
    assert (totals[1] - totals[0], begun.stop_reason) == (2, "end_turn")
    forced = create(
        tools=[{"name": "f", "input_schema": SCHEMA}],
        tool_choice={"type": "tool", "name": "f"},
        thinking={"type": "disabled"},
    )
    assert forced.content[0].input == {"n": 1}
    with pytest.raises(anthropic.NotFoundError) as failure:
        create(model="other")
    assert (failure.value.body["type"], failure.value.body["error"]["type"]) == ("error", "not_found_error")


def test_the_shared_names_work_on_both(server):
    assert server.post("/v1/responses", input="Hi", max_tokens=3, ignore_eos=True)["usage"]["output_tokens"] == 3
    assert server.post("/v1/messages", messages=HI, max_tokens=9, stop="b", **force("abc"))["content"][0]["text"] == "a"


def test_pooling_follows_the_model_s_task(tiny):
    with Server(tiny("qwen3"), "--runner", "pooling") as server:
        (pooled,), (embedded,) = (server.post(path, input="a")["data"] for path in ("/pooling", "/v1/embeddings"))
        assert pooled["data"] == embedded["embedding"]
        assert "cannot classify" in server.http.post("/pooling", json={"input": "a", "task": "classify"}).text
