"""Calls as models really write them, and text that only looks like one."""

import json

import pytest
from support.replies import parse
from support.templates import FORMS

from headrace.text.tools import Function, Toolbox

PROPERTIES = {"path": {"type": "string"}, "n": {"type": "integer"}, "tags": {"type": "array"}}
READ = {"read": Function("read", {"properties": PROPERTIES})}
JSON = '{"name": "read", "arguments": {"path": "a"}}'
TAGS = "<function=read>\n<parameter=path>\na\n</parameter>\n</function>"
CALL = [("call", "read"), ("arguments", {"path": "a"})]
SAID = [("content", "I will look.")]


def marked(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def parts_of(text, form, thinking="none", functions=READ, is_cut=False, **options):
    """The same whole and by character."""
    toolbox = Toolbox(functions, **options)
    whole, streamed = (parse(pieces, form, toolbox, thinking, is_cut) for pieces in ([text], [*text, ""]))
    assert whole == streamed
    return [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in whole]


@pytest.mark.parametrize("form", ["json", "tags", "llama"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (marked(JSON), CALL),
        (marked(TAGS), CALL),
        (f"{TAGS}</tool_call>", CALL),
        (f"I will look.\n\n{TAGS}\n</tool_call>\n{TAGS}", SAID + CALL * 2),
        (f"I will look. {TAGS}\nDone.", [*SAID, *CALL, ("content", "Done.")]),
        (f"{JSON}\n</tool_call>", CALL),
        (f"I will look.\n{JSON}\n</tool_call>\n{JSON}\n</tool_call>", SAID + CALL * 2),
        (f"{JSON}\n\nAnything else?", [*CALL, ("content", "Anything else?")]),
        (f"I will look.\n{JSON}", SAID + CALL),
        (f"```json\n{JSON}\n```\n```json\n{JSON}\n```\n", CALL * 2),
        (f"```xml\n{TAGS}\n```", CALL),
        (f"```c\nx\n```\n{JSON}", [("content", "```c\nx\n```"), *CALL]),
        (f"```c\nx\n```\n{TAGS}\nDone.", [("content", "```c\nx\n```"), *CALL, ("content", "Done.")]),
        (f"Never closed: ```\n{TAGS}\n</tool_call>", [("content", "Never closed: ```"), *CALL]),
        (f"```\n{JSON}\n```", CALL),
        (f"<tools>\n{JSON}\n</tools>", CALL),
        (f"I will look.<|python_tag|>{JSON}", SAID + CALL),
        (f"```c\nx\n```\n{marked(JSON)}", [("content", "```c\nx\n```"), *CALL]),
        (f"<tool_call>{JSON}<tool_call>{JSON}", CALL * 2),
        (marked(marked(JSON)), CALL),
        (marked(f"[{JSON}, {JSON}]"), CALL * 2),
        (marked(f"{JSON}\n{JSON}"), CALL * 2),
        (marked(f"```json\n{JSON}\n```"), CALL),
        (marked("{" + JSON + "}"), CALL),
        (marked('{{"name": "read", "arguments": {{"path": "a"}}}}'), CALL),
        (marked(JSON + "}"), CALL),
        (marked(JSON[:-1]), CALL),
        (f"<tool_call>{JSON[:-2]}</tool_call>", CALL),
        (marked(JSON.replace('"', "'")), CALL),
        (marked('{name: "read", arguments: {path: "a",},}'), CALL),
        (marked(f'{{"type": "function", "function": {JSON}}}'), CALL),
        (marked('{"function": "functions.Read", "args": {"path": "a"}}'), CALL),
        (marked('{"name": "read", "path": "a"}'), CALL),
        ('<function=read>{"path": "a"}</function>', CALL),
        (marked('<function name="read">\n<parameter name="path">a</parameter>\n</function>'), CALL),
        (marked(TAGS.replace("</parameter>\n", "")), CALL),
        (marked(TAGS.replace("</parameter>", "</parameter1>")), CALL),
        (marked(TAGS.replace("</parameter>", "</parameter>\n</parameter>")), CALL),
        (marked(TAGS.removesuffix("\n</function>")), CALL),
        (marked(TAGS.removesuffix("\n</parameter>\n</function>")), CALL),
        (TAGS.removesuffix("\n</function>"), CALL),
    ],
)
def test_a_misspelt_call_is_a_call(form, text, expected):
    assert parts_of(text, form) == expected


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"path": "a\n\tb"}', {"path": "a\n\tb"}),
        (r'{"path": "\d+ it\'s \users \u00e9"}', {"path": r"\d+ it's \users é"}),
        ('{"path": "<a href="x">say "hi"</a>"}', {"path": '<a href="x">say "hi"</a>'}),
        ('{"path": "f({a: "b"}); g()"}', {"path": 'f({a: "b"}); g()'}),
        ('{"path": "d = {"a": "b", "n": ""}", "n": 1}', {"path": 'd = {"a": "b", "n": ""}', "n": 1}),
        ("""{'path': 'a "b"', 'tags': [True, None,]}""", {"path": 'a "b"', "tags": [True, None]}),
        ('{"tags": [1, {"a": 2]}', {"tags": [1, {"a": 2}]}),
        ('{"path": "1", "n": "10", "tags": "[\'a\']"}', {"path": "1", "n": 10, "tags": ["a"]}),
        ('{"n": "ten", "other": "1"}', {"n": "ten", "other": "1"}),
    ],
)
def test_arguments_are_mended(written, arguments):
    for text in (f'{{"name": "read", "arguments": {written}}}', f'{{"arguments": {written}, "name": "read"}}'):
        assert parts_of(marked(text), "json") == [("call", "read"), ("arguments", arguments)]


