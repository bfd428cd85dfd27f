"""What all the loads of one engine share: its kind of back end, its ranks, and the memory that it found at first."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.backends.choice import choose_backend
from headrace.backends.protocol import Limits
from headrace.engine.drafting import open_draft_model
from headrace.loading.model import Model
from headrace.parallel.layout import Layout

if TYPE_CHECKING:
    from headrace.parallel.worker_pool import WorkerPool


@dataclass(frozen=True)
class FirstFit:
    """Later weights are fitted into the same memory, since earlier ones may still take it up while that is decided."""

    limits: list[Limits]
    host_bytes: int
    cache_sizes: tuple[int, int]  # the counts of blocks and of states
    max_length: int  # of a sequence, which the front end relies on


class Site:
    def __init__(self, model: Model) -> None:
        self._options = model.options
        self.layout = Layout.of(model.options, model.program)
        self.draft = open_draft_model(model)
        self.factory = choose_backend(model.options)
        self.first_fit: FirstFit | None = None
        self._workers: WorkerPool | None = None

    def workers(self) -> "WorkerPool | None":
        """They start at the first call, and at the first after `close`."""
        self._workers = self._workers or self._start_workers()
        return self._workers

    def unload(self) -> None:
        if self._workers:
            self._workers.unload()

    def check(self) -> None:
        if self._workers:
            self._workers.check()

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def _start_workers(self) -> "WorkerPool | None":
        options, layout = self._options, self.layout
        if options.distributed_executor_backend == "ray":
            from headrace.parallel.ray_pool import RayPool

            return RayPool(layout, options.num_threads, options.ray_address, uses_gpus=self.factory.uses_gpus)
        if layout.num_ranks > 1:
            from headrace.parallel.local_pool import LocalPool

            return LocalPool(layout, options.num_threads)
        return None
