"""A call as JSON between two markers: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.think import THINK
from headrace.text.grammar import literal
from headrace.text.json_calls import JsonCallParser
from headrace.text.scanner import Scan
from headrace.text.tool_grammar import CallWriter, marked_reply_rules
from headrace.text.tools import Function, Toolbox

OPENING, CLOSING = "<tool_call>", "</tool_call>"


class _Parser(JsonCallParser):
    def read_calls(self, toolbox: Toolbox) -> Scan[None]:
        yield from self.read_marked_calls(OPENING, CLOSING, lambda: self.read_json_call(toolbox))


class _Writer(CallWriter):
    def call(self, function: Function) -> str:
        head = literal(f'\n{{"name": {literal(function.name)}, "arguments": ')
        return f"{head} {self.arguments(function)} " + literal("}\n" + CLOSING)

    def reply_rules(self, *, parallel: bool) -> tuple[list[str], str]:
        return marked_reply_rules(OPENING, parallel=parallel)


DIALECT = Dialect(
    matches=lambda template: OPENING in template,
    thoughts=THINK,
    call_markers=(OPENING, CLOSING),
    parser=_Parser,
    writer=_Writer,
)
