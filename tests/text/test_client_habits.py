"""What clients send that a template or a JSON reader would refuse as it is."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import templates

from headrace.text.chat_template import render
from headrace.text.effort import LEVELS, with_known_effort
from headrace.text.surrogates import without_lone_surrogates
from headrace.text.tokenizer import chat_data


@given(st.lists(st.sampled_from(["\ud83c", "\udf75", "\\", "\\ud83c", "ud83c", "a", '"'])).map("".join))
def test_only_lone_surrogates_are_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(without_lone_surrogates(json.dumps(text))) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (templates.STRICT, "low low low medium xhigh xhigh xhigh xhigh"),
        ("{% if reasoning_effort == 'high' %}Hard{% endif %}", "low low low medium high high high high"),
        ("{{ reasoning_effort if reasoning_effort in ['none', 'max'] }}", "none low low medium high max max max"),
        ("{{ reasoning_effort }}", " ".join(LEVELS)),
        ("{{ messages }}", " ".join(LEVELS)),
    ],
    ids=["refusing", "with a default", "with its own ends", "printing", "without levels"],
)
def test_each_level_of_effort_becomes_the_nearest_known(template, expected):
    levels = [with_known_effort({"reasoning_effort": level}, template)["reasoning_effort"] for level in LEVELS]
    assert levels == expected.split()


@given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool"]), min_size=1, max_size=7))
def test_turns_in_any_order_keep_their_text_and_their_order(roles):
    messages = [{"role": role, "content": f"#{index}"} for index, role in enumerate(roles)]
    prompt = render(templates.STRICT, chat_data(templates.STRICT, messages, {})["messages"], {})
    assert [part[0] for part in prompt.split("#")[1:]] == [str(index) for index in range(len(roles))]


@pytest.mark.parametrize(("name", "shown"), [("qwen3.5-think", "a\n\nb<|im_end|>"), ("qwen3", "system\nb<|im_end|>")])
def test_a_late_system_turn_in_published_templates(published, name, shown):
    source = (published / "templates" / f"{name}.jinja").read_text()
    messages = [{"role": "user", "content": "a"}, {"role": "system", "content": "b"}]
    assert shown in render(source, chat_data(source, messages, {})["messages"], {})
