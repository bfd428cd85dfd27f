"""Large and slow bodies leave room for the others."""

import asyncio
import threading

import pytest
from starlette.requests import Request

from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.request_body import BodyReader

LARGE = 2 * limits.LARGE_BODY_BYTES


def request(size, *, ends=True):
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": b" " * size, "more_body": not ends})
    return Request({"type": "http", "headers": []}, messages.get)


def test_large_bodies_share_a_budget_that_small_ones_do_not_need():
    async def main():
        bodies = BodyReader(LARGE)
        held = [await bodies.read(request(LARGE)) for _ in range(limits.MAX_LARGE_BODIES)]
        with pytest.raises(ApiError, match="Try again"):
            await bodies.read(request(LARGE))
        assert await bodies.prepare(await bodies.read(request(5)), len) == 5
        bodies.release(held[0])
        assert len(await bodies.read(request(LARGE))) == LARGE

    asyncio.run(main())


def test_large_requests_cannot_take_every_thread():
    async def main():
        bodies, done = BodyReader(8 * LARGE), threading.Event()
        large = [await bodies.read(request(LARGE)) for _ in range(40)]
        waiting = asyncio.gather(*(bodies.prepare(body, lambda _: done.wait(60)) for body in large))
        await bodies.prepare(await bodies.read(request(5)), lambda _: done.set())
        assert all(await waiting)

    asyncio.run(main())


def test_a_body_that_stops_coming_gives_its_room_back(monkeypatch):
    async def main():
        bodies = BodyReader(LARGE)
        for _ in range(limits.MAX_LARGE_BODIES + 1):
            with pytest.raises(ApiError, match="Nothing of the request's body came"):
                await bodies.read(request(LARGE, ends=False))

    monkeypatch.setattr(limits, "MAX_PAUSE_SECONDS", 0.01)
    asyncio.run(main())