def test_a_quote_without_its_pair_is_mended_only_where_the_call_ends():
    head, toolbox = '{"name": "read", "arguments": {"path": "5" wide"', Toolbox(READ)
    assert parts_of(marked(head + "}}"), "json")[1][1] == {"path": '5" wide'}
    _, (_, arguments) = parse([marked(head + ', "other": "x"}}')], "json", toolbox)
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


def test_tags_may_lack_their_ends_and_hold_python():
    text = "<function=read>\n<parameter=path>\n<parameter=x> </parameters>.\n<parameter=tags>\n['a', None]\n</function>"
    assert parts_of(marked(text), "tags")[1][1] == {"path": "<parameter=x> </parameters>.", "tags": ["a", None]}


@pytest.mark.parametrize("name", ["read", "notes.read", "notes__read"])
def test_a_function_called_without_its_namespace_keeps_its_types(name):
    functions = {"notes__read": Function("notes__read", {"properties": PROPERTIES})}
    text = TAGS.replace("read", name).replace("\na\n", "\n1.10\n")
    assert parts_of(text, "tags", functions=functions) == [("call", "notes__read"), ("arguments", {"path": "1.10"})]


def test_calls_in_python_s_syntax():
    assert parts_of("[read(path='a'), read(path=\"a\")]", "llama") == CALL * 2
    assert parts_of("<|python_tag|>read(n=1, tags=[True])", "llama")[1][1] == {"n": 1, "tags": [True]}


@pytest.mark.parametrize("form", ["json", "tags", "llama"])
@pytest.mark.parametrize(
    "text",
    [
        f"You would write:\n```json\n{JSON}\n```\nShall I?",
        f"```json\n{JSON}\n```\nThat is its form.",
        f"Do not run this:\n```json\n{JSON}\n```",
        f"Do not run this:\n```xml\n{TAGS}\n```",
        f"Its form is:\n````text\n{TAGS}\n</tool_call>\n````\nShall I?",
        f"```xml\n{TAGS}\n</tool_call>\n```\nThat is its form.",
        f"Its form is {JSON}",
        f"Its form is `{TAGS}`.",
        "Begin with <function=read> and go on.",
        'So:\n{"name": "read", "arguments": {...}}',
        TAGS.replace("read", "other"),
        JSON.replace("read", "other"),
        '{"name": "read", "description": "Reads.", "parameters": {}}',
        "read(path) opens a file.\n[1] A note.\n{ x }\n```\n",
    ],
)
def test_text_about_a_call_stays_text(form, text):
    assert parts_of(text, form) == [("content", text)]


def test_a_strict_function_is_called_only_where_its_grammar_applies():
    strict = {"read": Function("read", {"properties": PROPERTIES}, strict=True)}
    for form, text in (("json", JSON), ("json", TAGS), ("tags", JSON), ("llama", marked(JSON)), ("llama", f"[{JSON}]")):
        assert parts_of(text, form, functions=strict) == [("content", text)]
    assert parts_of(TAGS, "tags", functions=strict) == parts_of(JSON, "llama", functions=strict) == CALL


@pytest.mark.parametrize(("form", "call"), [("json", marked(JSON)), ("tags", marked(TAGS)), ("tags", TAGS)])
def test_a_call_in_a_thought_counts_unless_an_answer_follows(form, call):
    thought = [("reasoning", "Use <tool_call>.")]
    for ending in ("", "\n", "\n</think>\n\n"):
        assert parts_of(f"Use <tool_call>.\n{call}{ending}", form, "open") == thought + CALL
    assert parts_of(f"{call}\n{call}\nDone.", form, "open") == [*CALL, *CALL, ("content", "Done.")]
    assert parts_of(f"{call}\nNo.</think>Four.", form, "open") == [("reasoning", f"{call}\nNo."), ("content", "Four.")]
    assert parts_of(f"{call}</think>{call}", form, "open") == [("reasoning", call), *CALL]
    assert parts_of(f"{call} or", form, "open", is_cut=True) == [("reasoning", f"{call} or")]


@pytest.mark.parametrize(
    ("form", "call", "separator"), [("json", marked(JSON), "\n"), ("tags", marked(TAGS), "\n"), ("llama", JSON, "; ")]
)
def test_forced_calls_end_at_words_or_a_repetition(form, call, separator):
    other = call.replace('"a"', '"b"').replace("\na\n", "\nb\n")
    for rest in (" That", separator + call):
        text = call + separator + other + rest
        assert parts_of(text, form, required=True) == [*CALL, ("call", "read"), ("arguments", {"path": "b"})]
        parser = FORMS[form].new_parser("none", Toolbox(READ, required=True))
        parser.feed(call)
        assert not parser.is_done
        parser.feed(text[len(call) :])
        assert parser.is_done
