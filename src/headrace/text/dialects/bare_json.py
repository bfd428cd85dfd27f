"""Calls as JSON with no marker, at the start of the answer: {"name": ..., "parameters": {...}}; {...}"""

from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.hermes import MarkedParser
from headrace.text.dialects.think import THINK
from headrace.text.grammar import literal
from headrace.text.tool_grammar import CallWriter
from headrace.text.tools import Function


class _Parser(MarkedParser):
    is_bare = True
    openings = ()
    separators = ("; ",)


class _Writer(CallWriter):
    separators = _Parser.separators

    def call(self, function: Function) -> str:
        head = literal(f'{{"name": {literal(function.name)}, "parameters": ')
        return f'{head} {self.arguments(function)} "}}"'

    def text_rules(self, *, parallel: bool) -> tuple[list[str], str]:
        return [], r"calls | /[^{\s](?s:.*)/"


DIALECT = Dialect(
    matches=lambda template: '"parameters"' in template.replace("\\", "") and "ipython" in template,
    thoughts=THINK,
    call_markers=(),
    parser=_Parser,
    writer=_Writer,
)
