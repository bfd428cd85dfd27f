"""Calls as one JSON list after a marker, which several dialects write."""

from typing import ClassVar

from headrace.text.call_parser import CallParser
from headrace.text.dialects.tool_call import CLOSING, OPENING
from headrace.text.grammar import literal
from headrace.text.tool_grammar import CallWriter
from headrace.text.tools import Function


class ListParser(CallParser):
    closing = CLOSING
    other_markers: ClassVar[tuple[str, ...]] = (OPENING,)
    separators: ClassVar[tuple[str, ...]] = (", ",)


class ListWriter(CallWriter):
    separators = ListParser.separators
    list_opening: ClassVar[str] = literal("[")  # an expression for what stands between the marker and the first call
    closing = "]"

    @property
    def first_call(self) -> str:
        return f"{self.list_opening} call"

    def call(self, function: Function) -> str:
        head = literal(f'{{"name": {literal(function.name)}, "arguments": ')
        return f'{head} {self.arguments(function)} "}}"'
