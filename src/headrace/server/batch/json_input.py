"""Reads a batch's input as JSON: one value on each line, or one list."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.core.text_files import text_lines
from headrace.server.batch.input_text import InputText
from headrace.server.batch.records import DEFAULT_COLUMN, Record, choose_column, matching_columns
from headrace.text.surrogates import without_lone_surrogates

_DEFAULT_COLUMNS = (DEFAULT_COLUMN, "messages")
_COMMENTS = r"(?:\s*(?://|#|```).*\n)*\s*"
# A plain prompt may begin with a bracket too, as [INST] does.
_DOCUMENT = re.compile(_COMMENTS + r"""(?:\[\s*(?:["'{\]]|\[\s*["{])|[\[{][ \t]*\n)""")
_ANY_CONTAINER = re.compile(_COMMENTS + r"[\[{]")
_SPACE = re.compile(r"\s*")


class Item(NamedTuple):
    number: int  # of its line, or in its list
    value: Any
    problem: str | None = None


class JsonInput:
    """`listed` has the values of a document. It is None for JSON Lines, which are read as they are needed."""

    def __init__(self, text: InputText, listed: list[Any] | None) -> None:
        self._text = text
        self.listed = listed
        self.columns: list[str] = []  # the keys of all the objects
        self.has_requests = False
        keys: dict[str, None] = {}
        for item in self.items():
            if isinstance(item.value, dict):
                keys |= dict.fromkeys(item.value)
                self.has_requests = self.has_requests or _is_request(item.value)
        self.columns = list(keys)

    def items(self) -> Iterator[Item]:
        if self.listed is not None:
            yield from (Item(number, value) for number, value in enumerate(self.listed, 1))
            return
        for number, line in text_lines(self._text.lines()):
            try:
                yield Item(number, _loads(line))
            except (ValueError, RecursionError) as error:
                reason = f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield Item(number, None, f"{show(line)} is not valid JSON ({reason}). Correct it.")

    def records(self, wanted: str | None) -> Iterator[Record]:
        """A value that is not an object is the prompt itself."""
        if wanted is None and len(self.columns) <= 1:
            wanted = self.columns[0] if self.columns else DEFAULT_COLUMN
            self.columns = [wanted]
        wanted = wanted or next((name for name in _DEFAULT_COLUMNS if matching_columns(name, self.columns)), None)
        column = choose_column(wanted, self.columns, self._text.name)
        for number, value, problem in self.items():
            cells = value if isinstance(value, dict) else {column: value}
            yield Record(number, cells.get(column), cells, problem)


def read_json_input(text: InputText, wanted: str | None, *, is_named_so: bool) -> JsonInput | None:
    """None if it is not JSON. `is_named_so` says that its name or a flag calls it that."""
    num_lines = num_values = 0
    is_first_whole = has_batch_keys = False
    for _, line in text_lines(text.lines()):
        start = line.lstrip()
        if not num_lines:
            is_first_whole = _is_json(line)
        num_lines += 1
        num_values += start.startswith(("{", "[", '"') if is_named_so else ("{", '[{"'))
        has_batch_keys = has_batch_keys or (start.startswith("{") and ('"body"' in start or '"custom_id"' in start))
    is_document = (_ANY_CONTAINER if is_named_so else _DOCUMENT).match(text.head) is not None
    are_values = has_batch_keys or 2 * num_values > num_lines
    if num_lines == 1 and is_first_whole and (are_values or is_document):
        listed = _list_in(_loads("".join(text.lines())), wanted)
        return JsonInput(text, listed)
    if is_document and not is_first_whole:
        try:
            values = _values_in("".join(text.lines()))
        except (ValueError, RecursionError) as error:
            if _DOCUMENT.match(text.head) or not are_values:  # otherwise it is JSON Lines whose first is broken
                raise _not_json(text, error) from None
        else:
            listed = _list_in(values[0], wanted) if len(values) == 1 else None
            return JsonInput(text, values if listed is None else listed)
    return JsonInput(text, None) if are_values else None


def _not_json(text: InputText, error: Exception) -> OptionError:
    place = ""
    if isinstance(error, json.JSONDecodeError):
        place = f", at {show(error.doc[error.pos : error.pos + 40])}"
    return OptionError(
        f"{text.name} is not valid JSON ({error}{place}). JSON has double quotes, no comments, and no comma after the "
        "last item. If each line is a prompt, add --input-format text."
    )


def _loads(text: str) -> Any:
    """Unlike a request, a table may have NaN, which Python writes for a missing number."""
    return json.loads(without_lone_surrogates(text))


def _is_json(line: str) -> bool:
    try:
        _loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _values_in(text: str) -> list[Any]:
    """There may be several, one after another, as jq prints them."""
    text, values, end = without_lone_surrogates(text).rstrip(), [], 0
    decoder = json.JSONDecoder()
    while end < len(text):
        space = _SPACE.match(text, end)
        value, end = decoder.raw_decode(text, space.end() if space else end)
        values.append(value)
    return values


def _list_in(document: Any, wanted: str | None) -> list[Any] | None:
    """The document's rows: itself, or the one list in an object such as {"data": [...]}."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or _is_request(document):
        return None
    lists = [value for value in document.values() if isinstance(value, list)]
    named = [key for name in ([wanted] if wanted else _DEFAULT_COLUMNS) for key in matching_columns(name, document)]
    if named:
        return _rows_of_columns(document, document[named[0]])
    if len(lists) != 1:
        return None
    # Beside other keys, a list of plain values may be one cell of a table that has one row.
    return lists[0] if len(document) == 1 or all(isinstance(value, dict) for value in lists[0]) else None


def _rows_of_columns(document: dict[str, Any], prompts: Any) -> list[Any] | None:
    """Each column may be a list, or an object by the rows' index as pandas writes it. None if it is itself a row."""
    if not all(isinstance(cells, list | dict) for cells in document.values()):
        return None
    index = _by_index(prompts)
    columns = {name: _by_index(cells) for name, cells in document.items()}
    has_prompts = "role" not in index and any(isinstance(prompt, str | list) for prompt in index.values())
    if not has_prompts or any(cells.keys() != index.keys() for cells in columns.values()):
        return None
    return [{name: cells[key] for name, cells in columns.items()} for key in index]


def _by_index(cells: list[Any] | dict[str, Any]) -> dict[Any, Any]:
    return cells if isinstance(cells, dict) else dict(enumerate(cells))


def _is_request(value: dict[str, Any]) -> bool:
    """A table may have a column named body or url too."""
    return isinstance(value.get("body"), dict) or value.keys() >= {"custom_id", "url", "method"}
