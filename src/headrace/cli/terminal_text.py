"""Keeps text from driving the terminal that shows it."""

import re
import sys

# Control characters but the tab and the line feed, in both ranges. An escape sequence needs one of them to begin.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Each character is treated by itself, so a stream may be cut anywhere. A carriage return is dropped."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def write(text: str) -> None:
    """To standard output. A file or a pipe gets a model's text exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def tell(message: str) -> None:
    """To standard error. The message may quote a server, a file or its name."""
    print(printable(message), file=sys.stderr, flush=True)
