"""`headrace run-batch`."""

import json
import subprocess
import sys
from contextlib import closing

import pytest
from support.scoring import complete
from support.servers import HI, wait_for

from headrace import OptionError
from headrace.server.batch.input_file import BatchFile
from headrace.server.batch.options import BatchOptions


def command(folder, *flags):
    return list(
        map(str, [sys.executable, "-m", "headrace", "run-batch", "-i", folder / "in", "-o", folder / "out", *flags])
    )


def run(folder, *flags):
    result = subprocess.run(command(folder, *flags), capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in folder.iterdir()) == ["in", "out"]
    return [json.loads(line) for line in (folder / "out").read_bytes().splitlines()]


def request(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def test_bad_lines_get_rows_that_name_them(tiny, qwen, tmp_path):
    lines = [
        b"{broken",
        request("a", model=str(tiny("qwen2")), prompt="x", temperature=0),
        b"",
        request("a", prompt="y"),
        request("b", "/v1/images"),
        request("c", prompt="x", top_p=9),
        b'{"custom_id": "\xff"}',
        request("d", "/v1/chat/completions", messages=HI, max_tokens=2, stream=True),
    ]
    (tmp_path / "in").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    rows = run(tmp_path)
    assert [row["custom_id"] for row in rows] == ["line-1", "a", "a", "b", "c", "line-7", "d"]
    assert [row["error"] and row["error"]["message"][:7] for row in rows] == [
        number and f"Line {number}:" for number in (1, None, 4, 5, 6, 7, None)
    ]
    assert rows[1]["response"]["body"]["choices"][0]["text"] == complete(qwen, "x").text
    assert rows[-1]["response"]["body"]["object"] == "chat.completion"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_plain_prompts(tiny, qwen, tmp_path, encoding):
    (tmp_path / "in").write_bytes("é\u2028one\r\n\r\n{two".encode(encoding))
    rows = run(tmp_path, tiny("qwen2"), "--temperature", 0, "--max-tokens", 5)
    texts = [row["response"]["body"]["choices"][0]["text"] for row in rows]
    assert texts == [complete(qwen, prompt, max_tokens=5).text for prompt in ("é\u2028one", "{two")]


def test_it_resumes_after_a_kill(slow_model, tmp_path):
    lines = [request(str(index), prompt="x", max_tokens=100, ignore_eos=True) for index in range(40)]
    (tmp_path / "in").write_bytes(b"\n".join(lines))
    flags, journal = [*slow_model, "--max-num-seqs", 2], tmp_path / "out.partial"
    with subprocess.Popen(command(tmp_path, *flags)) as process:
        wait_for(lambda: journal.exists() and journal.read_bytes().count(b"\n") >= 4)
        process.kill()
    assert not (tmp_path / "out").exists()
    journal.write_bytes(journal.read_bytes()[:-20])  # as if killed in the middle of a row
    finished = [json.loads(record.split(b" ", 2)[2]) for record in journal.read_bytes().split(b"\n")[1:-1]]
    changed = finished.pop()
    lines[int(changed["custom_id"])] = request(changed["custom_id"], prompt="x", max_tokens=1)
    (tmp_path / "in").write_bytes(b"\n".join(lines))
    rows = run(tmp_path, *flags)
    assert [row["custom_id"] for row in rows] == list(map(str, range(40)))
    assert all(row in rows for row in finished)  # sampled without a seed, so they were not run again
    assert rows[int(changed["custom_id"])]["response"]["body"]["usage"]["completion_tokens"] == 1


def test_the_input_is_never_overwritten(tiny, tmp_path):
    (tmp_path / "in").write_text("a")
    result = subprocess.run(command(tmp_path, tiny("qwen2"), "-o", tmp_path / "in"), capture_output=True, text=True)
    assert (result.returncode, "is the input file" in result.stderr, (tmp_path / "in").read_text()) == (1, True, "a")


def test_each_line_has_its_own_repeatable_seed(tiny, tmp_path):
    (tmp_path / "in").write_text("a\n" * 3)
    flags = [tiny("qwen2"), "--seed", 1, "--max-tokens", 20, "--ignore-eos"]
    first, second = ([row["response"]["body"]["choices"][0]["text"] for row in run(tmp_path, *flags)] for _ in "ab")
    assert (first, len(set(first))) == (second, 3)


def test_a_json_list_of_requests(tiny, qwen, tmp_path):
    (tmp_path / "in").write_text(json.dumps([json.loads(request("a", prompt="x", temperature=0))], indent=2))
    (row,) = run(tmp_path, tiny("qwen2"))
    assert (row["custom_id"], row["response"]["body"]["choices"][0]["text"]) == ("a", complete(qwen, "x").text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_marks_encodings_and_line_endings(tmp_path, encoding, ending):
    (tmp_path / "in").write_bytes(ending.join(["café", "", " \t", "世\u2028界"]).encode(encoding))
    with closing(BatchFile(tmp_path / "in", {}, BatchOptions())) as batch:
        assert list(batch.lines()) == [(1, "café".encode()), (4, "世\u2028界".encode())]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_joined_files_have_a_mark_each(tmp_path, encoding):
    (tmp_path / "in").write_bytes(b"".join(text.encode(encoding) for text in ("é\r\n", "\n", "b\n")))
    with closing(BatchFile(tmp_path / "in", {}, BatchOptions())) as batch:
        assert list(batch.lines()) == [(1, "é".encode()), (3, b"b")]


def test_a_full_disk_leaves_no_output_and_the_run_goes_on_later(tiny, tmp_path):
    (tmp_path / "in").write_text("a\n" * 30)
    flags = [tiny("qwen2"), "--max-tokens", 2]
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *command(tmp_path, *flags)]
    result = subprocess.run(limited, capture_output=True, text=True)
    assert (result.returncode, "Make room" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert not (tmp_path / "out").exists()
    first = json.loads((tmp_path / "out.partial").read_bytes().splitlines()[1].split(b" ", 2)[2])
    rows = run(tmp_path, *flags)
    assert (len(rows), first in rows) == (30, True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\n" + b"b" * (65 << 20), "Line 2 of .* is longer"),
        ("a\nb".encode("utf-16")[:-3] + b"\xd8", "Save it as UTF-8"),
    ],
    ids=["a long line", "broken UTF-16"],
)
def test_files_that_cannot_be_read(tmp_path, data, message):
    (tmp_path / "in").write_bytes(data)
    with pytest.raises(OptionError, match=message):
        BatchFile(tmp_path / "in", {}, BatchOptions())
