"""Keys, TLS, load, disconnects, shutdown and the engine's death."""

import json
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest
from support.commands import command_line
from support.scoring import complete, random_tokens
from support.servers import HI, Server, wait_for

from headrace.engine.watchdog import STALLED_TICKS, Watchdog

PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "logit_bias": {"97": 100}}


def headrace(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "headrace", *map(str, arguments)], capture_output=True, text=True, timeout=120
    )


@pytest.fixture(scope="module")
def slow(slow_model):
    flags = ["--max-num-seqs", 1, "--max-num-queued-reqs", 2, "--max-num-batched-tokens", 64]
    flags += ["--sse-keep-alive-interval", 0.02]
    with Server(*slow_model, *flags, key="k", env={"HEADRACE_API_KEY": "k"}) as running:
        yield running


def test_the_key_guards_all_but_health_and_the_page(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        assert [client.get(path).status_code for path in ("/health", "/ping", "/", "/chat.js")] == [200] * 4
        for path in ("/metrics", "/v1/models", "/tokenizer_info", "/openapi.json", "/load", "/absent"):
            assert (
                client.get(path).status_code
                == client.get(path, headers={"Authorization": "Bearer é".encode()}).status_code
                == 401
            )
        assert [client.post(path).status_code for path in ("/ping", "/reset_prefix_cache")] == [200, 401]
        assert client.post("/tokenize", json={"prompt": "a"}).status_code == 401
        assert "access-control-allow-origin" not in client.get("/health", headers={"Origin": "http://a.test"}).headers
    with pytest.raises(anthropic.AuthenticationError):
        server.anthropic.with_options(api_key="wrong").messages.create(model="m", messages=HI, max_tokens=1)


def test_tls_cors_and_vllm_s_flags(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject],
        check=True,
    )
    flags = [
        "other-name",
        "--ssl-keyfile",
        key,
        "--ssl_certfile",
        certificate,
        "--allowed-origins",
        '["http://a.test"]',
    ]
    flags += ["--api-key", "k", "--enforce-eager", "--gpu-memory-utilization", 0.9, "--tool-call-parser", "hermes"]
    with Server(tiny("qwen2"), *flags) as server:
        client = httpx.Client(
            base_url=server.url, verify=ssl.create_default_context(cafile=certificate), trust_env=False
        )
        assert server.url.startswith("https")
        assert [model["id"] for model in client.get("/v1/models", headers={"x-api-key": "k"}).json()["data"]] == [
            "m",
            "other-name",
        ]
        preflight = client.options(PATH, headers={"Origin": "http://a.test", "Access-Control-Request-Method": "POST"})
        assert preflight.headers["access-control-allow-origin"] == "http://a.test"
        assert server.log.count("Ignoring ") == 3


def test_request_ids_come_back_and_name_the_reply(server):
    for stream in (False, True):
        reply = server.http.post(PATH, json={"prompt": "a", "stream": stream}, headers={"X-Request-Id": 'my "id"'})
        assert (reply.headers.get_list("x-request-id"), r'"id":"cmpl-my \"id\""' in reply.text) == (['my "id"'], True)
    replies = [
        server.http.post(PATH, json={"prompt": "a"}, headers={"X-Request-Id": given}) for given in ("", "a" * 999)
    ]
    assert [reply.json()["id"] for reply in replies] == [f"cmpl-{reply.headers['x-request-id']}" for reply in replies]
    replies += [server.http.get("/absent"), server.http.get("/load", headers={"x-api-key": "wrong"})]
    assert [len(request_id) for request_id in {reply.headers["x-request-id"] for reply in replies}] == [32] * 4


