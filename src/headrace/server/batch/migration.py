"""Takes over the rows of a version 1 journal.

Its keys hash the `repr` of a line and of the settings, which is spelled out here as it was then. The settings include
a fingerprint that is no longer computed, but each completion carries its own. A key that matches therefore shows that
the line and the flags are unchanged, and running some rows again shows whether the model is.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from itertools import product
from typing import Any

from headrace.core.log import logger
from headrace.server.batch.input_file import BatchFile, Line
from headrace.server.batch.journal import Journal, Length, is_error
from headrace.server.batch.lengths import length_limit
from headrace.server.batch.row_keys import RowKeys, changed_result_options
from headrace.server.protocols.common import Json
from headrace.server.served_model import ServedModel

RunLine = Callable[[Line], Awaitable[tuple[Json, Length]]]

# Two precisions of one model choose the same token most of the time, but almost never give it the same logprob.
_ENOUGH_TOKENS = 1024
_TOKENS_PER_LOGPROB = 128

_FINGERPRINT = re.compile(rb'"system_fingerprint":"(fp_[0-9a-f]{12})"')
_OLD_RESULT_OPTIONS = {"seed", "lora_dtype"}
_OLD_SAMPLING_ORDER = (
    *("n", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("seed", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("include_stop_str_in_output", "skip_special_tokens"),
)


class Migration:
    """It writes nothing: a row stays where it is, and the journal learns its new key for this run."""

    def __init__(self, journal: Journal, batch: BatchFile, keys: RowKeys, service: ServedModel) -> None:
        self._journal = journal
        self._batch = batch
        self._keys = keys.by_number
        self._service = service
        self._engine_options = service.inputs.model.options

    async def run(self, run_line: RunLine) -> None:
        kept: dict[bytes, bytes] = {}
        has_old_flags = not self._batch.options.task and self._batch.kind != "records"
        if has_old_flags and changed_result_options(self._engine_options).keys() <= _OLD_RESULT_OPTIONS:
            for setting in self._old_settings():
                kept |= await self._proven_rows(setting, run_line)
        for key, old_key in kept.items():
            self._journal.rename(old_key, key)
        num_rows = len(self._journal.old_keys)
        logger.info("Of %d rows from an earlier release, %d are shown to come from this model.", num_rows, len(kept))

    async def _proven_rows(self, setting: bytes, run_line: RunLine) -> dict[bytes, bytes]:
        """The old key of each row that is this model's, by its new key."""
        found: dict[bytes, bytes] = {}
        witnesses: dict[Line, Any] = {}  # the choices of the rows that run again
        evidence = 0
        for line, old_key, row in self._rows_made_with(setting):
            found[self._keys[line.number]] = old_key
            if evidence < _ENOUGH_TOKENS and self._is_repeatable(line):
                body = json.loads(row)["response"]["body"]
                if "choices" in body and (num_tokens := _evidence_in(body)):
                    witnesses[line] = body["choices"]
                    evidence += num_tokens
        rows = await asyncio.gather(*map(run_line, witnesses))
        for choices, (again, _) in zip(witnesses.values(), rows, strict=True):
            if again["error"] or not _agrees(choices, again["response"]["body"]["choices"]):
                return {}
        if evidence < _ENOUGH_TOKENS:
            return {key: found[key] for key in (self._keys[line.number] for line in witnesses)}
        return found

    def _rows_made_with(self, setting: bytes) -> Iterator[tuple[Line, bytes, bytes]]:
        """Each with its line and its old key. Errors are left out, since this release may accept their requests."""
        batch = self._batch
        others = f"{setting!r}, {_in_old_order(batch.defaults)!r}, {batch.options.chat}, {batch.kind == 'requests'}"
        for line in batch.lines():
            spelled = f"(Line(number={line.number}, data={line.data!r}), {others})"
            key = hashlib.blake2b(spelled.encode(), digest_size=16).hexdigest().encode()
            if key in self._journal.old_keys and line.number not in batch.repeats:
                row = self._journal.read(key)
                if not is_error(row):
                    yield line, key, row

    def _old_settings(self) -> Iterator[bytes]:
        """The digests that the present flags could have had."""
        service, options = self._service, self._service.options
        matches = (_FINGERPRINT.search(self._journal.read(key)) for key in self._journal.old_keys)
        fingerprints = {match[1].decode() for match in matches if match}
        max_lengths = {service.inputs.max_length, length_limit(service)}
        path = self._engine_options.model
        spellings = sorted({path, path.rstrip("/"), path.rstrip("/") + "/"})
        all_names = [options.served_model_name] if options.served_model_name else [[name] for name in spellings]
        spelled_options = (
            f"ServiceOptions(served_model_name={options.served_model_name!r}, max_logprobs={options.max_logprobs}, "
            f"default_chat_template_kwargs={options.default_chat_template_kwargs!r}, "
            f"lora_modules={options.lora_modules!r})"
        )
        adapters = {name: adapter.ref.digest for name, adapter in service.adapters.by_name.items()}
        tokenization = service.inputs.tokenization
        template = None if tokenization.tokenizer is None else tokenization.tokenizer.chat_template
        defaults = _in_old_order(tokenization.sampling_defaults)
        for fingerprint, names, max_length in product(sorted(fingerprints), all_names, sorted(max_lengths)):
            served = f"{fingerprint!r}, {names!r}, {max_length}, {spelled_options}"
            rest = f"{adapters!r}, {defaults!r}, {self._engine_options.seed}"
            yield hashlib.blake2b(f"(({served}, {template!r}), {rest})".encode()).digest()

    def _is_repeatable(self, line: Line) -> bool:
        body = self._service.inputs.tokenization.sampling_defaults | self._batch.body(line, self._batch.request(line))
        return body.get("temperature") == 0 or body.get("seed", -1) != -1


def _in_old_order(values: Json) -> Json:
    return {name: values[name] for name in _OLD_SAMPLING_ORDER if name in values} | values


def _evidence_in(body: Json) -> int:
    """How much a completion shows of its model, counted in tokens."""
    return int(body["usage"]["completion_tokens"]) + _TOKENS_PER_LOGPROB * len(set(_floats_in(body["choices"])))


def _floats_in(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _floats_in(part)


def _agrees(old: Any, new: Any) -> bool:
    """The ids of tool calls are random, and this release may have further fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(name == "id" or _agrees(value, new.get(name)) for name, value in old.items())
    if isinstance(old, list) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_agrees, old, new))
    return bool(old == new)
