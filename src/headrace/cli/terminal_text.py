"""Keeps text from driving the terminal that shows it."""

import re

# Control characters but the tab and the line feed, in both ranges. An escape sequence needs one of them to begin.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Each character is treated by itself, so a stream may be cut anywhere. A carriage return is dropped."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)
