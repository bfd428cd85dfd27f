"""Starts a function of this package in another process, and sends it messages."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO

_BOOTSTRAP = """
import sys
sys.path[:] = sys.argv[2:]
import gc, signal
gc.disable()  # until the imports are done, since they make many objects and no garbage
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
"""


def reserve_standard_streams() -> None:
    """Where one is closed, a descriptor for a child could get its number, and be replaced there."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(descriptor)


def start_child(
    module: str, argument: str, descriptors: Sequence[int], environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Calls the module's `main(argument)`. The user's script is not imported again, so it needs no guard.

    The child ignores SIGTERM and SIGINT, which systemd sends to every process at once. It must finish what is running,
    and it ends when its parent does. It has a session of its own, so the terminal's other signals miss it too.
    The current folder stays off its path: a checkpoint's code could lie there.
    """
    bootstrap = f"{_BOOTSTRAP}\nfrom {module} import main\ngc.enable()\nmain(sys.argv[1])"
    return subprocess.Popen(
        [sys.executable, "-c", bootstrap, argument, *filter(None, sys.path)],
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        env={**os.environ, **(environment or {})},
        start_new_session=True,
    )


def nameless_file() -> IO[bytes]:
    """For memory that is shared with a child. Nothing can be left behind."""
    return open(os.memfd_create("headrace"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def how_it_ended(status: int) -> str:
    return f"by signal {-status}" if status < 0 else f"with status {status}"


class Outbox:
    """Sends messages in order from a thread of its own, so that a child that is busy or stopped blocks no caller.

    `put` is safe in a finalizer. The outbox has a descriptor of its own, so the reading side may close first.
    """

    def __init__(self, connection: Connection) -> None:
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.put = self._messages.put
        own = Connection(os.dup(connection.fileno()))
        threading.Thread(target=self._send_all, args=(own,), daemon=True).start()

    def close(self) -> None:
        self.put(None)

    def _send_all(self, connection: Connection) -> None:
        with connection, contextlib.suppress(OSError):  # the side that reads reports the child's end
            for message in iter(self._messages.get, None):
                connection.send_bytes(message)
