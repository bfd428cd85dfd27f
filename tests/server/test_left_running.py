"""Clients that idle, crawl or never read, and the ways in which a server is stopped."""

import contextlib
import json
import signal
import time

import httpx
import psutil
import pytest
from support.servers import Server, wait_for

PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "logit_bias": {"97": 100}}
BEGINNINGS = [
    b"",
    b"POST /v1/completions HTTP/1.1\r\nHo",
    b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{",
]
# While the file HOLD exists, a step of three tokens spins, and one of five keeps the kernels busy.
HELD_STEPS = """
import os
import numpy as np
from headrace.backends.cpu import _native, backend, layouts
from headrace.engine import watchdog

def held(self, batch, step=backend.CpuBackend.step):
    while (length := len(batch.chunks[0].token_ids)) > 1 and os.path.exists(HOLD):
        if length == 5:
            matrix = _native.Matrix(_native.Arena(1 << 16), *layouts.plain_layout("float32", (64, 64)), [])
            matrix.fill_floats(_native.Runtime("portable", 1), 0, _native.Number.float32, np.zeros(1 << 14, np.uint8))
    return step(self, batch)

watchdog.SPINNING_TICKS, backend.CpuBackend.step = 5, held
"""


def patched(tmp_path, *lines):
    """An environment in which each of the server's processes begins with these lines."""
    (tmp_path / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": str(tmp_path)}


def impatient(tmp_path, **limits):
    return patched(tmp_path, "from headrace.server import limits", f"vars(limits).update({limits})")


def is_closed(connection):
    connection.setblocking(False)
    try:
        while connection.recv(1 << 20):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


def health(server):
    return httpx.get(server.url + "/health", trust_env=False, timeout=30).status_code


def test_idle_and_slow_connections_make_way(slow_model):
    with Server(*slow_model, "--disable-uvicorn-access-log", max_files=128) as server, contextlib.ExitStack() as stack:
        stream = stack.enter_context(server.open_request(PATH, stream=True, **ENDLESS))
        wait_for(lambda: server.metric("num_requests_running") == 1)
        length, idlers = len(server.log), []
        for index in range(300):
            idlers.append(stack.enter_context(server.connect()))
            idlers[-1].sendall(BEGINNINGS[index % 3])
        for _ in range(50):
            with server.connect() as malformed:
                malformed.sendall(b"\0\r\n\r\n")
                malformed.recv(1)
        assert (health(server), is_closed(stream)) == (200, False)
        assert httpx.post(server.url + PATH, json={"prompt": "a"}, trust_env=False, timeout=60).status_code == 200
        assert sum(map(is_closed, idlers)) > 200
        assert len(server.log[length:].splitlines()) == 2  # of the limit, and of the malformed requests


def test_requests_beyond_the_connections_get_429_and_health_still_answers(slow_model):
    with Server(*slow_model, "--max-num-seqs", 1, max_files=64) as server, contextlib.ExitStack() as stack:
        statuses = []
        for _ in range(45):
            connection = stack.enter_context(server.open_request(PATH, stream=True, **ENDLESS))
            statuses.append(connection.recv(12)[9:])
        assert (statuses, health(server)) == ([b"200"] * 38 + [b"429"] * 7, 200)


def test_a_header_has_a_deadline_also_after_a_first_request(tiny, tmp_path):
    with Server(tiny("qwen2"), env=impatient(tmp_path, MAX_HEADER_SECONDS=0.5, KEEP_ALIVE_SECONDS=1)) as server:
        with server.connect() as silent, server.open_request(PATH, prompt="a") as reused:
            reused.recv(1)
            reused.sendall(BEGINNINGS[1])
            wait_for(lambda: is_closed(silent) and is_closed(reused))
        assert health(server) == 200


def test_a_client_that_does_not_read_is_paused_and_at_last_dropped(slow_model, tmp_path):
    body = ENDLESS | {"stream": True, "logprobs": 100, "max_tokens": 10_000, "return_tokens_as_token_ids": True}
    small = ["--hf-overrides", '{"hidden_size": 96, "intermediate_size": 64}']
    with Server(*slow_model, *small, env=impatient(tmp_path, MAX_PAUSE_SECONDS=12)) as server:

        def is_paused():
            return (server.metric("num_requests_waiting"), server.metric("kv_cache_usage_perc")) == (1, 0)

        with server.open_request(PATH, **body) as reader:
            wait_for(lambda: server.metric("generation_tokens_total") and is_paused())
            num_tokens = server.metric("generation_tokens_total")
            assert server.post(PATH, prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
            assert server.metric("generation_tokens_total") == num_tokens + 1 < 5000
            while server.metric("generation_tokens_total") == num_tokens + 1:
                assert reader.recv(1 << 18)
            wait_for(lambda: server.metric("request_success_total", finished_reason="abort") == 1, 120)
        assert "has read nothing" in server.log


def test_a_request_with_thousands_of_sequences_does_not_shut_out_another(slow_model):
    many = ENDLESS | {"prompt": ["a"] * 4096}
    with Server(*slow_model, "--max-num-seqs", 32) as server, server.open_request(PATH, **many):
        wait_for(lambda: server.metric("num_requests_running") == 32)
        assert server.post(PATH, prompt="b", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert server.http.post(PATH, json=many).status_code == 429


@pytest.mark.parametrize("flags", [[], ["--tensor-parallel-size", 2]])
def test_health_tells_a_long_step_from_an_engine_that_spins(slow_model, tmp_path, flags):
    hold = tmp_path / "hold"
    with Server(*slow_model, *flags, env=patched(tmp_path, f"HOLD = {str(hold)!r}", HELD_STEPS)) as server:
        for prompt in ("aaaaa", "bbb"):
            hold.touch()
            with server.open_request(PATH, prompt=prompt) as waiting:
                if prompt == "bbb":
                    wait_for(lambda: health(server) == 503)
                for _ in range(8 if prompt == "aaaaa" else 0):
                    time.sleep(1)
                    assert health(server) == 200
                hold.unlink()
                assert (waiting.recv(12)[9:], health(server)) == (b"200", 200)


@pytest.mark.parametrize("flags", [[], ["--tensor-parallel-size", 2]])
def test_sigterm_to_every_process_drains(slow_model, flags):
    with Server(*slow_model, *flags) as server:
        own = psutil.Process(server.process.pid)
        processes = [*own.children(recursive=True), own]
        with server.http.stream("POST", PATH, json=ENDLESS | {"max_tokens": 400, "stream": True}) as response:
            lines = (line for line in response.iter_lines() if line.startswith("data: "))
            next(lines)
            for process in processes:
                process.send_signal(signal.SIGTERM)
            *_, last, done = lines
        assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
        assert (len(processes), server.process.wait(60)) == (4 if flags else 2, 0)
        wait_for(lambda: all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in processes))
