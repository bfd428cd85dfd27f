"""How Qwen3-ASR transcribes one window. It replies "language NAME<asr_text>" and then the words, with no times."""

import math
import re

from headrace.core.outputs import CompletionOutput
from headrace.core.transcript import Segment, TranscriptionParams
from headrace.models.towers.speech import Decoding, Listening, Recognizer, compression_ratio
from headrace.text.languages import NAMES
from headrace.text.tokenizer import Tokenizer
from headrace.weights.floats import Floats

SLOT = "<|audio_pad|>"
PLACEHOLDER = f"<|audio_start|>{SLOT}<|audio_end|>"

_MARKER, _NO_SPEECH = "<asr_text>", "none"
_LANGUAGES = "ar cs da de el en es fa fi fil fr hi hu id it ja ko mk ms nl pl pt ro ru sv th tr vi yue zh"
_CODES = {NAMES[code]: code for code in _LANGUAGES.split()}
_WITHOUT_SPACES = ("ja", "yue", "zh")
_TOKENS_PER_SECOND = 32  # more than fast speech takes, even in a script that has a token for each letter
_LOOP = re.compile(r"(.{1,20}?)\1{20,}", re.DOTALL)  # The publisher's processor also keeps one turn of such a loop.


class QwenRecognizer(Recognizer):
    languages = tuple(_CODES.values())
    translates = False

    def __init__(self, tokenizer: Tokenizer, rate: int) -> None:
        self._tokenizer, self._rate = tokenizer, rate
        self._marker_id = tokenizer.backend_tokenizer.token_to_id(_MARKER)
        self._heading_tokens = max(len(self._heading(code)) for code in self.languages)

    def detect_language(self, samples: Floats) -> Listening[str | None]:
        return _CODES.get((yield from self._heard_language(samples, None)))

    def transcribe(self, samples: Floats, params: TranscriptionParams) -> Listening[list[Segment]]:
        prompt, seconds = self._prompt(params.prompt), len(samples) / self._rate
        if params.language:
            # Told a language, the model can no longer say that nobody speaks, so it is asked that first.
            if (yield from self._heard_language(samples, params.prompt)) == _NO_SPEECH:
                return []
            prompt += self._heading(params.language)
        max_tokens = self._heading_tokens + math.ceil(_TOKENS_PER_SECOND * seconds)
        output = yield Decoding(
            samples=samples, token_ids=prompt, max_tokens=max_tokens, temperature=params.temperature
        )
        tokens = self._words(output)
        if not (text := _LOOP.sub(r"\1", self._tokenizer.decode(tokens, skip_special_tokens=True)).strip()):
            return []
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs or (), strict=True)]
        segment = Segment(
            start=0.0,
            end=seconds,
            text=text if params.language in _WITHOUT_SPACES else f" {text}",
            tokens=tokens,
            temperature=params.temperature,
            avg_logprob=math.fsum(logprobs) / len(logprobs),
            compression_ratio=compression_ratio(text),
            no_speech_prob=0.0,
        )
        return [segment]

    def _heard_language(self, samples: Floats, context: str | None) -> Listening[str]:
        """Its name in lower case. Of several, the first."""
        output = yield Decoding(samples=samples, token_ids=self._prompt(context), max_tokens=self._heading_tokens)
        named = re.match(r"\s*language (\w+)", self._tokenizer.decode(output.token_ids, skip_special_tokens=False))
        return named[1].lower() if named else ""

    def _words(self, output: CompletionOutput) -> list[int]:
        """The tokens between any heading and the end token."""
        tokens = list(output.token_ids[: -1 if output.finish_reason == "stop" else None])
        return tokens[tokens.index(self._marker_id) + 1 :] if self._marker_id in tokens else tokens

    def _heading(self, language: str) -> list[int]:
        return self._encode(f"language {NAMES[language].title()}{_MARKER}")

    def _prompt(self, context: str | None) -> list[int]:
        pieces = re.split("(?<=<)", (context or "").strip())  # so that a marker in the user's text stays text
        turns = f"<|im_end|>\n<|im_start|>user\n{PLACEHOLDER}<|im_end|>\n<|im_start|>assistant\n"
        return [token for text in ("<|im_start|>system\n", *pieces, turns) for token in self._encode(text)]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
