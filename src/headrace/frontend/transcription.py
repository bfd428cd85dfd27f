"""Makes the engine's requests of a sound of any length, and a transcript of their outputs."""

from collections import deque
from dataclasses import replace
from typing import Any

from headrace.core.batch import Sampling
from headrace.core.checks import Checker
from headrace.core.errors import GenerationError, HeadraceError, RequestError
from headrace.core.outputs import CompletionOutput
from headrace.core.sampling_params import SamplingParams
from headrace.core.transcript import Segment, Transcript, TranscriptionParams
from headrace.frontend.inputs import InputProcessor
from headrace.frontend.outputs import Generation
from headrace.media import loudness
from headrace.media.audio import resampled
from headrace.models.towers.speech import Decoding, Listening, SpeechTower
from headrace.text.languages import language_code

_PLAIN = SamplingParams()


class Transcriber:
    """What the sounds of one call share. It raises RequestError unless the model can do what `params` ask."""

    def __init__(self, inputs: InputProcessor, params: object) -> None:
        params = TranscriptionParams() if params is None else params
        if not isinstance(params, TranscriptionParams):
            Checker(RequestError).refuse("params", params, "a headrace.TranscriptionParams")
        self.inputs, self.tower = inputs, _speech_tower(inputs)
        self.recognizer = recognizer = self.tower.recognizer(inputs.tokenizer)
        if params.translate and not recognizer.translates:
            raise RequestError("This model cannot translate. Use a model that was trained to.")
        is_given = params.language and params.language.lower() != "auto"
        language = language_code(params.language or "", recognizer.languages) if is_given else None
        self.params = replace(params, language=language)

    def open(self, name: str, source: Any) -> "Transcription":
        """It decodes the sound, so keep it off an event loop. `name` is for messages."""
        try:
            samples = resampled(self.inputs.media.decode("audio", source), self.tower.rate)
        except RequestError as error:
            error.args = (f"{name}: {error}",)
            raise
        return Transcription(self, samples)

    def generation(self, decoding: Decoding, salt: str) -> Generation:
        inputs, sound = self.inputs, {"audio": (decoding.samples, self.tower.rate)}
        prompt = inputs.prompts.read({"prompt_token_ids": decoding.token_ids, "multi_modal_data": sound})
        prompt = replace(prompt, cache_salt=salt)
        request = replace(
            inputs.request(prompt, max_tokens=decoding.max_tokens),
            sampling=Sampling(temperature=decoding.temperature, seed=self.params.seed % (1 << 64)),
            end_ids=inputs.tokenization.end_ids | inputs.tokenization.chat_end_ids,
            num_logprobs=0,
            logprob_token_ids=decoding.watched,
            logits_processors=(decoding.rules,) if decoding.rules else (),
            bad_words=inputs.tokenization.banned_runs,
            # Like beams, a window's requests go on from each other's prompts, and need raw logprobs in any engine.
            is_beam=True,
        )
        if len(request.prompt_token_ids) >= inputs.max_length:
            raise RequestError(
                f"A window's prompt fills all {inputs.max_length} tokens of the context. "
                "Shorten prompt, or raise max_model_len or kv_cache_tokens."
            )
        return Generation([request], None, _PLAIN, None)


class Transcription:
    """One sound. Run each generation that `begin` or `advance` returns, and pass it to `advance` when it has ended.

    No window depends on another's text, so they can run together, and the transcript is the same in any order.
    """

    def __init__(self, transcriber: Transcriber, samples: loudness.Samples) -> None:
        inputs, rate = transcriber.inputs, transcriber.tower.rate
        self._transcriber, self._samples, self._params, self._rate = transcriber, samples, transcriber.params, rate
        # With prefix caching off, its requests share blocks with no other sound's.
        self._salt = "" if inputs.model.options.enable_prefix_caching else f"|{inputs.new_id()}"
        self.duration = len(samples) / rate
        windows = loudness.windows(samples, rate, transcriber.tower.window_samples)
        self._windows = [window for window in windows if not loudness.cannot_be_speech(self._sound(window), rate)]
        self._waiting = deque(self._transcribe(window) for window in self._windows)
        self._detecting = self._detect_language() if self._params.language is None and self._windows else None
        self._running: dict[Generation, Listening[None]] = {}
        self._done: dict[range, list[Segment]] = {}
        self._num_taken = 0  # windows

    @property
    def finished(self) -> bool:
        return len(self._done) == len(self._windows)

    @property
    def share_done(self) -> float:
        return len(self._done) / len(self._windows) if self._windows else 1.0

    @property
    def num_windows_done(self) -> int:
        return len(self._done)

    @property
    def num_windows_left(self) -> int:
        return len(self._windows) - len(self._done)

    def begin(self, room: int) -> list[Generation]:
        """The first requests of up to so many further windows. They all wait for the language."""
        begun: list[Generation] = []
        if self._detecting and not self._running and room > 0:
            begun += self._resume(self._detecting, None)
        while not self._detecting and self._waiting and len(begun) < room:
            begun += self._resume(self._waiting.popleft(), None)
        return begun

    def advance(self, generation: Generation) -> list[Generation]:
        """That window's next request, if it has one."""
        if generation.error:
            raise GenerationError(generation.error, [generation.result])
        if generation.result.outputs[0].finish_reason == "abort":
            raise HeadraceError("The transcription was aborted. Send the sound again.", code="engine_sleeping")
        return self._resume(self._running.pop(generation), generation.result.outputs[0])

    def take_segments(self) -> list[Segment]:
        """Those that have not been taken yet, as far as all before them are known."""
        segments = []
        while self._num_taken < len(self._windows) and self._windows[self._num_taken] in self._done:
            segments += self._done[self._windows[self._num_taken]]
            self._num_taken += 1
        return segments

    def result(self) -> Transcript:
        segments = [segment for window in self._windows for segment in self._done[window]]
        return Transcript(
            text="".join(segment.text for segment in segments).strip(),
            language=self._params.language,
            duration=self.duration,
            segments=segments,
            is_translation=self._params.translate,
        )

    def _resume(self, work: Listening[None], output: CompletionOutput | None) -> list[Generation]:
        try:
            decoding = next(work) if output is None else work.send(output)
        except StopIteration:
            return []
        generation = self._transcriber.generation(decoding, self._salt)
        self._running[generation] = work
        return [generation]

    def _detect_language(self) -> Listening[None]:
        """From the first window that has speech, since a recording may open with noise or music."""
        for window in self._windows:
            if language := (yield from self._transcriber.recognizer.detect_language(self._sound(window))):
                self._params = replace(self._params, language=language)
                break
        self._detecting = None

    def _transcribe(self, window: range) -> Listening[None]:
        segments = yield from self._transcriber.recognizer.transcribe(self._sound(window), self._params)
        offset, seek = window.start / self._rate, 100 * window.start // self._rate
        self._done[window] = [
            replace(one, start=round(offset + one.start, 3), end=round(offset + one.end, 3), seek=seek)
            for one in segments
        ]

    def _sound(self, window: range) -> loudness.Samples:
        return self._samples[window.start : window.stop]


def _speech_tower(inputs: InputProcessor) -> SpeechTower:
    refusal = "This model does not transcribe. Use a model for speech recognition."
    try:
        tower = inputs.media.found.tower
    except RequestError:
        if inputs.model.family.only_transcribes or inputs.model.options.language_model_only:
            raise
        raise RequestError(refusal) from None
    if not isinstance(tower, SpeechTower):
        raise RequestError(refusal)
    return tower
