"""Downloads one file from allowed hosts, within a bound on its bytes and one on the whole time."""

import contextlib
import http.client
import re
import socket
import string
import threading
import time
import urllib.request
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.media.fetch import check_bytes

MAX_SECONDS = 30.0
MAX_REDIRECTS = 5
_HOST_AND_PORT = re.compile(r"([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")


class _Handler(urllib.request.AbstractHTTPHandler):
    """It follows no redirect. `stop` ends a read however slowly its bytes come, which a socket's timeout does not."""

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self) -> None:
        super().__init__()
        self.is_stopped = False
        self._sockets: list[socket.socket] = []

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(partial(self._connection, http.client.HTTPConnection), request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(partial(self._connection, http.client.HTTPSConnection), request)

    def stop(self) -> None:
        self.is_stopped = True
        for one in self._sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(one, socket.SHUT_RDWR)

    def _connection(self, kind: Any, *arguments: Any, **keywords: Any) -> Any:
        connection = kind(*arguments, **keywords)
        connect = connection.connect

        def connect_and_watch() -> None:
            connect()
            self._sockets.append(connection.sock)
            if self.is_stopped:
                raise TimeoutError

        connection.connect = connect_and_watch
        return connection


def download(url: str, allowed: Sequence[str], max_bytes: int) -> bytes:
    handler, deadline = _Handler(), time.monotonic() + MAX_SECONDS
    opener = urllib.request.OpenerDirector()
    for one in (urllib.request.ProxyHandler(), handler):
        opener.add_handler(one)
    opener.addheaders = [("User-Agent", "headrace"), ("Accept", "*/*")]
    timer = threading.Timer(MAX_SECONDS, handler.stop)
    timer.start()
    try:
        for num_redirects in range(MAX_REDIRECTS + 1):
            url = _checked(url, allowed, "It redirects to" if num_redirects else "It is on")
            with opener.open(url, timeout=max(deadline - time.monotonic(), 0.001)) as response:
                if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                    return _body(response, handler, max_bytes)
                url = urljoin(url, quote(response.headers["Location"], string.punctuation, "latin-1"))
        raise RequestError(f"It redirects more than {MAX_REDIRECTS} times. Give its final URL.")
    except RequestError:
        raise
    except (OSError, ValueError, OverflowError, http.client.HTTPException) as error:
        is_late = handler.is_stopped or time.monotonic() >= deadline
        reason = f"it took over {MAX_SECONDS:g} seconds" if is_late else show(str(getattr(error, "reason", error)))
        raise RequestError(f"It cannot be fetched ({reason}). Check the URL, or send a data URL.") from None
    finally:
        timer.cancel()


def _checked(url: str, allowed: Sequence[str], subject: str) -> str:
    """The URL is put together again from the parts that were checked, so no parser can see another host in it."""
    parts = urlsplit(url)
    match = _HOST_AND_PORT.fullmatch(parts.netloc.encode("idna").decode().lower())
    if not match or parts.scheme not in ("http", "https"):
        raise RequestError(f"{subject} no plain http or https host. Give a URL without a user's name, or a data URL.")
    host, port = match[1].strip("[]"), match[2] or (":443" if parts.scheme == "https" else ":80")
    patterns = [pattern.lower().replace("[", "").replace("]", "") for pattern in allowed]
    if not any(fnmatchcase(name, pattern) for name in (host, host + port) for pattern in patterns):
        raise RequestError(
            f"{subject} {show(host)}, from which nothing is fetched. Send it as a data URL, or name that host with "
            "--allowed-media-domains."
        )
    return quote(parts._replace(netloc=match[0], fragment="").geturl(), string.punctuation)


def _body(response: http.client.HTTPResponse, handler: _Handler, max_bytes: int) -> bytes:
    if response.status != 200:
        raise RequestError(f"Its host answered with the status {response.status}. Check the URL, or send a data URL.")
    check_bytes(response.length or 0, max_bytes)
    data = bytearray()
    while piece := response.read(1 << 20):
        data += piece
        check_bytes(len(data), max_bytes)
    if handler.is_stopped or response.length:
        raise ConnectionError("the file was cut short")
    return bytes(data)
