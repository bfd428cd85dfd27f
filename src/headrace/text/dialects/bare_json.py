"""Calls as JSON with no marker, at the start of the answer: {"name": ..., "parameters": {...}}; {...}"""

from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.think import THINK
from headrace.text.grammar import literal
from headrace.text.json_calls import JsonCallParser
from headrace.text.scanner import Scan
from headrace.text.tool_grammar import CallWriter
from headrace.text.tools import Function, Toolbox


class _Parser(JsonCallParser):
    def read_calls(self, toolbox: Toolbox) -> Scan[None]:
        while (yield from self.attempt(self._read_call(toolbox), "")):
            yield from self.scanner.skip(" \t\r\n;,")

    def _read_call(self, toolbox: Toolbox) -> Scan[None]:
        yield from self.scanner.skip()
        yield from self.scanner.accept("<|python_tag|>")
        yield from self.read_json_call(toolbox, bare=True)


class _Writer(CallWriter):
    def call(self, function: Function) -> str:
        head = literal(f'{{"name": {literal(function.name)}, "parameters": ')
        return f'{head} {self.arguments(function)} "}}"'

    def reply_rules(self, *, parallel: bool) -> tuple[list[str], str]:
        return ["calls: call" + (' ("; " call)*' if parallel else "")], r"calls | /[^{\s](?s:.*)/"


DIALECT = Dialect(
    matches=lambda template: '"parameters"' in template.replace("\\", "") and "ipython" in template,
    thoughts=THINK,
    call_markers=(),
    parser=_Parser,
    writer=_Writer,
)
