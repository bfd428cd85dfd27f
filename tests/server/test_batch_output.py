"""`run-batch` harms no file that it was not asked to replace, and makes none more readable."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pytest
from support import pinned, seeded
from support.commands import command_line, headrace

from headrace import OptionError
from headrace.server.batch.journal import Journal, journal_path
from headrace.server.batch.output_file import replace_file

FLAGS = ("run-batch", "model", "--num-threads", 1, "--max-tokens", 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seeded.write_tokenizer(seeded.write_checkpoint(tmp_path / "model", pinned.QWEN3, seeded.tensors_of(pinned.QWEN3)))
    Path("in").write_text("a\nb\nc\n")
    previous = os.umask(0o022)
    yield tmp_path
    os.umask(previous)


def mode(name):
    return Path(name).stat().st_mode & 0o777


def names_in(rows):
    return [json.loads(row)["custom_id"] for row in rows.splitlines()]


def write_private(name):
    Path(name).write_text("yesterday's rows")
    Path(name).chmod(0o600)


def test_when_every_line_fails_the_old_output_stays():
    Path("in").write_text(json.dumps({"url": "/v1/completions", "body": {"model": "another", "prompt": "a"}}))
    write_private("out")
    status, _, log = headrace(*FLAGS, "-i", "in", "-o", "out")
    assert (status, Path("out").read_text(), mode("out")) == (1, "yesterday's rows", 0o600)
    assert "Every line failed, and out is left as it was. Line 1: The model 'another' is not served" in log
    assert headrace(*FLAGS, "-i", "in", "-o", "new")[0] == 1
    assert json.loads(Path("new").read_text())["error"]["code"] == "model_not_found"
    assert sorted(os.listdir()) == ["in", "model", "new", "out"]


def test_files_with_the_names_that_it_would_work_under_stay():
    Path("in").rename("job.partial")
    for name in ("job", "job.writing"):
        write_private(name)
    assert headrace(*FLAGS, "-i", "job.partial", "-o", "job")[0] == 0
    assert (names_in(Path("job").read_text()), mode("job")) == (["line-1", "line-2", "line-3"], 0o600)
    assert (Path("job.partial").read_text(), Path("job.writing").read_text()) == ("a\nb\nc\n", "yesterday's rows")
    assert sorted(os.listdir()) == ["job", "job.partial", "job.writing", "model"]


def test_the_journal_takes_a_name_that_is_free_and_finds_it_again(folder):
    paths = folder / "out", folder / "in"
    write_private("out.partial")
    (second := journal_path(*paths)).write_text('{"journal_version":2}\n')
    Path("out.partial").unlink()
    assert journal_path(*paths) == second == folder / "out.headrace-partial"
    write_private(second)
    Path("out.partial").symlink_to("nowhere")
    with pytest.raises(OptionError, match=r"out\.partial, but that is another file"):
        journal_path(*paths)


def test_only_its_owner_can_read_a_journal(folder):
    Path("old").touch(0o644)
    with Journal(folder / "new"), Journal(folder / "old"):
        assert (mode("new"), mode("old")) == (0o600, 0o600)


@pytest.mark.parametrize("old_mode", [None, 0o600, 0o640, 0o666])
def test_a_replaced_file_keeps_its_mode_throughout(folder, old_mode):
    def rows():
        (unfinished,) = folder.glob(".*")
        yield b"%o" % mode(unfinished)

    if old_mode:
        Path("out").touch()
        Path("out").chmod(old_mode)
    replace_file(folder / "out", rows())
    assert int(Path("out").read_text(), 8) == mode("out") == (old_mode or 0o644)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_replaced_file_keeps_its_owner_and_group(folder):
    write_private("out")
    os.chown("out", 1234, 5678)
    replace_file(folder / "out", [b"row"])
    assert (Path("out").stat().st_uid, Path("out").stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_is_added_to(name):
    Path("all").write_text('{"custom_id": "earlier"}\n')
    with Path("all").open("ab") as appended:
        subprocess.run(command_line(*FLAGS, "-i", "in", "-o", name), stdout=appended, check=True, timeout=120)
    assert names_in(Path("all").read_text()) == ["earlier", "line-1", "line-2", "line-3"]
    assert sorted(os.listdir()) == ["all", "in", "model"]


def test_a_named_pipe_gets_the_rows():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert headrace(*FLAGS, "-i", "in", "-o", "pipe")[0] == 0
        assert names_in(pipe.read()) == ["line-1", "line-2", "line-3"]


@pytest.mark.parametrize(("num_lines", "full"), [(5000, "temporary"), (600, "rows")])
def test_a_full_disk_gives_one_error_that_names_the_folder(folder, num_lines, full):
    """A limit on the size of files stands in for the disk. The input's copy reaches it first, or else the journal."""
    for name in ("temporary", "rows"):
        Path(name).mkdir()
    Path("in").write_text("a\n" * num_lines)
    arguments = *FLAGS, "-i", "in", "-o", "rows/out"
    result = subprocess.run(
        command_line(*arguments),
        env=os.environ | {"TMPDIR": str(folder / "temporary")},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    *others, last = result.stderr.splitlines()
    assert (result.returncode, last.startswith(f"error: Cannot write in {folder / full}: ")) == (1, True), last
    assert [line for line in others if "of weights" not in line and "Running" not in line] == []
    if full == "rows":
        num_finished = Path("rows/out.partial").read_bytes().count(b"\n") - 1
        assert f"Keeping {num_finished} finished rows" in headrace(*arguments)[2]
        assert len(names_in(Path("rows/out").read_text())) == num_lines
