"""Reads the text that is piped in beside a prompt.

A script that gives its prompt as a flag may also have a standard input that nobody means to write to, or to close.
"""

import contextlib
import os
import select
import stat
import sys
import time

from headrace.cli.terminal_text import tell
from headrace.core.errors import RequestError
from headrace.core.resources import format_bytes
from headrace.core.text_files import decode_text

PATIENCE_SECONDS = 5.0  # from the command's start, for a pipe that its launcher may only have left open
_MAX_BYTES = 100 * 10**6  # since `yes | script` has no end


def read_all() -> str:
    data = sys.stdin.buffer.read(_MAX_BYTES + 1) if sys.stdin else b""
    if len(data) > _MAX_BYTES:
        raise RequestError(f"Standard input has over {format_bytes(_MAX_BYTES)}, too much for a prompt. Shorten it.")
    return decode_text(data, "Standard input", RequestError).removesuffix("\n")


def read_if_given(started: float) -> str:
    """`started` is the command's start, by the monotonic clock."""
    if sys.stdin is None:
        return ""
    state = os.fstat(sys.stdin.fileno())
    if stat.S_ISREG(state.st_mode):  # one that has been begun is being read by a loop around this command
        return "" if sys.stdin.buffer.tell() else _read_unasked()
    if not (stat.S_ISFIFO(state.st_mode) or stat.S_ISSOCK(state.st_mode)):
        return ""
    if not select.select([sys.stdin], [], [], max(0, started + PATIENCE_SECONDS - time.monotonic()))[0]:
        if stat.S_ISSOCK(state.st_mode) or _is_the_launchers(state):
            tell("headrace: Standard input is silent, so it is left out. --stdin waits for it; --no-stdin does not.")
            return ""
        tell("headrace: Waiting for standard input. --no-stdin leaves it out.")
    return _read_unasked()


def _read_unasked() -> str:
    try:
        return read_all()
    except RequestError as error:
        raise RequestError(f"{error} If it is not meant for the model, add --no-stdin.") from None


def _is_the_launchers(pipe: os.stat_result) -> bool:
    """Whether an ancestor holds the writing end, or the pipe has come from beyond the ancestors that can be seen.

    Otherwise it was made for a pipeline, whose earlier commands may take any time. Only Linux tells.
    """
    import psutil

    if sys.platform != "linux":
        return False
    is_inherited = True
    for ancestor in psutil.Process().parents():
        try:
            links = list(os.scandir(f"/proc/{ancestor.pid}/fd"))
        except OSError:
            break
        is_inherited = False
        for link in links:
            with contextlib.suppress(OSError):  # it has just been closed
                if os.readlink(link) == f"pipe:[{pipe.st_ino}]":
                    if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        return True
                    is_inherited = True
    return is_inherited
