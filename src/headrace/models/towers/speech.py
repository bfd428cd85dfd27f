"""What a family that transcribes says of itself. frontend/transcription.py cuts the windows and runs its requests."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import TypeVar

from headrace.core.outputs import CompletionOutput
from headrace.core.request import LogitsProcessor
from headrace.core.transcript import Segment, TranscriptionParams
from headrace.models.towers.tower import Tower
from headrace.text.tokenizer import Tokenizer
from headrace.weights.floats import Floats

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """One request about a stretch of sound. The engine encodes equal samples only once."""

    samples: Floats
    token_ids: list[int]  # the prompt, with the tower's placeholder if it has one
    max_tokens: int  # the context may end it sooner
    temperature: float = 0.0
    rules: LogitsProcessor | None = None  # it must pickle
    watched: tuple[int, ...] = ()  # the tokens whose logprobs each step reports, beside the chosen one's


# It yields each request, and is sent the output: token ids and raw logprobs, but no text.
Listening = Generator[Decoding, CompletionOutput, T]


class Recognizer(ABC):
    """It holds nothing of any one sound, and is given no window of silence or steady noise."""

    languages: Collection[str]  # their codes, as in text/languages.py
    translates: bool

    @abstractmethod
    def detect_language(self, samples: Floats) -> Listening[str | None]:
        """None if nobody seems to speak. It is asked of one window after another, until it answers."""

    @abstractmethod
    def transcribe(self, samples: Floats, params: TranscriptionParams) -> Listening[list[Segment]]:
        """Times count from the first sample. The language is one of `languages`, or None if no window showed one."""


class SpeechTower(Tower):
    rate: int  # of the samples that it takes
    window_samples: int  # the most that one request should get

    @abstractmethod
    def recognizer(self, tokenizer: Tokenizer) -> Recognizer: ...


def compression_ratio(text: str) -> float:
    """It is high for a text that repeats itself."""
    data = text.encode()
    return len(data) / len(zlib.compress(data))
