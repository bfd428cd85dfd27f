"""Windows, second tries, formats, and whole transcriptions."""

import asyncio
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from support.seeded_whisper import FIRST_TIMESTAMP, IDS, RATE, babble, spoken, wav, write_whisper

from headrace import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    CompletionOutput,
    Logprob,
    RequestError,
    Segment,
    Transcript,
    TranscriptionParams,
)
from headrace.api import transcribing
from headrace.frontend.transcription import Transcriber
from headrace.media import loudness
from headrace.models.towers.whisper_decoding import WhisperRecognizer
from headrace.text.languages import NAMES, language_code
from headrace.text.transcript_formats import FORMATS

GERMAN = TranscriptionParams(language="de")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, num_threads=1, kv_cache_tokens=8192) as llm:
        yield llm


def noises(seconds):
    white = np.random.default_rng(0).standard_normal(seconds * RATE)
    spectrum, turns = np.fft.rfft(white), 2 * np.pi * np.arange(len(white)) / RATE
    coloured = [np.fft.irfft(spectrum / (20 + np.arange(len(spectrum))) ** power) for power in (0, 0.5, 1)]
    others = [0 * white, 0.2 + 0 * white, np.sin(440 * turns) / 3, np.sin(50 * turns) / 9 + white / 999]
    return [one.astype(np.float32) for one in (*(0.1 * one / one.std() for one in coloured), *others)]


@pytest.mark.parametrize("seconds", [0.001, 30, 30.001, 31, 60, 95])
def test_windows_cover_a_sound_and_meet_in_its_pauses(seconds):
    samples = babble("a", seconds)
    windows = loudness.windows(samples + noises(96)[0][: len(samples)] / 10, RATE, 30 * RATE)
    assert [0, *(window.stop for window in windows)] == [*(window.start for window in windows), len(samples)]
    assert all(min(5, seconds) * RATE <= len(window) <= 30 * RATE for window in windows)
    assert not any(samples[window.start - 1600 : window.start + 1600].any() for window in windows[1:])


def test_silence_and_steady_noise_give_no_text_and_cost_no_encoding(llm):
    before = llm.stats()["num_encoded_items"]
    transcripts = llm.transcribe([(one, RATE) for one in (*noises(2), babble("a", 0.01))], use_tqdm=False)
    assert {(one.text, one.language, len(one.segments)) for one in transcripts} == {("", None, 0)}
    assert llm.stats()["num_encoded_items"] == before
    assert not any(map(loudness.cannot_be_speech, (babble("a", 2) / 300, babble("a", 0.3)), [RATE] * 2))
    assert all(loudness.cannot_be_speech(one, RATE) for one in noises(30))


def scripted(llm, replies, params=GERMAN, *, no_speech=-9.0, samples=None):
    """The segments and the requests, if the model writes each reply: its parts, their logprob and why it ends."""
    tokenizer, replies, asked = llm.get_tokenizer(), list(replies), []
    recognizer = WhisperRecognizer(tokenizer, vocab_size=400, context=448, rate=RATE, tick_samples=320)
    work, output = recognizer.transcribe(babble("a", 10) if samples is None else samples, params), None
    try:
        while True:
            if (decoding := work.send(output)).watched:
                output = CompletionOutput(0, logprobs=[dict.fromkeys(decoding.watched, Logprob(no_speech, 1))])
                continue
            asked.append(decoding)
            parts, logprob, reason = replies.pop(0)
            spelled = (tokenizer.encode(p) if isinstance(p, str) else [FIRST_TIMESTAMP + int(p * 50)] for p in parts)
            ids = [token for tokens in spelled for token in tokens] + [IDS["endoftext"]] * (reason == "stop")
            output = CompletionOutput(0, "", ids, None, [{token: Logprob(logprob, 1)} for token in ids], reason)
    except StopIteration as end:
        assert not replies
        return [(one.start, one.end, one.text) for one in end.value], asked


