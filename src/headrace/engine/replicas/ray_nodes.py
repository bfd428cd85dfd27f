"""Deals a Ray cluster's nodes to the replicas, and replaces those that are lost."""

import os
import threading
from dataclasses import dataclass
from typing import Any

from headrace.backends.choice import choose_backend
from headrace.core.errors import ModelError
from headrace.core.options import EngineOptions
from headrace.engine.replicas.ray_link import RayLink, Seat
from headrace.parallel.dealing import deal
from headrace.parallel.ray_pool import connect, usable_nodes


@dataclass
class _Home:
    """One node for several replicas, or several nodes for one."""

    node_ids: list[str]
    replicas: range
    memory_bytes: int | None = None  # that was free before any of them had loaded


def deal_nodes(num_nodes: int, num_replicas: int, max_span: int) -> list[tuple[range, range]]:
    """Runs of nodes, each with its replicas. A replica takes up to `max_span` nodes, and those left over are spares."""
    if num_nodes <= num_replicas:
        return list(zip(deal(num_nodes, num_nodes), deal(num_replicas, num_nodes), strict=True))
    span = min(max_span, num_nodes // num_replicas)
    return list(zip(deal(span * num_replicas, num_replicas), deal(num_replicas, num_replicas), strict=True))


class RayNodes:
    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._directory = os.getcwd()
        self._uses_gpus = choose_backend(options).uses_gpus
        self._ray = connect(options.ray_address, ["ray"])
        self._lock = threading.Lock()
        node_ids = list(self._nodes())
        max_span = options.num_ranks if options.distributed_executor_backend == "ray" else 1
        self._homes = [
            _Home(node_ids[nodes.start : nodes.stop], replicas)
            for nodes, replicas in deal_nodes(len(node_ids), options.data_parallel_size, max_span)
        ]

    def new_link(self, index: int) -> RayLink:
        """For any thread. It waits until the replica's process has been started."""
        home = next(home for home in self._homes if index in home.replicas)
        with self._lock:
            nodes = self._nodes()
            self._replace_lost(home, nodes)
        node, num_seats = nodes[home.node_ids[0]], len(home.replicas)
        seat = Seat(
            index=index,
            number=index - home.replicas.start,
            num_seats=num_seats,
            memory_bytes=home.memory_bytes,
            directory=self._directory,
            ray_nodes=tuple(home.node_ids) if len(home.node_ids) > 1 else (),
            ray_address=self._ray.get_runtime_context().gcs_address,
        )
        num_threads = (self._options.num_threads or float("inf")) * self._options.num_ranks
        num_cpus = min(node["Resources"]["CPU"] / num_seats, num_threads)
        reserved = {"num_cpus": int(num_cpus) or int(num_cpus * 100) / 100}
        reserved["num_gpus"] = self._options.num_ranks * self._uses_gpus
        link = RayLink(self._ray, node, self._options, seat, {"num_cpus": 0} if seat.ray_nodes else reserved)
        home.memory_bytes = link.host_memory_bytes
        return link

    def _nodes(self) -> dict[str, Any]:
        if not self._ray.is_initialized():
            raise ModelError("Ray has been shut down in this process. Start Headrace again.")
        return {node["NodeID"]: node for node in usable_nodes(self._ray, uses_gpus=self._uses_gpus)}

    def _replace_lost(self, home: _Home, nodes: dict[str, Any]) -> None:
        taken = {node_id for one in self._homes for node_id in one.node_ids}
        spares = [node_id for node_id in nodes if node_id not in taken]
        for position, node_id in enumerate(home.node_ids):
            if node_id not in nodes:
                if not spares:
                    raise ModelError(
                        "Its node has left the Ray cluster, and no other is free. Add one with `ray start`."
                    )
                home.node_ids[position], home.memory_bytes = spares.pop(0), None
