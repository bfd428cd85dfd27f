"""/infill, as llama.cpp's server has it for editors."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import pydantic

from headrace.core.checks import Range
from headrace.core.outputs import CompletionOutput
from headrace.core.schema import Items, Schema, Sized, Unchecked, Within
from headrace.frontend.infill import OtherFile
from headrace.frontend.outputs import Progress
from headrace.frontend.reply import Choice
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.common import GenerationBody, Json, StreamableReply, event
from headrace.server.served_model import ServedModel, num_bytes_of
from headrace.text.line_limits import LineLimits

_OUR_NAMES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_INFILL_MIN_P = 0.2  # stands for llama.cpp's infill sampler, which drops the tokens below that probability
_MAX_RESERVED_TOKENS = 1024  # that a long prompt is cut to leave for the output
_MAX_FIELDS = 64


class Extra(Schema):
    filename: str = "tmp"
    text: str


class InfillBody(GenerationBody):
    """`prompt` is the end of the prefix: editors send the cursor's line in it."""

    unsupported: ClassVar[tuple[str, ...]] = (
        *GenerationBody.unsupported,
        *("dry_multiplier", "dynatemp_range", "lora", "mirostat", "n_probs", "xtc_probability"),
        "truncate_prompt_tokens",
    )

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[Extra], Sized("file", limits.MAX_MESSAGES)] | None = None
    prompt: str = ""
    n_predict: Annotated[int, Within(Range(int, -1))] = -1
    n_cmpl: Annotated[int, Within(Range(int, 1, limits.MAX_N))] = pydantic.Field(
        1, validation_alias=pydantic.AliasChoices("n_cmpl", "n")
    )
    n_indent: Annotated[int, Within(Range(int, 0))] = 0
    t_max_predict_ms: float = 0
    repeat_penalty: Annotated[float, Within(Range(float, 0, above=True))] | None = None
    samplers: Unchecked[list[str] | None] = None
    return_tokens: bool = False
    response_fields: Annotated[Items[str], Sized("field", _MAX_FIELDS)] | None = None
    # These tell llama.cpp how to use its cache, and change no result.
    cache_prompt: Unchecked[bool | None] = None
    id_slot: Unchecked[int | None] = None
    t_max_prompt_ms: Unchecked[float | None] = None

    def sets(self, parameter: str) -> bool:
        return super().sets(parameter) or parameter in self.renamed()

    def renamed(self) -> Json:
        """What llama.cpp's own fields ask of `SamplingParams`."""
        values = {ours: value for name, ours in _OUR_NAMES.items() if (value := getattr(self, name)) not in (None, -1)}
        if self.min_p is None and isinstance(self.samplers, list) and "infill" in self.samplers:
            values["min_p"] = _INFILL_MIN_P
        return values


def prepare(served: ServedModel, body: InfillBody) -> "InfillReply":
    served.inputs.model.task.require("generate")
    params = served.with_overrides(body.sampling_params(None, n=body.n_cmpl, **body.renamed()), body)
    prefix, files = (
        body.input_prefix + body.prompt,
        [OtherFile(one.filename, one.text) for one in body.input_extra or ()],
    )
    served.check_text(sum(map(num_bytes_of, [prefix, body.input_suffix, *(text for file in files for text in file)])))
    length = served.inputs.prompts.max_length
    # A request for no tokens warms the cache for a later one, so the room must not depend on how many are asked for.
    room = length - min(length // 4, _MAX_RESERVED_TOKENS)
    prompt, is_cut = served.inputs.prompts.read_project(prefix, body.input_suffix, files, room)
    seconds = body.t_max_predict_ms / 1000 if body.t_max_predict_ms > 0 else math.inf
    line_limits = LineLimits(min_indent=body.n_indent, max_seconds=seconds)
    job = served.prompts_job([replace(prompt, cache_salt=body.cache_salt)], params, line_limits)
    return InfillReply(job, served, body, is_cut=is_cut)


class InfillReply(StreamableReply):
    def __init__(self, job: Job, served: ServedModel, body: InfillBody, *, is_cut: bool) -> None:
        super().__init__(job, served.model_name(body.model), stream=body.stream)
        self._body = body
        self._is_cut = is_cut
        self._max_length = served.inputs.max_length

    def whole(self) -> Any:
        """Several completions make a list."""
        results = [self._result(choice) for choice in self.job.choices]
        return results if len(results) > 1 else results[0]

    def events(self, progress: Progress) -> Iterator[bytes]:
        choice, delta = progress.choice, progress.delta
        if delta.token_ids or delta.text:
            yield event(self._part(choice, delta.text, delta.token_ids))
        if delta.finished():
            yield event(self._result(choice))

    def closing_events(self) -> Iterable[bytes]:
        return ()

    def error_events(self, error: ApiError) -> Iterable[bytes]:
        return [event(error.openai())]

    def _part(self, choice: Choice, text: str, token_ids: list[int]) -> Json:
        return {
            "index": choice.index,
            "content": text,
            "tokens": token_ids,
            "stop": False,
            "id_slot": 0,
            "tokens_predicted": len(choice.output.token_ids),
            "tokens_evaluated": self.job.num_prompt_tokens,
        }

    def _result(self, choice: Choice) -> Json:
        """In a stream, the earlier events have had the text."""
        body, output, params = self._body, choice.output, self.job.generations[0].params
        token_ids = output.token_ids if body.return_tokens and not self.stream else []
        result = self._part(choice, "" if self.stream else output.text, token_ids) | {
            "stop": True,
            "model": self.model,
            "generation_settings": {
                "n_ctx": self._max_length,
                "n_predict": -1 if params.max_tokens is None else params.max_tokens,
                "stop": params.stop or [],
            },
            "prompt": choice.result.prompt,
            "has_new_line": "\n" in output.text,
            "truncated": self._is_cut,
            "stop_type": _stop_type(output),
            "stopping_word": output.stop_reason if isinstance(output.stop_reason, str) else "",
            "tokens_cached": self.job.num_cached_tokens,
            "timings": self._timings(choice),
        }
        return _selected(result, body.response_fields) if body.response_fields else result

    def _timings(self, choice: Choice) -> Json:
        job, now = self.job, time.monotonic()
        began = job.generations[0].began_at or now
        timings: Json = {"cache_n": job.num_cached_tokens}
        for name, count, seconds in (
            ("prompt", job.num_prompt_tokens - job.num_cached_tokens, began - job.arrived),
            ("predicted", len(choice.output.token_ids), now - began),
        ):
            timings[f"{name}_n"] = count
            timings[f"{name}_ms"] = 1000 * seconds
            timings[f"{name}_per_token_ms"] = 1000 * seconds / count if count else 0.0
            timings[f"{name}_per_second"] = count / seconds if seconds else 0.0
        return timings


def _stop_type(output: CompletionOutput) -> str:
    if output.finish_reason != "stop":
        return "limit"
    return "word" if isinstance(output.stop_reason, str) else "eos"


def _selected(result: Json, paths: list[str]) -> Json:
    """Each under its whole path, such as timings/prompt_n. One that leads nowhere is left out."""
    selected = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
