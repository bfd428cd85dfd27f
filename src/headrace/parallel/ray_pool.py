"""Workers on a Ray cluster."""

import contextlib
import importlib.util
import os
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from headrace.core import heartbeat, resources
from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.parallel.dealing import Deal, deal_groups
from headrace.parallel.layout import Layout
from headrace.parallel.rank import Failure
from headrace.parallel.ray_worker import RayWorker
from headrace.parallel.worker_pool import SILENT_TICKS, STARTING_TICKS, TICK_SECONDS, Host, WorkerPool

_START_HINT = "Run `ray start --head` on one host and `ray start --address HOST:PORT` on the others"
_INQUEST_SECONDS = 5.0


def place(layout: Layout, num_hosts: int) -> Deal:
    """Each host's ranks. A tensor group spans hosts only if every group can have several."""
    num_groups = layout.num_ranks // layout.tensor_size
    used = min(num_hosts - num_hosts % num_groups if num_hosts > num_groups else num_hosts, layout.num_ranks)
    return deal_groups([layout.tensor_size] * num_groups, used)


class RayPool(WorkerPool):
    def __init__(self, layout: Layout, num_threads: int | None, address: str | None, *, uses_gpus: bool) -> None:
        self._uses_gpus = uses_gpus
        self._ray = ray = connect(address, ["ray", "torch"])
        self._actors: list[Any] = []
        self._addresses: list[str] = []
        self._calls: list[deque[Any]] = [deque() for _ in range(layout.num_ranks)]
        self._pings: dict[int, Any] = {}
        super().__init__(layout.num_ranks, partial(_end, ray, self._actors))
        nodes = usable_nodes(ray, uses_gpus=uses_gpus)
        if allotment := resources.allotment:
            nodes = [node for node in nodes if node["NodeID"] in allotment.ray_nodes]
        try:
            self._start(layout, list(zip(place(layout, len(nodes)), nodes, strict=False)), num_threads)
        except BaseException:
            self.close()
            raise

    def _start(self, layout: Layout, hosts: list[tuple[range, Any]], num_threads: int | None) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        settling = []
        for ranks, node in hosts:
            share = min(node["Resources"]["CPU"] / len(ranks), num_threads or float("inf"))
            actor_class = self._ray.remote(RayWorker).options(
                num_cpus=int(share) or int(share * 100) / 100,
                num_gpus=int(self._uses_gpus),  # Ray then shows it only its own
                max_concurrency=layout.num_stages + 8,  # the steps in flight wait for their turn on a thread each
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            )
            for index, rank in enumerate(ranks):
                self._addresses.append(node["NodeManagerAddress"])
                self._actors.append(actor := actor_class.remote(rank, self._addresses[rank]))
                settling.append(actor.settle.remote(index, len(ranks), num_threads))
        settled = self._await_start(
            settling, "has not been placed, perhaps because other work holds that node's CPUs or GPUs"
        )
        self.num_threads = [count for count, _ in settled]
        self.devices = [0 if self._uses_gpus else index for ranks, _ in hosts for index in range(len(ranks))]
        self.hosts = [Host(ranks, settled[ranks[0]][1], node["NodeManagerAddress"]) for ranks, node in hosts]

        groups = {members for rank in range(layout.num_ranks) for members in layout.groups(rank).values()}
        near = {members for members in groups if any(members[0] in on and members[-1] in on for on, _ in hosts)}
        offers = self._await_start(
            [
                actor.offer.remote([members for members in near if members[0] == rank], rank == 0 and near != groups)
                for rank, actor in enumerate(self._actors)
            ]
        )
        paths = {members: path for own, _ in offers for members, path in own.items()}
        store = (self._addresses[0], offers[0][1]) if near != groups else None
        self._await_start(
            [
                actor.join.remote(layout.groups(rank), paths, store, layout.num_ranks)
                for rank, actor in enumerate(self._actors)
            ]
        )

    def _await_start(self, calls: list[Any], delay: str = "cannot reach the other hosts") -> list[Any]:
        pending, deadline = list(calls), time.monotonic() + STARTING_TICKS * TICK_SECONDS
        while pending:
            done, pending = self._ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
            rank = calls.index((done or pending)[0])
            if not done:
                self._lose(rank, delay)
            try:
                self._ray.get(done)
            except self._ray.exceptions.RayError as error:
                reason = str(error).strip().rpartition("\n")[2]
                self._lose(rank, f"cannot start ({reason}). Every host needs the same headrace[cluster]")
        return list(self._ray.get(calls))

    def _name(self, rank: int) -> str:
        return f"Rank {rank}, on {self._addresses[rank]},"

    def _send(self, calls: Sequence[bytes]) -> None:
        for actor, waiting, message in zip(self._actors, self._calls, calls, strict=True):
            waiting.append(actor.answer.remote(self._num_submitted, message))

    def _ping(self) -> None:
        for rank, actor in enumerate(self._actors):
            if rank not in self._pings:
                self._pings[rank] = actor.ping.remote()

    def _receive(self, seconds: float) -> Iterator[tuple[int, bytes | None]]:
        ranks = {waiting[0]: rank for rank, waiting in enumerate(self._calls) if waiting}
        ranks |= {ping: rank for rank, ping in self._pings.items()}
        wanted = 1 if seconds else len(ranks)
        for done in self._ray.wait(list(ranks), num_returns=wanted, timeout=seconds)[0] if ranks else ():
            rank = ranks[done]
            message = self._result(rank, done)
            if isinstance(message, bytes):
                self._calls[rank].popleft()
                yield rank, message
            else:
                del self._pings[rank]
                if message:
                    heartbeat.beat()
                yield rank, None

    def _accept(self, rank: int, answer: Any) -> None:
        if isinstance(answer, Failure) and answer.kind is ConnectionError:  # the fault is probably another rank's
            pings = [actor.ping.remote() for actor in self._actors]
            done, silent = self._ray.wait(pings, num_returns=len(pings), timeout=_INQUEST_SECONDS)
            for ping in done:
                self._result(pings.index(ping), ping)
            if silent:
                self._lose(pings.index(silent[0]), "is cut off")
        super()._accept(rank, answer)

    def _result(self, rank: int, call: Any) -> bytes | bool:
        try:
            result: bytes | bool = self._ray.get(call, timeout=SILENT_TICKS * TICK_SECONDS)
        except self._ray.exceptions.RayError as error:
            self._lose(rank, f"has been lost with its process or its node ({type(error).__name__})")
        return result


