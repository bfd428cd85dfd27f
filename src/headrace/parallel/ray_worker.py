"""A rank as a Ray actor. It meets those of its own host in shared memory, and the others through gloo."""

import datetime
import ipaddress
import os
import socket
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.protocol import EXCHANGE_TIMEOUT, Group, Links
from headrace.core import resources
from headrace.parallel.rank import Progress, Rank, bind_to
from headrace.parallel.worker_pool import STARTING_TICKS, TICK_SECONDS, share_cores

_START_TIME = datetime.timedelta(seconds=STARTING_TICKS * TICK_SECONDS)


class RayWorker:
    """Calls arrive on several threads, so that `ping` is answered during a step."""

    def __init__(self, rank: int, address: str) -> None:
        self._rank, self._address = rank, address
        self._turn, self._num_answered = threading.Condition(), 0
        self._listener: socket.socket | None = None
        self._progress = Progress()
        self._served: Rank | None = None

    def ping(self) -> bool:
        return self._progress.is_new()

    def settle(self, index: int, num_on_host: int, num_threads: int | None) -> tuple[int, int]:
        """Takes its share of the host. Returns its count of threads, and the host's free memory."""
        cpus, count = share_cores(num_on_host, num_threads)[index]
        bind_to(cpus)
        return count, resources.available_memory()

    def offer(self, groups: Sequence[range], hosts_store: bool) -> tuple[dict[range, str], int]:
        """Where the others find the memory of the groups that this rank leads, and gloo's meeting point."""
        if hosts_store:
            family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
            self._listener = socket.create_server((self._address, 0), family=family)
        paths = {members: f"/proc/{os.getpid()}/fd/{os.memfd_create('headrace')}" for members in groups}
        return paths, self._listener.getsockname()[1] if self._listener else 0

    def join(
        self, groups: Mapping[str, range], paths: Mapping[range, str], store: tuple[str, int] | None, num_ranks: int
    ) -> None:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if (interface := _interface_of(self._address)) else ():
            os.environ.setdefault(name, str(interface))
        shared = self._start_gloo(*store, num_ranks) if store else None
        links = {
            role: Group(len(members), members.index(self._rank), file=os.open(paths[members], os.O_RDWR))
            if members in paths
            else Group(
                len(members),
                members.index(self._rank),
                carry=partial(_carry, members, self._rank),
                store=partial(_own_store, shared, members),
            )
            for role, members in groups.items()
        }
        self._served = Rank(Links(**links))

    def answer(self, number: int, message: bytes) -> bytes:
        with self._turn:
            self._turn.wait_for(lambda: self._num_answered == number)
            try:
                return self._served.answer(message) if self._served else b""
            finally:
                self._num_answered += 1
                self._turn.notify_all()

    def _start_gloo(self, host: str, port: int, num_ranks: int) -> Any:
        import torch.distributed

        listening: dict[str, Any] = {"master_listen_fd": self._listener.detach()} if self._listener else {}
        store = torch.distributed.TCPStore(host, port, num_ranks, bool(listening), _START_TIME, **listening)
        torch.distributed.init_process_group(
            "gloo", store=store, rank=self._rank, world_size=num_ranks, timeout=EXCHANGE_TIMEOUT
        )
        return store


def _interface_of(address: str) -> str | None:
    """gloo would take the one that the host's name resolves to, which is often loopback."""
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address for entry in entries]
        if address in addresses or ("127.0.0.1" in addresses and ipaddress.ip_address(address).is_loopback):
            return name
    return None


def _own_store(shared: Any, members: range) -> Any:
    import torch.distributed

    return torch.distributed.PrefixStore(str(members), shared)


def _carry(members: range, rank: int, slots: list[NDArray[np.uint8]]) -> None:
    import torch

    tensors, transfers, peer = dict(zip(members, map(torch.from_numpy, slots), strict=True)), [], rank
    try:
        for peer in (member for member in members if member != rank):
            if len(tensors[peer]):
                transfers.append((peer, torch.distributed.irecv(tensors[peer], peer)))
            if len(tensors[rank]):
                transfers.append((peer, torch.distributed.isend(tensors[rank], peer)))
        for peer, transfer in transfers:  # noqa: B007
            transfer.wait()
    except RuntimeError:
        raise ConnectionError(f"it has lost its connection to rank {peer}") from None
