"""Phi-4-mini's own template, which takes the tools in its system turn: <|tool_call|>[{"name": ...}]<|/tool_call|>"""

from dataclasses import replace
from typing import ClassVar

from headrace.text.call_list import ListParser, ListWriter
from headrace.text.dialects.dialect import ChatData, Dialect
from headrace.text.dialects.think import THINK
from headrace.text.dialects.tool_call import LIST_CLOSING, LIST_OPENING, OPENING
from headrace.text.history import as_json, with_calls_in_content
from headrace.text.loose_json import dump

WORD_OPENING = "functools["  # which these models write when a prompt asks for it


class SystemToolsParser(ListParser):
    opening = LIST_OPENING
    openings: ClassVar[tuple[str, ...]] = (LIST_OPENING,)
    other_markers: ClassVar[tuple[str, ...]] = (WORD_OPENING, OPENING)
    other_closings = (LIST_CLOSING,)
    may_always_think = True  # the template of the model that reasons does not say so


class _Writer(ListWriter):
    opening, closing = LIST_OPENING, "]" + LIST_CLOSING


def _adapt(template: str, data: ChatData) -> ChatData:
    messages = with_calls_in_content(data["messages"], lambda calls: LIST_OPENING + as_json(calls) + LIST_CLOSING)
    if isinstance(tools := data["tools"], list):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": "You are a helpful assistant, and you have tools."})
        functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
        messages[0] = {**messages[0], "tools": dump(functions)}
    return data | {"messages": messages}


DIALECT = Dialect(
    matches=lambda template: "<|/tool|>" in template,
    thoughts=replace(THINK, turn_ends=("<|assistant|>",)),
    call_markers=(LIST_OPENING, LIST_CLOSING),
    parser=SystemToolsParser,
    writer=_Writer,
    adapt=_adapt,
    places_tools=True,
    places_calls=True,
)
