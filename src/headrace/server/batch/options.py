"""The flags of `run-batch` that say how to read its input, and what to ask about each prompt."""

import io
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import OptionError, RequestError
from headrace.core.log import logger
from headrace.core.options import option
from headrace.core.text_files import parse_json, read_text, without_code_fence

_check = Checker(OptionError)

# Where OpenAI's and Anthropic's formats and tools keep a schema.
_SCHEMA_HOLDERS = ("json_schema", "function", "schema", "parameters", "input_schema")
_SCHEMA_KEYWORDS = ("properties", "items", "prefixItems", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")
_JSON_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")


@dataclass(kw_only=True)
class BatchOptions:
    column: str | None = option(None, "The column of a CSV or JSON file that has the prompts. Default: prompt.")
    chat: bool = option(False, "Send the prompts as users' messages, not as raw text.")
    system: str | None = option(None, "A system message to put before each prompt. It implies --chat.")
    system_file: str | None = option(None, "A file that has the system message.")
    schema: str | None = option(None, "A JSON schema for the outputs, or a file that has one.")
    labels: list[str] | None = option(None, "Give each prompt a probability for each of these: --labels yes,no.")
    input_format: str | None = option(None, "csv, json or text. Default: by the file's name and content.")
    input_encoding: str | None = option(None, "Of an input that is not Unicode, such as cp1252.")
    output_format: str | None = option(None, "csv, tsv, json or jsonl. Default: by the file's name, or jsonl.")

    def __post_init__(self) -> None:
        if self.input_format is not None:
            _check.choice("--input-format", self.input_format, ("csv", "json", "text"))
        if self.output_format is not None:
            _check.choice("--output-format", self.output_format, ("csv", "tsv", "json", "jsonl"))
        try:
            io.TextIOWrapper(io.BytesIO(), self.input_encoding or "utf-8")
        except LookupError:
            _check.refuse("--input-encoding", self.input_encoding, "the name of an encoding, such as cp1252")
        if self.labels and self.schema is not None:
            raise OptionError("--labels and --schema ask for different outputs. Give one of them.")
        self.labels = _listed_labels(self.labels) if self.labels else None
        self.system_message = self._system_message()
        self.json_schema = None if self.schema is None else _read_schema(self.schema)
        self.chat = self.chat or self.system_message is not None

    @property
    def task(self) -> dict[str, Any]:
        """Whichever of the system message, the schema and the labels are given."""
        parts = {"system": self.system_message, "schema": self.json_schema, "labels": self.labels}
        return {name: part for name, part in parts.items() if part is not None}

    def _system_message(self) -> str | None:
        if self.system_file is None:
            if self.system and os.path.isfile(self.system):
                logger.warning("The system message is the text %s. --system-file reads a file.", show(self.system))
            return _check.text("--system", self.system) if self.system else None
        if self.system is not None:
            raise OptionError("--system and --system-file both give the system message. Give one of them.")
        if not (message := read_text(Path(self.system_file).expanduser(), OptionError).strip()):
            raise OptionError(f"{self.system_file} is empty. Put the system message in it.")
        return message


def _listed_labels(given: list[str]) -> list[str]:
    """One label alone would always win, so a single value is a list: in JSON, or with commas."""
    from headrace.frontend.labels import checked_labels

    labels: Any = given
    if len(given) == 1 and given[0].lstrip().startswith("["):
        labels = parse_json(given[0], "--labels", OptionError)
    elif all(left.endswith(",") or right.startswith(",") for left, right in itertools.pairwise(given)):
        # It is one value, or the shell has split `--labels a, b,c` at the spaces beside its commas.
        labels = [label.strip() for label in "".join(given).split(",")]
    if len(labels) < 2:
        raise OptionError(f"--labels has only {show(labels)}. Give at least two, as in --labels yes,no.")
    try:
        return checked_labels(labels)
    except RequestError as error:
        raise OptionError(f"--labels cannot be used: {error}") from None


def _read_schema(given: str) -> dict[str, Any]:
    if given.lstrip().startswith("{"):
        origin, text = "--schema", given
    else:
        origin, text = given, without_code_fence(read_text(Path(given).expanduser(), OptionError))
    schema = whole = parse_json(text, origin, OptionError)
    while isinstance(schema, dict):
        kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        if any(kind in _JSON_TYPES for kind in kinds) or any(keyword in schema for keyword in _SCHEMA_KEYWORDS):
            # Without a type, any number or string would be valid too, which nobody means.
            return {"type": "object"} | schema if "properties" in schema else schema
        schema = next((schema[key] for key in _SCHEMA_HOLDERS if key in schema), None)
    example = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    raise OptionError(f"{origin} has {show(whole)}, which is not a JSON schema. Give one like {json.dumps(example)}.")
