"""The output of `run-batch` as a table: the input's columns, and beside them the results."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.server.batch.input_file import BatchFile
from headrace.server.batch.options import BatchOptions
from headrace.server.batch.records import folded
from headrace.server.protocols.common import Json

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_BINARY_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".arrow", ".feather", ".zip", ".gz")
# A spreadsheet would run such a cell as a formula. Some take the full-width forms of the signs too.
_FORMULA = re.compile("[\t\r]|\\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"\s*-[0-9.,]*[0-9](?:[eE][-+]?[0-9]+)?%?")


def check_output_name(name: str, options: BatchOptions) -> None:
    """Text under such a name would not open, and might take the place of the user's workbook."""
    if (suffix := Path(name).suffix.lower()) in _BINARY_SUFFIXES and not options.output_format:
        raise OptionError(f"A {suffix} file cannot be written. End --output-file in .csv, .tsv, .json or .jsonl.")


class OutputFormat:
    """Turns the journal's rows, in the order of the input, into the bytes of the output."""

    def __init__(self, batch: BatchFile, output_name: str) -> None:
        options = batch.options
        suffix = Path(output_name).suffix.lower().removeprefix(".")
        is_csv = (options.output_format or suffix) in _SEPARATORS
        self._batch = batch
        self._is_table = batch.is_table or is_csv or bool(options.labels) or options.schema is not None
        # The rows of OpenAI's format are JSON Lines under any name, as in vLLM.
        is_named = is_csv or (suffix == "json" and self._is_table)
        self._format = options.output_format or (suffix if is_named else "jsonl")
        self._separator = _SEPARATORS.get(self._format)
        self._names = self._result_names() if self._is_table else {}
        self._cells = batch.cells()
        self._is_first = True

    def whole(self, rows: Iterable[bytes]) -> Iterator[bytes]:
        """Excel takes a file without the byte-order mark for one in a local code page."""
        yield "\N{BYTE ORDER MARK}".encode() if self._separator else b""
        yield from map(self.next_row, rows)
        yield self.ending()

    def next_row(self, row: bytes) -> bytes:
        is_first, self._is_first = self._is_first, False
        if not self._is_table:
            return self._as_json([row.rstrip()], is_first=is_first)
        cells = next(self._cells)
        results = self._results(msgspec.json.decode(row))
        if self._separator is None:
            records = [cells | {self._names[name]: value for name, value in one.items()} for one in results]
            return self._as_json(list(map(msgspec.json.encode, records)), is_first=is_first)
        carried = [cells.get(name) for name in self._batch.columns]
        table = [[*carried, *map(_flat(one).get, self._names)] for one in results]
        header: list[list[Any]] = [[*self._batch.columns, *self._names.values()]] if is_first else []
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(spreadsheet_cell, values) for values in header + table)
        return text.getvalue().encode()

    def ending(self) -> bytes:
        return b"\n]\n" if self._format == "json" else b""

    def _as_json(self, records: list[bytes], *, is_first: bool) -> bytes:
        if self._format == "json":
            return (b"[\n" if is_first else b",\n") + b",\n".join(records)
        return b"".join(record + b"\n" for record in records)

    def _result_names(self) -> dict[str, str]:
        """Each result's column. The input keeps its own names, such as `label` for the right answers."""
        batch, options = self._batch, self._batch.options
        thoughts = [] if self._separator else ["reasoning"]
        if batch.kind == "requests":
            fields = ["custom_id", "output", "finish_reason", *thoughts]
        elif options.labels:
            fields = ["label", *([f"probs.{label}" for label in options.labels] if self._separator else ["probs"])]
        elif batch.pooling_url:
            fields = ["label", "probs"] if batch.pooling_url == "/classify" else ["output"]
        else:
            keys = (options.json_schema or {}).get("properties")
            parts = [f"output.{key}" for key in keys] if self._separator and isinstance(keys, dict) else []
            fields = ["output", *parts, "finish_reason", *thoughts]
        taken, names = set(map(folded, batch.columns)), {}
        for field in [*fields, "error"]:
            names[field] = field
            while folded(names[field]) in taken:
                names[field] = f"model_{names[field]}"
            if names[field] != field:
                logger.info("The input has a column %s, so the output's is %s.", show(field), show(names[field]))
        return names

    def _results(self, row: Json) -> list[Json]:
        """One for each completion."""
        empty = {name: row.get(name) for name in self._names if name != "reasoning"}
        if row["error"]:
            return [empty | {"error": row["error"]["message"]}]
        body, options = row["response"]["body"], self._batch.options
        if "choices" in body:
            return [empty | self._completion(choice) for choice in body["choices"]]
        if self._batch.kind == "requests":
            return [empty | {"output": body}]
        (entry,) = body["data"]
        if "probs" not in entry:
            return [empty | {"output": entry.get("embedding", entry.get("data"))}]
        if not options.labels:
            return [empty | {"label": entry["label"], "probs": entry["probs"]}]
        probs = dict(zip(options.labels, entry["probs"], strict=True))
        return [empty | {"label": max(probs, key=probs.__getitem__), "probs": probs}]

    def _completion(self, choice: Json) -> Json:
        message = choice.get("message") or {"content": choice["text"]}
        output = message.get("tool_calls") or message["content"]
        if self._batch.options.schema is not None and choice["finish_reason"] == "stop":
            with contextlib.suppress(msgspec.DecodeError, TypeError):
                output = msgspec.json.decode(output)
        reasoning = {"reasoning": message["reasoning"]} if message.get("reasoning") else {}
        return {"output": output, "finish_reason": choice["finish_reason"], **reasoning}


def spreadsheet_cell(value: Any) -> str | float:
    """An apostrophe keeps a text from being run. Numbers stay numbers."""
    if value is None or value != value:  # NaN
        return ""
    if type(value) in (int, float):
        number: float = value
        return number
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", "")  # at which some programs stop reading
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def _flat(result: Json) -> Json:
    """With each key of an object as a field of its own, such as `output.city`."""
    nested = ((name, value) for name, value in result.items() if isinstance(value, dict))
    return result | {f"{name}.{key}": part for name, value in nested for key, part in value.items()}
