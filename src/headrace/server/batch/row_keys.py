"""The keys under which a journal holds rows. Whatever could change a row is part of its key, so none is ever stale."""

import hashlib
import json

from headrace.core.options import EngineOptions
from headrace.server.batch.input_file import BatchFile, Line
from headrace.server.protocols.common import Json
from headrace.server.served_model import ServedModel

# The engine options that can change a row, other than through the fingerprint or the facts in `RowKeys`.
# One that has its default is left out of the key, so adding a name here orphans no journal.
RESULT_OPTIONS = (
    "tokenizer",
    "seed",
    "lora_dtype",
    "tokenizer_revision",
    "override_generation_config",
    "pooler_config",
    "parse_special_tokens",
    "logprobs_mode",
)


def changed_result_options(options: EngineOptions) -> Json:
    usual = EngineOptions(model=options.model)
    return {name: getattr(options, name) for name in RESULT_OPTIONS if getattr(options, name) != getattr(usual, name)}


def length_limit(service: ServedModel, options: EngineOptions) -> int:
    """Where the options cut an output. The default size of the cache is no part of it: that varies with free memory."""
    max_model_len = service.inputs.max_model_len
    return min(max_model_len, options.kv_cache_tokens or max_model_len)


class RowKeys:
    def __init__(self, batch: BatchFile, service: ServedModel, engine_options: EngineOptions) -> None:
        tokenization = service.inputs.tokenization
        task, tokenizer = tokenization.model.task, tokenization.tokenizer
        templates = [] if tokenizer is None else [tokenizer.chat_template, tokenizer.template_for(tools=True)]
        setting = {
            "fingerprint": service.fingerprint,
            "engine_options": changed_result_options(engine_options),
            "model_names": service.model_names,
            "adapters": {name: adapter.ref.digest for name, adapter in service.adapters.by_name.items()},
            "length_limit": length_limit(service, engine_options),
            "max_logprobs": service.options.max_logprobs,
            "chat_templates": templates,
            "template_variables": json.dumps(service.options.template_defaults),  # a template can see their order
            "end_ids": [sorted(tokenization.end_ids), sorted(tokenization.chat_end_ids)],
            "model_defaults": tokenization.sampling_defaults,
            "pooling": [task.modes, task.normalize, task.reranker is not None],
            "body_defaults": batch.defaults,
            "lines": "requests" if batch.is_json else "messages" if batch.chat else "prompts",
        }
        self._setting = hashlib.blake2b(json.dumps(setting, sort_keys=True).encode()).digest()
        self._repeats = batch.repeats

    def of(self, line: Line) -> bytes:
        place = b"%d %d " % (line.number, self._repeats.get(line.number, 0))
        return hashlib.blake2b(self._setting + place + line.data, digest_size=16).hexdigest().encode()
