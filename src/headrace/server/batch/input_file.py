"""A batch's input: requests in OpenAI's batch format, or prompts in a text file, a JSON list or a table."""

import contextlib
import hashlib
import json
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from headrace.core.checks import show
from headrace.core.errors import OptionError, RequestError
from headrace.core.log import logger
from headrace.core.text_files import text_lines
from headrace.server import limits
from headrace.server.batch.csv_input import CsvTable, looks_like_csv
from headrace.server.batch.full_disk import no_temporary_room
from headrace.server.batch.input_text import BAD_BYTE, NOT_UTF8, InputText
from headrace.server.batch.json_input import JsonInput, read_json_input
from headrace.server.batch.options import BatchOptions
from headrace.server.batch.prompt_requests import request_for
from headrace.server.batch.records import DEFAULT_COLUMN, Record
from headrace.server.json_body import parse_object
from headrace.server.protocols.common import Json, Reply, check
from headrace.server.protocols.routes import ROUTES
from headrace.server.served_model import ServedModel

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json"}


class Line(NamedTuple):
    """`data` is a request, a line of text, or in JSON a record's prompt. A record's other cells are no part of it."""

    number: int
    data: bytes  # UTF-8, unless the line is bad


class BatchFile:
    """`defaults` are body fields for requests that lack them.

    A file of the Batches API has an `endpoint`. It holds only requests for that route, and no message names its path.
    """

    def __init__(self, path: Path, defaults: Json, options: BatchOptions, endpoint: str | None = None) -> None:
        self.path = path
        self.defaults = defaults
        self.options = options
        self.kind: Literal["requests", "lines", "records"] = "lines"
        self.unit = "Line"  # what a number counts
        self.columns = [DEFAULT_COLUMN]
        self.is_table = False
        self.pooling_url: str | None = None  # for the prompts, once the model is known not to generate
        self.num_lines = 0
        self.named_model: str | None = None
        self.repeats: dict[int, int] = {}  # for a line whose custom_id is taken, the line that took it
        self._first_uses: dict[bytes, int] = {}
        self._endpoint = endpoint
        self._has_body = False
        self._name = "The input file" if endpoint else str(path)
        try:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
            self._cells = tempfile.TemporaryFile()  # noqa: SIM115
            with contextlib.closing(InputText(path, self._name, options.input_encoding)) as text:
                self._keep(self._read(text))
        except OSError as error:
            raise no_temporary_room(error) from None

    def close(self) -> None:
        self._copy.close()
        self._cells.close()

    def lines(self) -> Iterator[Line]:
        """For one reader at a time."""
        self._copy.seek(0)
        for record in self._copy:
            number, _, data = record[:-1].partition(b" ")
            yield Line(int(number), data)

    def cells(self) -> Iterator[Json]:
        """Each line's, by column, for one reader at a time. A request has none."""
        self._cells.seek(0)
        return map(json.loads, self._cells)

    def request(self, line: Line) -> Json:
        if self.kind == "requests":
            return parse_object(line.data)
        if self.kind == "records":
            record = parse_object(line.data)
            if "problem" in record:
                raise RequestError(record["problem"])
            prompt = record["prompt"]
        else:
            try:
                prompt = line.data.decode()
            except UnicodeDecodeError as error:
                raise RequestError(f"Byte {error.start + 1} is not UTF-8. {NOT_UTF8}") from None
        return request_for(prompt, self.options, self.defaults, self.pooling_url)

    def lines_by_model(self) -> dict[str | None, set[int]]:
        """Their numbers, by the name that they give. A bad line is counted with the first name in the file."""
        numbers: defaultdict[str | None, set[int]] = defaultdict(set)
        for line in self.lines():
            try:
                named = self.body(line, self.request(line)).get("model") or self.named_model
            except RequestError:
                named = self.named_model
            numbers[named if isinstance(named, str) else self.named_model].add(line.number)
        return numbers

    def prepare(self, service: ServedModel, line: Line, request: Json) -> Reply | Json:
        if first := self.repeats.get(line.number):
            taken = f"custom_id {show(request['custom_id'])} is already used on {self.unit.lower()} {first}"
            raise RequestError(f"{taken}. Make it unique.")
        check.choice("method", request.get("method", "POST"), ["POST"])
        url = request.get("url", self._endpoint)
        route = ROUTES[check.choice("url", url, [self._endpoint] if self._endpoint else ROUTES)]
        return route.prepare(service, self.body(line, request))

    def body(self, line: Line, request: Json) -> Json:
        """With the defaults filled in."""
        if not isinstance(body := request.get("body"), dict):
            check.refuse("body", body, "an object")
        given = {name: value for name, value in body.items() if value is not None}
        defaults = dict(self.defaults)
        if "seed" in defaults:  # its own for each line, and the same again after a resume
            defaults["seed"] = random.Random(f"{defaults['seed']} {line.number}").getrandbits(63)
        return defaults | given | {"stream": False}

    def _keep(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._copy.write(b"%d %s\n" % line)
            self.num_lines += 1
            if self._endpoint and self.num_lines > limits.MAX_BATCH_REQUESTS:
                raise OptionError(f"{self._name} has more than {limits.MAX_BATCH_REQUESTS} requests. Split it.")
        if not self.num_lines:
            raise OptionError(f"{self._name} has no requests. Put one on each line.")
        self._copy.flush()
        self._cells.flush()

    def _read(self, text: InputText) -> Iterable[Line]:
        flag, column = self.options.input_format, self.options.column
        named = flag or _FORMATS.get(self.path.suffix.lower())
        if not text.head.strip():
            return ()
        if self._endpoint:
            return self._read_upload(text)
        if flag in (None, "json"):
            source = read_json_input(text, column, is_named_so=named == "json")
            if source or flag:
                return self._read_json(text, source or JsonInput(text, None))
        if named == "csv" or (flag is None and (column is not None or looks_like_csv(text))):
            return self._read_csv(CsvTable(text, column))
        if column is not None:
            raise OptionError(f"With --input-format text, {self._name} has no columns. Leave --column out.")
        return self._read_prompts(text)

    def _read_upload(self, text: InputText) -> Iterator[Line]:
        """Only JSON Lines, as at OpenAI: a whole document in memory could be many times the size of the file."""
        yield from self._read_requests(text, None)
        if self.num_lines and not self._has_body:
            example = json.dumps({"custom_id": "1", "url": self._endpoint, "body": {}})
            raise OptionError(f"{self._name} has no request. It must be JSON Lines, with each line like {example}.")

    def _read_prompts(self, text: InputText) -> Iterator[Line]:
        num_padded = 0
        for number, line in text_lines(text.lines()):
            num_padded += line[-1].isspace()
            self._keep_cells({DEFAULT_COLUMN: line})
            yield Line(number, line.encode(errors="surrogateescape"))
        if num_padded:
            logger.warning("%d lines of %s end in a space, which is part of the prompt.", num_padded, self._name)

    def _read_csv(self, table: CsvTable) -> Iterator[Line]:
        self.unit, self.is_table = "Row", True
        yield from self._read_records(table.records())
        self.columns = list(map(_as_unicode, table.columns))

    def _read_json(self, text: InputText, source: JsonInput) -> Iterator[Line]:
        self.unit = "Line" if source.listed is None else "Item"
        if source.has_requests and self.options.column is None:
            yield from self._read_requests(text, source.listed)
        else:
            self.is_table = bool(source.columns)
            yield from self._read_records(source.records(self.options.column))
            self.columns = list(map(_as_unicode, source.columns))

    def _read_requests(self, text: InputText, listed: list[object] | None) -> Iterator[Line]:
        self.kind, self.columns = "requests", []
        if flags := list(self.options.task):
            raise OptionError(f"--{flags[0]} is for prompts, but {self._name} has whole requests. Leave it out.")
        dumped = (json.dumps(value, ensure_ascii=False) for value in listed or ())
        for number, request in text_lines(text.lines() if listed is None else dumped):
            line = Line(number, request.encode(errors="surrogateescape"))
            self._note_names(line)
            self._keep_cells({})
            yield line

    def _read_records(self, records: Iterable[Record]) -> Iterator[Line]:
        self.kind = "records"
        for number, prompt, cells, problem in records:
            if not self._keep_cells(cells):
                problem = f"It has bytes that are not UTF-8. {NOT_UTF8}"
            yield Line(number, msgspec.json.encode({"problem": problem} if problem else {"prompt": prompt}))

    def _keep_cells(self, cells: Json) -> bool:
        """Returns whether they were all UTF-8."""
        given = json.dumps(cells, ensure_ascii=False)
        kept = _as_unicode(given)
        self._cells.write(kept.encode() + b"\n")
        return kept == given

    def _note_names(self, line: Line) -> None:
        with contextlib.suppress(RequestError):
            request = parse_object(line.data)
            if request.get("custom_id") is not None:
                digest = hashlib.blake2b(msgspec.json.encode(request["custom_id"]), digest_size=16).digest()
                if (first := self._first_uses.setdefault(digest, line.number)) != line.number:
                    self.repeats[line.number] = first
            if isinstance(body := request.get("body"), dict):
                self._has_body = True
                if isinstance(body.get("model"), str):
                    self.named_model = self.named_model or body["model"]


def _as_unicode(text: str) -> str:
    return BAD_BYTE.sub("\N{REPLACEMENT CHARACTER}", text)
