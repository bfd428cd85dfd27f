"""Reads a CSV file as spreadsheets and people save it."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.server import limits
from headrace.server.batch.input_text import InputText
from headrace.server.batch.records import (
    DEFAULT_COLUMN,
    Record,
    choose_column,
    folded,
    matching_columns,
    missing_column,
)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose cells may hold any of the others without quotes
_NUM_SAMPLED = 30  # rows, among which the header must be
_NAME = re.compile(r"[^\W\d][\w .#()/-]{0,39}")
_MARKDOWN_RULE = re.compile(r"(?:\s*:?-{3,}:?\s*)?")
_USUAL_NAMES = {"id", "prompt", "text"}


class _Row(NamedTuple):
    line: int  # on which it begins
    cells: list[str]
    is_misquoted: bool = False

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def looks_like_csv(text: InputText) -> bool:
    """Whether its first line has names, and each other as many cells. In prose, a space follows a comma."""
    for separator in _SEPARATORS:
        rows = [row.cells for row in _sample(text, separator, skips_spaces=False) if row.num_filled]
        if len(rows) > 1 and len(rows[0]) > 1 and all(len(cells) == len(rows[0]) for cells in rows):
            names = list(filter(None, rows[0]))
            if all(map(_NAME.fullmatch, names)) or _USUAL_NAMES.intersection(map(folded, names)):
                return True
    return False


class CsvTable:
    """Its header is the first row that names the prompts' column, which also shows the separator."""

    def __init__(self, text: InputText, wanted: str | None) -> None:
        self._text = text
        self._separator, self._header = _find_header(text, wanted)
        names = [cell.strip() for cell in self._header.cells]
        self._index = names.index(choose_column(wanted, names, text.name))
        self._names = _distinct(names)
        self.columns = [name for name, given in zip(self._names, names, strict=True) if given]
        self._folded_names = list(map(folded, names))
        first_line = next(islice(text.lines(), self._header.line - 1, None))
        self._skips_spaces = f"{self._separator} " in first_line or first_line.startswith(" ")
        sampled = _sample(text, self._separator, skips_spaces=self._skips_spaces)
        below = [row for row in sampled if row.line > self._header.line and row.num_filled]
        self._has_trailing_separators = 2 * sum(len(row.cells) > len(names) for row in below) > len(below)

    def records(self) -> Iterator[Record]:
        """Numbered from 1. A column without a name joins `columns` once it has a value."""
        number, short_lines, joined_lines = 0, [], []
        for row in _rows(self._text.lines(), self._separator, skips_spaces=self._skips_spaces):
            if not self._has_data(row):
                continue
            number += 1
            cells = dict(zip(self._names, row.cells, strict=False))
            if any(cell and name not in self.columns for name, cell in cells.items()):
                self.columns = [name for name in self._names if name in self.columns or cells.get(name)]
            if len(row.cells) < len(self.columns):
                short_lines.append(row.line)
            if self._may_be_several(row):
                joined_lines.append(row.line)
            prompt = cells.get(self._names[self._index], "")
            prompt = prompt if "\n" in prompt else prompt.strip(" ")  # in a text of several lines, they may indent
            carried = {name: cells.get(name, "") for name in self.columns}
            yield Record(number, prompt, carried, self._problem(row))
        if short_lines:
            logger.warning(
                "%d rows of %s have fewer cells than its header, the first on line %d. A line break in a cell needs "
                "quotes.",
                *(len(short_lines), self._text.name, short_lines[0]),
            )
        if joined_lines:
            logger.warning(
                "In %d rows of %s, the first on line %d, quotes join lines that each look like a row. If they are "
                "rows, put quotes around the cell that begins with one, and double those inside it.",
                *(len(joined_lines), self._text.name, joined_lines[0]),
            )

    def _has_data(self, row: _Row) -> bool:
        """Joined files repeat their header."""
        if row.line <= self._header.line or not row.num_filled:
            return False
        if self._separator == "|" and all(map(_MARKDOWN_RULE.fullmatch, row.cells)):
            return False
        if self._header.num_filled == 1:
            if row.cells == self._header.cells:  # which may be a value too
                logger.warning("Line %d of %s repeats the header, so it is left out.", row.line, self._text.name)
            return row.cells != self._header.cells
        names = list(map(folded, row.cells))
        if names != self._folded_names and sorted(names) == sorted(self._folded_names):
            raise OptionError(
                f"Line {row.line} of {self._text.name} repeats the header in another order. "
                "Give the joined files the same order of columns."
            )
        return names != self._folded_names

    def _may_be_several(self, row: _Row) -> bool:
        """Tabs are often written without quoting, and then a text that begins with a quote swallows later rows."""
        lines = "\t".join(row.cells).split("\n") if self._separator == "\t" else []
        return len(lines) > 1 and all(line.count("\t") == len(self._names) - 1 for line in lines)

    def _problem(self, row: _Row) -> str | None:
        if row.is_misquoted:
            return f"A quote on line {row.line} is not closed at the end of its cell. Double any quote inside a cell."
        # A comma in prose, which a space follows, pushes the later cells along. The last of those may be empty.
        extra = row.cells[len(self._names) :]
        is_pushed = bool(extra) and any(cell.startswith(" ") and cell.strip() for cell in row.cells[1:])
        if any(map(str.strip, extra)) or (is_pushed and not self._has_trailing_separators):
            return (
                f"Line {row.line} has {len(row.cells)} cells, but the header has {len(self._names)}. "
                f"Put quotes around a cell that holds {self._separator!r}."
            )
        return None


