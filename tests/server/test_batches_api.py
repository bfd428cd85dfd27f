"""OpenAI's Files and Batches APIs, through OpenAI's client."""

import asyncio
import errno
import json
import os
import signal
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import openai
import pytest
from support.servers import HI, Server, wait_for

from headrace import HeadraceError, OptionError
from headrace.server.batch import background
from headrace.server.batch.store import BatchStore, FileRecord

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "x", "max_tokens": 90_000, "ignore_eos": True}  # on the slow model, it takes many minutes


def lines(*bodies, url=COMPLETIONS):
    requests = ({"custom_id": f"r{i}", "method": "POST", "url": url, "body": body} for i, body in enumerate(bodies))
    return "".join(json.dumps(request) + "\n" for request in requests).encode()


def start(client, content, endpoint=COMPLETIONS, **fields):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def until(client, batch, condition):
    def poll():
        current = client.batches.retrieve(batch.id)
        return condition(current) and current

    return wait_for(poll)


def ended(client, batch):
    return until(client, batch, lambda one: one.status in ("completed", "cancelled", "failed"))


def rows(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()]


def journalled(folder, batch):
    return [
        json.loads(line.split(b" ", 2)[2])
        for line in next(folder.glob(f"*/{batch.id}.journal")).read_bytes().splitlines()[1:]
    ]


def test_batches_outlive_a_kill_and_can_be_cancelled(slow_model, tmp_path):
    short, flags = {"prompt": "x", "max_tokens": 2}, [*slow_model, "--batch-dir", tmp_path]
    with Server(*flags, "--api-key", "one", "two", key="one") as server:
        client = server.openai
        cancelled = start(client, lines(short, ENDLESS, short))
        # A context of 64 tokens will let this one end after the restart.
        completed = start(client, lines(short, ENDLESS, {"prompt": "x", "top_p": 9}), metadata={"job": "é"})
        client.files.delete(completed.input_file_id)
        until(client, cancelled, lambda one: one.request_counts.completed == 2)
        until(client, completed, lambda one: (one.request_counts.completed, one.request_counts.failed) == (1, 1))
        assert (client.batches.cancel(cancelled.id).status, ended(client, cancelled).status) == (
            "cancelling",
            "cancelled",
        )
        (before,) = (row for row in journalled(tmp_path, completed) if not row["error"])
    with Server(*flags, "--max-model-len", 64, "--api-key", "two", "one", key="one") as server:
        client = server.openai
        batch = ended(client, completed)
        assert (batch.status, batch.metadata, batch.model) == ("completed", {"job": "é"}, "m")
        assert batch.request_counts.model_dump() == {"total": 3, "completed": 2, "failed": 1}
        assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
        first, second = rows(client, batch.output_file_id)
        assert (first, second["custom_id"]) == (before, "r1")  # its id is random, so it has not run again
        assert batch.usage.output_tokens == sum(
            row["response"]["body"]["usage"]["completion_tokens"] for row in (first, second)
        )
        (error,) = rows(client, batch.error_file_id)
        assert (error["custom_id"], error["error"]["message"][:13]) == ("r2", "Line 3: top_p")
        batch = client.batches.retrieve(cancelled.id)
        assert (batch.status, batch.error_file_id, batch.request_counts.completed) == ("cancelled", None, 2)
        assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == ["r0", "r2"]
        for shown in (batch, *client.files.list()):
            type(shown).model_validate(shown.to_dict())
        with pytest.raises(openai.ConflictError, match="nothing is left to cancel"):
            client.batches.cancel(completed.id)
        assert not list(client.with_options(api_key="two").batches.list())
        assert not list(tmp_path.glob(f"*/{completed.input_file_id}*")) + list(tmp_path.glob("*/*.journal"))