@pytest.mark.parametrize(("rest", "reason"), [([6], "stop"), ([6, " tw"], "length"), ([], "stop")])
def test_what_follows_the_last_whole_phrase_is_heard_again(llm, rest, reason):
    segments, asked = scripted(llm, [([0, " one", 6, *rest], -0.1, reason), ([0, " two", 9], -0.1, "stop")])
    assert segments == [(0, 6, " one"), (6, 10, " two")]
    assert [len(one.samples) for one in asked] == [10 * RATE, 4 * RATE]


def test_a_quiet_end_is_not_heard_again_and_an_open_phrase_is_kept(llm):
    samples = np.pad(babble("a", 6), (0, 4 * RATE))
    segments, _ = scripted(llm, [([0, " one", 6, 6, " two"], -0.1, "stop")], samples=samples)
    assert segments == [(0, 6, " one"), (6, 10, " two")]


def test_a_window_that_fills_the_context_goes_on_by_timestamps(llm):
    replies = [([" one tw"], -0.1, "length"), ([0, " one", 6, 6], -0.1, "length"), ([0, " two", 4], -0.1, "stop")]
    segments, _ = scripted(llm, replies, replace(GERMAN, timestamps=False))
    assert [text for *_, text in segments] == [" one", " two"]


def test_a_repetitive_or_unsure_text_is_tried_again_hotter(llm):
    loop, plain = ([" la" * 40], -0.1, "stop"), replace(GERMAN, timestamps=False)
    segments, asked = scripted(llm, [loop, ([" odd"], -1.5, "stop"), ([" good"], -0.5, "stop")], plain)
    assert (segments, [one.temperature for one in asked]) == ([(0, 10, " good")], [0, 0.2, 0.4])
    unsure = [([f" {number}"], -2 - abs(number - 2), "stop") for number in range(5)]
    assert scripted(llm, [loop, *unsure], plain)[0] == [(0, 10, " 2")]
    assert scripted(llm, unsure[:1], replace(plain, temperature=0.5))[1][0].temperature == 0.5


def test_a_window_is_empty_only_if_its_text_is_also_unsure(llm):
    plain = replace(GERMAN, timestamps=False)
    assert scripted(llm, [([" you"], -1.2, "stop")], plain, no_speech=-0.1)[0] == []
    assert scripted(llm, [([" yes"], -0.3, "stop")], plain, no_speech=-0.1)[0] == [(0, 10, " yes")]


def test_the_prompt_keeps_its_end_and_its_markers_stay_text(llm):
    params = replace(GERMAN, prompt="x" * 300 + "<|endoftext|>", translate=True)
    _, (asked,) = scripted(llm, [([0, " a", 10], -0.1, "stop")], params)
    first, *earlier, start, language, task = asked.token_ids
    assert [first, start, language, task] == [
        IDS[name] for name in ("startofprev", "startoftranscript", "de", "translate")
    ]
    assert (len(earlier), max(earlier) < 256) == (223, True)
    assert llm.get_tokenizer().decode(earlier).endswith("x<|endoftext|>")


def test_languages_by_code_name_and_tag():
    given = ["DE", "German", "pt-BR", "zh_CN", "Haitian Creole", "nb", "jv"]
    assert [language_code(one, NAMES) for one in given] == ["de", "de", "pt", "zh", "ht", "no", "jw"]


def test_formats():
    measures = {"tokens": [1], "temperature": 0, "avg_logprob": 0, "compression_ratio": 1, "no_speech_prob": 0}
    segment = Segment(start=59.9996, end=3723.04, text=" A & <b>\n\n--> é", **measures)
    transcript = Transcript(text="é", language="de", duration=3723.1, segments=[segment])
    assert FORMATS["srt"].write(transcript) == "1\n00:01:00,000 --> 01:02:03,040\nA & <b> -> é\n\n"
    assert FORMATS["vtt"].write(transcript) == "WEBVTT\n\n00:01:00.000 --> 01:02:03.040\nA &amp; &lt;b&gt; --&gt; é\n\n"
    assert json.loads(FORMATS["json"].write(transcript))["usage"] == {"type": "duration", "seconds": 3724}
    assert json.loads(FORMATS["verbose_json"].write(transcript))["language"] == "german"


