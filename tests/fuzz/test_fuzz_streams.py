"""The reply parser, stop strings and the detokeniser on any text, cut anywhere."""

import gc
import json
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import replies
from support.campaigns import campaign

from headrace.text.detokenizer import Detokenizer
from headrace.text.dialects.think import THINK
from headrace.text.loose_json import mended
from headrace.text.thoughts import ThoughtSplitter
from headrace.text.tools import Function, Toolbox

TOOLS = {"f": Function("f", {"properties": {"s": {"type": "string"}, "n": {"type": ["integer", "string"]}}})}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "</parameter>", "</function>"]
MARKERS += ["<tools>", "</tools>", "\n```json\n", "\n```", "\n{", "\n[", "</parameter1>"]
OPENINGS = [
    '{"name":"f"',
    '"name":',
    ',"arguments":',
    '"parameters":{',
    "<function=f>",
    "<parameter=s>",
    "<parameter=n>",
    "{'name': 'f', 'args': {",
    '{"function": ',
    '"n": "1"',
    "f(s=",
]
ODDITIES = ["\\ud800", '"\\ud800"', "1e999", "NaN", "True", "9" * 5000, "[" * 2000, *"{}[]()\"'`:;,\\<> \n"]
CALLS = [
    '<tool_call>\n{"name": "f", "arguments": {"s": "a"}}\n</tool_call>',
    "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
    '{"name": "f", "parameters": {"s": "a"}}',
    "<function=f>\n<parameter=s>\na\n<parameter=n>\n1\n</function>\n</tool_call>",
    "[f(s='a', n=1)]",
]

