"""The input of `run-batch`: requests in OpenAI's batch format, or plain prompts."""

import contextlib
import hashlib
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec

from headrace.core.checks import show
from headrace.core.errors import OptionError, RequestError
from headrace.core.text_files import open_text, text_lines
from headrace.server import limits
from headrace.server.batch.full_disk import no_temporary_room
from headrace.server.json_body import parse_object
from headrace.server.protocols.common import Json, Reply, check
from headrace.server.protocols.routes import ROUTES
from headrace.server.served_model import ServedModel


class Line(NamedTuple):
    number: int
    data: bytes  # UTF-8, unless the line is bad


class BatchFile:
    """`defaults` are body fields for requests that lack them; with `chat`, a plain prompt is a user's message."""

    def __init__(self, path: Path, defaults: Json, *, chat: bool) -> None:
        self.path = path
        self.num_lines = 0
        self.named_model: str | None = None
        self.defaults = defaults
        self.chat = chat
        self.repeats: dict[int, int] = {}  # for a line whose custom_id is taken, the line that took it
        self._first_uses: dict[bytes, int] = {}
        # The lines are read several times, and the input may be a pipe or change meanwhile.
        try:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
            self.is_json = self._copy_lines()
        except OSError as error:
            raise no_temporary_room(error) from None

    def _copy_lines(self) -> bool:
        """Returns whether they are JSON, though some may be broken."""
        path = self.path
        num_objects, has_batch_keys = 0, False
        for line in _read_lines(path):
            start = line.data.strip()
            if not self.num_lines and (start in (b"[", b"{") or start.startswith(b'[{"')):
                raise OptionError(f"{path} is one JSON document. Save it as JSON Lines, with one request on each line.")
            self._copy.write(b"%d %s\n" % line)
            self.num_lines += 1
            if start.startswith(b"{"):
                num_objects += 1
                has_batch_keys = has_batch_keys or b'"body"' in start or b'"custom_id"' in start
                self._note_names(line)
        if not self.num_lines:
            raise OptionError(f"{path} has no requests. Put one on each line.")
        self._copy.flush()
        return has_batch_keys or 2 * num_objects > self.num_lines

    def close(self) -> None:
        self._copy.close()

    def lines(self) -> Iterator[Line]:
        """For one reader at a time."""
        self._copy.seek(0)
        for record in self._copy:
            number, _, data = record[:-1].partition(b" ")
            yield Line(int(number), data)

    def request(self, line: Line) -> Json:
        if self.is_json:
            return parse_object(line.data)
        try:
            text = line.data.decode()
        except UnicodeDecodeError as error:
            raise RequestError(f"Byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
        if self.chat:
            return {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": text}]}}
        return {"url": "/v1/completions", "body": {"prompt": text, "max_tokens": self.defaults.get("max_tokens", 256)}}

    def prepare(self, service: ServedModel, line: Line, request: Json) -> Reply | Json:
        if self.is_json and (first := self.repeats.get(line.number)):
            raise RequestError(
                f"custom_id {show(request['custom_id'])} is already used on line {first}. Make it unique."
            )
        check.choice("method", request.get("method", "POST"), ["POST"])
        route = ROUTES[check.choice("url", request.get("url"), ROUTES)]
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

    def _note_names(self, line: Line) -> None:
        with contextlib.suppress(RequestError):
            request = parse_object(line.data)
            if request.get("custom_id") is not None:
                digest = hashlib.blake2b(msgspec.json.encode(request["custom_id"]), digest_size=16).digest()
                if (first := self._first_uses.setdefault(digest, line.number)) != line.number:
                    self.repeats[line.number] = first
            if isinstance(body := request.get("body"), dict) and isinstance(body.get("model"), str):
                self.named_model = self.named_model or body["model"]


def _read_lines(path: Path) -> Iterator[Line]:
    """Those that are not blank. One that is not UTF-8 is kept, to get an error row of its own."""
    try:
        with path.open("rb") as file:
            for number, line in text_lines(_bounded_lines(open_text(file, "surrogateescape"), path)):
                yield Line(number, line.encode(errors="surrogateescape"))
    except UnicodeError as error:
        raise OptionError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}. Check --input-file.") from None


def _bounded_lines(text: TextIO, path: Path) -> Iterator[str]:
    """A line that is too long is refused before all of it is in memory."""
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_BODY_BYTES + 1), ""), 1):
        if len(line.removesuffix("\n").encode(errors="surrogateescape")) > limits.MAX_BODY_BYTES:
            raise OptionError(
                f"Line {number} of {path} is longer than the limit of {limits.MAX_BODY_BYTES} bytes. "
                "Put one request on each line."
            )
        yield line
