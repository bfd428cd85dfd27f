"""Granite 3's calls: <|tool_call|>[{"name": ..., "arguments": {...}}, ...]. Granite 4 writes Hermes's."""

from dataclasses import replace

from headrace.text.call_list import ListParser, ListWriter
from headrace.text.dialects.dialect import ChatData, Dialect
from headrace.text.dialects.think import THINK
from headrace.text.dialects.tool_call import LIST_OPENING, OPENING
from headrace.text.history import as_json, with_calls_in_content
from headrace.text.thoughts import ThoughtBlock
from headrace.text.tool_prompt import shows_calls

_ROLE_END = "<|end_of_role|>"
_IN_WORDS = ThoughtBlock(
    opening="Here is my thought process:",
    other_openings=("Here's my thought process:",),
    closing="Here is my response:",
    other_closings=("Here's my response:",),
    mention="my thought process",
    turn_ends=(_ROLE_END,),
    is_asked_for=True,
    blanks=" \n",
)
_IN_TAGS = replace(THINK, is_asked_for=True, answer_opening="<response>", answer_closings=("</response>",))


class _Parser(ListParser):
    opening = LIST_OPENING
    openings = (LIST_OPENING,)


class _Writer(ListWriter):
    opening = LIST_OPENING


def _adapt(template: str, data: ChatData) -> ChatData:
    messages = data["messages"]
    if not shows_calls(template):
        messages = with_calls_in_content(messages, lambda calls: LIST_OPENING + as_json(calls))
    thinking = {"thinking": True} if data.get("enable_thinking") is True else {}
    return thinking | data | {"messages": messages}


DIALECT = Dialect(
    matches=lambda template: _ROLE_END in template,
    thoughts=_IN_WORDS,
    other_thoughts=(_IN_TAGS,),
    call_markers=(LIST_OPENING, OPENING),
    parser=_Parser,
    writer=_Writer,
    adapt=_adapt,
    places_calls=True,
)