def test_sounds_together_and_on_the_other_engine_give_what_they_give_alone(llm, folder, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(wav(babble("a", 7)))
    sounds = [str(path), wav(babble("b", 1)), (babble("c", 3), 22050)]
    alone = [llm.transcribe(sound, use_tqdm=False)[0] for sound in sounds]
    assert llm.transcribe(sounds, use_tqdm=False) == alone
    times = [time for segment in alone[0].segments for time in (segment.start, segment.end)]
    assert (times == sorted(times), 5 < times[-1] <= 7, alone[0].duration) == (True, True, 7)
    assert not {1, 2} & {token for segment in alone[0].segments for token in segment.tokens}

    async def together():
        engine = AsyncLLM(AsyncEngineArgs(model=str(folder), num_threads=1, kv_cache_tokens=8192))
        try:
            return await asyncio.gather(*map(engine.transcribe, [path, *sounds[1:]]))
        finally:
            engine.shutdown()

    assert asyncio.run(together()) == alone


def test_bad_input(llm, qwen):
    sound = wav(babble("a", 1))
    for message, call in {
        "Sound 1: It is damaged": lambda: llm.transcribe([sound, b"no sound"]),
        "language.*de, en, fr": lambda: llm.transcribe(sound, TranscriptionParams(language="Klingon")),
        "TranscriptionParams": lambda: llm.transcribe(sound, {"language": "de"}),
        "temperature": lambda: TranscriptionParams(temperature=-1),
        "audio is None": lambda: llm.transcribe(None),
        "does not transcribe": lambda: qwen.transcribe(sound),
    }.items():
        with pytest.raises(RequestError, match=message):
            call()
    assert llm.stats()["num_running"] == llm.stats()["num_waiting"] == 0


def test_real_weights_lose_no_word_of_a_long_sound(real):
    things = ["camera", "window", "picture", "newspaper", "letter", "table", "bicycle", "hospital", "mountain", "river"]
    speech = spoken(" ".join(f"And then my younger brother remembered the old {thing}." for thing in things))
    german = spoken("Guten Morgen, meine Damen und Herren. Ich wohne in Deutschland und ich habe zwei Kinder.", "de")
    clicks = noises(5)[0] / 100 + 0.8 * (np.arange(5 * RATE) % 9000 == 0)
    assert len(speech) > 31 * RATE
    with LLM(real("openai/whisper-tiny"), quantization="int8", num_threads=1, kv_cache_tokens=16384) as llm:
        sounds = [(np.concatenate([noises(30)[1] / 10, speech]), RATE), (clicks, RATE), (german, RATE)]
        long, empty, foreign = llm.transcribe(sounds, use_tqdm=False)
        (translated,) = llm.transcribe(sounds[2], TranscriptionParams(translate=True), use_tqdm=False)
    assert len(re.findall("remember", long.text)) == len(things)
    assert (long.language, long.segments[0].start >= 20, empty.text) == ("en", True, "")
    assert (foreign.language, "Morgen" in foreign.text, "Germany" in translated.text) == ("de", True, True)


def test_a_sound_is_opened_only_when_those_before_it_leave_room(llm, monkeypatch):
    monkeypatch.setattr(transcribing, "_MAX_WINDOWS", 2)
    transcriber, opened = Transcriber(llm._inputs, None), []

    def sounds():
        for name in "ab":
            assert sum(one.num_windows_left for one in opened) < 2
            opened.append(transcriber.open(name, babble(name, 5)))
            assert opened[-1].num_windows_left >= 2
            yield opened[-1]

    assert list(transcribing.run_local(llm._engine, sounds(), lambda *_: None)) == opened