def test_resetting_the_prefix_cache(server):
    def cached():
        return server.post(PATH, prompt=random_tokens(40, 5))["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert (cached(), server.post("/reset_prefix_cache"), cached()) == (32, {"success": True}, 0)


def test_a_unix_socket_with_overridden_defaults(tiny, qwen):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        path, other = Path(folder, "socket"), Path(folder, "notes")
        with socket.socket(socket.AF_UNIX) as killed:
            killed.bind(str(path))
        other.write_text("mine")
        overrides = json.dumps({"temperature": 0, "max_new_tokens": 9, "presence_penalty": 2})
        command = command_line("serve", tiny("qwen2"), "--uds", path, "--override-generation-config", overrides)
        with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as server:
            try:
                assert any(b"Serving" in line for line in server.stderr)
                for taken in (path, other):
                    assert "Choose another --uds" in headrace("serve", tiny("qwen2"), "--uds", taken).stderr
                client = httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://localhost")
                for given, used in (({}, 2), ({"presence_penalty": -2}, -2)):
                    reply = client.post(PATH, json={"prompt": "a", "max_tokens": 99, **given}).json()
                    assert reply["choices"][0]["text"] == complete(qwen, "a", max_tokens=9, presence_penalty=used).text
                client.close()
                server.terminate()
                assert server.wait(60) == 0
            finally:
                server.kill()
        assert (path.exists(), other.read_text()) == (False, "mine")


def test_start_up_errors_are_one_line(tiny, qwen_copy):
    (qwen_copy / "model.safetensors").write_bytes(b"cut")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            ([tiny("qwen2"), "--port", taken.getsockname()[1]], "--port"),
            ([qwen_copy, "--port", 0], "truncated"),
            ([tiny("qwen2"), "--api-key", ""], "empty"),
            ([tiny("qwen2"), "--ssl-certfile", "absent.pem"], "absent.pem"),
        ):
            result = headrace("serve", *arguments)
            assert (result.returncode, result.stderr.count("\n")) == (1, 1)
            assert message in result.stderr


