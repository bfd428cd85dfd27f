"""Bounds on one request, well above real use, and the reading of a body within them. docs/server.md lists them."""

import codecs
from typing import Any

import msgspec
import numpy as np

from headrace.core.checks import show
from headrace.core.errors import RequestError

MAX_NESTING = 100
MAX_ADAPTERS = 4096
MAX_NAME_CHARACTERS = 256
MAX_N = 128
MAX_SEQUENCES = 4096  # prompts times n
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_COPIED_BYTES = 64 << 20  # the engine gets a copy of the settings for each sequence
MAX_PROMPT_LOGPROBS = 1 << 22  # entries in one reply

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"The request has {count} {what}, but the limit is {limit}. Send fewer.")


def parse_object(data: bytes) -> dict[str, Any]:
    """Strict JSON: no NaN and no lone surrogate, neither of which could be written in a reply."""
    data = data.removeprefix(codecs.BOM_UTF8)
    at_most("levels of nesting", _nesting(data), MAX_NESTING)
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError) as error:
        raise RequestError(f"The request is not valid JSON in UTF-8 ({error}). Correct it.") from None
    if not isinstance(value, dict):
        raise RequestError(f"The request must be a JSON object, but is {show(value)}.")
    return value


def _nesting(data: bytes) -> int:
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return 0
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    brackets = marks[(marks != ord('"')) & ~np.logical_xor.accumulate(marks == ord('"'))]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))