def _find_header(text: InputText, wanted: str | None) -> tuple[str, _Row]:
    samples = {separator: _sample(text, separator, skips_spaces=True) for separator in _SEPARATORS}
    found = [
        (separator, row)
        for separator, rows in samples.items()
        for row in rows
        if matching_columns(wanted or DEFAULT_COLUMN, row.cells)
    ]
    advice = "If each line is a prompt, add --input-format text."
    if found:
        separator, header = min(found, key=lambda pair: (pair[1].line, -len(pair[1].cells)))
        if header.num_filled == 1:  # a title may be the column's name
            tables = (pair for pair in found if _heads_a_table(pair[1], samples[pair[0]]))
            separator, header = next(tables, (separator, header))
        above = [row for row in samples[separator] if row.line < header.line]
        titles = [row for row in above if not "".join(row.cells).startswith(("#", "sep="))]
        # Otherwise the name may be a value, in a row under the real header.
        if not titles or not titles[-1].num_filled or all(row.num_filled < header.num_filled for row in titles):
            if any(row.num_filled for row in above):
                logger.warning("The header of %s is on line %d. The lines above are left out.", text.name, header.line)
            return separator if len(header.cells) > 1 else _NO_SEPARATOR, header
        advice = f"If line {header.line} is the header, remove the lines above it."
    firsts = [row for rows in samples.values() if (row := _likely_header(rows))]
    if not firsts:
        raise OptionError(f"{text.name} has no header. Put the columns' names on its first line.")
    header = min(firsts, key=lambda row: (-row.num_filled, row.line))
    raise missing_column(wanted, header.cells, f"{text.name}, read as CSV,", advice)


def _heads_a_table(header: _Row, rows: list[_Row]) -> bool:
    """Whether it has several names, and most rows below it have as many cells."""
    below = [len(row.cells) == len(header.cells) for row in rows if row.line > header.line and row.num_filled]
    return header.num_filled > 1 and 2 * sum(below) > len(below) and header == _likely_header(rows)


def _likely_header(rows: list[_Row]) -> _Row | None:
    """The first that is as full as the middle one, which a title is not."""
    counts = sorted(row.num_filled for row in rows if row.num_filled)
    return next((row for row in rows if counts and row.num_filled >= counts[(len(counts) - 1) // 2]), None)


def _sample(text: InputText, separator: str, *, skips_spaces: bool) -> list[_Row]:
    return list(islice(_rows(text.lines(), separator, skips_spaces=skips_spaces), _NUM_SAMPLED))


def _rows(lines: Iterable[str], separator: str, *, skips_spaces: bool) -> Iterator[_Row]:
    """A quote that is not closed spoils only its own line: the lines that it would swallow are read again."""
    csv.field_size_limit(limits.MAX_BODY_BYTES)
    numbered = enumerate(lines, 1)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while pair := again.popleft() if again else next(numbered, None):
            taken.append(pair)
            yield pair[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=skips_spaces, strict=True):
                yield _Row(taken[0][0], cells)
                taken.clear()
            return
        except csv.Error:
            (number, line), *swallowed = taken
            again.extendleft(reversed(swallowed))
            taken.clear()
            if cells := _with_spaces_after_quotes(line, separator, skips_spaces=skips_spaces):
                yield _Row(number, cells)
                continue
            # Tabs and single columns are often written without any quoting, so there a quote is just text.
            is_misquoted = separator not in ("\t", _NO_SEPARATOR)
            yield _Row(number, line.removesuffix("\n").split(separator), is_misquoted)


def _with_spaces_after_quotes(line: str, separator: str, *, skips_spaces: bool) -> list[str]:
    """The line's cells, if spaces between a closing quote and the end of its cell were its only fault."""
    mark = re.escape(separator)
    trimmed = re.sub(rf'((?:^|{mark}) *"(?:[^"]|"")*") +(?={mark}|$)', r"\1", line)
    try:
        return next(csv.reader([trimmed], delimiter=separator, skipinitialspace=skips_spaces, strict=True), [])
    except csv.Error:
        return []


def _distinct(names: list[str]) -> list[str]:
    """A name that is blank or repeated gets its column's number."""
    distinct: dict[str, None] = {}
    for number, given in enumerate(names, 1):
        name = given
        while not name or name in distinct or (name != given and name in names):
            name = f"{name or 'column'}_{number}"
        distinct[name] = None
    return list(distinct)
