"""The regular expressions of JSON schemas: those that stand for formats, and changes to those that a schema gives."""

import re
from collections.abc import Iterator

_DAY_OF_ANY_YEAR = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_MULTIPLE_OF_FOUR = "0[48]|[2468][048]|[13579][26]"
_LEAP_YEAR = f"[0-9]{{2}}({_MULTIPLE_OF_FOUR})|({_MULTIPLE_OF_FOUR})00"
_DATE = f"(({_YEAR})-({_DAY_OF_ANY_YEAR})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HEX = "[0-9a-fA-F]"

# llguidance's own formats allow 29 February in any year and a 60th second in any minute, which parsers refuse.
FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
}
FORMATS_OF_ANY_TEXT = ("path", "binary", "password")

# An escape, a class of characters, the opening of a lookaround, or one character.
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_ANCHORS = {r"\A": "^", r"\z": "$"}
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def _tokens(pattern: str) -> Iterator[tuple[str, int]]:
    """Each with the number of groups around it. A group's brackets are outside it."""
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth -= token == ")"
        yield token, depth
        depth += token.startswith("(")


def without_lookarounds(pattern: str) -> str:
    """A pattern that matches at least the same texts."""
    kept, skipped_depth = [], None
    for token, depth in _tokens(pattern):
        if skipped_depth is not None:
            skipped_depth = None if depth == skipped_depth else skipped_depth
        elif token in _LOOKAROUNDS:
            skipped_depth = depth
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def for_whole_text(pattern: str) -> str:
    """A schema's pattern may match anywhere in a text. This one has no anchors, and must match all of the text."""
    alternatives: list[list[str]] = [[]]
    for token, depth in _tokens(pattern):
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(_ANCHORS.get(token, token))
    written = []
    for tokens in alternatives:
        before, after = ("" if anchor in tokens else "(?s:.*)" for anchor in "^$")
        written.append(before + "(?:" + "".join(token for token in tokens if token not in ("^", "$")) + ")" + after)
    return "|".join(written)
