"""The requests that only name a model, and the fields that the others share."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic

from headrace.core.checks import Range, show
from headrace.core.durations import EXPECTED_DURATION, duration_seconds
from headrace.core.sampling_params import SamplingParams
from headrace.core.schema import Expected, FirstOf, Sized, Unchecked, Within
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.protocols import fields
from headrace.server.protocols.common import (
    Body,
    BodyType,
    GenerationBody,
    Json,
    Lending,
    ScheduledBody,
    thinking_variables,
)
from headrace.server.protocols.ollama.abilities import can_think
from headrace.server.protocols.ollama.options import OllamaOptions
from headrace.server.served_model import ServedModel

_MAX_TOP_LOGPROBS = 20


def _seconds(given: Any) -> float:
    if (seconds := duration_seconds(given)) is None:
        raise Expected(EXPECTED_DURATION)
    return seconds


_KeepAlive = Annotated[
    float,
    pydantic.BeforeValidator(_seconds),
    pydantic.WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string", "pattern": "^-?([0-9]+(ms|s|m|h))+$"}]}),
]
_Format = Annotated[Literal["", "json"] | fields.JsonSchema, FirstOf('"json" or a JSON schema', kinds=(str, dict))]
_Think = Annotated[
    pydantic.StrictBool | Literal["low", "medium", "high", "max"],
    FirstOf('true, false, "low", "medium", "high" or "max"', kinds=(bool, str)),
]


def lowercased(data: Json) -> Json:
    """Go reads a field's name in any case, so programs in C# and PowerShell get by with Model and Prompt."""
    return {name.lower(): value for name, value in data.items()}


class NamedBody(Body):
    """Older clients send `name`."""

    model: Annotated[str, Sized("character", limits.MAX_PATH_CHARACTERS, may_be_empty=False)] = pydantic.Field(
        validation_alias=pydantic.AliasChoices("model", "name")
    )

    @classmethod
    def read(cls: type[BodyType], data: Json) -> BodyType:
        """Go's client sends both, and one of them empty."""
        return super().read({name: value for name, value in lowercased(data).items() if value != ""})


class OllamaShowBody(NamedBody):
    verbose: Unchecked[bool | None] = None


class OllamaPullBody(NamedBody):
    stream: bool = True
    insecure: Unchecked[bool | None] = None  # as in Ollama, it changes nothing


class _LendingBody(ScheduledBody):
    keep_alive: _KeepAlive | None = None


class OllamaBody(_LendingBody):
    options: OllamaOptions = pydantic.Field(default_factory=lambda: OllamaOptions.read({}))
    truncate: bool = True

    @classmethod
    def read(cls: type[BodyType], data: Json) -> BodyType:
        return super().read(lowercased(data))

    @classmethod
    def lending(cls, data: Json) -> Lending:
        data = lowercased(data)
        body = _LendingBody.read({name: data.get(name) for name in ("model", "keep_alive")})
        return Lending(body.model or None, body.keep_alive, body.keep_alive == 0 and cls.is_empty(data))

    @classmethod
    def is_empty(cls, data: Json) -> bool:
        """Whether the request has nothing to compute, and so only loads or unloads its model."""
        raise NotImplementedError

    @classmethod
    def unloaded(cls, data: Json) -> Json:
        return cls.empty_reply(lowercased(data).get("model") or "", "unload")

    @classmethod
    def empty_reply(cls, model: str, done_reason: str) -> Json:
        raise NotImplementedError

    def reply_name(self, served: ServedModel) -> str:
        """Clients look for the name as they spelled it."""
        return self.model or served.model_names[0]


class AnswerBody(OllamaBody, GenerationBody):
    """Of a request for text."""

    unsupported: ClassVar[tuple[str, ...]] = (*GenerationBody.unsupported, "truncate_prompt_tokens")

    stream: bool = True
    format: _Format | None = None
    think: _Think | None = None
    shift: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Within(Range(int, 0, _MAX_TOP_LOGPROBS))] = 0
    only_renders: bool = pydantic.Field(False, validation_alias=pydantic.AliasChoices("_debug_render_only"))

    def params(self, served: ServedModel) -> SamplingParams:
        served.inputs.model.task.require("generate")
        body = self.model_copy(update=self.options.sampling_fields(served))
        response_format = None
        if self.format == "json":
            response_format = fields.PlainFormat.read({"type": "json_object"})
        elif isinstance(self.format, fields.JsonSchema):
            response_format = fields.PlainFormat.read({"type": "json_object", "schema": self.format.given})
        params = body.sampling_params(response_format, logprobs=self.top_logprobs if self.logprobs else None)
        return served.with_overrides(params, body)

    def template_variables(self, served: ServedModel) -> Json:
        """As in Ollama, a model that can think does so by default, whatever its template's own default is."""
        if self.think is None:
            return {"enable_thinking": served.options.template_defaults.get("enable_thinking", True)}
        if self.think and not can_think(served.inputs.prompts):
            message = f"The model {show(self.reply_name(served))} does not support thinking. Leave think out."
            raise ApiError(400, message, param="think")
        return {"enable_thinking": self.think} if isinstance(self.think, bool) else thinking_variables(self.think)
