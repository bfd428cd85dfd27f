"""How Whisper transcribes one window: its prompt, its second tries, and the phrases in what it writes."""

import math
import re
from dataclasses import replace
from decimal import Context, Decimal
from typing import NamedTuple

from headrace.core.errors import RequestError
from headrace.core.transcript import Segment, TranscriptionParams
from headrace.media import loudness
from headrace.models.towers.speech import Decoding, Listening, Recognizer, compression_ratio
from headrace.models.towers.whisper_rules import WhisperRules
from headrace.text.tokenizer import Tokenizer
from headrace.weights.floats import Floats

_ENGLISH_VOCAB_SIZE = 51864  # of the models that know only English, though their tokenizers list the languages too
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
# These three are the thresholds of Whisper's paper.
_MAX_COMPRESSION_RATIO, _MIN_LOGPROB, _MAX_NO_SPEECH = 2.4, -1.0, 0.6
# Sound that lasts so long after the last whole phrase is heard again: after a phrase that was left open, and otherwise.
_LEFT_OPEN_SECONDS, _PASSED_OVER_SECONDS = 0.2, 1.0
_MIN_ADVANCE_SECONDS = 1.0  # which bounds how often a window is heard again


class _Impression(NamedTuple):
    """What the model makes of a window before it writes anything."""

    language: str
    no_speech_prob: float


class _Attempt(NamedTuple):
    whole: Segment  # all that was written, without the end token
    is_cut_short: bool

    @property
    def repeats(self) -> bool:
        return self.whole.compression_ratio > _MAX_COMPRESSION_RATIO

    @property
    def is_unsure(self) -> bool:
        return self.whole.avg_logprob < _MIN_LOGPROB