def test_a_batch_makes_way_and_waits_for_its_model(slow_model, tmp_path):
    flags = *slow_model, "--batch-dir", tmp_path, "--max-num-seqs", 2, "--max-num-queued-reqs", 1
    with Server(*flags) as server:
        batch = start(server.openai, lines({"model": "m", "prompt": "x", "max_tokens": 1}, *[ENDLESS] * 4))
        until(server.openai, batch, lambda one: one.request_counts.completed == 1)
        wait_for(lambda: server.metric("num_requests_running") == 2)
        assert server.http.get("/load").json() == {"server_load": 0}
        assert server.post(COMPLETIONS, prompt="a", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        with server.open_request(COMPLETIONS, **ENDLESS):
            wait_for(lambda: server.metric("num_requests_running") == 1)
        wait_for(lambda: server.metric("num_requests_running") == 2)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert [row["error"] for row in journalled(tmp_path, batch)] == [None]
    record = tmp_path / "batches" / f"{batch.id}.json"
    content = tmp_path / "files" / f"{batch.input_file_id}.data"
    for path in (record, content):  # as if the server's model had had another name
        path.write_text(path.read_text().replace('"m"', '"old"'))
    with Server(*flags) as server:
        wait_for(lambda: "waits for a server that has 'old'" in server.log)
        waiting = server.openai.batches.retrieve(batch.id)
        assert (waiting.status, waiting.request_counts.completed) == ("in_progress", 1)
        server.openai.batches.cancel(batch.id)
        assert [row["custom_id"] for row in rows(server.openai, ended(server.openai, batch).output_file_id)] == ["r0"]


def test_paused_rows_get_a_turn_on_a_server_that_is_never_idle(monkeypatch):
    monkeypatch.setattr(background, "_MAX_PAUSE_SECONDS", 0.01)
    llm = Mock()
    llm.inputs.model.options = SimpleNamespace(max_num_seqs=1, backend="cpu", data_parallel_size=1)

    async def run():
        work = background.Background()
        with work.making_way():
            return await asyncio.wait_for(work.answer(llm, lambda: {"a": 1}), 60)

    assert asyncio.run(run()) == ({"a": 1}, None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("batches") / "data"


@pytest.fixture(scope="module")
def server(tiny, folder):
    limits = "--max-file-bytes", "100k", "--max-stored-file-bytes", "250k"
    keys = "--api-key", "one", "two", "three", "four"
    with Server(tiny("qwen2"), "--num-threads", 1, "--batch-dir", folder, *limits, *keys, key="one") as server:
        yield server


def test_rows_are_the_routes_own_replies_and_a_bad_one_fails_alone(server):
    client, url, body = server.openai, "/v1/chat/completions", {"messages": HI, "max_tokens": 5, "temperature": 0}
    content = (
        lines(body, body | {"model": "other"}, url=url) + b"{broken\n" + lines({"prompt": "a"}, {"prompt": "a"}, {})
    )
    batch = ended(client, start(client, content.decode().replace("\n", "\r\n").encode("utf-8-sig"), url))
    (row,) = rows(client, batch.output_file_id)
    assert row["response"]["body"]["choices"] == server.post(url, **body)["choices"]
    causes = ["not served here", "not valid JSON", "already used", "already used", "url must be one of '/v1/chat"]
    for cause, error in zip(causes, rows(client, batch.error_file_id), strict=True):
        assert cause in error["error"]["message"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no requests"), (b"id,text\n1,a\n", "must be JSON Lines"), (b"PK\x03\x04", "is a workbook")],
)
def test_a_file_without_requests_fails_its_batch(server, folder, content, message):
    batch = ended(server.openai, start(server.openai, content))
    assert (batch.status, message in batch.errors.data[0].message) == ("failed", True)
    assert str(folder) not in batch.to_json()


def test_another_key_sees_nothing(server, folder):
    batch = ended(server.openai, start(server.openai, lines({"prompt": "a", "max_tokens": 1})))
    other = server.openai.with_options(api_key="two")
    calls = [(other.batches.retrieve, batch.id), (other.batches.cancel, batch.id)]
    for file_id in (batch.input_file_id, batch.output_file_id):
        calls += [(call, file_id) for call in (other.files.retrieve, other.files.content, other.files.delete)]
    for call, name in calls:
        with pytest.raises(openai.NotFoundError):
            call(name)
    with pytest.raises(openai.NotFoundError):
        other.batches.create(input_file_id=batch.input_file_id, endpoint=COMPLETIONS, completion_window="24h")
    assert list(other.files.list()) == list(other.batches.list()) == []
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "files", folder / "batches")] == [0o700] * 3


def test_files_are_listed_in_pages_and_a_name_is_never_a_path(server, folder):
    files = server.openai.with_options(api_key="three").files
    names = ["../../a.jsonl", "C:\\b é.jsonl", str(folder.parent / "c")]
    made = [files.create(file=(name, name.encode()), purpose="batch") for name in names]
    assert [file.filename for file in made] == ["a.jsonl", "b é.jsonl", "c"]
    assert [files.content(file.id).text for file in made] == names
    assert list(folder.parent.iterdir()) == [folder]
    assert list(files.list(limit=2, order="asc")) == made
    assert list(files.list(purpose="batch_output")) == []
    assert [files.delete(file.id).id for file in files.list(limit=1)] == [file.id for file in reversed(made)]
    assert not [path for file in made for path in folder.glob(f"*/{file.id}*")]


def test_files_expire(server, folder):
    client, expiry = server.openai, {"anchor": "created_at", "seconds": 3600}
    batch = ended(client, start(client, lines({"prompt": "a", "max_tokens": 1}), output_expires_after=expiry))
    output = client.files.retrieve(batch.output_file_id)
    assert output.expires_at == output.created_at + 3600
    file = client.files.create(file=b"a", purpose="batch", expires_after=expiry | {"seconds": 1})
    wait_for(lambda: server.http.get(f"/v1/files/{file.id}").status_code == 404)
    assert not list(folder.glob(f"*/{file.id}*"))


