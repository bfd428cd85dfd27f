"""The envelope that OpenAI's chat and text completions share."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, ClassVar

from headrace.core.checks import Range
from headrace.core.outputs import CompletionOutput, RequestOutput
from headrace.core.sampling_params import MAX_LOGPROB_TOKEN_IDS
from headrace.core.schema import Items, Schema, Sized, Truthy, Within
from headrace.frontend.outputs import Progress
from headrace.frontend.reply import Choice
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.common import GenerationBody, Json, StreamableReply, check, event, finite
from headrace.server.protocols.fields import Format, MaxTokens, NumAlternatives, TokenId
from headrace.server.served_model import ServedModel

_DONE = b"data: [DONE]\n\n"


class StreamOptions(Schema):
    include_usage: Truthy = False
    continuous_usage_stats: Truthy = False


class ChoicesBody(GenerationBody):
    unsupported: ClassVar[tuple[str, ...]] = tuple(
        name for name in GenerationBody.unsupported if name != "logprob_token_ids"
    )

    n: Annotated[int, Within(Range(int, 1, limits.MAX_N))] = 1
    best_of: int | None = None
    max_completion_tokens: MaxTokens | None = None
    response_format: Format | None = None
    stream_options: StreamOptions | None = None
    logprob_token_ids: Annotated[Items[TokenId], Sized("token id", MAX_LOGPROB_TOKEN_IDS)] | None = None
    prompt_logprobs: NumAlternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def unused(cls, data: Json) -> Collection[str]:
        return () if data.get("max_completion_tokens") is None else ("max_tokens",)

    def token_limit(self, default: int | None) -> int | None:
        if self.best_of not in (None, 1, self.n):
            check.refuse("best_of", self.best_of, "equal to n, or left out")
        return next((limit for limit in (self.max_completion_tokens, self.max_tokens) if limit is not None), default)


class ChoicesReply(StreamableReply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, served: ServedModel, body: ChoicesBody) -> None:
        super().__init__(job, served.model_name(body.model), stream=body.stream)
        self.body = body
        self._tokenizer = served.inputs.tokenization.tokenizer
        self._begun: set[int] = set()
        self._held: dict[str, list[Progress]] = {}
        options = body.stream_options
        self._usage_at_end = bool(options and options.include_usage)
        self._usage_throughout = bool(options and options.include_usage and options.continuous_usage_stats)

    @property
    def _envelope(self) -> Json:
        """A stream that opens while an update holds it back does not know its fingerprint yet."""
        return {
            "id": self.id_prefix + self.job.request_id,
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": self.job.created,
            "model": self.model,
            "system_fingerprint": f"fp_{self.job.fingerprint}" if self.job.fingerprint else None,
        }

    @abstractmethod
    def whole_fields(self, choice: Choice) -> Json: ...

    @abstractmethod
    def chunk_fields(self, progress: Progress, *, first: bool) -> Json | None:
        """None if there is nothing to send."""

    def whole(self) -> Json:
        choices = [
            self._choice(choice, self.whole_fields(choice), choice.output, first=True) for choice in self.job.choices
        ]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def events(self, progress: Progress) -> Iterator[bytes]:
        """A prompt's scores come with its first sample, which another may overtake by way of the prefix cache."""
        result = progress.choice.result
        self._held.setdefault(result.request_id, []).append(progress)
        if self.job.generations[0].params.prompt_logprobs is None or result.prompt_logprobs is not None:
            for held in self._held.pop(result.request_id):
                yield from self._chunks(held)

    def _chunks(self, progress: Progress) -> Iterator[bytes]:
        first = progress.choice.index not in self._begun
        self._begun.add(progress.choice.index)
        if (fields := self.chunk_fields(progress, first=first)) is not None:
            chunk = {
                **self._envelope,
                "choices": [self._choice(progress.choice, fields, progress.delta, first=first)],
            }
            yield event(chunk | {"usage": self._usage()} if self._usage_throughout else chunk)

    def closing_events(self) -> Iterator[bytes]:
        if self._usage_at_end:
            yield event({**self._envelope, "choices": [], "usage": self._usage()})
        yield _DONE

    def error_events(self, error: ApiError) -> Iterable[bytes]:
        return event(error.openai()), _DONE

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes:
        return b"" if self._tokenizer is None else self._tokenizer.token_bytes(token_id, skip_special_tokens)

    def token_text(self, token_id: int) -> str:
        if self.body.return_tokens_as_token_ids or self._tokenizer is None:
            return f"token_id:{token_id}"
        return self.token_bytes(token_id).decode(errors="replace")

    def prompt_logprobs(self, result: RequestOutput) -> list[Json | None]:
        """In vLLM's shape."""
        return [
            None
            if step is None
            else {str(token): vars(entry) | {"logprob": finite(entry.logprob)} for token, entry in step.items()}
            for step in result.prompt_logprobs or ()
        ]

    def _choice(self, choice: Choice, fields: Json, output: CompletionOutput, *, first: bool) -> Json:
        shown = {"index": choice.index, **fields, "finish_reason": output.finish_reason and choice.finish_reason}
        if output.finish_reason:
            shown["stop_reason"] = choice.output.stop_reason
        if self.body.return_token_ids:
            shown["token_ids"] = output.token_ids
        if self.body.return_token_ids and first:
            shown["prompt_token_ids"] = choice.result.prompt_token_ids
        if self.body.prompt_logprobs is not None and first:
            shown["prompt_logprobs"] = self.prompt_logprobs(choice.result)
        return shown

    def _usage(self) -> Json:
        job = self.job
        return {
            "prompt_tokens": job.num_prompt_tokens,
            "completion_tokens": job.num_output_tokens,
            "total_tokens": job.num_prompt_tokens + job.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": job.num_cached_tokens},
        }
