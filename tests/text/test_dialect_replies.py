"""The further families' thoughts and calls, wherever the text is cut."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dialects import TEMPLATES, special_tokens

from headrace.text.detokenizer import Detokenizer
from headrace.text.dialects.registry import DIALECTS, dialect_of
from headrace.text.thoughts import ThoughtSplitter
from headrace.text.tools import Function, Toolbox

PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}}
FUNCTIONS = {
    "f": Function("f", {"properties": PROPERTIES}),
    "note": Function("note", {"properties": {"input": {"type": "string"}}}),
    "exact": Function("exact", {}, strict=True),
}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT, Q = "<|end|><|start|>assistant", '<|"|>'
LIST = '[{"name": "f", "arguments": {"n": 1}}, {"name": "g", "arguments": {}}]'
ONE = [("call", "f"), ("arguments", '{"n": 1}')]
BOTH = [*ONE, ("call", "g"), ("arguments", "{}")]
A, B = ("reasoning", "a"), ("content", "b")


def parse(name, pieces, thinking="possible", has_tools=True, is_cut=False, **options):
    toolbox = Toolbox(FUNCTIONS, **options) if has_tools else None
    parser, parts = dialect_of(TEMPLATES[name]).new_parser(thinking, toolbox), []
    fragments = [fragment for piece in pieces for fragment in parser.feed(piece)]
    for kind, text in fragments + parser.feed("", last=True, is_cut=is_cut):
        if parts and parts[-1][0] == kind != "call":
            text = parts.pop()[1] + text
        parts.append((kind, text))
    return parts


def quoted(arguments, name="f"):
    return f"<|tool_call>call:{name}{arguments}<tool_call|>".replace("Q", Q)


def call(arguments, name="f"):
    return [("call", name), ("arguments", arguments)]


CASES = {
    "harmony": [
        (f"{ANALYSIS}a{NEXT}{FINAL}b", [A, B]),
        (f"a{NEXT}{FINAL}b", [A, B], {"thinking": "open"}),
        ("b", [B], {"thinking": "none"}),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}c{NEXT}<|channel|>final <|constrain|>json<|message|>b", [(A[0], "a\n\nc"), B]),
        (f'{ANALYSIS}a{NEXT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"n": 1}}', [A, *ONE]),
        (' to=functions.f<|channel|>commentary json<|message|>{"n": "1"}', ONE),
        (f'<|channel|>commentary<|message|>b{NEXT}<|channel|>analysis to=f<|message|>{{"n": 1}}', [B, *ONE]),
        (f' to=functions.f<|message|>{{"n": 1}}{NEXT} to=functions.g<|message|>', BOTH),
        (f' to=functions.f<|message|>{{"n": 1}}{NEXT} to=functions.g<|message|>{{}}', ONE, {"parallel": False}),
        (' to=functions.f<|message|>{"s": "<|end|>"}', call('{"s": "<|end|>"}')),
        (" to=functions.note<|message|>*** Patch", call('{"input": "*** Patch"}', "note")),
        ("<|channel|>analysis to=python code<|message|>a", [A]),
        (f"<|channel|>commentary to=assistant{ANALYSIS}a{FINAL}b", [A, B]),
        (" to=functions.f<|message|>b", [B], {"has_tools": False}),
        (f"{ANALYSIS}a{NEXT}<|channel|>fin", [A], {"is_cut": True}),
        ("<|channel|>final b", [B]),
    ],
    "quoted_call": [
        ("<|channel>thought\na\n<channel|>b", [A, B]),
        ("<|channel>thought\n<channel|>b<|channel>thought\n<channel|>", [B], {"thinking": "none"}),
        ("b<channel|>\n", [B], {"has_tools": False}),
        ("b" + quoted("{n:1}") + quoted("{}", "g"), [B, *BOTH]),
        ("<|channel>thought\na" + quoted("{n:Q1Q}"), [A, *ONE]),
        (quoted('{s:Q"{a:1},\\n\n<tool_call|>Q}'), call('{"s": "\\"{a:1},\\\\n\\n<tool_call|>"}')),
        (
            quoted('{a b:[1.5,true,None,{Qk:Q:QQ},[]], c: word,d:"x",}'),
            call('{"a b": [1.5, true, null, {"k:": ""}, []], "c": "word", "d": "x"}'),
        ),
        (quoted("{n:1"), ONE),
        ('<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>', ONE),
        (f"<|tool_call>call:f{{s:{Q}ab", call('{"s": "ab'), {"is_cut": True}),
        ("call:f{n:1}", [("content", "call:f{n:1}")]),
    ],
    "bracket_list": [
        ("[TOOL_CALLS]" + LIST, BOTH),
        ('b\n[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"}]', [B, *ONE]),
        ("[TOOL_CALLS] is a token", [("content", "[TOOL_CALLS] is a token")]),
    ],
    "bracket_args": [
        ('[THINK]a[/THINK]b[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}', [A, B, *BOTH]),
        ('[TOOL_CALLS]f{"n": 1} b', [*ONE, B]),
        ('[THINK]a[TOOL_CALLS]f[ARGS]{"n": 1}', [A, *ONE]),
        ('[TOOL_CALLS]f[ARGS]{"s": "[TOOL_CALLS]"}', call('{"s": "[TOOL_CALLS]"}')),
        ("[TOOL_CALLS]" + LIST, BOTH),
        ("[1] b", [("content", "[1] b")]),
    ],
    "role_list": [
        ("<|tool_call|>" + LIST, BOTH),
        ("<tool_call>" + LIST, BOTH),
        ("Here is my thought process:\na\n\nHere is my response:\nb", [A, B]),
        ("Here's my thought process: a Here's my response: b", [A, B]),
        ("Here is my thought process: b", [("content", "Here is my thought process: b")], {"thinking": "none"}),
    ],
    "role_list in tags": [
        ("<think>a</think><response>b</response>", [A, B]),
        ("<response>b</response>b</response>\n", [("content", "b</response>b")]),
        ("<response>b</response>", [("content", "<response>b</response>")], {"thinking": "none"}),
    ],
    "system_tools": [
        (f"<|tool_call|>{LIST}<|/tool_call|>", BOTH),
        ("b functools" + LIST, [B, *BOTH]),
        ("<think>a</think>b", [A, B], {"thinking": "none"}),
        ('functools[{"name": "exact"}]', [("content", 'functools[{"name": "exact"}]')]),
    ],
    "functools_list": [("functools" + LIST, BOTH), ("import functools[0]", [("content", "import functools[0]")])],
    "xml_tools": [('<think>a</think><tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>', [A, *ONE])],
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_template_is_recognised(name):
    assert dialect_of(TEMPLATES[name]).matches is DIALECTS[name.split()[0]].matches


@pytest.mark.parametrize(("name", "case"), [(name, case) for name, cases in CASES.items() for case in cases])
def test_every_cut_gives_the_same_parts(name, case):
    text, expected, options = (*case, {})[:3]
    assert parse(name, text, **options) == expected
    for cut in range(len(text) + 1):
        assert parse(name, [text[:cut], text[cut:]], **options) == expected


PIECES = ["call:f", "f", "thought\n", "analysis", "final", " to=functions.f", '{"name":"f",', '"arguments":']
PIECES += ["functools", "<response>", "</response>", "Here is my response:", *"{}[]\"':,<> \n1"]


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=60)
@given(data=st.data(), thinking=st.sampled_from(["none", "possible", "open"]), flags=st.tuples(*[st.booleans()] * 3))
def test_any_text_parses_alike_whole_and_by_character(name, data, thinking, flags):
    start = data.draw(st.sampled_from(CASES[name]))[0]
    start = start[: data.draw(st.integers(0, len(start)))]
    text = start + "".join(data.draw(st.lists(st.sampled_from([*PIECES, *special_tokens(name)]))))
    options = dict(zip(("has_tools", "is_cut", "required"), flags, strict=True))
    assert parse(name, text, thinking, **options) == parse(name, [text], thinking, **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("harmony", ' to=functions.f<|message|>{"s": "b'),
        ("quoted_call", f"<|tool_call>call:f{{s:{Q}b"),
        ("bracket_args", '[TOOL_CALLS]f[ARGS]{"s": "b'),
    ],
)
def test_arguments_stream_before_the_call_ends(name, text):
    parser = DIALECTS[name].new_parser("possible", Toolbox(FUNCTIONS))
    assert (parser.feed(text), parser.is_in_call) == (call('{"s": "b'), True)


def test_stop_strings_spare_harmony_s_thoughts_and_headers():
    detokenizer = Detokenizer(["a"], thoughts=ThoughtSplitter(DIALECTS["harmony"].thoughts, "possible"))
    kept = f"{ANALYSIS}a{NEXT}{FINAL}b"
    assert ("".join(map(detokenizer.push, (bytes([byte]) for byte in f"{kept}a".encode())))) == kept
    assert detokenizer.stopped_by == "a"
