"""A transcript in each of the formats of OpenAI's API."""

import json
from collections.abc import Callable
from dataclasses import asdict
from math import ceil
from typing import NamedTuple

from headrace.core.transcript import Transcript
from headrace.text.languages import NAMES


class TranscriptFormat(NamedTuple):
    write: Callable[[Transcript], str]
    media_type: str
    suffix: str
    has_times: bool


def _json(transcript: Transcript) -> str:
    return json.dumps({"text": transcript.text, "usage": _usage(transcript)}, ensure_ascii=False) + "\n"


def _verbose_json(transcript: Transcript) -> str:
    language = "en" if transcript.is_translation else transcript.language or ""
    fields = {
        "task": "translate" if transcript.is_translation else "transcribe",
        "language": NAMES.get(language, language),
        "duration": transcript.duration,
        "text": transcript.text,
        "segments": [{"id": index, **asdict(segment)} for index, segment in enumerate(transcript.segments)],
        "usage": _usage(transcript),
    }
    return json.dumps(fields, ensure_ascii=False) + "\n"


def _usage(transcript: Transcript) -> dict[str, object]:
    return {"type": "duration", "seconds": ceil(transcript.duration)}


def _srt(transcript: Transcript) -> str:
    return "".join(
        f"{number}\n{_clock(one.start, ',')} --> {_clock(one.end, ',')}\n{_line(one.text).replace('-->', '->')}\n\n"
        for number, one in enumerate(transcript.segments, 1)
    )


def _vtt(transcript: Transcript) -> str:
    escapes = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
    return "WEBVTT\n\n" + "".join(
        f"{_clock(one.start, '.')} --> {_clock(one.end, '.')}\n{_line(one.text).translate(escapes)}\n\n"
        for one in transcript.segments
    )


def _line(text: str) -> str:
    """An empty line would end a cue."""
    return " ".join(text.split())


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


FORMATS = {
    "json": TranscriptFormat(_json, "application/json", ".json", has_times=False),
    "text": TranscriptFormat(lambda transcript: transcript.text + "\n", "text/plain", ".txt", has_times=False),
    "verbose_json": TranscriptFormat(_verbose_json, "application/json", ".json", has_times=True),
    "srt": TranscriptFormat(_srt, "text/plain", ".srt", has_times=True),
    "vtt": TranscriptFormat(_vtt, "text/vtt", ".vtt", has_times=True),
}
