"""Servers with several models, as processes. test_hosting.py has the pool's rules, without any."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import pinned, seeded
from support.hub import Hub
from support.seeded_encoders import write_encoder
from support.servers import Server, wait_for

from headrace import LLM, SamplingParams

GREEDY = {"prompt": "Once", "temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}
ENDLESS = {"prompt": "A", "max_tokens": 400, "n": 64, "ignore_eos": True, "stream": True, "logprobs": 20}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("models"), seeded.tensors_of(pinned.LLAMA)
    seeded.write_tokenizer(seeded.write_checkpoint(folder / "llama", pinned.LLAMA, tensors))
    write_encoder(folder / "bert", "bert")
    (folder / "chat.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    (folder / "adapters").mkdir()
    seeded.write_lora(folder / "adapters" / "sql", tensors)
    (shutil.copytree(folder / "llama", folder / "broken") / "model.safetensors").write_bytes(b"damaged")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder / "llama", num_threads=1, kv_cache_tokens=512) as llm:
        output = llm.generate("Once", SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0))[0]
    return [entry.logprob for step in output.outputs[0].logprobs for entry in step.values()]


@pytest.fixture(scope="module")
def server(folder):
    (folder / "models.yaml").write_text(f"""
api-key: [first, second]
lora-root: {folder}/adapters
batch-dir: {folder}/batches
num-threads: 1
max-model-len: 4K
speculative-config: {{method: ngram, num_speculative_tokens: 2}}
models:
  broken: {folder}/broken
  chat: {{model: {folder}/llama, enable-lora: true, chat-template: {folder}/chat.jinja}}
  embed: {{model: {folder}/bert, max-model-len: 64}}
