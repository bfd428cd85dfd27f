"""The chat page's files, and the route that renders its Markdown. None of them needs a model."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.server import limits
from headrace.server.errors import overloaded
from headrace.server.json_body import parse_object
from headrace.server.post_handler import json_response
from headrace.server.request_body import BodyReader

MAX_TEXTS = 64
MAX_CHARACTERS = 200_000  # of all the texts of one request
MAX_WAITING = 16  # requests

_MARKDOWN_PATH = "/markdown"
_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types sanitised",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "X-DNS-Prefetch-Control": "off",  # or a browser would look up the host of each link that a model writes
    "Cache-Control": "no-cache",  # or after an upgrade a browser could mix the modules of two versions
}
_FILES = {
    "/" + file.name.removesuffix("index.html"): (file, _MEDIA_TYPES[suffix])
    for file in (resources.files("headrace.server") / "static").iterdir()
    if (suffix := file.name.rpartition(".")[2]) in _MEDIA_TYPES
}
OPEN_PATHS = tuple(_FILES)  # which need no key, since it is the page that asks for one


def add_to(app: FastAPI, bodies: BodyReader) -> None:
    for path, (file, media_type) in _FILES.items():
        app.add_route(path, _constant(file.read_bytes(), media_type), ["GET"], include_in_schema=False)
    app.add_route(_MARKDOWN_PATH, _MarkdownRoute(bodies).respond, ["POST"], include_in_schema=False)
    logging.getLogger("uvicorn.access").addFilter(_is_worth_logging)


class _MarkdownRoute:
    """Requests take turns on one thread, so that they hold up neither the event loop nor requests for a model."""

    def __init__(self, bodies: BodyReader) -> None:
        self._bodies = bodies
        self._lane = ThreadPoolExecutor(1)
        self._num_waiting = 0

    async def respond(self, request: Request) -> Response:
        texts = await self._read(request)
        if self._num_waiting >= MAX_WAITING:
            raise overloaded(f"{self._num_waiting} requests are waiting for their Markdown.")
        self._num_waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._lane, _render, texts)
        finally:
            self._num_waiting -= 1

    async def _read(self, request: Request) -> list[str]:
        data = await self._bodies.read(request)
        try:
            limits.at_most("bytes", len(data), 16 * MAX_CHARACTERS)  # JSON spells a character in up to 12
            return await self._bodies.prepare(data, _texts)
        finally:
            self._bodies.release(data)


def _texts(data: bytes) -> list[str]:
    texts = parse_object(data).get("texts")
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        Checker(RequestError).refuse("texts", texts, "a list of strings")
    limits.at_most("texts", len(texts), MAX_TEXTS)
    limits.at_most("characters", sum(map(len, texts)), MAX_CHARACTERS)
    return texts


def _render(texts: list[str]) -> Response:
    from headrace.server.markdown import render_all

    return json_response({"rendered": render_all(texts)})


def _constant(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return endpoint


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The page asks for Markdown several times a second while an answer streams."""
    return f'{_MARKDOWN_PATH} HTTP/1.1" 200' not in record.getMessage()