class WhisperRecognizer(Recognizer):
    def __init__(self, tokenizer: Tokenizer, *, vocab_size: int, context: int, rate: int, tick_samples: int) -> None:
        """A tick is the step from one timestamp to the next."""
        self._tokenizer, self._context, self._rate, self._tick_samples = tokenizer, context, rate, tick_samples
        self._end, self._start = self._marker("endoftext"), self._marker("startoftranscript")
        self._first_timestamp = self._marker("notimestamps") + 1
        self._no_speech = self._first_timestamp - 2  # which has had two spellings
        self.translates = vocab_size != _ENGLISH_VOCAB_SIZE
        listed = range(self._start + 1, self._marker("translate")) if self.translates else ()
        self._language_ids = {tokenizer.convert_ids_to_tokens(token).strip("<|>"): token for token in listed}
        self.languages = list(self._language_ids) or ["en"]

    def detect_language(self, samples: Floats) -> Listening[str | None]:
        impression = yield from self._impression(samples)
        return impression.language if impression.no_speech_prob <= _MAX_NO_SPEECH else None

    def transcribe(self, samples: Floats, params: TranscriptionParams) -> Listening[list[Segment]]:
        segments: list[Segment] = []
        first = 0
        while attempt := (yield from self._best_attempt(samples[first:], params)):
            if attempt.is_cut_short and not attempt.repeats and not params.timestamps:
                params = replace(params, timestamps=True)  # which show where to go on from
                continue
            phrases, num_heard = self._phrases(attempt, samples, first)
            segments += phrases
            if num_heard is None:
                break
            first += num_heard
        return segments

    def _impression(self, samples: Floats) -> Listening[_Impression]:
        watched = (self._no_speech, *self._language_ids.values())
        output = yield Decoding(samples=samples, token_ids=[self._start], max_tokens=1, watched=watched)
        assert output.logprobs
        logprobs, ids = output.logprobs[0], self._language_ids
        language = max(ids, key=lambda code: logprobs[ids[code]].logprob, default="en")
        # The C library's exp may round differently from one machine to the next.
        return _Impression(language, float(Decimal(logprobs[self._no_speech].logprob).exp(Context(prec=9))))

    def _best_attempt(self, samples: Floats, params: TranscriptionParams) -> Listening[_Attempt | None]:
        """None if nobody speaks."""
        impression = yield from self._impression(samples)
        rules = WhisperRules(
            end=self._end,
            first_timestamp=self._first_timestamp,
            blank=tuple(self._tokenizer.encode(" ", add_special_tokens=False)),
            has_timestamps=params.timestamps,
        )
        prompt = self._prompt(params, params.language or impression.language)
        decoding = Decoding(samples=samples, token_ids=prompt, max_tokens=self._context, rules=rules)
        attempts = []
        for temperature in (params.temperature,) if params.temperature else _TEMPERATURES:
            attempt = yield from self._attempt(replace(decoding, temperature=temperature), impression)
            if impression.no_speech_prob > _MAX_NO_SPEECH and attempt.is_unsure:
                return None
            if not (attempt.repeats or attempt.is_unsure):
                return attempt
            attempts.append(attempt)
        return max(attempts, key=lambda attempt: (not attempt.repeats, attempt.whole.avg_logprob))

    def _attempt(self, decoding: Decoding, impression: _Impression) -> Listening[_Attempt]:
        output = yield decoding
        steps = zip(output.token_ids, output.logprobs or (), strict=True)
        # The first timestamp is forced, so its raw logprob says nothing of the sound.
        logprobs = [step[token].logprob for token, step in steps][output.token_ids[0] >= self._first_timestamp :]
        tokens = [token for token in output.token_ids if token != self._end]
        text = self._text(tokens)
        whole = Segment(
            start=0.0,
            end=len(decoding.samples) / self._rate,
            text=text,
            tokens=tokens,
            temperature=decoding.temperature,
            avg_logprob=math.fsum(logprobs) / max(1, len(logprobs)),
            compression_ratio=compression_ratio(text.strip()),
            no_speech_prob=impression.no_speech_prob,
        )
        return _Attempt(whole, is_cut_short=output.finish_reason == "length")

    def _phrases(self, attempt: _Attempt, window: Floats, first: int) -> tuple[list[Segment], int | None]:
        """Of an attempt that began at the sample `first`. If it left words out, also the samples before those."""
        tokens, length = attempt.whole.tokens, len(window) - first

        def sample_at(token: int) -> int:
            return min(max(0, token - self._first_timestamp) * self._tick_samples, length)

        def phrase(own: list[int], end: int) -> Segment:
            start, rate = sample_at(own[0]), self._rate
            return replace(
                attempt.whole, start=(first + start) / rate, end=(first + end) / rate, text=self._text(own), tokens=own
            )

        phrases, num_used, num_heard = [], 0, 0
        for index in range(1, len(tokens)):
            if tokens[index - 1] < self._first_timestamp <= tokens[index]:
                num_heard = sample_at(tokens[index])
                phrases.append(phrase(tokens[num_used : index + 1], num_heard))
                num_used = index + 1
        is_open = num_used < len(tokens) or attempt.is_cut_short
        least = _LEFT_OPEN_SECONDS if is_open else _PASSED_OVER_SECONDS
        has_advanced = num_heard >= _MIN_ADVANCE_SECONDS * self._rate
        goes_on = has_advanced and loudness.loud_seconds(window, self._rate, first + num_heard) >= least
        if num_used < len(tokens) and not goes_on:
            phrases.append(phrase(tokens[num_used:], length))
        return [one for one in phrases if one.text.strip()], num_heard if goes_on else None

    def _prompt(self, params: TranscriptionParams, language: str) -> list[int]:
        token_ids = [self._start]
        if self.translates:
            token_ids += [self._language_ids[language], self._marker("translate" if params.translate else "transcribe")]
        if not params.timestamps:
            token_ids.append(self._marker("notimestamps"))
        if not (text := (params.prompt or "").strip()):
            return token_ids
        pieces = re.split(r"(?<=<)(?=\|)", f" {text}")  # so that a marker in the user's text stays text
        earlier = [token for piece in pieces for token in self._tokenizer.encode(piece, add_special_tokens=False)]
        return [self._marker("startofprev"), *earlier[1 - self._context // 2 :], *token_ids]

    def _text(self, tokens: list[int]) -> str:
        spelled = (self._tokenizer.token_bytes(token) for token in tokens if token < self._end)
        return b"".join(spelled).decode(errors="replace")

    def _marker(self, name: str) -> int:
        if (token := self._tokenizer.backend_tokenizer.token_to_id(f"<|{name}|>")) is None:
            raise RequestError(
                f"This model's tokenizer lacks <|{name}|>. Name Whisper's own with the tokenizer option."
            )
        return int(token)
