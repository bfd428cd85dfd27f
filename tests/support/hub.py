"""Real weights from the Hugging Face Hub, and stand-ins for it on this machine."""

import contextlib
import hashlib
import http.server
import json
import re
import socket
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from headrace import ModelError
from headrace.weights.files import ModelFiles


def download_or_skip(name, download_dir=None):
    """The model's cached folder. Only a hub that cannot be reached skips the test: any other error fails it."""
    files = ModelFiles(name, download_dir=download_dir)
    try:
        settings = [filename for filename in files.names() if re.fullmatch(r"[^/]+\.(json|jinja)", filename)]
        for filename in ("tokenizer.json", "model.safetensors", *settings):
            files.require(filename)
        return files.require("config.json").parent
    except ModelError as error:
        if error.code != "hub_unreachable":
            raise
        pytest.skip(f"real weights are out of reach: {error}")


class Hub(http.server.ThreadingHTTPServer):
    """Serves a folder under any repository's name. Set `status` to have it fail, and `before` to hold it up."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.commit, self.status, self.requests = folder, "a" * 40, None, []
        self.authorizations = set()
        self.downloads = []  # the files that it has sent whole
        self.error_code = None
        self.sizes = {}  # that it lists in place of some files' own
        self.cut_after = []  # the bytes after which it hangs up, for each of the next downloads of weights
        self.resumed_at = []
        self.before = lambda: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client that has given up is no fault."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        hub.before()
        hub.authorizations.add(self.headers.get("Authorization"))
        start, end = 0, None
        if self.path.startswith("/api/"):
            paths = filter(Path.is_file, hub.folder.rglob("*.*"))
            files = {path.relative_to(hub.folder).as_posix(): path.read_bytes() for path in paths}
            sizes = {name: len(data) for name, data in files.items()} | hub.sizes
            ids = {name: hashlib.sha256(files.get(name, b"")).hexdigest() for name in sizes}
            body = json.dumps([{"type": "file", "path": n, "size": sizes[n], "oid": ids[n]} for n in sizes]).encode()
        else:
            path = hub.folder / self.path.split("/", 5)[5]
            body = path.read_bytes() if path.is_file() else b""
            if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                body = body[: int(wanted[1]) + 1]
            elif rest := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
                hub.resumed_at.append(start := int(rest[1]))
            elif body and self.command == "GET" and not hub.status:
                end = hub.cut_after.pop(0) if hub.cut_after and path.suffix == ".safetensors" else None
                hub.downloads.append(path.relative_to(hub.folder).as_posix())
        self.send_response(hub.status or (206 if start else 200 if body else 404))
        headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha256(body).hexdigest()}
        headers["Content-Length"] = len(body) - start
        error_code = hub.error_code or (None if body or hub.status else "EntryNotFound")
        for name, value in (headers | ({"X-Error-Code": error_code} if error_code else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[start:end] if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()


def point_at(monkeypatch, url):
    """For this process and those that it starts."""
    import huggingface_hub.hf_api

    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)


@contextlib.contextmanager
def dead_endpoint(*, accepts):
    """A port that refuses connections, or takes them and says nothing."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if accepts:
            port.listen()
        yield f"http://127.0.0.1:{port.getsockname()[1]}"
