"""What the APIs share: reading a body, the sampling fields, and the interface of a reply."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec
import pydantic

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.log import log_rarely
from headrace.core.request import PRIORITY_RANGE
from headrace.core.sampling_params import MAX_BAD_WORDS, MAX_WORD_CHARACTERS, RANGES, SamplingParams
from headrace.core.schema import FieldError, Items, Schema, Sized, Verbatim, Within
from headrace.core.structured import StructuredOutputsParams
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.outputs import Progress
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols import fields
from headrace.text.grammar import check_size

Json = dict[str, Any]
BodyType = TypeVar("BodyType", bound="Body")

check = Checker(RequestError)

_BadWord = Annotated[str, Sized("character", MAX_WORD_CHARACTERS, may_be_empty=False)]
_AllowedIds = Annotated[Items[fields.TokenId], Sized("token id", limits.MAX_LISTED_TOKENS, may_be_empty=False)]
_OTHER_NAMES = {"max_tokens": ("max_completion_tokens", "max_output_tokens"), "stop": ("stop_sequences",)}
# Fields that only label or route a request, which are passed over without a notice.
_LABELS = frozenset(
    ["metadata", "prompt_cache_key", "request_id", "safety_identifier", "service_tier", "store", "user"]
)


class Lending(NamedTuple):
    """What the server must know of a request before it loads a model for it."""

    name: str | None
    keep_alive_seconds: float | None = None  # None is the server's default, and infinity is for ever
    only_unloads: bool = False  # then no model is loaded, and `Body.unloaded` gives the answer


class Body(Schema):
    """Null means omitted. Unknown fields are ignored, but known ones that cannot be honoured are refused."""

    unsupported: ClassVar[tuple[str, ...]] = ()

    model: fields.Model | None = None

    @classmethod
    def read(cls: type[BodyType], data: Json) -> BodyType:
        for name in cls.unsupported:
            if data.get(name):
                raise ApiError(400, f"{name} is not supported, but is {show(data[name])}. Leave it out.", param=name)
        given = {name: value for name, value in data.items() if value is not None}
        if ignored := [name for name in given.keys() - _names_in(cls) - _LABELS if given[name]]:
            log_rarely("A request has fields that are ignored here: %s.", show(sorted(ignored)))
        try:
            try:
                return super().read(given)
            except FieldError as error:
                unused = cls.unused(given)
                if error.is_wrong_type or error.field not in unused:
                    raise
            return super().read({name: value for name, value in given.items() if name not in unused})
        except FieldError as error:
            raise ApiError(400, str(error), param=error.field if error.is_wrong_type else None) from None

    @classmethod
    def lending(cls, data: Json) -> Lending:
        """It reads only a few fields, so it is quick whatever the body's size."""
        return Lending(Body.read({"model": data.get("model")}).model)

    @classmethod
    def unloaded(cls, data: Json) -> Json:
        """The answer to a request that only unloads its model."""
        return {}

    @classmethod
    def unused(cls, data: Json) -> Collection[str]:
        """The fields that have no effect on this request. Any value of the right type passes for them."""
        return ()


@functools.cache
def _names_in(body_type: type[Body]) -> set[object]:
    aliases = [field.validation_alias for field in body_type.model_fields.values()]
    others = [name for alias in aliases if isinstance(alias, pydantic.AliasChoices) for name in alias.choices]
    return {*body_type.model_fields, *others}


class ScheduledBody(Body):
    """Of a request that the engine runs."""

    priority: Annotated[int, Within(PRIORITY_RANGE)] = 0


