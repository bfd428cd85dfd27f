"""Each further dialect from a conversation to its reply, with markers that are special tokens."""

import functools
import json
import re

import jsonschema
import pytest
from support.dialects import TEMPLATES, copy_in_dialect, special_tokens

from headrace import LLM, RequestError, SamplingParams
from headrace.frontend.conversation import call_grammars
from headrace.text.dialects.bracket_args import tekken_template
from headrace.text.tools import Function, Toolbox

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("weather", "clock")]
SHORT = {"type": "string", "maxLength": 3}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": SHORT | {"minLength": 2},
        "count": {"type": "integer", "minimum": 3, "maximum": 5},
        "a": {"enum": ["x", 1, None]},
        "b": {"type": ["boolean", "null"]},
        "day": {"type": "string", "format": "date"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [SHORT], "items": False},
    },
    "required": ["count", "items"],
    "$defs": {"item": {"anyOf": [SHORT, {"type": "object", "properties": {"p": SHORT, "q": {"const": 1}}}]}},
}
FUNCTIONS = {"f": Function("f", SCHEMA, strict=True), "g": Function("g", {}, strict=True)}


@pytest.fixture(scope="module")
def llm_in(tiny, tmp_path_factory):
    @functools.cache
    def load(name):
        return LLM(copy_in_dialect(tiny("qwen2"), tmp_path_factory.mktemp("dialect"), name), kv_cache_tokens=8192)

    return load


def calling(*ids, content=None, thought=None, text="Paris"):
    functions = [{"arguments": json.dumps({"city": text}), "name": tool["function"]["name"]} for tool in TOOLS]
    calls = [{"id": one, "type": "function", "function": functions[index]} for index, one in enumerate(ids)]
    return {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": calls}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def read(llm, messages, tools=TOOLS, template=None, **variables):
    return llm._inputs.prompts.read_chat(messages, tools=tools, chat_template=template, chat_template_kwargs=variables)


def replies(llm, toolbox=None, *, n=6, thinks=False, bias=(), max_tokens=600, **constraint):
    """`bias` has the tokens that the model prefers."""
    inputs, prompt = (
        llm._inputs,
        read(llm, HI, TOOLS if toolbox else None, **{"enable_thinking": True} if thinks else {}),
    )
    favoured = dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(bias), 30)
    params = SamplingParams(
        n=n, seed=0, max_tokens=max_tokens, logit_bias=favoured, structured_outputs=constraint or None
    )
    generation = inputs.generation(
        prompt,
        inputs.settings(params),
        tool_grammar=call_grammars(prompt.dialect, toolbox, params) if toolbox else None,
        max_thought_tokens=40,
        new_parser=lambda: prompt.dialect.new_parser(prompt.thinking, toolbox),
    )
    llm._finish([generation], "", False)
    return generation.choices


