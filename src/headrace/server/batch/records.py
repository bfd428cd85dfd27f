"""What the readers of CSV and JSON files share: a record, and how the prompts' column is found."""

import unicodedata
from collections.abc import Collection
from typing import Any, NamedTuple

from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.server.batch.input_text import BAD_BYTE, NOT_UTF8

DEFAULT_COLUMN = "prompt"
_MAX_LISTED = 50


class Record(NamedTuple):
    number: int
    prompt: Any  # text or messages, unless it is bad
    cells: dict[str, Any]  # by column, the prompt's too
    problem: str | None = None  # which kept it from being read


def folded(name: str) -> str:
    """A column's name as people compare it."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def matching_columns(wanted: str, columns: Collection[str]) -> list[str]:
    return [name for name in columns if name == wanted] or [name for name in columns if folded(name) == folded(wanted)]


def choose_column(wanted: str | None, columns: Collection[str], origin: str) -> str:
    """`wanted` is the flag's value."""
    if not (matches := matching_columns(wanted or DEFAULT_COLUMN, columns)):
        raise missing_column(wanted, columns, origin)
    if len(matches) > 1:
        raise OptionError(f"{origin} has {len(matches)} columns named {show(matches[0])}. Rename all but one.")
    return matches[0]


def missing_column(wanted: str | None, columns: Collection[str], origin: str, advice: str = "") -> OptionError:
    names = [name.strip() for name in columns if name.strip()]
    listed = ", ".join(map(show, names[:_MAX_LISTED])) + (" and more" if len(names) > _MAX_LISTED else "")
    if any(map(BAD_BYTE.search, names)):
        advice = NOT_UTF8
    return OptionError(
        f"{origin} has no column {show(wanted or DEFAULT_COLUMN)}. Its columns are {listed or 'unnamed'}. "
        f"Name the one with the prompts in --column. {advice}".strip()
    )