def test_uploads_have_limits(server):
    def upload(size, purpose="batch", name="a"):
        form = {"files": {"file": (name, b"a" * size)}, "data": {"purpose": purpose}}
        response = server.http.post("/v1/files", headers={"x-api-key": "four"}, **form)
        return response.status_code, response.text

    for (status, text), expected in [
        (upload(100_001), (413, "--max-file-bytes")),
        (upload(300_000), (413, "--max-file-bytes")),
        (upload(1, "fine-tune"), (400, "purpose must be one of 'batch'")),
        (upload(1, name="a" * 257), (400, "the limit is 256")),
        (upload(100_000), (200, '"bytes":100000')),
        (upload(100_000), (200, '"bytes":100000')),
        (upload(100_000), (413, "--max-stored-file-bytes")),
    ]:
        assert (status, expected[1] in text) == (expected[0], True), text


def test_content_whose_record_finds_no_room_is_removed(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with closing(BatchStore(tmp_path)) as store:
        size = store.write_content("file-a", [b"abc"])
        monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(HeadraceError, match="No space"):
            store.save(FileRecord(id="file-a", owner="", filename="a", purpose="batch", bytes=size, created_at=0))
    assert list((tmp_path / "files").iterdir()) == []


def test_bad_requests(server):
    form = {"content-type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhalf'
    batch = {"input_file_id": "a", "endpoint": COMPLETIONS}
    for response, message in [
        (server.http.post("/v1/files", json={}), "must be multipart/form-data"),
        (server.http.post("/v1/files", headers=form, content=part), "lacks its last boundary"),
        (server.http.post("/v1/files", headers=form, content=iter([b"nonsense"])), "cannot be read"),
        (server.http.post("/v1/files", files={"other": b"a"}), "has no file"),
        (server.http.get("/v1/batches?limit=101"), "limit must be an integer from 1 to 100"),
        (server.http.post("/v1/batches", json={}), "input_file_id is missing"),
        (server.http.post("/v1/batches", json=batch | {"endpoint": "/v1/videos"}), "endpoint must be one of"),
        (server.http.post("/v1/batches", json=batch | {"metadata": {"a": "b" * 513}}), "the limit is 512"),
    ]:
        assert (response.status_code, message in response.text) == (400, True), response.text
    with server.connect() as connection:  # it leaves in the middle, and the server's log must have no traceback
        head = f"POST /v1/files HTTP/1.1\r\nHost: x\r\nx-api-key: one\r\nContent-Type: {form['content-type']}\r\n"
        connection.sendall(f"{head}Content-Length: 999\r\n\r\n".encode() + part)
    paths = server.http.get("/openapi.json").json()["paths"]
    assert all("requestBody" in paths[path]["post"] for path in ("/v1/files", "/v1/batches"))


def test_a_folder_has_one_server_and_a_version(server, folder, tmp_path):
    with pytest.raises(OptionError, match="Another server is using"):
        BatchStore(folder)
    (tmp_path / "files").mkdir()
    with pytest.raises(OptionError, match="which is not Headrace's"):
        BatchStore(tmp_path)
    (tmp_path / "headrace-batches.json").write_text('{"format_version": 2}')
    with pytest.raises(OptionError, match="has version 2, but this release reads up to version 1"):
        BatchStore(tmp_path)


def test_a_folder_of_version_1_is_read(tmp_path):
    """These records are as the first release with the folder wrote them."""
    kept, damaged, unrecorded = (f"file-{digit * 32}" for digit in "123")
    file = {"id": kept, "owner": "", "filename": "a", "purpose": "batch", "bytes": 1, "created_at": 5}
    batch = {"id": f"batch_{'4' * 32}", "owner": "", "endpoint": COMPLETIONS, "input_file_id": kept, "input_bytes": 1}
    batch |= {"completion_window": "24h", "model": "m", "served_names": ["m"], "times": {"created": 5}}
    contents = {
        "headrace-batches.json": '{"format_version":1}',
        f"files/{kept}.json": json.dumps(file),
        f"files/{damaged}.json": "{",
        f"batches/{batch['id']}.json": json.dumps(batch | {"status": "in_progress"}),
        **{f"files/{name}.data": "a" for name in (kept, damaged, unrecorded)},
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    store = BatchStore(tmp_path)
    store.close()
    assert (list(store.files), [one.id for one in store.unfinished()]) == ([kept], [batch["id"]])
    assert [name for name in contents if not (tmp_path / name).exists()] == [f"files/{unrecorded}.data"]
