"""Reads text as people save it: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line ending."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

LFS_SIGNATURE = b"version https://git-lfs"
_MAX_BYTES = 128 << 20  # published tokenizers have tens of megabytes
MAX_CORPUS_BYTES = 1 << 30
_MAX_DEPTH = 64  # of JSON, so that nothing that walks it runs out of stack
_FENCED = re.compile(r"(\s*)```\w*[ \t]*(\n(?:(?!```).*\n)*)```\s*")


def lfs_message(path: Path) -> str:
    return f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."


def open_text(file: io.BufferedReader, errors: str = "strict", encoding: str | None = None) -> io.TextIOWrapper:
    """The one place where bytes become text. The opening byte-order mark is dropped, and every line ends in "\\n"."""
    return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), errors)


def text_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1, without their endings.

    Files that were joined with `cat` each bring their own byte-order mark, so any line may begin with one.
    """
    for number, line in enumerate(lines, 1):
        line = line.removesuffix("\n").lstrip("\N{BYTE ORDER MARK}")
        if line.strip():
            yield number, line


def without_code_fence(text: str) -> str:
    """What is inside, if all of it is one block of Markdown, as copied from a chat. Its lines keep their numbers."""
    return "".join(fenced.groups()) if (fenced := _FENCED.fullmatch(text)) else text


def decode_text(data: bytes, origin: object, error: type[Exception]) -> str:
    try:
        return open_text(io.BufferedReader(io.BytesIO(data))).read()
    except UnicodeDecodeError as failure:
        raise error(f"{origin} is not Unicode text (see byte {failure.start}). Save it as UTF-8.") from None


def read_text(path: Path, error: type[Exception], max_bytes: int = _MAX_BYTES) -> str:
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise error(f"{path} has {size} bytes, where Headrace reads up to {max_bytes}. Use a smaller file.")
        data = path.read_bytes()
    except OSError as failure:
        raise error(f"Cannot read {path}: {failure.strerror}. Check the path and its permissions.") from None
    if data.startswith(LFS_SIGNATURE):
        raise error(lfs_message(path))
    return decode_text(data, path, error)


def read_json(path: Path, error: type[Exception]) -> Any:
    return parse_json(read_text(path, error), path, error, "Repair it or download it again.")


def parse_json(text: str, origin: object, error: type[Exception], remedy: str = "Repair it.") -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as failure:
        raise error(f"{origin} is not valid JSON ({failure}). {remedy}") from None
    level: list[Any] = [[value]]
    for _ in range(_MAX_DEPTH + 1):
        contents = (one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [item for items in contents for item in items if type(item) in (dict, list)]):
            return value
    raise error(f"{origin} is nested more than {_MAX_DEPTH} deep. {remedy}")


def read_json_object(path: Path, error: type[Exception]) -> dict[str, Any]:
    value = read_json(path, error)
    if not isinstance(value, dict):
        raise error(f"{path} must hold a JSON object, but holds a {type(value).__name__}. Download it again.")
    return value
