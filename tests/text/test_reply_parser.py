"""Reasoning and tool calls, wherever the text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.templates import FORMS

from headrace.text.dialects.registry import dialect_of
from headrace.text.tools import Function, Toolbox

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "list": {"$ref": "#/$defs/list"},
}
FUNCTIONS = {"f": Function("f", {"properties": PROPERTIES, "$defs": {"list": {"type": "array"}}})}
ARGUMENTS = '{"a":[1,42],"s":"世\\"} </tool_call>"}'


def parse(pieces, form="json", thinking="possible", **options):
    parser, joined = FORMS[form].new_parser(thinking, form and Toolbox(FUNCTIONS, **options)), []
    for kind, text in [fragment for piece in pieces for fragment in parser.feed(piece)] + parser.feed("", last=True):
        if joined and joined[-1][0] == kind != "call":
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return joined


def call(arguments, name="f"):
    return [("call", name), ("arguments", arguments)]


def json_call(arguments=ARGUMENTS):
    return f'<tool_call>\n{{"name":"f","arguments":{arguments}}}\n</tool_call>'


def tag_call(**values):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (json_call(), {}, call(ARGUMENTS)),
        (
            f"Let me see.\n{json_call()}\n{json_call('{}')}\n",
            {},
            [("content", "Let me see."), *call(ARGUMENTS), *call("{}")],
        ),
        (json_call() + json_call("{}"), {"parallel": False}, call(ARGUMENTS)),
        ('<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', {}, call('{"a": 1}', "g")),
        ('<tool_call>{"name": "f"}</tool_call>', {}, call("{}")),
        (json_call('"{\\"a\\": 1}"'), {}, call('{"a": 1}')),
        ('<tool_call>{"name": "f", "arguments": {"a": [1', {}, call('{"a": [1')),
        ("See <tool", {}, [("content", "See <tool")]),
        ("a \n<tool_call> is a tag. ", {}, [("content", "a \n<tool_call> is a tag. ")]),
        ('<tool_call>{"nam', {}, [("content", '<tool_call>{"nam')]),
        (json_call(), {"form": None}, [("content", json_call())]),
        ("a</think>b", {"thinking": "open"}, [("reasoning", "a"), ("content", "b")]),
        ("a</think>b", {"thinking": "none"}, [("content", "a</think>b")]),
        ("a\n\n</thi", {"thinking": "open"}, [("reasoning", "a\n\n</thi")]),
        (f"<think>\na<tool_call>\n</think>\n\n{json_call()}", {}, [("reasoning", "a<tool_call>"), *call(ARGUMENTS)]),
        ("<think>\n\n</think>\n\n b", {}, [("content", " b")]),
        ("\n<thin b <think>", {}, [("content", "\n<thin b <think>")]),
        (
            tag_call(s='12\n"世"', n=3, b=True, maybe=7, list="[1, 2]", other="x y") + "\n" + tag_call(),
            {"form": "tags"},
            [
                *call('{"s": "12\\n\\"世\\"", "n": 3, "b": true, "maybe": "7", "list": [1, 2], "other": "x y"}'),
                *call("{}"),
            ],
        ),
        (tag_call(s="", maybe=None), {"form": "tags"}, call('{"s": "", "maybe": null}')),
        ("<tool_call>\n<function=f>\n<parameter=s>\nab", {"form": "tags"}, call('{"s": "ab')),
        (
            f'{{"name": "f", "parameters": {ARGUMENTS}}}; {{"name":"f","parameters":{{}}}}',
            {"form": "llama"},
            call(ARGUMENTS) + call("{}"),
        ),
        ('<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', {"form": "llama"}, call("{}")),
        (' {"name": "Ada", "parameters": {}}', {"form": "llama"}, [("content", ' {"name": "Ada", "parameters": {}}')]),
        ('{"name": "f", "age": 3}', {"form": "llama"}, [("content", '{"name": "f", "age": 3}')]),
    ],
)
def test_every_cut_gives_the_same_parts(text, options, expected):
    assert parse(text, **options) == expected
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], **options) == expected


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    '{"name":"f",',
    '"arguments":',
    "<function=f>",
    "<parameter=s>",
]


@given(
    st.lists(st.sampled_from([*PIECES, "</parameter>", *'{}[]":,\\<> \na'])), st.sampled_from(["json", "tags", "llama"])
)
def test_any_text_parses_alike_whole_and_by_character(pieces, form):
    text = "".join(pieces)
    parts = parse([text], form, "none")
    assert parse(text, form, "none") == parts
    assert any(kind == "call" for kind, _ in parts) or "".join(content for _, content in parts) == text


def test_arguments_stream_before_the_call_ends():
    parser = FORMS["json"].new_parser("none", Toolbox(FUNCTIONS))
    assert parser.feed('<tool_call>{"name": "f", "arguments": {"a": "b') == call('{"a": "b')


@pytest.mark.parametrize(
    ("name", "form", "thinking"),
    [
        ("qwen2.5-instruct", "json", "none"),
        ("qwen3-instruct-2507", "json", "none"),
        ("qwen3", "json", "possible"),
        ("qwen3-earlier", "json", "possible"),
        ("qwen3.5-think", "tags", "open"),
        ("qwen3.5-nothink", "tags", "none"),
    ],
)
def test_published_templates_are_recognised_and_their_calls_read_back(published, qwen, name, form, thinking):
    template = (published / "templates" / f"{name}.jinja").read_text()
    arguments = {"s": "北京\n2", "n": 4, "b": False, "list": [{"a": None}]}
    asked = [{"role": "user", "content": "What does <think> mean?"}]
    answered = [*asked, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
    prompt, whole = (
        qwen.get_tokenizer().apply_chat_template(
            turns, chat_template=template, tokenize=False, add_generation_prompt=turns is asked
        )
        for turns in (asked, answered)
    )
    dialect = dialect_of(template)
    assert (dialect, dialect.thoughts.state_after(prompt, template)) == (FORMS[form], thinking)
    (_, function), (_, text) = parse([whole.rpartition("assistant\n")[2].removesuffix("<|im_end|>\n")], form)
    assert (function, json.loads(text)) == ("f", arguments)
