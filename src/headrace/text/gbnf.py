"""Turns llama.cpp's grammars into Lark with llguidance's converter, and mends what that reads otherwise."""

import re

from headrace.core.checks import show
from headrace.core.errors import RequestError

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(-)|.)", re.DOTALL)
# In the converter's output: a comment, a literal, a regex or a name.
_LARK_TOKEN = re.compile(r'//.*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|%?\w+')


def gbnf_as_lark(source: str) -> str:
    from llguidance import gbnf_to_lark

    try:
        text = gbnf_to_lark.gbnf_to_lark(_ESCAPE.sub(_plainer_escape, source))
    except Exception as error:  # its parser raises several kinds
        raise RequestError(
            f"The grammar is neither Lark, with a `start:` rule, nor GBNF ({show(str(error))})."
        ) from None
    text = _LARK_TOKEN.sub(lambda token: "/(?s:.)/" if token[0] == "/./" else token[0], text)  # a newline too
    if [token for token in _LARK_TOKEN.findall(text) if token[0].islower()] != ["start"]:
        return text
    # A terminal takes all that it can, so `word "s"` would never end. Without recursion the whole can be one terminal.
    return re.sub(r"(?m)^start:", "start: WHOLE_GBNF_TEXT\nWHOLE_GBNF_TEXT:", text, count=1)


def _plainer_escape(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of a code point, and does not know an escaped hyphen."""
    if escape[3]:
        return r"\x2d"
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return rf"\x{code:02x}" if code < 0x80 else chr(code)
