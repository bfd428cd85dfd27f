"""Structured output, from a model with random weights: only the grammar makes its text valid."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest
from support import templates
from support.scoring import complete
from support.servers import HI, force

from headrace import LLM, GenerationError, RequestError, SamplingParams, StructuredOutputsParams
from headrace.text.dialects.registry import DEFAULT_DIALECT, DIALECTS
from headrace.text.tools import Function, Toolbox

SCHEMA = {
    "$ref": "#/$defs/item",
    "$defs": {
        "item": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "minLength": 2, "maxLength": 6},
                "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
                "size": {"type": "integer", "minimum": 3, "maximum": 40},
                "kind": {"$ref": "#/$defs/kind"},
                "tags": {"type": "array", "items": {"$ref": "#/$defs/kind"}, "maxItems": 2},
                "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
            },
            "required": ["name", "code", "size", "kind"],
            "additionalProperties": False,
        },
        "kind": {"enum": ["世", "b c"]},
    },
}


def chain(length, nesting=1):
    def link(index):
        schema = {"$ref": f"#/$defs/a{index + 1}"} if index + 1 < length else {}
        for _ in range(nesting):
            schema = {"type": "array", "items": schema}
        return schema

    return {"$ref": "#/$defs/a0", "$defs": {f"a{index}": link(index) for index in range(length)}}


def sample(llm, **constraint):
    params = SamplingParams(n=6, seed=0, max_tokens=900, structured_outputs=StructuredOutputsParams(**constraint))
    outputs = llm.generate("x", params, use_tqdm=False)[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)])
def test_json_schema(qwen, schema):
    for text in sample(qwen, json=schema):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/(世|é)+\."}, r"\d{3}/(世|é)+\."),
        ({"regex": r"<\|im_end\|>"}, r"<\|im_end\|>"),
        ({"choice": ["yes", "yes!", 'a "b"\n']}, 'yes!?|a "b"\n'),
        ({"grammar": 'start: "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"grammar": 'root ::= "<" [0-9] ">"'}, r"<\d>"),
        ({"json": {"const": {"a": [1, 2]}}, "disable_any_whitespace": True}, r'\{"a": \[1, 2\]\}'),
    ],
)
def test_other_constraints(qwen, constraint, pattern):
    assert all(re.fullmatch(pattern, text) for text in sample(qwen, **constraint))


def test_whitespace_is_bounded(qwen):
    bias = {ord(" "): 100, ord("}"): 50}
    assert (
        complete(qwen, "x", max_tokens=99, logit_bias=bias, structured_outputs={"json_object": True}).text
        == "{" + " " * 16 + "}"
    )


def test_the_reference_back_end_and_preemption_follow_the_same_grammar(tiny, qwen):
    cramped = LLM(tiny("qwen2"), kv_cache_tokens=96)
    constraint = {"regex": "[a-z]{60}"}
    assert (
        sample(cramped, **constraint)
        == sample(qwen, **constraint)
        == sample(LLM(tiny("qwen2"), backend="reference"), **constraint)
    )
    assert cramped.stats()["num_preemptions"] > 0


@pytest.mark.parametrize("enable_thinking", [True, None])
def test_reasoning_comes_first_and_leaves_room_for_the_answer(qwen, enable_thinking):
    think, end_think = qwen.get_tokenizer().convert_tokens_to_ids(["<think>", "</think>"])
    params = SamplingParams(
        seed=1,
        max_tokens=60,
        logit_bias={think: 100 * (not enable_thinking), end_think: -100},
        structured_outputs={"json": {"const": 7}},
    )
    options = {"chat_template": templates.JSON_CALLS, "chat_template_kwargs": {"enable_thinking": enable_thinking}}
    output = qwen.chat(HI, params, **options)[0].outputs[0]
    thought, _, answer = output.text.partition("</think>")
    assert (len(thought) > 20, json.loads(answer), output.finish_reason) == (True, 7, "stop")


def test_another_dialect_s_thought_is_closed_by_its_own_marker(qwen, monkeypatch):
    thoughts = replace(DEFAULT_DIALECT.thoughts, opening="[THINK]", closing="[/THINK]", mention="THINK]")
    dialect = replace(DEFAULT_DIALECT, matches=lambda template: "[THINK]" in template, thoughts=thoughts)
    monkeypatch.setitem(DIALECTS, "other", dialect)
    params = SamplingParams(seed=0, max_tokens=80, structured_outputs={"json": {"const": 7}})
    text = qwen.chat(HI, params, chat_template="{{ messages[0].content }}[THINK]")[0].outputs[0].text
    (kind, _), (_, answer) = dialect.new_parser("open", None).feed(text, last=True)
    assert (kind, json.loads(answer)) == ("reasoning", 7)


def forced_calls(llm, form, toolbox, params):
    inputs, dialect = llm._inputs, templates.FORMS[form]
    generation = inputs.generation(
        inputs.prompts.read("x"),
        inputs.settings(params),
        tool_grammar=dialect.call_grammar(toolbox),
        new_parser=lambda: dialect.new_parser("none", toolbox),
    )
    llm._finish([generation], "", False)
    return generation


@pytest.mark.parametrize("form", ["json", "tags", "llama"])
def test_forced_calls_parse_and_validate(qwen, form):
    toolbox = Toolbox({"f": Function("f", SCHEMA), "g": Function("g", {})}, required=True)
    generation = forced_calls(qwen, form, toolbox, SamplingParams(n=12, seed=0, max_tokens=1000))
    names = set()
    for output in generation.result.outputs:
        assert output.finish_reason == "stop"
        fragments = templates.FORMS[form].new_parser("none", toolbox).feed(output.text, last=True)
        assert [kind for kind, _ in fragments] == ["call", "arguments"] * (len(fragments) // 2)
        for (_, name), (_, arguments) in zip(fragments[::2], fragments[1::2], strict=True):
            names.add(name)
            jsonschema.validate(json.loads(arguments), SCHEMA if name == "f" else {"const": {}})
    assert names == {"f", "g"}


@pytest.mark.parametrize("longest", [64, 200, 5000])
def test_a_long_bounded_string_can_be_forced_in_tags(qwen, longest):
    schema = {"properties": {"a": {"type": "string", "minLength": 2, "maxLength": longest}}, "required": ["a"]}
    toolbox = Toolbox({"f": Function("f", schema, strict=True)}, required=True, parallel=False)
    (choice,) = forced_calls(qwen, "tags", toolbox, SamplingParams(seed=0, max_tokens=800)).choices
    assert choice.finish_reason == ("length" if longest == 5000 else "tool_calls")
    assert longest == 5000 or 2 <= len(json.loads(choice.calls[0].text)["a"]) <= longest


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({}, "no constraint"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({"regex": "(a"}, "unclosed group"),
        ({"choice": []}, "at least one"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "spoon"}}, "spoon"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": '{"const": ' + "1" * 5000 + "}"}, "not valid JSON"),
        ({"json": chain(2500)}, "2500 different"),
        ({"json": {"properties": {str(index): {} for index in range(3000)}}}, "3000 properties"),
        ({"grammar": "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(20_000))}, "lines of rules"),
        ({"grammar": "???"}, "neither Lark"),
        ({"regex": "a" * 2_000_000}, "limit"),
    ],
)
def test_bad_constraints(qwen, constraint, message):
    with pytest.raises(RequestError, match=message):
        complete(qwen, "x", structured_outputs=constraint)


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": chain(1000, nesting=8)},
        {"json": {"type": "object", "properties": {str(index): {"type": "integer"} for index in range(600)}}},
        {"grammar": "start: A0\n" + "".join(f'A{i}: "a" A{i + 1} | "b"\n' for i in range(4000)) + 'A4000: "c"'},
    ],
)
def test_the_deepest_and_widest_that_the_limits_allow(qwen, constraint):
    assert complete(qwen, "x", structured_outputs=constraint, max_tokens=8).finish_reason in ("stop", "length")


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"anyOf": [{"type": "string", "enum": ["x"]}, {"const": "y"}]}}, "required": ["a"]},
        {"allOf": [{"properties": {"a": {"type": "string", "format": "uuid"}}}, {"required": ["a"]}]},
        {"anyOf": [{"properties": {name: {"const": 1}}, "required": [name]} for name in "ab"]},
        {
            "properties": {
                "a": {"const": 2},
                "b": {"type": "array", "items": {"$ref": "#/properties/a"}, "minItems": 1, "maxItems": 1},
            },
            "required": ["b"],
        },
    ],
)
def test_the_tag_form_enforces_unions_formats_and_references(qwen, parameters):
    toolbox = Toolbox({"f": Function("f", parameters, strict=True)}, required=True, parallel=False)
    generation = forced_calls(qwen, "tags", toolbox, SamplingParams(n=4, seed=0, max_tokens=500))
    for output in generation.result.outputs:
        _, (_, arguments) = templates.FORMS["tags"].new_parser("none", toolbox).feed(output.text, last=True)
        jsonschema.validate(json.loads(arguments), parameters, format_checker=jsonschema.FormatChecker())


def test_a_ban_on_all_that_the_grammar_allows(qwen):
    with pytest.raises(GenerationError, match="No token is left"):
        complete(qwen, "x", structured_outputs={"regex": "a"}, logit_bias={97: float("-inf")})


def test_references_cannot_multiply_a_tool_without_bound():
    first, second = ({"allOf": [{"$ref": f"#/$defs/{name}"}] * 32} for name in "ab")
    wide = {"properties": {str(index): {"items": {"$ref": "#"}} for index in range(1000)}}
    for parameters, message in (
        (first | {"$defs": {"a": second, "b": wide}}, "expand beyond"),
        (wide, "bytes or more"),
    ):
        with pytest.raises(RequestError, match=message):
            templates.FORMS["tags"].call_grammar(Toolbox({"f": Function("f", parameters)}))


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_BIT = {"enum": [0, 1]}
_PETS = {"cat": closed(kind={"const": "cat"}, a=_BIT), "dog": closed(kind={"enum": ["dog", "pup"]}, a=_BIT)}


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": _PETS, "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]},
        {"oneOf": [{"const": 1}, {"const": 2}, {"const": True}, {"type": "null"}]},
        {"type": "integer", "oneOf": [{"minimum": 0, "exclusiveMaximum": 3}, {"minimum": 3, "maximum": 5}]},
        {"oneOf": [closed(a=_BIT), closed(a=_BIT, b=_BIT), {"anyOf": [{"type": "null"}, {"type": "boolean"}]}]},
        closed(a=_BIT, b=_BIT) | {"required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    ],
)
def test_output_fits_exactly_one_branch(qwen, schema):
    values = [json.loads(text) for text in sample(qwen, json=schema)]
    assert all(map(jsonschema.Draft202012Validator(schema).is_valid, values))


@pytest.mark.parametrize(
    "branches",
    [
        [{"type": "integer"}, {"type": "number"}],
        [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}],
        [{"const": [1]}, {"const": [1.0]}],
        [{"type": "array", "items": {"type": "string"}}, {"type": "array", "items": {"type": "null"}}],
        [{"required": ["a"]}, {"required": ["b"]}],  # any string fits both
        [closed(a=_BIT), closed(a={"type": "integer"})],
    ],
)
def test_branches_that_overlap_are_refused(qwen, branches):
    with pytest.raises(RequestError, match=r"oneOf at #/properties/x may both fit"):
        sample(qwen, json=closed(x={"oneOf": branches}))


def test_a_count_of_keys_that_repeating_one_would_meet_is_refused(qwen):
    with pytest.raises(RequestError, match="minProperties"):
        sample(qwen, json={"type": "object", "minProperties": 2})


def test_stops_do_not_cut_json_but_do_cut_a_regex(qwen):
    stops = {"stop": [","], "stop_token_ids": [ord(":")], "max_tokens": 200}
    schema = closed(a=_BIT, b=_BIT)
    whole = complete(qwen, "x", structured_outputs=StructuredOutputsParams(json=schema), **stops)
    jsonschema.validate(json.loads(whole.text), schema)
    assert complete(qwen, "x", structured_outputs=StructuredOutputsParams(regex="a,b"), **stops).text == "a"


def test_stops_spare_the_thought_unless_they_name_its_marker(qwen):
    def text(*stop):
        forced = SamplingParams(stop=stop, max_tokens=99, **force("A DONE.</think>\n\nB. DONE!"))
        options = {"chat_template": templates.JSON_CALLS, "chat_template_kwargs": {"enable_thinking": True}}
        return qwen.chat(HI, forced, use_tqdm=False, **options)[0].outputs[0].text

    assert (text("DONE", "\n"), text("</think>")) == ("A DONE.</think>\n\nB. ", "A DONE.")


def test_the_engine_can_keep_json_on_one_line(tiny):
    config = {"backend": "xgrammar", "disable_any_whitespace": True}
    with LLM(tiny("qwen2"), structured_outputs_config=config, kv_cache_tokens=2048) as llm:
        assert set(sample(llm, json=closed(a={"const": 1}, b={"const": 2}))) == {'{"a": 1, "b": 2}'}


@pytest.mark.parametrize("form", ["json", "tags"])
@pytest.mark.parametrize(
    ("keyword", "value"), [("dependentRequired", {"a": ["b"]}), ("oneOf", [{"required": ["a"]}, {}]), ("not", {})]
)
def test_a_strict_tool_is_refused_what_would_not_be_enforced(qwen, form, keyword, value):
    toolbox = Toolbox({"f": Function("f", closed(a=_BIT) | {keyword: value}, strict=True)}, required=True)
    with pytest.raises((RequestError, GenerationError), match=keyword):
        forced_calls(qwen, form, toolbox, SamplingParams())
