"""Workers on this host. They meet in files that have no name, so nothing can be left behind."""

import contextlib
import json
import os
import selectors
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

from headrace.core import heartbeat, resources
from headrace.core.children import Outbox, how_it_ended, nameless_file, reserve_standard_streams, start_child
from headrace.core.errors import OptionError
from headrace.parallel.layout import Layout
from headrace.parallel.rank import PROGRESS, Failure
from headrace.parallel.worker_pool import SILENT_TICKS, TICK_SECONDS, Host, WorkerPool, share_cores

_PING_BYTES = 64
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for every core in every rank
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"),
}


@dataclass
class _Worker:
    rank: int
    process: subprocess.Popen[bytes]
    answers: Connection
    calls: Outbox  # a rank can be busy sending an answer while its next call is due, so sending must not block
    pings: socket.socket


class LocalPool(WorkerPool):
    def __init__(self, layout: Layout, num_threads: int | None) -> None:
        self._workers: list[_Worker] = []
        self._selector = selectors.PollSelector()
        super().__init__(layout.num_ranks, partial(_end, self._workers))
        shares = share_cores(layout.num_ranks, num_threads)
        self.hosts = [Host(range(layout.num_ranks), resources.available_memory())]
        self.num_threads = [count for _, count in shares]
        self.devices = list(range(layout.num_ranks))
        reserve_standard_streams()
        files: dict[range, IO[bytes]] = {}
        try:
            for rank, (cpus, _) in enumerate(shares):
                for members in set(layout.groups(rank).values()) - files.keys():
                    files[members] = nameless_file()
                groups = {
                    role: (len(members), members.index(rank), files[members].fileno())
                    for role, members in layout.groups(rank).items()
                }
                self._start(rank, groups, cpus)
        except OSError as error:
            self.close()
            raise OptionError(f"Cannot start {layout.num_ranks} ranks ({error}). Lower the parallel sizes.") from None
        finally:
            for file in files.values():
                file.close()

    def _start(self, rank: int, groups: dict[str, tuple[int, int, int]], cpus: list[int]) -> None:
        (calls, their_calls), (pings, their_pings) = socket.socketpair(), socket.socketpair()
        with their_calls, their_pings:
            sockets = {"calls": their_calls.fileno(), "pings": their_pings.fileno()}
            argument = json.dumps({"rank": rank, "parent": os.getpid(), "cpus": cpus, "groups": groups, **sockets})
            descriptors = [*sockets.values(), *(file for *_, file in groups.values())]
            process = start_child("headrace.parallel.local_worker", argument, descriptors, _ENVIRONMENT)
        # A rank that stops in the middle of an answer must not hold this process for ever.
        calls.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(SILENT_TICKS * TICK_SECONDS), 0))
        calls.setblocking(True)
        pings.setblocking(False)
        answers = Connection(calls.detach())
        self._workers.append(worker := _Worker(rank, process, answers, Outbox(answers), pings))
        self._selector.register(answers, selectors.EVENT_READ, worker)
        self._selector.register(pings, selectors.EVENT_READ, worker)

    def _send(self, calls: Sequence[bytes]) -> None:
        for worker, message in zip(self._workers, calls, strict=True):
            worker.calls.put(message)

    def _ping(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(OSError):  # which `_receive` finds out about
                worker.pings.send(b"?")

    def _receive(self, seconds: float) -> Iterator[tuple[int, bytes | None]]:
        for key, _ in self._selector.select(seconds):
            worker: _Worker = key.data
            is_answer = key.fileobj is worker.answers
            try:
                data = worker.answers.recv_bytes() if is_answer else worker.pings.recv(_PING_BYTES)
            except BlockingIOError:
                self._lose(worker.rank, "has stopped in the middle of an answer")
            except (EOFError, OSError):
                data = b""
            if not data:
                self._bury(worker)
            if not is_answer and PROGRESS in data:
                heartbeat.beat()
            yield worker.rank, data if is_answer else None

    def _accept(self, rank: int, answer: Any) -> None:
        if isinstance(answer, Failure) and answer.kind is ConnectionError:  # the fault is probably another rank's
            time.sleep(TICK_SECONDS)
            for worker in (worker for worker in self._workers if worker.process.poll() is not None):
                self._bury(worker)
        super()._accept(rank, answer)

    def _bury(self, worker: _Worker) -> NoReturn:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(TICK_SECONDS)
        status = worker.process.returncode or 0
        self._lose(worker.rank, f"has ended {how_it_ended(status)}", is_crash=status != -signal.SIGKILL)


def _end(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.kill()  # it holds nothing that needs saving
    for worker in workers:
        worker.process.wait()
        worker.calls.close()
        worker.answers.close()
        worker.pings.close()
