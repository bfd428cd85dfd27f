"""One stay of a model in memory, from the first request that waits for it to the end of its engine."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import psutil

from headrace.api.async_llm import AsyncLLM
from headrace.core.checks import show
from headrace.core.errors import HeadraceError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.engine.client import RemoteClient
from headrace.engine.clients import start_client
from headrace.server.adapters import ServedAdapters
from headrace.server.errors import ApiError
from headrace.server.hosting.catalog import Entry
from headrace.server.hosting.collection import resident_bytes
from headrace.server.hosting.footprint import is_on_device, is_on_ray
from headrace.server.hosting.room import Claim
from headrace.server.hosting.totals import added
from headrace.server.response_store import ResponseStore
from headrace.server.served_model import ServedModel


class Resident:
    """The pool changes its fields, on the event loop."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.keep_alive = entry.spec.server.keep_alive_seconds
        self.num_loans = 0  # with those that wait for the load
        self.num_background_loans = 0
        self.used_at = time.monotonic()
        self.claim: Claim = {}  # empty until it has been measured
        self.capacity: Claim = {}
        self.has_room = False
        self.is_wanted_out = False  # another waits for its room, so it takes no new request
        self.is_ending = False
        self.served: ServedModel | None = None
        self.refusal: ApiError | None = None  # for the requests that have waited in vain
        self._client: RemoteClient | None = None
        self._thread = ThreadPoolExecutor(1)  # for the calls that wait for the engine, in their order
        self._thread_share = self._told_share = 0

    @property
    def takes_requests(self) -> bool:
        return not (self.is_ending or self.is_wanted_out or self.fault)

    @property
    def is_interactive(self) -> bool:
        return self.num_loans > self.num_background_loans

    @property
    def is_background(self) -> bool:
        return self.num_loans > 0 and not self.is_interactive

    @property
    def computes_here(self) -> bool:
        """On this host's cores."""
        options = self.entry.spec.engine
        return not is_on_device(options) and not is_on_ray(options)

    @property
    def num_processes(self) -> int:
        return self.entry.spec.engine.num_ranks * self.entry.spec.engine.data_parallel_size

    @property
    def is_pinned(self) -> bool:
        """It sleeps or has new weights, and a second load would silently undo that."""
        return self.served is not None and self.served.llm.controls.is_pinned

    @property
    def seconds_left(self) -> float:
        """Until it leaves, if no further request comes."""
        if self.is_pinned:
            return math.inf
        return self.keep_alive if self.num_loans else self.used_at + self.keep_alive - time.monotonic()

    @property
    def fault(self) -> str:
        """Why its engine is of no more use, if that is so."""
        try:
            if self.served:
                client = self.served.llm.client
                is_awaited = self.is_pinned or self.entry.spec.engine.data_parallel_size > 1  # replicas start again
                (client.check_alive if is_awaited else client.check_health)()
        except HeadraceError as error:
            what = "has stalled" if error.code == "engine_stalled" else "has ended, perhaps for lack of memory"
            return f"The engine of {self.entry.name} {what}. The next request loads it again."
        return ""

    def fail_requests(self) -> None:
        """From any thread. The client's own error would say that the whole server must be started again."""
        if (served := self.served) and (fault := self.fault):
            served.llm.fail_all(ApiError(503, fault, code="engine_stopped"))

    def memory_bytes(self) -> int:
        total = 0
        for process_id in self._client.process_ids if self._client else ():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(process_id)
                total += sum(map(resident_bytes, [process, *process.children(recursive=True)]))
        return total

    async def start(
        self, options: EngineOptions, responses: ResponseStore, taken: Container[str], on_change: Callable[[], None]
    ) -> "Future[ServedModel]":
        """Begins the load. `on_change` is called when that has ended, and when the engine has."""
        loop = asyncio.get_running_loop()

        def notify(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(on_change)

        self._client = await loop.run_in_executor(self._thread, partial(start_client, options, is_watched_idle=False))
        self._client.ended.add_done_callback(lambda _: self.fail_requests())
        self._client.ended.add_done_callback(notify)
        loading = self._thread.submit(self._load, self._client, responses, taken)
        loading.add_done_callback(notify)
        return loading

    def share_threads(self, count: int) -> None:
        """For each rank. It takes effect after the engine's current step."""
        if self.served and not self.is_ending and count != self._thread_share:
            self._thread_share = count
            self._thread.submit(self._tell_share, self.served.llm.client)

    async def stop(self) -> None:
        if served := self.served:
            self.entry.snapshot = served.llm.controls.snapshot
            self.entry.metrics = added(self.entry.metrics, served.metrics())
            self.entry.adapters = (served.fingerprint, served.adapters) if served.adapters.by_name else None
        self.served = None
        if self._client:
            await asyncio.to_thread(self._client.close)
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _tell_share(self, client: RemoteClient) -> None:
        if self._told_share != self._thread_share:
            self._told_share = self._thread_share
            client.call("set_thread_share", self._told_share)

    def _load(self, client: RemoteClient, responses: ResponseStore, taken: Container[str]) -> ServedModel:
        entry, options = self.entry, self.entry.spec.server
        served = ServedModel(AsyncLLM(client), replace(options, served_model_name=entry.spec.names, lora_modules=None))
        served.responses = responses
        if snapshot := entry.snapshot:  # of an engine that has died
            served.llm.controls.update_weights(snapshot, "wait")
        served.adapters = ServedAdapters(served.inputs.adapters, taken, options.lora_root, entry.adapter_paths)
        if entry.adapters and entry.adapters[0] == served.fingerprint:
            served.adapters.take_over(entry.adapters[1])
            return served
        for name, path in list(entry.adapter_paths.items()):
            try:
                served.adapters.load(name, path)
            except HeadraceError as error:
                if (name, path) in options.adapter_paths:
                    raise
                logger.warning("%s is served without the adapter %s. %s", entry.name, show(name), error)
                del entry.adapter_paths[name]
        return served
