"""`headrace transcribe`."""

import pytest
from support.commands import headrace
from support.seeded_whisper import babble, wav, write_whisper

from headrace import LLM, OptionError, TranscriptionParams
from headrace.cli.transcribe import _output_paths
from headrace.text.transcript_formats import FORMATS


def test_files_and_standard_input_with_a_damaged_file_among_them(tmp_path):
    model, sounds = write_whisper(tmp_path / "model"), [wav(babble("a", 5)), wav(babble("b", 1))]
    (tmp_path / "a.wav").write_bytes(sounds[0])
    (tmp_path / "bad.mp3").write_bytes(b"no sound")
    with LLM(model, num_threads=1, kv_cache_tokens=4096) as llm:
        timed = llm.transcribe(sounds, TranscriptionParams(language="de"), use_tqdm=False)
        plain = llm.transcribe(sounds, TranscriptionParams(language="de", timestamps=False), use_tqdm=False)
    command = "transcribe", model, "--language", "German", "--num-threads", 1, tmp_path / "a.wav", "-"
    status, output, errors = headrace(
        *command, tmp_path / "bad.mp3", "-f", "srt", "-o", tmp_path / "out", stdin=sounds[1]
    )
    assert (status, output, "bad.mp3: It is damaged" in errors, "Transcribing" in errors) == (1, "", True, True)
    written = {path.name: path.read_bytes().decode() for path in (tmp_path / "out").iterdir()}
    assert written == dict(zip(("a.srt", "stdin.srt"), map(FORMATS["srt"].write, timed), strict=True))
    assert headrace(*command, stdin=sounds[1])[:2] == (0, "".join(one.text + "\n" for one in plain))


def test_no_transcript_replaces_another_or_an_input(tmp_path):
    paths = _output_paths([tmp_path / name for name in ("a.wav", "a.mp3", "b.wav")], tmp_path, ".txt")
    assert [path.name for path in paths] == ["a.wav.txt", "a.mp3.txt", "b.txt"]
    for names in (["one/a.wav", "two/a.wav"], ["a.txt"]):
        with pytest.raises(OptionError, match="would both be"):
            _output_paths([tmp_path / name for name in names], tmp_path, ".txt")