def usable_nodes(ray: Any, *, uses_gpus: bool) -> list[Any]:
    """This one first."""
    own, needed = ray.get_runtime_context().get_node_id(), "GPU" if uses_gpus else "CPU"
    nodes = [
        node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU") and node["Resources"].get(needed)
    ]
    if not nodes:
        raise OptionError(f"No node of the Ray cluster has a {needed}. {_START_HINT}.")
    return sorted(nodes, key=lambda node: (node["NodeID"] != own, node["NodeManagerAddress"]))


def connect(address: str | None, packages: Sequence[str]) -> Any:
    """Returns the module `ray`."""
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise OptionError(f"The ray executor needs {missing[0]}. Run `pip install 'headrace[cluster]'` on every host.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    if ray.is_initialized():
        return ray
    address = address or os.environ.get("RAY_ADDRESS") or "auto"  # never None, for which Ray would start a cluster
    try:
        if address != "auto":  # Ray itself would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _INQUEST_SECONDS).close()
        ray.init(address, logging_level="WARNING", log_to_driver=False)
    except Exception as error:  # Ray's own have no common base
        raise OptionError(
            f"Cannot join a Ray cluster at {show(address)} ({error}). {_START_HINT}, and set ray_address to HOST:PORT."
        ) from None
    return ray


def _end(ray: Any, actors: list[Any]) -> None:
    for actor in actors if ray.is_initialized() else ():
        with contextlib.suppress(ray.exceptions.RayError):
            ray.kill(actor)
