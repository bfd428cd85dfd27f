"""The routes for sleep and new weights."""

import asyncio
import json
from unittest.mock import AsyncMock, Mock

import httpx
import numpy as np
import psutil
import pytest
from support import seeded
from support.policies import NEW, NORM, OLD, OPTIONS, PROMPT, write
from support.servers import Server, wait_for

from headrace import LLM, SamplingParams
from headrace.core.options import EngineOptions
from headrace.server.app import create_app
from headrace.server.options import ServerOptions

BODY = {"prompt": PROMPT, "seed": 3, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    write(root / "old", OLD)
    write(root / "new", NEW)
    return root


@pytest.fixture(scope="module")
def fresh(root):
    """What `outcome` gives for each folder's own engine."""

    def of(name):
        with LLM(root / name, **OPTIONS) as llm:
            params = SamplingParams(**{key: value for key, value in BODY.items() if key != "prompt"})
            output = llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0]
            logprobs = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
            return f"fp_{llm.stats()['fingerprint']}", logprobs

    return {name: of(name) for name in ("old", "new")}


@pytest.fixture(scope="module")
def running(root, tmp_path_factory):
    flags = "--enable-sleep-mode", "--weights-root", root, "--batch-dir", tmp_path_factory.mktemp("batches")
    flags += "--chat-template", "{{ messages[0].content }}", "--keep-alive", 0  # so that only an update keeps it loaded
    with Server(root / "old", *flags, "--num-threads", 1) as server:
        yield server


@pytest.fixture
def server(running):
    running.post("/update_weights", model_path="old")
    running.post("/wake_up")
    return running


def outcome(reply):
    return reply["system_fingerprint"], reply["choices"][0]["logprobs"]["token_logprobs"]


def complete(server):
    return outcome(server.post("/v1/completions", **BODY))


def test_an_update_equals_a_fresh_engine(server, root, fresh):
    assert complete(server) == fresh["old"] != fresh["new"]
    assert server.post("/update_weights", model_path=str(root / "new"))["system_fingerprint"] == fresh["new"][0]
    assert complete(server) == fresh["new"]
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {"/sleep", "/wake_up", "/is_sleeping"} < paths.keys()
    assert "requestBody" in paths["/update_weights"]["post"]


def test_sleeping(server, fresh):
    server.post("/sleep?level=2")
    for stream in (False, True):
        refusal = server.http.post("/v1/completions", json=BODY | {"stream": stream})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "engine_sleeping")
    assert all(server.http.get(path).is_success for path in ("/health", "/metrics", "/v1/models", "/load"))
    assert server.post("/tokenize", prompt="a")["count"] == 1
    server.post("/wake_up?tags=weights")
    server.post("/update_weights", model_path="new")
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    server.post("/wake_up?tags=kv_cache")
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert complete(server) == fresh["new"]


def events_of(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def test_a_held_stream_names_the_weights_that_it_gets(server, fresh):
    server.post("/sleep?level=0&mode=keep")
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        server.post("/update_weights", model_path="new")
        server.post("/wake_up")
        assert {event["system_fingerprint"] for event in events_of(response)} - {None} == {fresh["new"][0]}


def test_an_aborted_stream_ends_with_an_error(server):
    server.post("/sleep?level=0&mode=keep")
    with server.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as response:
        server.post("/sleep")
        assert list(events_of(response))[-1]["error"]["code"] == "engine_sleeping"


def test_a_batch_waits_for_a_sleeping_engine(server, fresh):
    server.post("/sleep")
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": BODY})
    file = server.http.post("/v1/files", files={"file": ("in.jsonl", line)}, data={"purpose": "batch"}).json()
    batch = server.post("/v1/batches", input_file_id=file["id"], endpoint="/v1/completions", completion_window="24h")

    def until(status):
        return wait_for(
            lambda: (now := server.http.get(f"/v1/batches/{batch['id']}").json())["status"] in status and now
        )

    until(("in_progress", "completed"))
    server.post("/wake_up")
    rows = server.http.get(f"/v1/files/{until(('completed',))['output_file_id']}/content")
    assert outcome(rows.json()["response"]["body"]) == fresh["old"]


def test_bad_calls_change_nothing(server, root, fresh, tmp_path):
    outside = write(tmp_path / "outside", NEW)
    (root / "link").symlink_to(outside)
    (write(root / "half", NEW) / "model.safetensors").unlink()
    (root / "half" / "model.safetensors").symlink_to(outside / "model.safetensors")
    write(root / "nan", NEW | {NORM: NEW[NORM] * np.nan})
    cut = write(root / "cut", NEW) / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    (root / "empty").mkdir()
    seeded.write_lora(root / "adapter", OLD)
    (root / "nested").mkdir()
    (root / "nested" / "shards").symlink_to(root / "half")
    (root / "parts").mkdir()
    (root / "parts" / "m-00001-of-00002.gguf").touch()
    (root / "parts" / "m-00002-of-00002.gguf").symlink_to(outside / "model.safetensors")
    not_inside = (str(outside), f"../{tmp_path.name}/outside", "link", "half", "owner/name", "a\0b", "x" * 300)
    not_inside += ("nested", "parts/m-00001-of-00002.gguf")
    for path, body, status, message in [
        *(("/update_weights", {"model_path": name}, 400, "--weights-root") for name in not_inside),
        *(("/update_weights", {"model_path": name}, 400, "not been changed") for name in ("cut", "empty", "adapter")),
        ("/update_weights", {"model_path": "nan"}, 400, "not finite"),
        ("/update_weights", {}, 400, "model_path"),
        ("/update_weights", {"model_path": "new", "mode": "keep"}, 400, "mode"),
        ("/update_weights", {"model_path": "new", "model": "other"}, 404, "other"),
        ("/sleep?level=3", {}, 400, "level"),
        ("/sleep?mode=keep", {}, 400, "level 0"),
        ("/sleep?model=other", {}, 404, "other"),
        ("/wake_up?tags=cache", {}, 400, "tags"),
    ]:
        response = server.http.post(path, json=body)
        assert (response.status_code, message in response.text) == (status, True), (body, response.text)
    assert complete(server) == fresh["old"]


def test_an_update_outlives_its_engine(server, fresh):
    server.post("/update_weights", model_path="new")
    (engine,) = psutil.Process(server.process.pid).children()
    engine.kill()
    wait_for(lambda: "loads it again" in server.log)
    assert complete(server) == fresh["new"]


def test_the_routes_are_off_by_default():
    options = EngineOptions(model="m")
    models = Mock(common_options=options, card=AsyncMock(return_value=Mock(options=options)))

    async def refusals():
        app = create_app(models, ServerOptions(), None, is_local=True)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
            return [await http.post(path) for path in ("/sleep", "/wake_up", "/update_weights")]

    flags = "--enable-sleep-mode", "--enable-sleep-mode", "--weights-root"
    for refusal, flag in zip(asyncio.run(refusals()), flags, strict=True):
        assert (refusal.status_code, flag in refusal.text) == (404, True)
