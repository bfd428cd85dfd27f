"""The form of /v1/audio/transcriptions and /v1/audio/translations, and the events of their streams."""

import contextlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from headrace.core.checks import show
from headrace.core.sampling_params import RANGES
from headrace.core.schema import Items, Sized, Within
from headrace.core.transcript import MAX_PROMPT_CHARACTERS, TEMPERATURE_RANGE, Segment, TranscriptionParams
from headrace.server.errors import ApiError
from headrace.server.protocols.common import Json, ScheduledBody, event
from headrace.text.transcript_formats import FORMATS

AUDIO_PATHS = {"/v1/audio/transcriptions": False, "/v1/audio/translations": True}  # and whether each translates

_DONE = b"data: [DONE]\n\n"
_LISTS = ("timestamp_granularities", "include", "known_speaker_names", "known_speaker_references")
# vLLM's further fields, each with the values that ask for nothing.
_NEUTRAL = {
    **dict.fromkeys(("top_p", "repetition_penalty", "n"), (1,)),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "use_beam_search"), (0,)),
    "top_k": (0, -1),
}
_SCALARS = ("temperature", "seed", "stream", "priority", *_NEUTRAL)


class TranscriptionBody(ScheduledBody):
    """All of the form but its file."""

    unsupported = (*_LISTS[1:], *_NEUTRAL, "hotwords", "max_completion_tokens")

    language: str | None = None
    to_language: Literal["en"] | None = None
    prompt: Annotated[str, Sized("character", MAX_PROMPT_CHARACTERS)] | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float, Within(TEMPERATURE_RANGE)] = 0.0
    seed: Annotated[int, Within(RANGES["seed"])] = 0
    stream: bool = False
    timestamp_granularities: Items[Literal["segment", "word"]] = Field(default_factory=list)

    @classmethod
    def of_form(cls, fields: Iterable[tuple[str, Any]], overrides: Json) -> "TranscriptionBody":
        """A form has only strings, of which an empty one means omitted, and it repeats the name of a list."""
        data: Json = {}
        for given_name, text in fields:
            if (name := given_name.removesuffix("[]")) == "file" or text == "":
                continue
            data[name] = [*data.get(name, ()), text] if name in _LISTS else _scalar(text) if name in _SCALARS else text
        body = cls.read(
            {name: value for name, value in data.items() if value not in _NEUTRAL.get(name, ())} | overrides
        )
        if "word" in body.timestamp_granularities:
            message = "timestamp_granularities has 'word', but only segments are timed. Ask for 'segment'."
            raise ApiError(400, message, param="timestamp_granularities")
        if body.stream and FORMATS[body.response_format].has_times:
            message = f"A stream has only text, but response_format is {show(body.response_format)}. Leave one out."
            raise ApiError(400, message, param="response_format")
        return body

    def params(self, *, translates: bool) -> TranscriptionParams:
        return TranscriptionParams(
            language=self.language,
            translate=translates or self.to_language is not None,
            prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            timestamps=FORMATS[self.response_format].has_times,
        )


class TranscriptEvents:
    """The deltas add up to the last event's text, which is that of a reply without a stream."""

    def __init__(self) -> None:
        self._sent = self._held = ""  # the second is white space that may prove to be the text's end

    def deltas(self, segments: Iterable[Segment]) -> bytes:
        events = []
        for segment in segments:
            text = self._held + segment.text if self._sent else segment.text.lstrip()
            delta = text.rstrip()
            self._sent, self._held = self._sent + delta, text[len(delta) :]
            events += [event({"type": "transcript.text.delta", "delta": delta})] if delta else []
        return b"".join(events)

    def closing(self) -> bytes:
        return event({"type": "transcript.text.done", "text": self._sent}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.openai()) + _DONE


def _scalar(text: str) -> Any:
    """Python's clients write True where others write true."""
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text.lower(), type=bool | int | float | None)
    return text
