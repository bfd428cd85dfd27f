"""Gets the bytes that a URL or a path stands for, if the engine's options allow that."""

import base64
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from headrace.core.checks import show
from headrace.core.errors import RequestError

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_MAX_ESCAPES = 1 << 22  # each takes about 50 bytes while it is decoded
_SEND_DATA = "Send it as a data URL"


@dataclass(frozen=True, kw_only=True)
class MediaSources:
    """With `is_own`, the names are those of the user who runs this process. Only an option that is set limits them."""

    is_own: bool
    allowed_domains: Sequence[str] | None
    allowed_path: str | None
    max_bytes: int

    def read(self, name: str) -> bytes | list[bytes]:
        """A list is of the frames of a video."""
        scheme = name[:8].lower()
        if scheme.startswith("data:"):
            return _decode_data_url(name)
        if scheme.startswith(("http://", "https://")):
            from headrace.media.fetch_http import download

            is_free = self.is_own and not self.allowed_domains
            return download(name, ["*"] if is_free else self.allowed_domains or [], self.max_bytes)
        path = self.local_path(name)
        return read_file(path, None if self.is_own else self.max_bytes, shown=name)

    def local_path(self, name: str) -> Path:
        """Whether a file outside the allowed folder exists is never revealed."""
        is_url = name[:5].lower() == "file:"
        is_free = self.is_own and not self.allowed_path
        if not is_url and ("://" in name[:16] or not (is_free or os.path.isabs(name))):
            raise RequestError(f"{show(name)} is not a data, http, https or file URL. {_SEND_DATA}.")
        if not (is_free or self.allowed_path):
            raise RequestError(
                f"It is a local file, and none is read. {_SEND_DATA}, or name its folder with "
                "--allowed-local-media-path."
            )
        try:
            if is_url and urlsplit(name).netloc not in ("", "localhost"):
                raise ValueError("it names a host")
            path = unquote(urlsplit(name).path) if is_url else os.path.expanduser(name)
            resolved = Path(os.path.realpath(path))
        except ValueError as error:
            raise RequestError(f"{show(name)} is not a local path ({error}). Write it as file:///path.") from None
        if self.allowed_path and not resolved.is_relative_to(os.path.realpath(os.path.expanduser(self.allowed_path))):
            raise RequestError(
                f"{show(name)} leads outside --allowed-local-media-path. Put it there. Or: {_SEND_DATA}."
            )
        return Path(path) if is_free else resolved


def read_file(path: Path, max_bytes: int | None = None, *, shown: str = "") -> bytes:
    """With `max_bytes` it must be a plain file, and not a link that has taken the place of one that was checked."""
    shown = show(shown or str(path))
    try:
        if max_bytes is None:
            return path.read_bytes()
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise RequestError(f"{shown} is not a plain file. Name one.")
            check_bytes(status.st_size, max_bytes)
            return file.read(status.st_size)
    except OSError as error:
        raise RequestError(f"{shown} cannot be read ({error.strerror}). Check the path.") from None


def check_bytes(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise RequestError(f"It has more than {max_bytes} bytes. Send a smaller file, or raise max_media_bytes.")


def has_frames(url: str) -> bool:
    """Whether it is vLLM's data URL of a video, in which each frame follows a comma."""
    return url[:15].lower() == "data:video/jpeg"


def _decode_data_url(url: str) -> bytes | list[bytes]:
    """The content decides what it is, since clients label it by guesswork."""
    header, comma, payload = url.partition(",")
    if not comma or not payload:
        raise RequestError("Its data is empty. Write a data URL as data:image/png;base64, and then the file.")
    if payload.count("%") > _MAX_ESCAPES:
        raise RequestError(f"Its data has more than {_MAX_ESCAPES} percent escapes. Send it as plain base64.")
    try:
        if not header.lower().endswith(";base64"):
            return unquote_to_bytes(payload)
        if has_frames(url):
            return list(map(_decode_base64, payload.split(",")))
        return _decode_base64(payload)
    except ValueError:
        raise RequestError("Its data is not valid base64. Encode the file again.") from None


def _decode_base64(text: str) -> bytes:
    """It may be broken into lines, escaped as a URL, in the alphabet for URLs, or without its padding."""
    letters = unquote_to_bytes(text).translate(_URL_SAFE, b" \t\r\n")
    return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
