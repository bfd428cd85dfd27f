"""A rank's process on this host. It ends as soon as the process that started it does, however that ends."""

import json
import os
import socket
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from headrace.backends.protocol import Group, Links
from headrace.parallel.rank import PROGRESS, Progress, Rank, bind_to

_PARENT_SECONDS = 2.0


def main(argument: str) -> NoReturn:
    given = json.loads(argument)
    bind_to(given["cpus"])
    threading.Thread(target=_watch, args=(socket.socket(fileno=given["pings"]), given["parent"]), daemon=True).start()
    rank = Rank(Links(**{role: Group(*fields) for role, fields in given["groups"].items()}))
    try:
        calls = Connection(given["calls"])
        while True:
            calls.send_bytes(rank.answer(calls.recv_bytes()))
    finally:
        os._exit(0)


def _watch(pings: socket.socket, parent: int) -> None:
    """A process that the parent has forked keeps the socket open, so its end is not the only sign."""
    pings.settimeout(_PARENT_SECONDS)
    progress = Progress()
    try:
        while os.getppid() == parent:
            try:
                if not pings.recv(64):
                    break
                pings.sendall(PROGRESS if progress.is_new() else b"?")
            except TimeoutError:
                continue
    finally:
        os._exit(0)
