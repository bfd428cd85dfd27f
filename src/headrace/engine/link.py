"""An engine's process as its client sees it: messages in both directions, signs of life, and how it ended."""

import contextlib
import os
import pickle
import signal
import socket
import struct
import subprocess
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Protocol

from headrace.core import resources
from headrace.core.children import Outbox, how_it_ended, nameless_file, reserve_standard_streams, start_child
from headrace.core.options import EngineOptions
from headrace.engine import marks
from headrace.engine.watchdog import STALLED_TICKS, TICK_SECONDS, Watchdog

if TYPE_CHECKING:
    from headrace.engine.placement import Placement

_IDLE_SECONDS = 10.0  # between two looks at an idle engine, each of which takes half a millisecond
STALLED = f"The engine's process has been stopped or stuck for {STALLED_TICKS * TICK_SECONDS:g} seconds or more."


@dataclass(frozen=True)
class Death:
    reason: str
    is_crash: bool = False  # so its work may be the cause. Otherwise it was killed, stopped or cut off from outside
    marks: dict[int, int] = field(default_factory=dict)  # see marks.py


class LinkError(Exception):
    """The engine has ended."""

    def __init__(self, death: Death) -> None:
        super().__init__(death)
        self.death = death


class Link(Protocol):
    placement: "Placement | None"  # if the engine is a replica, which is ended when it stalls
    host: str  # empty for this one
    pid: int
    clock_offset: float  # from its time.monotonic to ours

    @property
    def is_stalled(self) -> bool: ...

    def send(self, message: object) -> None:
        """It does not wait, and is safe in a finalizer."""

    def receive(self, *, has_work: bool) -> bytes | None:
        """A message, or None after a tick without one. It raises LinkError."""

    def wait(self, seconds: float) -> None:
        """For the process to end by itself."""

    def kill(self) -> None:
        """For any thread."""

    def close(self) -> None:
        """For the thread that receives."""


class ChildLink:
    """A `Link` to a child of this process."""

    host = ""
    clock_offset = 0.0

    def __init__(
        self, options: EngineOptions, placement: "Placement | None" = None, *, is_watched_idle: bool = True
    ) -> None:
        self.placement = placement
        self._is_watched_idle = is_watched_idle
        reserve_standard_streams()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as files:
            theirs.setblocking(True)
            descriptors = [theirs.fileno()]
            if placement:
                (file := files.enter_context(nameless_file())).truncate(marks.NUM_BYTES)
                descriptors.append(file.fileno())
            self._marks = marks.Marks(descriptors[1]) if placement else None
            argument = " ".join(map(str, [os.getpid(), *descriptors]))
            self._process = start_child("headrace.engine.process", argument, descriptors)
        self.pid = self._process.pid
        ours.setblocking(True)
        if placement:  # which may stop in the middle of a message
            limit = struct.pack("ll", int(STALLED_TICKS * TICK_SECONDS), 0)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self._connection = Connection(ours.detach())
        self._outbox = Outbox(self._connection)
        waits_for_ranks = options.num_ranks > 1 or (options.distributed_executor_backend == "ray" and not placement)
        self._watchdog = Watchdog(self.pid, waits_for_ranks=waits_for_ranks, has_heartbeat=options.backend == "cpu")
        self._num_memory_kills = resources.count_memory_kills()

    @property
    def is_stalled(self) -> bool:
        return self._watchdog.is_stalled

    @property
    def has_message(self) -> bool:
        return self._connection.poll()

    def send(self, message: object) -> None:
        self.send_pickled(pickle.dumps(message))

    def send_pickled(self, message: bytes) -> None:
        self._outbox.put(message)

    def receive(self, *, has_work: bool) -> bytes | None:
        is_watched = has_work or self._is_watched_idle or self._watchdog.is_stopped
        try:
            if self._connection.poll(TICK_SECONDS if is_watched else _IDLE_SECONDS):
                self._watchdog.reset()
                return self._connection.recv_bytes()
        except BlockingIOError:
            raise self._lost(STALLED, is_crash=False) from None
        except (EOFError, OSError):
            raise self._ended(self._process.wait()) from None
        if self.placement and self._process.poll() is not None:  # and a process that it has forked keeps the socket
            raise self._ended(self._process.returncode)
        self._watchdog.tick(has_work=has_work)
        if self.placement:
            self._num_memory_kills = resources.count_memory_kills()
            if self.is_stalled:
                raise self._lost(STALLED, is_crash=not self._watchdog.is_stopped)
        return None

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._outbox.close()

    def close(self) -> None:
        self.kill()
        self._connection.close()

    def _ended(self, status: int) -> LinkError:
        is_killed = status == -signal.SIGKILL
        lacked_memory = is_killed and resources.count_memory_kills() > self._num_memory_kills
        outcome = "" if self.placement else ", so Headrace must be started again"
        hint = " If memory ran out, lower --kv-cache-tokens." if is_killed else ""
        reason = f"The engine's process ended {how_it_ended(status)}{outcome}.{hint}"
        return self._lost(reason, is_crash=lacked_memory or not is_killed)

    def _lost(self, reason: str, *, is_crash: bool) -> LinkError:
        self.kill()
        return LinkError(Death(reason, is_crash, self._marks.read() if self._marks else {}))
