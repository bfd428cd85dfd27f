"""Reads the argument of /image."""

import base64
import io
import mimetypes
import os
import shlex
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from headrace.cli.chat.client import Message
from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.core.resources import format_bytes

_MAX_BYTES = 100 * 10**6


def read_image(argument: str) -> tuple[Message, str]:
    """A message's part, and the text after the name. The part holds a file's bytes, since each turn sends it again."""
    name, text = _split(argument)
    if not name:
        raise RequestError("/image needs a file or a URL, as in /image photo.jpg.")
    is_url = name.lower().startswith(("http://", "https://", "data:"))
    return {"type": "image_url", "image_url": {"url": name if is_url else _data_url(name)}}, text


def _split(argument: str) -> tuple[str, str]:
    """A terminal puts quotes or backslashes in the name of a file that is dragged onto it."""
    if not os.path.exists(os.path.expanduser(argument)):
        words = shlex.shlex(rest := io.StringIO(argument), posix=True)
        words.whitespace_split, words.commenters = True, ""
        with suppress(ValueError):  # a quote is left open
            return words.get_token() or "", rest.read().strip()
    return argument, ""


def _data_url(name: str) -> str:
    path = Path(os.path.expanduser(unquote(name.removeprefix("file://")) if name.startswith("file://") else name))
    if not os.path.isfile(path):
        raise RequestError(f"There is no file {show(name)}. Check the path, and put it in quotes if it has spaces.")
    try:
        if (num_bytes := path.stat().st_size) > _MAX_BYTES:
            raise RequestError(f"{name} has {format_bytes(num_bytes)}, too many for an image. Name a smaller one.")
        data = base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}. Check its permissions.") from None
    kind = mimetypes.guess_type(path.name)[0] or ""
    return f"data:{kind if kind.startswith('image/') else 'image/png'};base64,{data}"
