"""What `headrace generate --prompt` makes of each kind of standard input."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import pytest
from support.commands import command_line

from headrace import RequestError, SamplingParams
from headrace.cli import standard_input

LONG_AGO = time.monotonic() - standard_input.PATIENCE_SECONDS
READER = "from headrace.cli.standard_input import read_if_given; print(repr(read_if_given(-10)))"


@contextlib.contextmanager
def given(monkeypatch, file):
    with open(file) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda: standard_input.read_if_given(LONG_AGO)


def test_a_prompt_and_a_pipe_are_both_read(tiny, qwen):
    flags = "--chat", "-p", "Summarise:", "--temperature", 0, "--max-tokens", 12
    notes = "one\r\ntwo\r\n".encode("utf-16")
    result = subprocess.run(
        command_line("generate", tiny("qwen2"), *flags), input=notes, capture_output=True, timeout=300
    )
    asked = [{"role": "user", "content": "Summarise:\n\none\ntwo"}]
    (expected,) = qwen.chat(asked, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
    assert result.stdout.decode() == expected.outputs[0].text + "\n"


def test_a_file_is_read_unless_a_loop_is_reading_it(tmp_path, monkeypatch):
    (path := tmp_path / "prompts.txt").write_text("one\ntwo\n")
    with given(monkeypatch, path) as read:
        assert read() == "one\ntwo"
    os.read(begun := os.open(path, os.O_RDONLY), 4)
    with given(monkeypatch, begun) as read:
        assert (read(), os.read(begun, 4)) == ("", b"two\n")


@pytest.mark.parametrize("data", [b"y\n" * 10, b"\x89PNG"])
def test_input_that_is_no_prompt_names_the_flag(tmp_path, monkeypatch, data):
    monkeypatch.setattr(standard_input, "_MAX_BYTES", 10)
    (path := tmp_path / "input").write_bytes(data)
    with given(monkeypatch, path) as read, pytest.raises(RequestError, match="add --no-stdin"):
        read()


def test_a_terminal_a_silent_socket_and_none_are_left_alone(monkeypatch):
    ours, theirs = socket.socketpair()
    keyboard, terminal = os.openpty()
    with ours, open(keyboard):
        for silent in (theirs.detach(), terminal):
            with given(monkeypatch, silent) as read:
                assert read() == ""
    monkeypatch.setattr(sys, "stdin", None)
    assert (standard_input.read_if_given(LONG_AGO), standard_input.read_all()) == ("", "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who holds a pipe")
def test_a_pipe_that_the_launcher_has_left_open_is_given_up_on():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", READER], **pipes) as script:
        assert script.wait(120) == 0
        assert (script.stdout.read(), b"--stdin waits" in script.stderr.read()) == (b"''\n", True)


def test_a_slow_command_in_a_pipeline_is_waited_for():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", 'cat | "$@"', "sh", sys.executable, "-c", READER], **pipes) as pipeline:
        assert b"Waiting for standard input" in pipeline.stderr.readline()
        assert pipeline.communicate(b"late\n", 120)[0] == b"'late'\n"
