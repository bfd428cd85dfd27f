"""A forced call of a custom tool whose input has a Lark grammar.

The grammar describes plain text and not a string of JSON, so this call is written as tags in every dialect.
"""

from collections.abc import Callable

from headrace.core.structured import StructuredOutputsParams
from headrace.text.call_forms import FUNCTION_END, FUNCTION_TAG, PARAMETER_END, PARAMETER_TAG
from headrace.text.dialects.tool_call import CLOSING, OPENING
from headrace.text.grammar import Grammars, lark, literal, structured_grammar
from headrace.text.loose_json import dump
from headrace.text.reply_parser import Kind
from headrace.text.scanner import Scan, Scanner
from headrace.text.tools import CUSTOM_INPUT, Function

_TAIL = f"\n{PARAMETER_END}\n{FUNCTION_END}\n{CLOSING}"


def _head(function: Function) -> str:
    return f"{OPENING}\n{FUNCTION_TAG}{function.name}>\n{PARAMETER_TAG}{CUSTOM_INPUT}>\n"


def custom_call_grammar(function: Function) -> Grammars:
    """The closing tags are optional, since a terminal of the tool's grammar may take them for its own text."""
    (own,) = structured_grammar(StructuredOutputsParams(grammar=function.input_grammar))
    return [lark("tools", f"start: {literal(_head(function))} @{own['name']} {literal(_TAIL)}?"), own]


def read_custom_call(scanner: Scanner, function: Function, emit: Callable[[Kind, str], None]) -> Scan[None]:
    """Only the end of the reply ends the input, which may itself hold any tag."""
    if (yield from scanner.accept(_head(function))):
        emit("call", function.name)
        pieces: list[str] = []
        yield from scanner.until((), pieces.append)
        emit("arguments", dump({CUSTOM_INPUT: "".join(pieces).removesuffix(_TAIL)}))
