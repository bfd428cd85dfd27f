"""What is fetched and read for a request, against servers on loopback that these tests start."""

import base64
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from headrace.core.errors import RequestError
from headrace.media import fetch_http
from headrace.media.fetch import MediaSources

FILE = bytes(range(256))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, rest = self.path[1:].partition("?")
        with suppress(OSError):
            self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
            if kind in ("to", "loop"):
                self.send_header("Location", rest or "/loop")
            if kind in ("short", "huge"):
                self.send_header("Content-Length", 300 if kind == "short" else 10**12)
            self.end_headers()
            self.wfile.write(FILE)
            while kind in ("endless", "slow") and not self.server.done.wait(0.01):
                self.wfile.write(FILE * 4096 if kind == "endless" else b"x")

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.asked, server.done, server.name = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield servers
    for server in servers:
        server.done.set()
        server.shutdown()
        server.server_close()


def sources(domains=None, path=None, *, is_own=False, max_bytes=1 << 20):
    return MediaSources(is_own=is_own, allowed_domains=domains, allowed_path=path and str(path), max_bytes=max_bytes)


def test_nothing_is_fetched_unless_its_host_is_allowed(hosts):
    one, other = hosts
    for refusing in (sources(), sources([other.name]), sources([other.name], is_own=True), sources(["*.0.0.2"])):
        with pytest.raises(RequestError, match="--allowed-media-domains"):
            refusing.read(f"http://{one.name}/a")
    with pytest.raises(RequestError, match="user's name"):
        sources([other.name]).read(f"http://{other.name}@{one.name}/a")
    assert not one.asked + other.asked
    for allowing in (sources([one.name]), sources(["127.0.0.1"]), sources(is_own=True)):
        assert allowing.read(f"http://{one.name}/a photo é.png") == FILE
    assert set(one.asked) == {"/a%20photo%20%C3%A9.png"}


def test_each_redirect_is_checked(hosts, tmp_path):
    one, other = hosts
    (tmp_path / "a").write_bytes(FILE)
    only_one = sources([one.name], tmp_path)
    assert only_one.read(f"http://{one.name}/to?/a") == FILE
    for target, message in {
        f"to?http://{other.name}/a": "redirects to '127.0.0.1'",
        f"to?//{other.name}/a": "redirects to '127.0.0.1'",
        f"to?file://{tmp_path}/a": "no plain http",
        "loop": "more than 5 times",
    }.items():
        with pytest.raises(RequestError, match=message):
            only_one.read(f"http://{one.name}/{target}")
    assert not other.asked
    assert sources([one.name, other.name]).read(f"http://{one.name}/to?http://{other.name}/a") == FILE


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing", "status 404"), ("short", "cut short"), ("huge", "max_media_bytes"), ("endless", "max_media_bytes")],
)
def test_a_bad_download(hosts, path, message):
    with pytest.raises(RequestError, match=message):
        sources([hosts[0].name]).read(f"http://{hosts[0].name}/{path}")


def test_a_download_that_trickles_is_ended(hosts, monkeypatch):
    monkeypatch.setattr(fetch_http, "MAX_SECONDS", 0.1)
    with pytest.raises(RequestError, match=r"took over 0\.1 seconds"):
        sources([hosts[0].name]).read(f"http://{hosts[0].name}/slow")


def test_only_files_within_the_allowed_folder_are_read(tmp_path):
    allowed, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in (allowed, outside):
        folder.mkdir()
        (folder / "a b").write_bytes(FILE)
    (allowed / "out").symlink_to(outside)
    (allowed / "link").symlink_to(outside / "a b")
    (allowed / "inner").symlink_to(allowed / "a b")
    os.mkfifo(allowed / "pipe")
    with pytest.raises(RequestError, match="--allowed-local-media-path"):
        sources().read((allowed / "a b").as_uri())
    limited = sources(path=allowed)
    for name in ((allowed / "a b").as_uri(), f"{allowed}/a b", f"file://localhost{allowed}/inner"):
        assert limited.read(name) == FILE
    for name in ("out/a b", "link", "../media-private/a b", "%2e%2e/media-private/a b", "../missing"):
        with pytest.raises(RequestError, match="leads outside"):
            limited.read(f"file://{allowed}/{name}")
    for name, message in {"pipe": "not a plain file", "missing": "No such file", "%00": "not a local path"}.items():
        with pytest.raises(RequestError, match=message):
            limited.read(f"file://{allowed}/{name}")
    with pytest.raises(RequestError, match="max_media_bytes"):
        sources(path=allowed, max_bytes=255).read(f"{allowed}/a b")
    assert sources(is_own=True).read(os.path.relpath(outside / "a b")) == FILE


def test_data_urls_as_clients_write_them():
    plain = base64.b64encode(FILE).decode()
    lines, for_urls = base64.encodebytes(FILE).decode(), base64.urlsafe_b64encode(FILE).decode().rstrip("=")
    for payload in (plain, lines, for_urls, plain.replace("+", "%2B")):
        assert sources().read(f"data:image/png;base64,{payload}") == FILE
    assert sources().read(f"data:video/jpeg;base64,{plain},{plain}") == [FILE, FILE]
    for name, message in {
        "data:;base64,": "empty",
        "data:;base64,b'AA'": "not valid base64",
        "AAAA": "data URL",
        "data:," + "%41" * 5_000_000: "percent escapes",
    }.items():
        with pytest.raises(RequestError, match=message):
            sources().read(name)
