"""What a transcription is asked, and what it returns."""

from dataclasses import dataclass

from headrace.core.checks import Checker, Range
from headrace.core.errors import RequestError
from headrace.core.options import option
from headrace.core.sampling_params import RANGES

TEMPERATURE_RANGE = Range(float, 0, 2)
MAX_PROMPT_CHARACTERS = 1 << 14


@dataclass(frozen=True, kw_only=True)
class TranscriptionParams:
    language: str | None = option(None, "The spoken language, such as de or German. Default: detect it.")
    translate: bool = option(False, "Write English, whatever is spoken.")
    prompt: str | None = option(None, "Text that shows the spelling of names, or the style.")
    temperature: float = option(0.0, "0 takes the likeliest tokens, and samples only where those fail.")
    seed: int = option(0, "Of any sampling.")
    timestamps: bool = True  # of each phrase. Without them a segment is a whole window, which is faster

    def __post_init__(self) -> None:
        check = Checker(RequestError)
        check.within("temperature", self.temperature, TEMPERATURE_RANGE)
        check.within("seed", self.seed, RANGES["seed"])
        check.flag("translate", self.translate)
        check.flag("timestamps", self.timestamps)
        if self.language is not None:
            check.text("language", self.language)
        if self.prompt is not None:
            check.integer("the length of prompt", len(check.text("prompt", self.prompt)), 0, MAX_PROMPT_CHARACTERS)


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A phrase. The last four fields are those of its whole window."""

    start: float  # in seconds
    end: float
    text: str  # with the space that parts it from the one before, in languages that have spaces
    tokens: list[int]
    seek: int = 0  # where its window begins, in hundredths of a second
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True, kw_only=True)
class Transcript:
    text: str
    language: str | None  # the code of the spoken one. None if it was not given and nothing was said
    duration: float  # in seconds
    segments: list[Segment]
    is_translation: bool = False