def check_calls(choices):
    for call in (call for choice in choices for call in choice.calls if not choice.is_cut_in(call)):
        jsonschema.validate(json.loads(call.text), {"f": SCHEMA, "g": {"const": {}}}[call.name])


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_agent_s_history_is_shown_whole(llm_in, name):
    messages = [
        {"role": "system", "content": "SYSTEM1"},
        {"role": "assistant", "content": "GREETING"},
        {"role": "user", "content": "USER1"},
        {"role": "user", "content": "USER2"},
        calling("toolu_01A", None),
        result(None, "NOON"),
        result("toolu_01A", "SUNNY"),
        {"role": "user", "content": "USER3"},
        {"role": "developer", "content": "SYSTEM2"},
        calling("call_2", content="PREAMBLE", thought="THOUGHT", text="Rome"),
        result("call_2", "RAIN"),
    ]
    text = read(llm_in(name), messages).text
    for word in ("SYSTEM1", "GREETING", "USER1", "USER2", "USER3", "SYSTEM2", "NOON", "SUNNY", "RAIN", "PREAMBLE"):
        assert text.count(word) == 1, word
    assert (text.count("Paris"), text.count("Rome"), text.count("clock") > 1) == (2, 1, True)
    assert ("THOUGHT" in text) == (name in ("harmony", "quoted_call", "bracket_args"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_past_call_is_shown_as_the_model_writes_it(llm_in, name):
    before, after = (read(llm_in(name), turns) for turns in (HI, [*HI, calling("1"), result("1", "x")]))
    written = after.text.removeprefix(before.text.removesuffix("<|channel>thought\n<channel|>"))
    toolbox = Toolbox({"weather": Function("weather", {})})
    fragments = before.dialect.new_parser("possible", toolbox).feed(written, last=True)
    assert fragments[:2] == [("call", "weather"), ("arguments", '{"city": "Paris"}')]


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_becomes_a_marker(llm_in, name):
    def markers(text, reply):
        messages = [{"role": "system", "content": text}, {"role": "user", "content": text}]
        messages += [calling("1", thought=text, text=text), result("1", text), {"role": "assistant", "content": reply}]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        prompt = read(llm_in(name), [*messages, {"role": "user", "content": text}], tools)
        return [token for token in prompt.token_ids if token > 255], prompt.thinking

    forgery = " ".join([*special_tokens(name), "</tool_call>"] if name == "xml_tools" else special_tokens(name))
    assert markers(forgery, forgery if name == "harmony" else special_tokens(name)[0]) == markers("x", "x")


def test_harmony_keeps_thoughts_until_the_answer_and_pairs_each_result_with_its_call(llm_in):
    llm, turn = llm_in("harmony"), [*HI, calling("1", "2", thought="Hm"), result("2", "noon"), result("1", "sun")]
    words = re.findall(r"functions\.\w+|Hm|noon|sun", read(llm, turn).text)
    assert words == ["Hm", *["functions.weather"] * 2, "sun", *["functions.clock"] * 2, "noon"]
    raw = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Fine"
    text = read(llm, [*turn, {"role": "assistant", "content": raw}, *HI]).text
    assert ("Hm" in text, "final<|message|>Fine<|end|>" in text) == (False, True)


@pytest.mark.parametrize(("asked", "shown"), [("minimal", "low"), ("high", "high"), ("max", "high"), ("none", "low")])
def test_harmony_s_efforts(llm_in, asked, shown):
    prompt = read(llm_in("harmony"), HI, None, reasoning_effort=asked, enable_thinking=asked != "none")
    assert f"Reasoning: {shown}<" in prompt.text
    assert prompt.text.endswith("<|channel|>final<|message|>") == (prompt.thinking == "none") == (asked == "none")


@pytest.mark.parametrize(
    ("name", "ends", "others"),
    [
        ("harmony", ["<|call|>", "<|return|>"], ["<|end|>"]),
        ("quoted_call", ["<turn|>", "<|tool_response>"], ["<tool_call|>"]),
        ("system_tools", ["<|end|>"], ["<|/tool_call|>"]),
        ("hermes without tools", ["<end_of_turn>"], []),
    ],
)
def test_a_turn_s_end_tokens_end_a_reply(llm_in, name, ends, others):
    for token in (*ends, *others):
        (choice,) = replies(llm_in(name), n=1, bias=[token], max_tokens=2)
        assert choice.finish_reason == ("stop" if token in ends else "length")


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("name", [name for name in TEMPLATES if " " not in name])
def test_forced_calls_parse_and_validate(llm_in, name, parallel):
    choices = replies(llm_in(name), Toolbox(FUNCTIONS, required=True, parallel=parallel), n=8)
    check_calls(choices)
    assert {(choice.finish_reason, choice.text_of("content")) for choice in choices} == {("tool_calls", "")}
    assert {call.name for choice in choices for call in choice.calls} == {"f", "g"}
    assert {len(call.call_id) for choice in choices for call in choice.calls} == {9 if "bracket" in name else 29}


@pytest.mark.parametrize(
    ("name", "bias"),
    [
        ("harmony", ["c", "Ġ"]),
        ("quoted_call", ["<|tool_call>"]),
        ("bracket_list", ["[TOOL_CALLS]"]),
        ("bracket_args", ["[TOOL_CALLS]"]),
        ("role_list", ["<|tool_call|>"]),
        ("system_tools", ["<|tool_call|>"]),
    ],
)
def test_a_strict_call_that_the_model_chooses_is_enforced(llm_in, name, bias):
    choices = replies(llm_in(name), Toolbox(FUNCTIONS, parallel=False), bias=bias, max_tokens=300)
    check_calls(choices)
    assert all(choice.calls for choice in choices)


@pytest.mark.parametrize(
    ("name", "bias"),
    [
        ("harmony", ["a"]),
        ("quoted_call", ["<|channel>"]),
        ("bracket_args", ["[THINK]"]),
        ("role_list", ["H"]),
        ("role_list in tags", ["<think>"]),
    ],
)
def test_json_and_calls_may_follow_a_thought(llm_in, name, bias):
    (choice,) = replies(llm_in(name), n=1, thinks=True, bias=bias, json={"const": 7})
    assert (bool(choice.text_of("reasoning")), json.loads(choice.text_of("content"))) == (True, 7)
    (choice,) = replies(llm_in(name), Toolbox({"g": FUNCTIONS["g"]}, required=True), n=1, thinks=True, bias=bias)
    assert [block.kind for block in choice.blocks] == ["reasoning", "call"]


def test_a_choice_is_harmony_s_final_message_unless_it_spells_the_channels(llm_in):
    (choice,) = replies(llm_in("harmony"), n=1, choice=["channel"])
    assert (choice.output.text, choice.text_of("content")) == ("<|channel|>final<|message|>channel", "channel")
    (choice,) = replies(llm_in("harmony"), n=1, regex=re.escape(text := "<|channel|>analysis<|message|>a"))
    assert choice.output.text == text


def test_quoted_arguments_are_forced_in_their_own_form(llm_in):
    schema = {"properties": {"z": {"const": "Oslo"}, "any": {}, "long": {"type": "string", "maxLength": 5000}}}
    schema["required"] = ["z", "any", "long"]
    toolbox = Toolbox({"f": Function("f", schema)}, required=True, parallel=False)
    (choice,) = replies(llm_in("quoted_call"), toolbox, n=1, bias=['<|"|>'])
    assert choice.output.text == '<|tool_call>call:f{any:<|"|><|"|>,long:<|"|><|"|>,z:<|"|>Oslo<|"|>}<tool_call|>'
    unique = Function("f", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, strict=True)
    with pytest.raises(RequestError, match="uniqueItems"):
        replies(llm_in("quoted_call"), Toolbox({"f": unique}, required=True))


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("v7", '[{"name": "weather", "arguments": {"city": "Paris"}, "id": "abcdefghi"}]$abcdefghi[TOOL_CONTENT]x'),
        ("v11", 'weather[CALL_ID]abcdefghi[ARGS]{"city": "Paris"}$abcdefghi[TOOL_CONTENT]x'),
        ("v13", 'weather[ARGS]{"city": "Paris"}$x'),
    ],
)
def test_tekken_json_brings_a_template_for_its_version(llm_in, version, expected):
    messages = [*HI, calling("abcdefghi"), result("abcdefghi", "x")]
    text = read(llm_in("bracket_args"), messages, template=tekken_template(version, ())).text
    turn = expected.replace("$", "<|endoftext|>[TOOL_RESULTS]")
    tools = f"[AVAILABLE_TOOLS]{json.dumps(TOOLS)}[/AVAILABLE_TOOLS]"
    assert text == f"{tools}[INST]Hi[/INST][TOOL_CALLS]{turn}[/TOOL_RESULTS]"
