"""The soak's worst-behaved clients: those that send nothing, send slowly, or never read."""

import asyncio
import contextlib
import json
import random
import socket
import time
from collections import Counter

from soak_requests import TEXT, token_ids

NUM_IDLERS, NUM_DEAF = 2000, 20
_HEAD = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n".encode()
# What is sent at once, and what follows byte by byte.
_MANNERS = [(b"", b""), (b"", _HEAD % 99), (_HEAD % 999, b" " * 900)]


async def idler(port: int, rng: random.Random, end: float, counts: Counter[str]) -> None:
    """It connects again a few seconds after each time that the server closes its connection."""
    at_once, slowly = rng.choice(_MANNERS)
    while time.monotonic() < end:
        await asyncio.sleep(rng.uniform(0, 10))
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        counts["idle or slow connections"] += 1
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(at_once)
            closed, num_sent = asyncio.ensure_future(reader.read()), 0
            while time.monotonic() < end and not (await asyncio.wait([closed], timeout=5))[0]:
                writer.write(slowly[num_sent : num_sent + 1])
                num_sent += 1
            if closed.done():
                counts["server errors to slow clients"] += closed.result().startswith(b"HTTP/1.1 5")
            closed.cancel()


async def deaf_client(port: int, rng: random.Random, end: float, counts: Counter[str]) -> None:
    """It asks for a long stream with logprobs, reads none of it, and leaves after a few minutes."""
    while time.monotonic() < end:
        await asyncio.sleep(rng.uniform(0, 30))
        body = {"prompt": token_ids(rng, 4), "max_tokens": 900, "ignore_eos": True, "logprobs": 100, "stream": True}
        data = json.dumps(body).encode()
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            connection.connect(("127.0.0.1", port))
            connection.sendall(_HEAD % len(data) + data)
            counts["streams never read"] += 1
            await asyncio.sleep(min(rng.uniform(60, 240), max(0, end - time.monotonic())))
