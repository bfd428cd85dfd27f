"""/v1/audio, through OpenAI's own client."""

import openai
import pytest
from support.seeded_whisper import babble, wav, write_whisper
from support.servers import Server, wait_for

from headrace import LLM, TranscriptionParams
from headrace.text.transcript_formats import FORMATS

PATH = "/v1/audio/transcriptions"
FILE = ("a.wav", wav(babble("a", 5)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def whisper(folder):
    flags = "--num-threads", 1, "--kv-cache-tokens", 8192, "--max-file-bytes", 4 << 20, "--max-media-seconds", 100
    with Server(folder, *flags, "--api-key", "k", key="k") as running:
        yield running


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder, num_threads=1, kv_cache_tokens=8192) as llm:
        yield lambda **params: llm.transcribe(FILE[1], TranscriptionParams(**params), use_tqdm=False)[0]


def test_each_format_has_what_python_gives(whisper, expected):
    def create(**fields):
        return whisper.openai.audio.transcriptions.create(model="m", file=FILE, **fields)

    plain, timed = expected(timestamps=False), expected()
    assert plain.text
    assert (create().text, create().usage.seconds, create(response_format="text")) == (plain.text, 5, plain.text + "\n")
    for name in ("srt", "vtt"):
        assert create(response_format=name) == FORMATS[name].write(timed)
    verbose = create(response_format="verbose_json", timestamp_granularities=["segment"])
    assert [one.model_dump() for one in verbose.segments] == [
        {"id": index, **vars(one)} for index, one in enumerate(timed.segments)
    ]
    settings = {"language": "fr", "prompt": "007", "temperature": 0.7}
    assert (
        create(**settings, extra_body={"seed": 3, "top_p": 1}).text
        == expected(**settings, seed=3, timestamps=False).text
    )


def test_translation(whisper, expected):
    reply = whisper.openai.audio.translations.create(model="m", file=FILE, response_format="verbose_json")
    assert (reply.text, reply.language) == (expected(translate=True).text, "english")


def test_a_stream_adds_up_to_the_same_text(whisper, expected):
    *deltas, done = whisper.openai.audio.transcriptions.create(model="m", file=FILE, stream=True)
    assert ({one.type for one in deltas}, done.type) == ({"transcript.text.delta"}, "transcript.text.done")
    assert len(deltas) > 1
    assert "".join(one.delta for one in deltas) == done.text == expected(timestamps=False).text


def test_a_client_that_leaves_takes_its_work_with_it(whisper):
    before = whisper.metric("prompt_tokens_total")
    with whisper.http.stream("POST", PATH, files={"file": wav(babble("b", 99))}, data={"stream": "True"}) as response:
        assert response.status_code == 200
        wait_for(lambda: whisper.metric("prompt_tokens_total") > before)
    wait_for(lambda: whisper.http.get("/load").json()["server_load"] == 0)
    assert whisper.http.post(PATH, files={"file": FILE}).status_code == 200


@pytest.mark.parametrize(
    ("fields", "content", "status", "words"),
    [
        ({"timestamp_granularities[]": ["segment", "word"]}, FILE, 400, "'word'"),
        ({"include[]": "logprobs"}, FILE, 400, "include is not supported"),
        ({"top_p": "0.5"}, FILE, 400, "top_p is not supported"),
        ({"response_format": "xml"}, FILE, 400, "response_format"),
        ({"response_format": "srt", "stream": "true"}, FILE, 400, "A stream has only text"),
        ({"temperature": "warm"}, FILE, 400, "temperature"),
        ({"language": "xx", "stream": "true"}, FILE, 400, "de, en, fr"),
        ({"model": "other"}, FILE, 404, "not served here"),
        ({}, b"no sound", 400, "file: It is damaged"),
        ({}, b"", 400, "file: "),
        ({}, (None, "/a/path.wav"), 400, "The form has no file"),
        ({}, wav(babble("a", 101)), 400, "max_media_seconds"),
        ({}, bytes((4 << 20) + 1), 413, "--max-file-bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(whisper, fields, content, status, words):
    response = whisper.http.post(PATH, data=fields, files={"file": content})
    assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), response.text


def test_the_other_routes_point_here(whisper):
    with pytest.raises(openai.BadRequestError, match=PATH):
        whisper.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello"}])
    with pytest.raises(openai.BadRequestError, match=PATH):
        whisper.openai.completions.create(model="m", prompt="Hello")
    assert "multipart/form-data" in whisper.http.post(PATH, json={}).text
    assert whisper.http.post(PATH, files={"file": FILE}, headers={"x-api-key": "wrong"}).status_code == 401
    described = whisper.http.get("/openapi.json").json()
    assert list(described["paths"][PATH]["post"]["requestBody"]["content"]) == ["multipart/form-data"]
