"""Takes in requests' bodies, so that large ones cannot use up the memory or the threads that the others need."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from headrace.server import limits
from headrace.server.errors import ApiError, overloaded

T = TypeVar("T")


class BodyReader:
    """Large requests take turns on one thread, since checking one can take seconds and hundreds of megabytes."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._num_held_bytes = 0
        self._large_lane = ThreadPoolExecutor(1)
        self._media_lane = ThreadPoolExecutor(limits.MAX_MEDIA_REQUESTS)  # so that no text waits for a download

    async def read(self, request: Request) -> bytearray:
        """Pass the result to `release`."""
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        data, chunks = bytearray(), request.stream()
        try:
            while chunk := await next_chunk(chunks):
                data += chunk
                self._num_held_bytes += len(chunk)
                self._check_size(len(data))
        except BaseException:
            self.release(data)
            raise
        return data

    def release(self, data: bytearray) -> None:
        """It may be called again."""
        self._num_held_bytes -= len(data)
        data.clear()

    async def peek(self, data: bytearray, function: Callable[[bytes], T], *, has_media: bool = False) -> T:
        """It keeps the body."""
        lane = self._media_lane if has_media else self._large_lane if len(data) > limits.LARGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(lane, lambda: function(bytes(data)))

    async def prepare(self, data: bytearray, function: Callable[[bytes], T], *, has_media: bool = False) -> T:
        """A function that returns None leaves the body to be prepared again."""
        result = await self.peek(data, function, has_media=has_media)
        if result is not None:
            self.release(data)
        return result

    def _check_size(self, size: int) -> None:
        if size > (limit := self._max_body_bytes):
            raise ApiError(413, f"The request is larger than {limit} bytes. Send less, or raise --max-body-bytes.")
        if size > limits.LARGE_BODY_BYTES and self._num_held_bytes > limits.MAX_LARGE_BODIES * limit:
            raise overloaded(f"{self._num_held_bytes} bytes of requests are waiting to be read.")


async def next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    try:
        return await asyncio.wait_for(anext(chunks), limits.MAX_PAUSE_SECONDS)
    except asyncio.TimeoutError:
        message = f"Nothing of the request's body came for {limits.MAX_PAUSE_SECONDS} seconds. Send it again."
        raise ApiError(408, message) from None
