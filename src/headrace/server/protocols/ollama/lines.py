"""The reply that chat and generate share: a JSON object on each line, of which the last has the counts."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from typing import ClassVar

import msgspec

from headrace.core.outputs import CompletionOutput
from headrace.frontend.outputs import Progress
from headrace.frontend.prompts import Prompt
from headrace.frontend.reply import Block
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.common import Json, StreamableReply
from headrace.server.protocols.ollama.bodies import AnswerBody
from headrace.server.protocols.text_logprobs import token_entry
from headrace.server.served_model import ServedModel

LINES_MEDIA_TYPE = "application/x-ndjson"


def line(data: Json) -> bytes:
    return msgspec.json.encode(data) + b"\n"


def timestamp(seconds: float) -> str:
    """In RFC 3339, from `time.time`."""
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def envelope(model: str, done_reason: str | None = None) -> Json:
    opening = {"model": model, "created_at": timestamp(time.time()), "done": done_reason is not None}
    return opening | ({"done_reason": done_reason} if done_reason else {})


def rendering(model: str, prompt: Prompt) -> Json:
    """The answer to `_debug_render_only`."""
    return envelope(model) | {"_debug_info": {"rendered_template": prompt.text or "", "image_count": len(prompt.media)}}


def nanoseconds(seconds: float) -> int:
    """Never zero, since clients divide by it."""
    return max(1, round(seconds * 1e9))


def totals(job: Job) -> Json:
    return {
        "total_duration": nanoseconds(time.monotonic() - job.received_at),
        "load_duration": nanoseconds(job.load_seconds),
        "prompt_eval_count": job.num_prompt_tokens,
    }


class LinesReply(StreamableReply):
    media_type: ClassVar[str] = LINES_MEDIA_TYPE

    def __init__(self, job: Job, served: ServedModel, body: AnswerBody) -> None:
        super().__init__(job, body.reply_name(served), stream=body.stream)
        self.choice = job.choices[0]
        self.end_ids = job.requests[0].end_ids
        self._generation = job.generations[0]
        self._tokenizer = served.inputs.tokenizer
        self._num_sent_calls = 0

    @abstractmethod
    def show(self, content: str, thinking: str, calls: list[Block]) -> Json:
        """The fields for a part of the answer, or for all of it."""

    def whole(self) -> Json:
        choice = self.choice
        content = choice.text_of("content") if self._generation.new_parser else choice.output.text
        shown = self.show(content, choice.text_of("reasoning"), choice.calls)
        return self.ending() | shown | self._logprobs(choice.output)

    def keep_alive(self) -> bytes:
        """Clients parse every line, and time the first token by the first."""
        return b""

    def events(self, progress: Progress) -> Iterator[bytes]:
        """A call is sent once it is whole."""
        choice, delta = progress.choice, progress.delta
        content, thinking = (
            "".join(edit.text for edit in progress.edits if edit.block.kind == kind)
            for kind in ("content", "reasoning")
        )
        if not self._generation.new_parser:
            content = delta.text
        calls = choice.calls[self._num_sent_calls :]
        if calls and calls[-1] is choice.blocks[-1] and not delta.finished():
            calls.pop()
        self._num_sent_calls += len(calls)
        logprobs = self._logprobs(delta)
        if content or thinking or calls or logprobs:
            yield line(envelope(self.model) | self.show(content, thinking, calls) | logprobs)

    def closing_events(self) -> Iterable[bytes]:
        return [line(self.ending() | self.show("", "", []))]

    def error_events(self, error: ApiError) -> Iterable[bytes]:
        return [line(error.ollama())]

    def ending(self) -> Json:
        job, now = self.job, time.monotonic()
        began = self._generation.began_at or now
        return {
            **envelope(self.model, self.choice.output.finish_reason),
            **totals(job),
            "prompt_eval_duration": nanoseconds(began - job.arrived),
            "eval_count": job.num_output_tokens,
            "eval_duration": nanoseconds(now - began),
        }

    def _logprobs(self, output: CompletionOutput) -> Json:
        steps = zip(output.token_ids, output.logprobs or (), strict=False)
        count = self._generation.params.logprobs or 0
        entries = [
            token_entry(self._tokenizer, token, step, count) for token, step in steps if token not in self.end_ids
        ]
        return {"logprobs": entries} if entries else {}
