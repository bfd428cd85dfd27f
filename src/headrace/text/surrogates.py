"""JavaScript cuts strings between UTF-16 units, so its JSON can hold half of an emoji."""

import re

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE = re.compile(f"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})")
_EITHER = re.compile(r"\\u[dD][89a-fA-F]")


def without_lone_surrogates(json_text: str) -> str:
    """The same JSON, with U+FFFD for each escape that is half of a pair."""
    if not _EITHER.search(json_text):
        return json_text
    # Once escaped backslashes are spelled by their number, every backslash begins an escape.
    return _LONE.sub(r"\\ufffd", json_text.replace("\\\\", "\\u005c"))
