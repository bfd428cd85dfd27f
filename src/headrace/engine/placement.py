"""A replica's part of its host."""

import contextlib
import os
from dataclasses import dataclass, field, replace

from headrace.core import resources
from headrace.core.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class Placement:
    index: int  # among all the replicas
    allotment: resources.Allotment
    cpus: list[int] = field(default_factory=list)  # none if it is not bound
    first_device: int = 0
    directory: str = ""  # from which relative paths start, though the user's process may have left it since

    @classmethod
    def on_this_host(
        cls, options: EngineOptions, index: int, *, seat: int, num_seats: int, memory_bytes: int, directory: str
    ) -> "Placement":
        """`memory_bytes` is for all of the host's `num_seats` replicas."""
        from headrace.parallel.worker_pool import share_cores

        cpus, num_cores = share_cores(num_seats, options.num_threads and options.num_threads * options.num_ranks)[seat]
        return cls(
            index=index,
            allotment=resources.Allotment(num_cores, memory_bytes // num_seats),
            cpus=cpus,
            first_device=seat * options.num_ranks,
            directory=directory,
        )

    def settle(self, options: EngineOptions) -> EngineOptions:
        """In the replica's process, before it loads. Returns the options with which to load."""
        from headrace.backends.choice import choose_backend
        from headrace.parallel.rank import bind_to

        bind_to(self.cpus)
        resources.allot(self.allotment)
        with contextlib.suppress(OSError):
            os.chdir(self.directory)
        if not self.allotment.ray_nodes:
            options = replace(options, distributed_executor_backend="mp", ray_address=None)
        kind, _, first = options.device.partition(":")
        if kind == "auto" and choose_backend(options).uses_gpus:
            kind = "cuda"
        if self.first_device and kind not in ("auto", "cpu", "meta"):
            options = replace(options, device=f"{kind}:{int(first or 0) + self.first_device}")
        return options
