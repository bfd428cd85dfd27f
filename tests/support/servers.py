"""Runs `headrace serve` as a process, on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

HI = [{"role": "user", "content": "Hi"}]


def wait_for(condition, seconds=300):
    """The deadline only ends a hang. On a busy machine a server over Ray has needed more than a minute to start."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def force(text):
    """Body fields that make any model write exactly `text`."""
    return {
        "structured_outputs": {"regex": "".join(c if c.isalpha() or c in "<>" else f"\\x{{{ord(c):x}}}" for c in text)}
    }


class Server:
    def __init__(self, model, *flags, key=None, env=None, max_files=None):
        """One model is served as "m". Those of a list, which may be empty, keep their names."""
        self.backend = flags[flags.index("--backend") + 1] if "--backend" in flags else "cpu"
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        models, naming = (model, []) if isinstance(model, list) else ([model], ["--served-model-name", "m"])
        command = [sys.executable, "-m", "headrace", "serve", *models, "--port", 0, *naming, *flags]
        if max_files:
            command = ["sh", "-c", f'ulimit -n {max_files} && exec "$@"', "sh", *command]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=os.environ | (env or {})
            )
        wait_for(lambda: "Serving" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"at (https?://[\d.:]+),", self.log)[1]
        self.key = key or "none"
        self.http = httpx.Client(
            base_url=self.url, headers={"x-api-key": self.key}, timeout=120, trust_env=False, limits=httpx.Limits()
        )

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=self.url + "/v1", api_key=self.key, max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self.key, max_retries=0)

    @cached_property
    def ollama(self):
        import ollama

        return ollama.Client(self.url, headers={"authorization": f"Bearer {self.key}"}, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()
        log = self.log
        self._folder.cleanup()
        assert "Traceback" not in log, log

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def same(self, expected):
        """To compare with: exactly, or on the torch back end, whose last bits vary with the batch, within 0.001."""
        if isinstance(expected, dict):
            return {key: self.same(value) for key, value in expected.items()}
        if isinstance(expected, list | tuple):
            return type(expected)(map(self.same, expected))
        return pytest.approx(expected, abs=0.001) if isinstance(expected, float) and self.backend != "cpu" else expected

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=lambda name: 1 / 0)

    def chunks(self, path, **body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done = [line[len("data: ") :] for line in response.text.split("\n") if line.startswith("data: ")]
        assert done == "[DONE]"
        return list(map(json.loads, events))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        wanted = {"model_name": "m", "engine": "0", **labels}
        return next(
            s.value for family in families for s in family.samples if (s.name, s.labels) == (f"vllm:{name}", wanted)
        )

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=60)

    def open_request(self, path, **body):
        """A socket on which the request has been sent. Closing it is a disconnect."""
        data = json.dumps(body).encode()
        connection = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nx-api-key: {self.key}\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection
