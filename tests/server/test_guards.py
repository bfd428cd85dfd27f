"""No client learns of another, and no web page uses a server that was meant for this machine alone."""

import httpx
import pytest
from support.scoring import random_tokens
from support.servers import Server

PATH = "/v1/completions"
LOCAL = [
    "http://localhost:3000",
    "http://127.0.0.1:8000",
    "http://[::1]",
    "https://tauri.localhost",
    "http://0.0.0.0:80",
]
APPS = ["app://obsidian.md", "vscode-webview://abc", "file://", "tauri://localhost", "chrome-extension://abc"]
FOREIGN = ["https://site.example", "null", "http://localhost.site.example", "http://127.0.0.1.site.example", "http://["]


@pytest.fixture(scope="module")
def open_server(tiny):
    with Server(tiny("qwen2"), "--allowed-origins", '["https://ours.example"]') as server:
        yield server


@pytest.mark.parametrize("origin", [*LOCAL, *APPS, "https://ours.example", *FOREIGN, "http://10.0.0.5"])
def test_only_a_foreign_origin_is_refused(open_server, origin):
    headers = {"Origin": origin, "Content-Type": "text/plain", "Host": origin.partition("//")[2].strip("[") or "x"}
    reply = open_server.http.post(PATH, content=b'{"prompt": "a", "max_tokens": 1}', headers=headers)
    is_foreign = origin in (*FOREIGN, "http://10.0.0.5")
    assert (reply.status_code, "--allowed-origins" in reply.text) == (403 if is_foreign else 200, is_foreign)
    assert open_server.http.get("/v1/models", headers=headers).status_code == reply.status_code


def test_each_key_has_its_own_prefixes_and_may_come_from_any_origin(tiny):
    with Server(tiny("qwen2"), "--api-key", "one", "two") as server:

        def cached(key, **body):
            headers = {"Authorization": f"Bearer {key}", "Origin": "https://site.example"}
            body["prompt"] = random_tokens(40)
            reply = httpx.post(server.url + PATH, json=body, headers=headers, trust_env=False)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached("one"), cached("two"), cached("one"), cached("two")] == [0, 0, 32, 32]
        assert [cached("one", cache_salt="s"), cached("two", cache_salt="s"), cached("two", cache_salt="s")] == [
            0,
            0,
            32,
        ]
