"""Samples token sequences from a file of text, JSON Lines or one JSON list."""

import json
import random
from pathlib import Path
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import OptionError, RequestError
from headrace.core.log import logger
from headrace.core.text_files import MAX_CORPUS_BYTES, read_text, text_lines
from headrace.loading.op_runner import random_sequences
from headrace.text.tokenizer import Tokenizer

SEQUENCE_TOKENS = 512
_RANDOM_LENGTH = 128
_MIN_TOKENS = 256
_PIECE_CHARACTERS = 8192
_TEXT_FIELDS = ("text", "content", "prompt", "completion", "instruction", "input", "output")


def sample_sequences(path: Path, tokenizer: Tokenizer, num_tokens: int, length: int, seed: int) -> list[list[int]]:
    """Each has `length` tokens, but for the last. Only the pieces that are drawn are tokenised."""
    pieces = [
        document[first : first + _PIECE_CHARACTERS]
        for document in _documents(path, tokenizer)
        for first in range(0, len(document), _PIECE_CHARACTERS)
    ]
    random.Random(seed).shuffle(pieces)
    tokens: list[int] = []
    while pieces and len(tokens) < num_tokens:
        tokens += tokenizer.encode(pieces.pop(), add_special_tokens=False)
    if len(tokens) < min(num_tokens, _MIN_TOKENS):
        raise OptionError(
            f"{path} is too little calibration text: it has {len(tokens)} tokens, and --calibration-tokens is "
            f"{num_tokens}. Give it more text, or use --method rtn, which needs none."
        )
    if len(tokens) < num_tokens:
        logger.warning(
            "%s has only %d tokens of calibration text, where %d were asked for. "
            "All of it is used, but more would give a better checkpoint.",
            *(path, len(tokens), num_tokens),
        )
    return tokenizer.windows(tokens[:num_tokens], length)


def with_random_tokens(sample: list[list[int]], vocab_size: int, seed: int) -> list[list[int]]:
    """A third as many again. They wake channels that one kind of text leaves asleep, and that other kinds need."""
    length = min(_RANDOM_LENGTH, len(sample[0]))
    return sample + random_sequences(sum(map(len, sample)) // 3 // length, length, vocab_size, seed)


def _documents(path: Path, tokenizer: Tokenizer) -> list[str]:
    text = read_text(path.expanduser(), OptionError, MAX_CORPUS_BYTES).strip()
    lines = list(text_lines(text.split("\n")))
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if is_json and text.startswith("[") and isinstance(listed := _parse(text), list):
        rows = ((f"Item {number}", row, row) for number, row in enumerate(listed, 1))
    elif is_json or (lines and isinstance(_parse(lines[0][1]), dict)):
        rows = ((f"Line {number}", line, _parse(line)) for number, line in lines)
    else:
        return [text]
    documents = []
    for place, shown, row in rows:
        try:
            documents.append(_document(row, tokenizer) + "\n")
        except RequestError as error:
            raise OptionError(f"{place} of {path}, {show(shown)}, cannot be used. {error}") from None
    return documents


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _document(row: Any, tokenizer: Tokenizer) -> str:
    if row is None:
        raise RequestError("It is null, or not valid JSON. Repair it, or give plain text a name that ends in .txt.")
    if isinstance(row, dict) and "messages" in row:
        return tokenizer.render_chat(row["messages"], {"add_generation_prompt": False})
    parts = [row.get(name) for name in _TEXT_FIELDS] if isinstance(row, dict) else [row]
    if not (texts := [part for part in parts if isinstance(part, str)]):
        raise RequestError(f"Make it a JSON string, or an object with messages or with {', '.join(_TEXT_FIELDS)}.")
    return Checker(RequestError).text("Its text", "\n".join(texts))