beginnings = st.builds(lambda text, end: text[:end], st.sampled_from(MARKERS + CALLS), st.integers(1, 110))
texts = st.lists(st.sampled_from(MARKERS + OPENINGS + ODDITIES) | beginnings | st.text(max_size=4)).map("".join)
forms = st.sampled_from([None, "json", "tags", "llama"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def cut(data, whole):
    places = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=12)))
    return [whole[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


def parse(pieces, form, thinking="none", parallel=True, required=False, is_cut=False):
    return replies.parse(pieces, form, form and Toolbox(TOOLS, required, parallel), thinking, is_cut)


def detokenize(tokens, stops, include_stop=False, thoughts=None):
    detokenizer, pieces = Detokenizer(stops, include_stop=include_stop, thoughts=thoughts), []
    for token in tokens:
        pieces.append(detokenizer.push(token))
        if detokenizer.stopped_by:
            break
    return "".join(pieces) + detokenizer.flush(), detokenizer.stopped_by


@campaign(100)
@given(st.data(), texts, forms, st.sampled_from(["none", "possible", "open"]), st.tuples(*[st.booleans()] * 3))
def test_any_reply_parses_alike_however_it_is_cut(data, text, form, thinking, flags):
    parts = parse([text], form, thinking, *flags)
    assert parse(cut(data, text), form, thinking, *flags) == parse([*text, ""], form, thinking, *flags) == parts
    kinds = [kind for kind, _ in parts]
    assert all(before == "call" for before, kind in zip(["", *kinds], kinds, strict=False) if kind == "arguments")
    assert "reasoning" not in kinds[1:]
    json.dumps(parts, ensure_ascii=False).encode()  # no lone surrogate was made
    if "call" not in kinds:
        answer = text
        if thinking == "open" or (thinking == "possible" and text.lstrip(" \t\r\n").startswith("<think>")):
            thought, _, answer = (text if thinking == "open" else text.partition("<think>")[2]).partition("</think>")
            assert dict(parts).get("reasoning", "") == thought.strip("\n")
            answer = answer.lstrip("\n")
        assert dict(parts).get("content", "") == answer


@campaign(100)
@given(st.data(), forms.filter(bool), texts, st.lists(st.fixed_dictionaries({"s": texts, "v": values}), max_size=3))
def test_calls_come_back_as_they_were_written(data, form, prose, calls):
    prose = re.sub(r'<(?=tool|function|\|)|["\'](?=name|function|arg|param)|^f', "_", prose.strip(" \t\r\n"))
    prose = prose and prose + "."  # so that it begins no call
    if form == "llama":
        prose = ""
    if form == "tags":  # this form cannot quote what ends a value
        calls = json.loads(re.sub("</parameter|<parameter=n|</tool_call", "<>", json.dumps(calls)))
    written = [
        {
            "json": f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': call})}\n</tool_call>",
            "llama": json.dumps({"name": "f", "parameters": call}),
            "tags": f"<tool_call>\n<function=f>\n<parameter=s>\n{call['s']}\n</parameter>\n"
            f"<parameter=v>\n{json.dumps(call['v'])}\n</parameter>\n</function>\n</tool_call>",
        }[form]
        for call in calls
    ]
    parts = parse(cut(data, "\n".join(filter(None, [prose, *written]))), form)
    assert [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in parts] == [
        *[("content", prose)] * bool(prose),
        *(part for call in calls for part in (("call", "f"), ("arguments", call))),
    ]


@campaign(100)
@given(st.data(), st.lists(st.binary(max_size=3) | st.text(max_size=2).map(str.encode)).map(b"".join))
def test_any_bytes_decode_alike_however_they_are_cut(data, spelled):
    assert detokenize(cut(data, spelled), []) == (spelled.decode(errors="replace"), None)


@campaign(100)
@given(st.data(), st.text("ab世", max_size=30), st.lists(st.text("ab世", min_size=1, max_size=6)), st.booleans())
def test_the_first_stop_string_to_end_wins_however_the_text_is_cut(data, text, stops, include_stop):
    expected = text, None
    if end := next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None):
        stop = max(filter(text[:end].endswith, stops), key=len)
        expected = text[: end if include_stop else end - len(stop)], stop
    assert detokenize(cut(data, text.encode()), stops, include_stop) == expected


@campaign(50)
@given(st.data(), st.text("ab\n<", max_size=9), st.text("ab\n", max_size=9), st.text("ab\n<", min_size=1, max_size=2))
def test_stop_strings_spare_the_thought_however_the_text_is_cut(data, thought, answer, stop):
    answer = answer.lstrip("\n")
    text, stopped_by = detokenize([answer.encode()], [stop])
    for thinking, opening in (("open", ""), ("possible", "\n<think>")):
        before = f"{opening}{thought}</think>\n\n"
        tokens = cut(data, (before + answer).encode())
        assert detokenize(tokens, [stop], thoughts=ThoughtSplitter(THINK, thinking)) == (before + text, stopped_by)
    tokens = cut(data, answer.encode())
    assert detokenize(tokens, [stop], thoughts=ThoughtSplitter(THINK, "possible")) == (text, stopped_by)


@campaign(50)
@given(values, st.sampled_from([None, 1]), st.booleans())
def test_mending_keeps_json_as_it_is_and_reads_python_s_quotes(value, indent, is_ascii):
    text = json.dumps([value], indent=indent, ensure_ascii=is_ascii)
    assert mended(text) == text
    if not re.search(r"\\[xU]", repr([value])):  # escapes that only Python has
        assert json.loads(mended(repr([value]))) == [value]


def num_calls(function, *arguments):
    """A measure of work that does not depend on the machine."""
    events = []
    gc.disable()  # its callbacks would count
    sys.setprofile(lambda *_: events.append(None))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
        gc.enable()
    return len(events)


@campaign(20)
@given(texts.map(lambda text: text[:60]), texts.map(lambda text: text[:60]), forms, st.booleans())
def test_the_parser_s_work_is_linear(start, unit, form, is_streamed):
    short, long = (start + unit * count for count in (30, 120))
    works = [num_calls(parse, [*text, ""] if is_streamed else [text], form) for text in (short, long)]
    assert works[1] <= 4.5 * works[0] + 100 * len(unit)


@pytest.mark.parametrize("unit", ['<tool_call>{\\"', "<tool_call> ", " ", '\\"', CALLS[0]])
def test_broken_calls_are_not_read_again(unit):
    assert num_calls(parse, [unit * 400], "json") <= 2.1 * num_calls(parse, [unit * 200], "json")


def test_long_stop_strings_cost_no_more_for_each_token():
    def work(length):
        return num_calls(detokenize, [b"a"] * 2000, ["a" * length + "b", "a" + "b" * length])

    assert work(1000) <= 1.1 * work(10)
