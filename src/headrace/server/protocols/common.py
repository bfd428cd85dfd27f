"""What the APIs share: reading a body, the sampling fields, and the interface of a reply."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
import pydantic

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.sampling_params import SamplingParams
from headrace.core.structured import StructuredOutputsParams
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.outputs import Progress
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.text.grammar import check_size

Json = dict[str, Any]
BodyType = TypeVar("BodyType", bound="Body")

check = Checker(RequestError)


class Body(pydantic.BaseModel):
    """Null means omitted. Unknown fields are ignored, but known ones that cannot be honoured are refused."""

    unsupported: ClassVar[tuple[str, ...]] = ()

    model: str | None = None

    @classmethod
    def read(cls: type[BodyType], data: Json) -> BodyType:
        for name in cls.unsupported:
            if data.get(name):
                raise ApiError(400, f"{name} is not supported, but is {show(data[name])}. Leave it out.", param=name)
        try:
            return cls.model_validate({name: value for name, value in data.items() if value is not None})
        except pydantic.ValidationError as failure:
            first = failure.errors(include_url=False)[0]
            name = str(first["loc"][0])
            problem = (
                "is missing. Add it" if first["type"] == "missing" else f"is {show(first['input'])}. {first['msg']}"
            )
            raise ApiError(400, f"{name} {problem}.", param=name) from None


class GenerationBody(Body):
    """OpenAI's sampling fields and vLLM's extensions, which every generating route takes."""

    unsupported: ClassVar[tuple[str, ...]] = (
        "chat_template",
        "logits_processors",
        "prompt_embeds",
        "thinking_token_budget",
        "use_beam_search",
    )

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Json | None = None
    allowed_token_ids: list[Any] | None = None
    bad_words: list[Any] | None = None
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | list[Any] | None = None
    stop_token_ids: list[Any] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[Any] | None = None
    guided_grammar: str | None = None
    cache_salt: str = pydantic.Field("", max_length=limits.MAX_SALT_CHARACTERS)
    max_tokens: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    def tokenize_params(self, params: SamplingParams, *, add_special_tokens: bool = True) -> TokenizeParams:
        return TokenizeParams(
            add_special_tokens=add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            max_tokens=params.max_tokens,
        )

    def sampling_params(self, response_format: Any = None, **others: Any) -> SamplingParams:
        shared = GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        values = {name: getattr(self, name) for name in shared} | others
        stops = [values["stop"]] if isinstance(values["stop"], str) else values["stop"] or []
        limits.at_most("stop strings", len(stops), limits.MAX_STOPS)
        longest = max((len(stop) for stop in stops if isinstance(stop, str)), default=0)
        limits.at_most("characters in a stop string", longest, limits.MAX_STOP_CHARACTERS)
        limits.at_most("stop token ids", len(self.stop_token_ids or ()), limits.MAX_STOPS)
        num_listed = len(self.logit_bias or ()) + len(self.allowed_token_ids or ())
        limits.at_most(limits.LISTED_TOKENS, num_listed, limits.MAX_LISTED_TOKENS)
        check.integer("n", values.get("n", 1), 1, limits.MAX_N)
        values["stop"] = [stop for stop in stops if stop != ""]  # some clients send an empty one for none
        values["structured_outputs"] = self._constraint(response_format)
        return SamplingParams(**values)

    def _constraint(self, response_format: Any) -> StructuredOutputsParams | None:
        guided = {kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")}
        sources = [self.structured_outputs or {}, guided, _format_constraint(response_format)]
        given = [source for source in sources if any(value not in (None, False) for value in source.values())]
        if len(given) > 1:
            raise RequestError("The request has more than one of structured_outputs, guided_* and a format. Keep one.")
        if not given:
            return None
        check_size(len(msgspec.json.encode(given[0])))  # before any copy is made
        return StructuredOutputsParams.of(given[0])


def _format_constraint(response_format: Any) -> Json:
    """From chat's response_format, the Responses API's text.format or Anthropic's output format."""
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"json": schema}
    check.refuse("the response format", response_format, "of type text, json_object, or json_schema with a schema")


def thinking_variables(effort: Any) -> Json:
    return {} if effort is None else {"enable_thinking": effort != "none", "reasoning_effort": effort}


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if math.isfinite(logprob) else -9999.0


def event(data: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + msgspec.json.encode(data) + b"\n\n"


def prompts_of(given: str | list[Any]) -> list[Any]:
    """From a string, token ids, or a list of either."""
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    limits.at_most("prompts", len(prompts), limits.MAX_SEQUENCES)
    return [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in prompts]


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

    def __init__(self, job: Job, model: str, *, stream: bool) -> None:
        super().__init__(job, model)
        self.stream = stream

    @abstractmethod
    def events(self, progress: Progress) -> Iterable[bytes]: ...

    @abstractmethod
    def closing_events(self) -> Iterable[bytes]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterable[bytes]: ...
