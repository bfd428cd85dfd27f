"""What the grammars of schemas and of calls allow, text by text."""

import datetime
import enum
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from support.replies import parse
from support.templates import FORMS

from headrace import RequestError, SamplingParams, StructuredOutputsParams
from headrace.core.request import Grammar
from headrace.frontend.conversation import Conversation, call_grammars
from headrace.text.constraint import GrammarCompiler
from headrace.text.grammar import serialize, structured_grammar
from headrace.text.patterns import FORMATS
from headrace.text.tools import Function, Toolbox

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
# As Pydantic 2.12 and 2.13 write them: plain, and with max_digits=5 and decimal_places=2.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
MONEY = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


@pytest.fixture(scope="module")
def allows(qwen):
    """Makes a test of whole texts from a grammar."""
    tokenizer = qwen.get_tokenizer()
    compiler = GrammarCompiler(tokenizer, len(tokenizer), {tokenizer.eos_token_id})

    def make(grammars):
        start = compiler.start(Grammar(serialize(grammars)))

        def test(text):
            constraint = start.fork()
            for token in [*tokenizer.encode(text), tokenizer.eos_token_id]:
                if not int.from_bytes(constraint.mask(), "little") >> token & 1:
                    return False
                constraint.accept(token)
            return True

        return test

    return make


@pytest.fixture(scope="module")
def kept(allows):
    """Those of `values` that the schema's grammar allows."""

    def keep(schema, values, strict=True):
        test = allows(structured_grammar(StructuredOutputsParams(json=schema, strict=strict)))
        return [value for value in values if test(json.dumps(value))]

    return keep


def written(form, arguments):
    if form != "tags":
        text = json.dumps({"name": "f", "parameters" if form == "llama" else "arguments": arguments})
        return text if form == "llama" else f"<tool_call>\n{text}\n</tool_call>"
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in arguments.items()}
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


@pytest.fixture(params=["json", "tags", "llama"])
def called(request, allows):
    """Those of `calls` that a forced call allows. Each must be read back as it was meant."""

    def keep(parameters, calls, strict=False):
        form, toolbox = request.param, Toolbox({"f": Function("f", parameters, strict)}, required=True, parallel=False)
        test = allows(FORMS[form].call_grammar(toolbox))
        calls = [call for call in calls if test(written(form, call))]
        assert [json.loads(parse([written(form, call)], form, toolbox)[1][1]) for call in calls] == calls
        return calls

    return keep


def one(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def each(*values):
    return [{"a": value} for value in values]


@pytest.mark.parametrize("strict", [False, True])
def test_only_declared_arguments_unless_the_schema_asks_for_more_or_declares_none(called, strict):
    calls = [{}, {"a": 1}, {"a": 1, "b": 2}]
    assert called(one(INTEGER), calls, strict) == [{"a": 1}]
    assert called(one(INTEGER) | {"additionalProperties": True}, calls, strict) == calls[1:]
    assert called({"type": "object"}, calls, strict) == calls
    assert called({"type": "object", "properties": {}}, calls, strict) == called({}, calls, strict) == [{}]
    assert called(one(one(INTEGER)), each(*calls), strict) == each({"a": 1})


def test_joined_schemas_allow_each_other_s_keys(kept):
    values, other = [{"a": 1}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}], {"properties": {"b": INTEGER}}
    base = {"$ref": "#/$defs/base"}
    for joined in ({"allOf": [base, other]}, one(INTEGER) | {"anyOf": [other]}):
        schema = {"properties": {"joined": joined, "alone": base}, "$defs": {"base": one(INTEGER)}}
        assert kept(schema, [{"joined": value} for value in values]) == [{"joined": value} for value in values[:2]]
        assert kept(schema, [{"alone": value} for value in values]) == [{"alone": values[0]}]
    assert kept({"anyOf": [one(INTEGER), other]}, values) == values[:1]
    assert kept(one(INTEGER) | {"required": ["a", "b"]}, values) == values[1:2]


def test_references_by_name_and_into_lists(kept):
    named = {"$id": "urn:a", "$defs": {"n": {"$anchor": "n", **INTEGER}, "s": {"anyOf": [STRING]}}}
    items = [{"$ref": "#n"}, {"$ref": "urn:a#/$defs/s/anyOf/0"}]
    assert kept(named | {"prefixItems": items}, [[1, "a"], ["a", "a"], [1, 1]]) == [[1, "a"]]


