"""A call as JSON between two markers: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

from typing import ClassVar

from headrace.text.call_parser import CallParser
from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.think import THINK
from headrace.text.dialects.tool_call import CLOSING, OPENING
from headrace.text.grammar import literal
from headrace.text.tool_grammar import CallWriter, marked_text_rules
from headrace.text.tools import Function


class MarkedParser(CallParser):
    opening, closing = OPENING, CLOSING
    openings: ClassVar[tuple[str, ...]] = (OPENING,)
    separators: ClassVar[tuple[str, ...]] = ("\n" + OPENING, "\n\n" + OPENING, OPENING)


class _Writer(CallWriter):
    opening = OPENING
    separators = MarkedParser.separators

    def call(self, function: Function) -> str:
        head = literal(f'\n{{"name": {literal(function.name)}, "arguments": ')
        return f"{head} {self.arguments(function)} " + literal("}\n" + CLOSING)

    def text_rules(self, *, parallel: bool) -> tuple[list[str], str]:
        return marked_text_rules({OPENING: "call"}, parallel=parallel)


DIALECT = Dialect(
    matches=lambda template: OPENING in template,
    thoughts=THINK,
    call_markers=(OPENING, CLOSING),
    parser=MarkedParser,
    writer=_Writer,
)