""")
    with Server([], "--config", folder / "models.yaml", key="first") as server:
        yield server


def listed(server, field):
    return {model["id"]: model[field] for model in server.http.get("/v1/models").json()["data"]}


def logprobs(server, model):
    return server.post("/v1/completions", model=model, **GREEDY)["choices"][0]["logprobs"]["token_logprobs"]


def unload(server, model):
    server.post("/api/generate", model=model, keep_alive=0)


def engines(server):
    return set(psutil.Process(server.process.pid).children())


def test_a_listing_and_a_refusal_load_nothing(server):
    before = engines(server)
    assert listed(server, "max_model_len") == {"broken": 0, "chat": 512, "embed": 64}
    assert listed(server, "capabilities") == {"broken": [], "chat": ["completion"], "embed": ["embedding"]}
    unknown = server.http.post("/v1/completions", json=GREEDY | {"model": "owner/other"})
    assert (unknown.status_code, "'broken', 'chat', 'embed'" in unknown.text) == (404, True)
    assert server.http.post("/v1/completions", json={"model": "chat", "max_tokens": "x"}).status_code == 400
    assert server.http.post("/v1/completions", json=GREEDY, headers={"x-api-key": "wrong"}).status_code == 401
    assert engines(server) == before


def test_each_model_answers_as_it_does_alone_and_a_broken_one_says_why(server, expected):
    with ThreadPoolExecutor() as threads:
        answers = threads.map(logprobs, [server] * 3, ["chat", "CHAT:latest", None])
        assert server.post("/v1/embeddings", input="a")["model"] == "embed"
        refusal = server.http.post("/v1/completions", json=GREEDY | {"model": "broken"})
        assert list(answers) == [expected] * 3
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "model_load_failed")
    assert "model.safetensors" in refusal.text
    assert listed(server, "loaded") == {"broken": False, "chat": True, "embed": True}
    assert (len(engines(server)), server.http.get("/health").status_code) == (2, 200)


def start_batch(server, *models):
    bodies = [{"model": name, "input": "a"} for name in models]
    lines = [json.dumps({"custom_id": body["model"], "url": "/v1/embeddings", "body": body}) for body in bodies]
    file = server.http.post("/v1/files", data={"purpose": "batch"}, files={"file": "\n".join(lines).encode()}).json()
    made = server.post("/v1/batches", input_file_id=file["id"], endpoint="/v1/embeddings", completion_window="24h")
    return f"/v1/batches/{made['id']}"


def until(server, path, status):
    return wait_for(lambda: (now := server.http.get(path).json())["status"] == status and now)


def test_a_batch_whose_only_model_is_broken_fails(server):
    assert "broken cannot be loaded" in str(until(server, start_batch(server, "broken"), "failed")["errors"])


def test_a_batch_has_lines_for_several_models(server):
    batch = until(server, start_batch(server, "broken", "embed", "missing", "chat"), "completed")
    assert batch["request_counts"] == {"total": 4, "completed": 1, "failed": 3}
    output, errors = (server.http.get(f"/v1/files/{batch[f'{kind}_file_id']}/content") for kind in ("output", "error"))
    assert output.json()["response"]["body"]["data"] == server.post("/v1/embeddings", input="a")["data"]
    codes = {row["custom_id"]: row["error"]["code"] for row in map(json.loads, errors.iter_lines())}
    assert codes == {"broken": "model_load_failed", "missing": "model_not_found", "chat": "invalid_request_error"}


def test_a_death_ends_only_its_own_requests_and_the_next_load_has_all_that_the_last_had(server, folder, expected):
    server.post("/v1/embeddings", input="a")
    unload(server, "chat")
    (embedder,) = engines(server)
    server.post("/v1/load_lora_adapter", model="chat", lora_name="sql", lora_path="sql")
    taken = server.http.post("/v1/load_lora_adapter", json={"lora_name": "embed", "lora_path": "sql"})
    assert "served already" in taken.text
    adapted = logprobs(server, "sql")
    shutil.rmtree(folder / "adapters" / "sql")
    stored = server.post("/v1/responses", model="chat", input="Hi", max_output_tokens=2)
    count = server.metric("request_success_total", model_name="chat", finished_reason="length")

    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": "chat"}) as stream:
        lines = stream.iter_lines()
        next(lines)
        (engines(server) - {embedder}).pop().kill()
        assert any("The next request loads it again" in line for line in lines)
    assert server.http.get("/health").status_code == 200
    assert server.post("/v1/embeddings", input="a")["data"]
    assert server.metric("request_success_total", model_name="chat", finished_reason="length") == count
    assert server.metric("request_success_total", model_name="embed", finished_reason="stop") > 0

    assert (logprobs(server, "sql"), logprobs(server, "chat")) == (adapted, expected) != (expected, expected)
    assert server.metric("request_success_total", model_name="chat", finished_reason="length") == count + 2
    following = {"model": "chat", "input": "On", "max_output_tokens": 2, "previous_response_id": stored["id"]}
    assert server.post("/v1/responses", **following)["usage"]["input_tokens"] > stored["usage"]["input_tokens"]
    assert server.http.post("/v1/responses", json=following, headers={"x-api-key": "second"}).status_code == 404
    server.post("/v1/unload_lora_adapter", lora_name="sql")
    assert (list(listed(server, "loaded")), embedder in engines(server)) == (["broken", "chat", "embed"], True)


def test_the_machine_s_models_are_served_without_the_hub_and_shutdown_waits(folder, tmp_path, expected):
    repository = tmp_path / "models--owner--tiny"
    with Hub(folder / "llama") as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "OLLAMA_MODELS": str(tmp_path / "none")}
        with Server([], "--download-dir", tmp_path, "--tensor-parallel-size", 2, env=env) as server:
            refusal = server.http.post("/v1/completions", json=GREEDY | {"model": "owner/tiny"})
            assert (refusal.status_code, "headrace pull" in refusal.text) == (404, True)
            shutil.copytree(folder / "llama", repository / "snapshots" / hub.commit)
            (repository / "refs").mkdir()
            (repository / "refs" / "main").write_text(hub.commit)
            assert listed(server, "loaded") == {"owner/tiny": False}
            with ThreadPoolExecutor() as threads:
                answer = threads.submit(logprobs, server, "hf.co/owner/tiny")
                (engine,) = wait_for(lambda: engines(server))
                server.process.send_signal(signal.SIGTERM)
                assert answer.result() == expected
            assert (server.process.wait(), engine.is_running(), hub.requests) == (0, False, [])
