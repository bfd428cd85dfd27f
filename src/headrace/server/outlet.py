"""Where a reply is written. A stream that waits long for its model is opened early, so that nothing times it out."""

import asyncio
import contextlib
import math
from collections.abc import Iterator

from starlette.types import Message, Send

EVENT_STREAM = "text/event-stream; charset=utf-8"
_MIN_KEEP_ALIVE_SECONDS = 0.01
_NUM_SILENT_PERIODS = 15  # before a stream is opened early, after which a refusal can no longer have its status


def keep_alive_period(seconds: float) -> float:
    """Of the option, whose 0 is never."""
    return max(seconds, _MIN_KEEP_ALIVE_SECONDS) if seconds else math.inf


class Outlet:
    """An ASGI `send`. Once it has opened a stream early, a refusal goes out as that stream's error event."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._is_open = False
        self._is_refusal = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start" and self._is_open:
            self._is_refusal = message["status"] != 200
        elif self._is_refusal:
            await self._send({**message, "body": b"event: error\ndata: %s\n\n" % message["body"]})
        else:
            await self._send(message)

    async def open_stream(self, media_type: str = EVENT_STREAM) -> None:
        headers = {b"content-type": media_type.encode(), b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
        await self({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
        self._is_open = True

    async def write(self, body: bytes, *, more: bool = True) -> None:
        await self({"type": "http.response.body", "body": body, "more_body": more})

    @contextlib.contextmanager
    def pinging(self, period: float) -> Iterator[None]:
        """For a stream of server-sent events, which need not be open yet."""

        async def ping() -> None:
            if not self._is_open:
                await asyncio.sleep(_NUM_SILENT_PERIODS * period)
                await self.open_stream()
            while True:
                await asyncio.sleep(period)
                await self.write(b": ping\n\n")

        task = asyncio.create_task(ping()) if period < math.inf else None
        try:
            yield
        finally:
            if task:
                task.cancel()