def test_what_cannot_be_enforced_is_relaxed_unless_strict(called):
    address = one(STRING | {"pattern": r"^(?!\.)[a-z.]+@[a-z]+$"})
    assert called(address, each("a.b@c", "no address")) == each("a.b@c")
    with pytest.raises(RequestError, match="look-around"):
        called(address, [], strict=True)
    for schema, value in (
        (STRING | {"pattern": r"^(a)\1$"}, "aa"),
        (STRING | {"pattern": r"\bx(?<=(x|[)]))\b"}, "a x"),
        (STRING | {"pattern": r"\Aa\z"}, "a"),
        (one(INTEGER) | {"if": {}, "then": {"required": ["b"]}}, {"a": 1, "b": 2}),
        (STRING | {"pattern": "^a$|^b$", "maxLength": None}, "b"),
        ({"type": "number", "maximum": 1.7976931348623157e308, "multipleOf": 1e-12}, 1.5),
        ({"type": "object", "patternProperties": {"a": INTEGER, "b": INTEGER}}, {"a": 1}),
        ({"$ref": "other.json"}, 1),
    ):
        assert called(one(schema), each(value)) == each(value)


def test_pydantic_s_sets_paths_and_literal_keys(kept):
    class Model(pydantic.BaseModel):
        numbers: set[int]
        path: Path
        counts: dict[Literal["a", "b"], int]
        sizes: dict[enum.Enum("Size", {"S": "s", "L": "l"}), int]

    good = {"numbers": [1], "path": "a/b", "counts": {"b": 1}, "sizes": {"s": 1}}
    values = [good, good | {"counts": {"c": 1}}, good | {"sizes": {"m": 1}}]
    assert kept(Model.model_json_schema(), values, strict=False) == [good]
    with pytest.raises(RequestError, match="uniqueItems"):
        kept(Model.model_json_schema(), [])


def test_a_strict_set_of_a_few_values_has_each_at_most_once(kept, called):
    class Model(pydantic.BaseModel):
        tags: set[Literal["a", "b", "c", "d", "e"]]
        sizes: set[enum.Enum("Size", {"S": 1, "L": 2})] = pydantic.Field(min_length=1)

    good = [{"tags": tags, "sizes": [2, 1]} for tags in ([], ["c"], list("edcba"))]
    bad = [{"tags": ["a", "b", "a"], "sizes": [1]}, *({"tags": [], "sizes": sizes} for sizes in ([], [1, 1]))]
    assert kept(Model.model_json_schema(), good + bad) == good
    unique = {"type": "array", "uniqueItems": True, "items": {"enum": list("abcdef")}}
    assert called(one(unique | {"maxItems": 2}), each(["f", "a"], ["a", "a"]), strict=True) == each(["f", "a"])
    assert kept(unique | {"uniqueItems": False}, [["a", "a"]]) == [["a", "a"]]
    with pytest.raises(RequestError, match=r"uniqueItems.* Use a list"):
        kept(unique, [])


@pytest.mark.parametrize(
    ("pattern", "bounds", "field"),
    [
        (DECIMAL, {}, {}),
        (DECIMAL, {"minimum": 0.0}, {"ge": 0}),
        (MONEY, {}, {"max_digits": 5, "decimal_places": 2}),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d*\.\d*0*$)", {}, {"max_digits": 4}),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d{0,2}0*$", {}, {"decimal_places": 2}),
    ],
)
def test_decimals_are_those_that_pydantic_accepts(kept, pattern, bounds, field):
    model = pydantic.create_model("Model", a=(Decimal, pydantic.Field(**field)))

    def is_valid(value):
        try:
            return bool(model.model_validate_json(json.dumps(value)))
        except pydantic.ValidationError:
            return False

    schema = one({"anyOf": [{"type": "number", **bounds}, STRING | {"pattern": pattern}]})
    numbers = [12.25, 12, -1.5, 0.125, 1234, 12345.5]
    assert kept(schema, each(*numbers)) == list(filter(is_valid, each(*numbers)))
    texts = each(*map(str, numbers), "", ".", "-", "a")
    assert kept(schema, texts) == ([] if bounds else list(filter(is_valid, texts)))


def test_a_decimal_with_bounds_needs_no_pattern_and_a_union_keeps_its_text(kept, called):
    bounded = pydantic.create_model("Model", a=(Decimal | None, pydantic.Field(gt=0))).model_json_schema()
    values = each(1.5, None, -1, "-1", "a")
    assert kept(bounded, values) == called(bounded, values, strict=True) == values[:2]
    union = pydantic.create_model("Model", a=(float | str, ...)).model_json_schema()
    assert kept(union, each(1.5, "N/A")) == each(1.5, "N/A")


@pytest.mark.parametrize("form", ["json", "tags", "llama"])
def test_only_allowed_tools_can_be_called(allows, form):
    tools = [{"function": {"name": name}} for name in "fg"]
    toolbox = Conversation(messages=[], tools=tools, allowed_tools=["f"]).toolbox()
    test = allows(call_grammars(FORMS[form], toolbox, SamplingParams()))
    other = written(form, {}).replace('"f"', '"g"').replace("=f>", "=g>")
    assert (test("Hello."), test(written(form, {})), test(other)) == (True, True, False)


