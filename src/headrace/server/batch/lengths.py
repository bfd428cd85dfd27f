"""Whether a row depends on the size of the context or the cache, which a resumed run may have changed."""

from headrace.server.batch.journal import Length
from headrace.server.job import Job
from headrace.server.served_model import ServedModel


def length_limit(service: ServedModel) -> int:
    """Where the options cut an output. The default size of the cache is no part of it: that varies with free memory."""
    inputs, options = service.inputs, service.inputs.model.options
    return inputs.max_length if options.kv_cache_tokens or options.kv_cache_memory_bytes else inputs.max_model_len


def length_needed(service: ServedModel, job: Job | None, *, is_truncated: bool) -> Length:
    """Of a finished job. `is_truncated` says that its prompts were cut, if need be, to leave room for max_tokens."""
    limit = service.inputs.max_length
    if job is None:  # a reply that needs no engine may state the limit
        return Length(limit, is_cut=True)
    needed = 0
    for request, choice in zip(job.requests, job.choices, strict=True):
        has_thought_budget = request.grammar is not None and request.grammar.max_thought_tokens is not None
        plans_ahead = is_truncated or has_thought_budget
        num_outputs = request.max_tokens if plans_ahead else len(choice.output.token_ids)
        needed = max(needed, len(request.prompt_token_ids) + num_outputs)
    return Length(min(needed, limit), is_cut=needed >= limit)


def still_holds(service: ServedModel, length: Length) -> bool:
    """A row is never given up for a shorter one only because less memory is free now."""
    has_more_room = length.is_cut and length.num_tokens < service.inputs.max_length
    return length.num_tokens <= length_limit(service) and not has_more_room