class GenerationBody(ScheduledBody):
    """OpenAI's sampling fields and vLLM's extensions, which every generating route takes."""

    unsupported: ClassVar[tuple[str, ...]] = (
        "chat_template",
        "grammar_lazy",
        "guided_whitespace_pattern",
        "logits_processors",
        "logprob_token_ids",
        "mm_payload",
        "multi_modal_data",
        "prompt_embeds",
        "repetition_detection",
        "structural_tag",
        "thinking_token_budget",
        "use_beam_search",
    )

    stream: bool = False
    temperature: Annotated[float, Within(RANGES["temperature"])] | None = None
    top_p: Annotated[float, Within(RANGES["top_p"])] | None = None
    top_k: Annotated[int, Within(RANGES["top_k"])] | None = None
    min_p: Annotated[float, Within(RANGES["min_p"])] | None = None
    repetition_penalty: Annotated[float, Within(RANGES["repetition_penalty"])] | None = None
    presence_penalty: Annotated[float, Within(RANGES["presence_penalty"])] = 0.0
    frequency_penalty: Annotated[float, Within(RANGES["frequency_penalty"])] = 0.0
    repeat_last_n: Annotated[int, Within(RANGES["repeat_last_n"])] | None = None
    logit_bias: fields.LogitBias | None = None
    allowed_token_ids: _AllowedIds | None = None
    bad_words: Annotated[Items[_BadWord], Sized("word", MAX_BAD_WORDS)] | None = None
    seed: Annotated[int, Within(RANGES["seed"])] | None = None
    min_tokens: Annotated[int, Within(RANGES["min_tokens"])] = 0
    ignore_eos: bool = False
    stop: fields.Stop | fields.Stops | None = None
    stop_token_ids: Annotated[Items[fields.TokenId], Sized("token id", limits.MAX_STOPS)] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: fields.StructuredOutputs = None
    guided_json: fields.JsonSchema | str | None = None
    guided_regex: str | None = None
    guided_choice: fields.Choices | None = None
    guided_grammar: str | None = None
    grammar: str | None = None  # these two are llama.cpp's
    json_schema: fields.JsonSchema | None = None
    cache_salt: str = pydantic.Field("", max_length=limits.MAX_SALT_CHARACTERS)
    max_tokens: fields.MaxTokens | None = None
    truncate_prompt_tokens: fields.Truncation = None
    truncation_side: Literal["left", "right"] | None = None
    mm_processor_kwargs: fields.MediaSettings | None = None

    def sets(self, parameter: str) -> bool:
        """Whether the request gives this one of `SamplingParams`, under any of its names."""
        return not self.model_fields_set.isdisjoint((parameter, *_OTHER_NAMES.get(parameter, ())))

    def tokenize_params(self, params: SamplingParams, *, add_special_tokens: bool = True) -> TokenizeParams:
        return TokenizeParams(
            add_special_tokens=add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            max_tokens=params.max_tokens,
        )

    def sampling_params(self, response_format: fields.Format | None, **others: Any) -> SamplingParams:
        shared = GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        values = {name: getattr(self, name) for name in shared} | others
        stops = [values["stop"]] if isinstance(values["stop"], str) else values["stop"] or []
        values["stop"] = [stop for stop in stops if stop != ""]  # some clients send an empty one for none
        values["structured_outputs"] = self._constraint(response_format)
        return SamplingParams(**values)

    def _constraint(self, response_format: fields.Format | None) -> StructuredOutputsParams | None:
        guided = {kind: as_given(getattr(self, f"guided_{kind}")) for kind in ("json", "regex", "choice", "grammar")}
        sources = [as_given(self.structured_outputs), guided, response_format and response_format.constraint()]
        sources += [{"grammar": self.grammar or None}, {"json": as_given(self.json_schema), "strict": False}]
        given = [source for source in sources if source and not fields.asks_for_nothing(source)]
        if len(given) > 1:
            raise RequestError(
                "The request has more than one of structured_outputs, guided_*, grammar, json_schema and a format. "
                "Keep one."
            )
        if not given:
            return None
        check_size(len(msgspec.json.encode(given[0])))  # before any copy is made
        return StructuredOutputsParams.of(given[0])


def as_given(value: Any) -> Any:
    """A field's value as the client sent it."""
    return value.given if isinstance(value, Verbatim) else value


def add_reasoning(message: Json, text: str) -> None:
    """A turn may have several thoughts, and a template has one place for them."""
    message["reasoning_content"] = "\n\n".join(filter(None, (message.get("reasoning_content"), text)))


def thinking_variables(effort: Any) -> Json:
    return {} if effort is None else {"enable_thinking": effort != "none", "reasoning_effort": effort}


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if math.isfinite(logprob) else -9999.0


def event(data: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + msgspec.json.encode(data) + b"\n\n"


class Reply(ABC):
    """A job as one API shows it."""

    def __init__(self, job: Job, model: str) -> None:
        self.job = job
        self.model = model

    @abstractmethod
    def whole(self) -> Json:
        """Once the job has finished."""


class StreamableReply(Reply):
    """With `stream`, the events of these methods take the place of `whole`."""

    media_type: ClassVar[str] = "text/event-stream; charset=utf-8"

    def __init__(self, job: Job, model: str, *, stream: bool) -> None:
        super().__init__(job, model)
        self.stream = stream
        # A stream sends them once. Kept, they would lengthen each full collection, which stops the event loop.
        for generation in job.generations:
            generation.keeps_logprobs = not stream

    def opening_events(self) -> Iterable[bytes]:
        """They are sent at once, before the prompt is read."""
        return ()

    def keep_alive(self) -> bytes:
        """What breaks a silence. It is empty if the API has nothing that its clients would pass over."""
        return b": ping\n\n"

    @abstractmethod
    def events(self, progress: Progress) -> Iterable[bytes]: ...

    @abstractmethod
    def closing_events(self) -> Iterable[bytes]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterable[bytes]: ...
