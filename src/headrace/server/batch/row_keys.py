"""The keys under which a journal holds rows. Whatever could change a row is part of its key, so none is ever stale."""

import hashlib
import json
from collections import Counter
from collections.abc import Container

from headrace.core.errors import RequestError
from headrace.core.options import EngineOptions
from headrace.server.batch.input_file import BatchFile, Line
from headrace.server.batch.media_keys import media_key
from headrace.server.hosting.names import match_name
from headrace.server.protocols.common import Json
from headrace.server.served_model import ServedModel

# The engine options that can change a row, other than through the fingerprint or the facts in `RowKeys`.
# One that has its default is left out of the key, so adding a name here orphans no journal.
RESULT_OPTIONS = (
    "seed",
    "lora_dtype",
    "override_generation_config",
    "pooler_config",
    "parse_special_tokens",
    "structured_outputs_config",
    "logprobs_mode",
)


def changed_result_options(options: EngineOptions) -> Json:
    usual = EngineOptions(model=options.model)
    return {name: getattr(options, name) for name in RESULT_OPTIONS if getattr(options, name) != getattr(usual, name)}


class RowKeys:
    """A key holds nothing that leaves its row as it is, such as where the line stands or how the model's path is spelt.

    The length of the context is judged for each row, in lengths.py.
    """

    def __init__(self, batch: BatchFile, service: ServedModel, numbers: Container[int] | None = None) -> None:
        self._batch = batch
        self._service = service
        self.by_number: dict[int, bytes] = {}  # in the order of the lines
        self.unnamed: set[int] = set()  # the numbers of those without a custom_id
        setting = hashlib.blake2b(json.dumps(self._setting(), sort_keys=True).encode()).digest()
        num_seen: Counter[bytes] = Counter()  # equal lines are each sampled for themselves
        for line in batch.lines():
            if numbers is not None and line.number not in numbers:
                continue
            content = hashlib.blake2b(setting + line.data, digest_size=16).digest()
            num_seen[content] += 1
            context = json.dumps([num_seen[content], line.number in batch.repeats, *self._read(line)]).encode()
            self.by_number[line.number] = hashlib.blake2b(content + context, digest_size=16).hexdigest().encode()

    def _setting(self) -> Json:
        batch, service = self._batch, self._service
        tokenization = service.inputs.tokenization
        task, tokenizer = tokenization.model.task, tokenization.tokenizer
        bans = {"banned_runs": tokenization.banned_runs} if tokenization.banned_runs else {}
        # Left out where they are unused, as `RESULT_OPTIONS` are. The order of a schema's keys is that of the output's.
        prompts = {
            "are_records": batch.kind == "records",
            "task": batch.options.task and json.dumps(batch.options.task),
        }
        return {
            "fingerprint": service.fingerprint,
            "engine_options": changed_result_options(tokenization.model.options),
            "chat_templates": []
            if tokenizer is None
            else [tokenizer.chat_template, tokenizer.template_for(tools=True)],
            "template_variables": json.dumps(service.options.template_defaults),  # a template can see their order
            "model_defaults": tokenization.sampling_defaults | tokenization.other_defaults | bans,
            "pooling": [
                task.modes,
                task.normalize,
                task.reranker is not None,
                *filter(None, [task.files.digest, task.activation]),
            ],
            "body_defaults": batch.defaults,
            "lines": "requests" if batch.kind == "requests" else "messages" if batch.options.chat else "prompts",
            **{name: part for name, part in prompts.items() if part},
        }

    def _read(self, line: Line) -> list[object]:
        """What the line's model, seed and media come to. Nothing if the line is bad."""
        try:
            request = self._batch.request(line)
            body = self._batch.body(line, request)
        except RequestError:
            return []
        if request.get("custom_id") is None:
            self.unnamed.add(line.number)
        is_greedy = (self._service.inputs.tokenization.sampling_defaults | body).get("temperature") == 0
        seed = None if is_greedy else body.get("seed")
        return [self._model_of(body.get("model")), seed, *media_key(self._service.inputs, body)]

    def _model_of(self, asked: object) -> object:
        service = self._service
        if not asked:
            return service.model_names[0] if service.options.served_model_name else None  # the row states it
        name = match_name(str(asked), [*service.model_names, *service.adapters.by_name])
        if adapter := service.adapters.by_name.get(name or ""):
            return adapter.identity
        return name is not None