@pytest.mark.parametrize("form", ["json", "tags", "llama"])
@pytest.mark.parametrize(
    ("lark", "good", "bad"),
    [
        (
            'start: "BEGIN" LF ("+" /.*/ LF)+ "END" LF?\n%import common.LF',
            'BEGIN\n+"a" </parameter>\nEND\n',
            "BEGIN\na",
        ),
        ('?start: "(" start ")" | /[0-9]+/', "((1))", "((1)"),
        ("start: /a(.|\\n)*/", "a\n\\n", "b"),
    ],
)
def test_a_forced_custom_tool_follows_its_grammar(allows, form, lark, good, bad):
    conversation = Conversation(messages=[], tools=[{"function": {"name": "f"}}], input_grammars={"f": lark})
    conversation.force_call("f")
    toolbox = conversation.toolbox()
    test = allows(call_grammars(FORMS[form], toolbox, SamplingParams()))
    whole = written("tags", {"input": good})
    for text in (whole, whole.rpartition("\n</parameter>")[0]):
        assert test(text)
        assert parse([*text, ""], form, toolbox) == [("call", "f"), ("arguments", json.dumps({"input": good}))]
    assert not test(written("tags", {"input": bad}))


def test_a_decimal_argument(called):
    schema = one({"anyOf": [{"type": "number"}, STRING | {"pattern": MONEY}]})
    assert called(schema, each(12.25, 0.125, "a"), strict=True) == each(12.25)


def test_a_date_exists(called):
    dates = each("2023-02-28", "2023-02-29", "2024-02-29", "2023-04-31")
    assert called(one(STRING | {"format": "date"}), dates, strict=True) == dates[::2]
    times = each("2024-02-29T23:59:59Z", "2023-02-29T00:00:00Z", "2024-02-29T23:59:60Z")
    assert called(one(STRING | {"format": "date-time", "pattern": "^2"}), times, strict=True) == times[:1]


def test_the_pattern_of_dates_is_the_calendar():
    def exists(text):
        try:
            return bool(datetime.date.fromisoformat(text))
        except ValueError:
            return False

    texts = [f"{year:04}-02-29" for year in range(10_000)] + [f"{year:04}-01-01" for year in range(1200)]
    texts += [f"2023-{month:02}-{day:02}" for month in range(14) for day in range(33)]
    assert list(filter(re.compile(FORMATS["date"]).match, texts)) == list(filter(exists, texts))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": ["string", "null"]}, ["a b", "nullable", "12", '"q"', "", None], []),
        ({"anyOf": [STRING | {"maxLength": 2}, {"type": "null"}], "default": None}, ["ab", None], ["abc"]),
        ({"type": ["string", "null"], "enum": ["x", None]}, ["x", None], ["y"]),
        ({"type": ["string", "null"], "enum": ["x"]}, ["x"], [None]),
        ({"type": ["string", "integer", "boolean"]}, ["3 pears", 3, True], [1.5]),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}, INTEGER | {"minimum": 5}]}, ["a", [1], 7], [2, [""]]),
        ({"description": "Anything."}, ["a", 1, {"b": []}], []),
    ],
)
def test_a_value_that_may_be_a_string(called, schema, good, bad):
    assert called(one(schema), each(*good, *bad), strict=True) == each(*good)


def test_an_argument_that_is_not_required(called):
    calls = [{}, {"a": "x"}, {"b": "y"}, {"a": "x", "b": "y"}]
    assert called({"properties": {"a": STRING, "b": STRING}}, calls, strict=True) == calls


def test_a_strict_call_is_checked_without_its_opening_tag_and_kept_out_of_the_thought(allows):
    dialect, toolbox = FORMS["tags"], Toolbox({"f": Function("f", one(INTEGER), strict=True)})
    grammars = dialect.thoughts.grammar_before(
        dialect.call_grammar(toolbox), opened=True, barred=dialect.parser.openings
    )
    test, (good, bad) = allows(grammars), (written("tags", call) for call in each(1, "x"))
    bare_good, bare_bad = (call.removeprefix("<tool_call>\n") for call in (good, bad))
    texts = [f"a</think>So.\n{call}" for call in ("", good, bare_good, bad, bare_bad)] + [f"{good}</think>"]
    assert list(map(test, texts)) == [True, True, True, False, False, False]


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        (r'root ::= [\u00e9\u0041]+ "\u00e9" [a\-z]', "Aéé-", "Aééb"),
        ('# Any /./\nroot ::= "/./" .+', "/./a\nb", "/a/b"),
        ('root ::= "(" root* ")"', "(()())", "(()"),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(allows, grammar, good, bad):
    test = allows(structured_grammar(StructuredOutputsParams(grammar=grammar)))
    assert (test(good), test(bad)) == (True, False)
