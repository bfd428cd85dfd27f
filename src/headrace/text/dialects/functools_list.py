"""Calls as the templates for Phi-4-mini that have a place for tools ask for them: functools[{"name": ...}, ...]"""

from dataclasses import replace

from headrace.text.call_list import ListWriter
from headrace.text.dialects import system_tools
from headrace.text.dialects.dialect import ChatData
from headrace.text.dialects.system_tools import WORD_OPENING, SystemToolsParser
from headrace.text.dialects.tool_call import LIST_OPENING, OPENING
from headrace.text.history import as_json, with_calls_in_content


class _Parser(SystemToolsParser):
    opening = WORD_OPENING
    openings = (WORD_OPENING,)
    other_markers = (LIST_OPENING, OPENING)


class _Writer(ListWriter):
    opening, list_opening = WORD_OPENING, ""


def _adapt(template: str, data: ChatData) -> ChatData:
    """Left to itself, such a template shows a past call in another form than the one that it asks for."""
    messages = with_calls_in_content(data["messages"], lambda calls: WORD_OPENING + as_json(calls)[1:])
    return data | {"messages": messages}


DIALECT = replace(
    system_tools.DIALECT,
    matches=lambda template: WORD_OPENING in template,
    parser=_Parser,
    writer=_Writer,
    adapt=_adapt,
    places_tools=False,
)