def test_200_clients_on_a_small_cache(tiny, qwen):
    def ask(index):
        body = {"prompt": random_tokens(5 + index % 60, index % 70), "seed": index, "max_tokens": 60, "logprobs": 0}
        return body, server.http.post(PATH, json=body | {"return_token_ids": True})

    flags = ["--kv-cache-tokens", 256, "--max-num-seqs", 16, "--max-num-queued-reqs", 80]
    with Server(tiny("qwen2"), *flags) as server, ThreadPoolExecutor(200) as clients:
        exchanges = list(clients.map(ask, range(200)))
        assert server.metric("num_preemptions_total") > 0
        assert server.metric("kv_cache_usage_perc") == 0
        assert server.openai.models.retrieve("m").max_model_len == 256  # which clients fit their prompts to
        assert server.post("/tokenize", prompt="a")["max_model_len"] == 256
    assert {response.status_code for _, response in exchanges} in ({200}, {200, 429})
    for body, response in (exchange for exchange in exchanges if exchange[1].status_code == 200):
        solo = complete(qwen, body.pop("prompt"), temperature=1, **body)
        choice = response.json()["choices"][0]
        assert (choice["token_ids"], sum(choice["logprobs"]["token_logprobs"])) == (
            solo.token_ids,
            solo.cumulative_logprob,
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_disconnects_while_queued_and_decoding(slow, stream):
    with slow.open_request(PATH, stream=stream, **ENDLESS):
        wait_for(lambda: slow.metric("num_requests_running") == 1)
        with slow.open_request(PATH, stream=stream, **ENDLESS):
            wait_for(lambda: slow.metric("num_requests_waiting") == 1)
            assert slow.http.get("/load").json() == {"server_load": 2}
            refused = slow.http.post(PATH, json=ENDLESS)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        wait_for(lambda: slow.metric("num_requests_waiting") == 0)
    wait_for(lambda: slow.metric("num_requests_running") == slow.metric("kv_cache_usage_perc") == 0)
    assert slow.post(PATH, prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_long_prefill_is_kept_alive_and_a_retry_reuses_it(slow):
    with slow.http.stream("POST", PATH, json={"prompt": "b" * 50_000, "stream": True}) as response:
        lines = response.iter_lines()
        assert [next(lines) for _ in range(4)] == [": ping", ""] * 2
        wait_for(lambda: slow.metric("num_requests_running") == 1)
    wait_for(lambda: slow.metric("kv_cache_usage_perc") == 0)
    assert slow.post(PATH, prompt="b" * 200)["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


def test_copies_of_long_prompts_are_limited(slow):
    refused = slow.http.post(PATH, json={"prompt": [1] * 40_000, "n": 128})
    assert (refused.status_code, "5120000 prompt tokens" in refused.text) == (400, True)


def test_sigterm_drains(slow_model):
    with Server(*slow_model) as server:
        (engine,) = psutil.Process(server.process.pid).children()
        with server.http.stream("POST", PATH, json=ENDLESS | {"max_tokens": 400, "stream": True}) as response:
            lines = (line for line in response.iter_lines() if line.startswith("data: "))
            next(lines)
            server.process.send_signal(signal.SIGTERM)
            *_, last, done = lines
        assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
        assert (server.process.wait(60), engine.is_running()) == (0, False)


def test_sigterm_works_when_nobody_reads_the_log(tiny):
    with subprocess.Popen(
        [sys.executable, "-m", "headrace", "serve", tiny("qwen2"), "--port", "0"], stderr=subprocess.PIPE
    ) as server:
        try:
            assert any(b"Serving" in line for line in server.stderr)
            server.stderr.close()
            server.terminate()
            assert server.wait(60) in (0, 120)  # 120 is Python's status when it cannot flush a stream
        finally:
            server.kill()


def test_draining_has_a_limit(slow_model):
    with Server(*slow_model, "--shutdown-timeout", 0.2) as server:
        stream = server.openai.completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0


def test_the_engine_s_death_ends_streams_and_the_server(slow_model):
    with Server(*slow_model) as server:
        endless = {"ignore_eos": True}
        streams = [
            server.openai.chat.completions.create(model="m", messages=HI, stream=True, extra_body=endless),
            server.openai.responses.create(model="m", input="Hi", stream=True, extra_body=endless),
            server.anthropic.messages.create(
                model="m", messages=HI, max_tokens=90_000, stream=True, extra_body=endless
            ),
        ]
        psutil.Process(server.process.pid).children()[0].kill()
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIError), match="signal 9"):
                list(stream)
        assert server.http.get("/health").status_code == server.http.post(PATH, json=ENDLESS).status_code == 503
        assert server.process.wait(60) == 1


def test_a_stopped_engine_is_unhealthy_until_it_continues(slow_model):
    with Server(*slow_model, "--sse-keep-alive-interval", 0, env={"VLLM_API_KEY": "k"}, key="k") as server:
        (engine,) = psutil.Process(server.process.pid).children()
        engine.suspend()
        try:
            with server.http.stream("POST", PATH, json=ENDLESS | {"max_tokens": 3, "stream": True}) as waiting:
                wait_for(lambda: server.http.get("/health").status_code == 503)
                assert server.http.post(PATH, json=ENDLESS).json()["error"]["code"] == "engine_stalled"
                engine.resume()
                text = waiting.read().decode()
        finally:
            engine.resume()
        assert ('"finish_reason":"length"' in text, ": ping" in text) == (True, False)
        assert server.http.get("/health").status_code == 200
        assert server.http.get("/metrics", headers={"x-api-key": "other"}).status_code == 401


@pytest.mark.parametrize(
    ("doing", "has_work", "waits_for_ranks", "is_stalled"),
    [
        ("while True: pass", True, False, False),
        ("input()", True, False, True),
        ("input()", False, False, False),
        ("input()", True, True, False),
    ],
)
def test_only_a_sleeping_engine_with_work_is_stuck(doing, has_work, waits_for_ranks, is_stalled):
    with subprocess.Popen([sys.executable, "-uc", f"print()\n{doing}"], stdin=-1, stdout=-1) as child:
        try:
            child.stdout.readline()
            wait_for(lambda: "while" in doing or psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
            watchdog = Watchdog(child.pid, waits_for_ranks=waits_for_ranks)
            for _ in range(3 * STALLED_TICKS):
                watchdog.tick(has_work=has_work)
        finally:
            child.kill()
    assert watchdog.is_stalled == is_stalled


def test_the_engine_does_not_outlive_a_killed_server(slow_model):
    with Server(*slow_model) as server, server.open_request(PATH, **ENDLESS):
        (engine,) = psutil.Process(server.process.pid).children()
        wait_for(lambda: server.metric("num_requests_running") == 1)
        server.process.kill()
        wait_for(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_bench_measures_a_server(server, flags):
    sizes = ["--num-prompts", 5, "--input-len", 8, "--output-len", 9]
    report = json.loads(headrace("bench", "--url", server.url, "--api-key", "k", "--json", *sizes, *flags).stdout)
    assert (report["completed"], report["failed"], round(report["output_tokens_per_second"] * report["seconds"])) == (
        5,
        0,
        45,
    )
    assert 0 < report["first_token_ms"]["p50"] <= report["first_token_ms"]["p99"]
    assert "401" in headrace("bench", "--url", server.url, *flags).stderr
