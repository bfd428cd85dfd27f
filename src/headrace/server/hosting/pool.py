"""Several models on one port. Each has an engine of its own, which starts for its first request."""

import asyncio
import contextlib
import gc
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence

import psutil

from headrace.core import resources
from headrace.core.errors import HeadraceError
from headrace.core.heap import give_back_freed
from headrace.core.log import logger
from headrace.core.metrics import Metric
from headrace.server.errors import ApiError
from headrace.server.hosting.catalog import Catalog, Entry
from headrace.server.hosting.collection import ModelCard, ModelCollection, resident_bytes
from headrace.server.hosting.resident import Resident
from headrace.server.hosting.room import MEMORY, MODELS, Claim, choose_leavers, equal_shares, fits
from headrace.server.hosting.specs import ServingPlan
from headrace.server.hosting.totals import added
from headrace.server.response_store import ResponseStore
from headrace.server.served_model import ServedModel

_WATCH_SECONDS = 1.0  # between two looks at the health of an engine that has requests


class ModelPool(ModelCollection):
    """Every change of state ends in `_changed`, which decides anew who has room and cores, and wakes whoever waits."""

    def __init__(self, catalog: Catalog, plan: ServingPlan) -> None:
        self.responses = ResponseStore(plan.options.max_stored_response_bytes)
        self.common_options = plan.common
        parts = [entry.name for entry in catalog.named] + ["the models on this machine"] * plan.serves_local
        self.summary = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
        self._catalog, self._options = catalog, plan.options
        self._residents: dict[Entry, Resident] = {}  # in the order of their first requests
        catalog.is_pinned = lambda entry: entry in self._residents and self._residents[entry].is_pinned
        self._stays: set[asyncio.Task[None]] = set()
        self._change = asyncio.Event()
        self._num_cores = resources.usable_cores()
        self._own_bytes = resident_bytes(psutil.Process())
        self._closing: HeadraceError | None = None

    async def cards(self) -> list[ModelCard]:
        return list(map(self._card, await self._catalog.listing()))

    async def names(self) -> list[str]:
        return [name for entry in await self._catalog.listing() for name in entry.all_names]

    async def card(self, name: str | None, needs: Sequence[str] = ("completion",)) -> ModelCard:
        entry = await self._find(name, needs)
        if not entry.is_measured:
            await self._catalog.listing()
        return self._card(entry)

    @contextlib.asynccontextmanager
    async def lend(
        self,
        name: str | None,
        needs: Sequence[str] = ("completion",),
        *,
        keep_alive: float | None = None,
        is_background: bool = False,
    ) -> AsyncIterator[ServedModel]:
        with contextlib.ExitStack() as loan:
            self.num_waiting += not is_background
            try:
                resident = await self._resident_of(await self._find(name, needs))
                self._count_loan(resident, 1, is_background)
                loan.callback(self._count_loan, resident, -1, is_background)
                if keep_alive is not None:
                    resident.keep_alive = keep_alive
                await self._until(lambda: resident.served or resident.refusal)
            finally:
                self.num_waiting -= not is_background
            served, refusal = resident.served, resident.refusal
            if not served:
                assert refusal
                raise ApiError(refusal.status, str(refusal), code=refusal.code)
            served.model_names = [*resident.entry.spec.names, *resident.entry.spellings]
            yield served

    def loaded(self) -> list[ServedModel]:
        return [resident.served for resident in self._residents.values() if resident.served]

    def metrics(self) -> list[Metric]:
        latest = {entry: one.served.metrics() for entry, one in self._residents.items() if one.served}
        return [metric for entry in self._catalog.entries for metric in added(entry.metrics, latest.get(entry, ()))]

    async def unload(self, name: str) -> None:
        if resident := self._residents.get(await self._find(name, ("completion",))):
            resident.keep_alive = 0
            self._changed()
            await self._until(lambda: resident.num_loans or resident.seconds_left > 0 or not self._has(resident))

    async def rescan(self) -> None:
        await self._catalog.rescan()
        for entry in self._catalog.entries:
            entry.is_measured &= entry.digest is not None
        self._changed()

    async def wanted_back(self, served: ServedModel) -> None:
        await self._until(lambda: any(one.is_wanted_out for one in self._residents.values() if one.served is served))

    async def failure(self) -> str:
        await self._catalog.listing()  # so that the first request for the list need not wait for it
        never: asyncio.Future[str] = asyncio.Future()
        return await never

    def fail_all(self, error: HeadraceError) -> None:
        super().fail_all(error)
        self._closing = error
        self._changed()

    async def close(self) -> None:
        self.fail_all(ApiError(503, "The server is shutting down. Try again.", code="shutting_down"))
        await asyncio.gather(*self._stays)

    async def _find(self, name: str | None, needs: Sequence[str]) -> Entry:
        entry = self._catalog.match(name) if name else None
        return entry if entry and entry in self._residents else await self._catalog.find(name, needs)

    async def _resident_of(self, entry: Entry) -> Resident:
        """One that takes a request. If the model is on its way out, that is its next stay."""
        self._changed()  # an idle engine may have stalled unnoticed
        await self._until(lambda: entry not in self._residents or self._residents[entry].takes_requests)
        if self._closing:
            raise self._closing
        if entry not in self._residents:
            self._residents[entry] = Resident(entry)
            self._stays.add(stay := asyncio.create_task(self._host(self._residents[entry])))
            stay.add_done_callback(self._stays.discard)
        return self._residents[entry]

    def _count_loan(self, resident: Resident, change: int, is_background: bool) -> None:
        resident.num_loans += change
        resident.num_background_loans += change * is_background
        resident.used_at = time.monotonic()
        self._changed()

    async def _host(self, resident: Resident) -> None:
        name = resident.entry.name
        try:
            if await self._load(resident):
                await self._keep(resident)
        except Exception as error:
            resident.refusal = _load_failure(resident.entry, error)
            logger.error("%s", resident.refusal, exc_info=not isinstance(error, HeadraceError | OSError))
        resident.is_ending = True
        resident.refusal = resident.refusal or ApiError(503, f"{name} has stopped. Try again.", code="engine_stopped")
        await resident.stop()
        del self._residents[resident.entry]
        self._changed()
        gc.collect()  # the tokenizer is in a cycle
        give_back_freed()

    async def _load(self, resident: Resident) -> bool:
        """Once it has begun, it goes on without its requests, or a client that times out would never get an answer."""
        name = resident.entry.name
        footprint = await self._catalog.measure(resident.entry)
        others = await self._catalog.named_beside(resident.entry)
        budget = await asyncio.to_thread(self._budget)
        options, resident.claim = footprint.fitted(name, budget, others)
        resident.capacity = {MEMORY: budget, MODELS: self._options.max_loaded_models or math.inf}
        self._changed()
        await self._until(lambda: resident.has_room or resident.refusal or not resident.num_loans or self._closing)
        if not resident.has_room or self._closing:
            return False
        logger.info("Loading %s, which may take up to %s.", name, resources.format_bytes(resident.claim[MEMORY]))
        taken = _OtherNames(self._catalog, resident.entry)
        loading = await resident.start(options, self.responses, taken, self._changed)
        await self._until(
            lambda: loading.done() or self._closing or (resident.is_wanted_out and not resident.num_loans)
        )
        if loading.done():
            resident.served, resident.used_at = loading.result(), time.monotonic()
            self._changed()
        return resident.served is not None

    async def _keep(self, resident: Resident) -> None:
        name = resident.entry.name
        while not self._closing:
            if fault := resident.fault:
                logger.error("%s", fault)
                return resident.fail_requests()
            if not resident.num_loans and (reason := self._reason_to_leave(resident)):
                return logger.info("Unloading %s, %s.", name, reason)
            seconds = _WATCH_SECONDS if resident.num_loans else resident.seconds_left
            timer = asyncio.get_running_loop().call_later(seconds, self._changed) if seconds < math.inf else None
            await self._change.wait()
            if timer:
                timer.cancel()

    def _reason_to_leave(self, resident: Resident) -> str:
        if resident.is_wanted_out:
            return "to make room"
        if resident.entry not in self._catalog.entries and not resident.is_pinned:
            return "whose files have changed or gone"
        return "which is idle" if resident.seconds_left <= 0 else ""

    def _budget(self) -> int:
        """The memory that all the engines may have together: what is free, and what they hold."""
        held = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                held += memory.rss - getattr(memory, "shared", 0)  # mapped files count as free already
        budget = resources.available_memory() + held
        limit = self._options.max_memory_bytes
        return min(budget, max(0, limit - self._own_bytes)) if limit else budget

    def _changed(self) -> None:
        self._deal_room()
        self._deal_cores()
        self._change.set()
        self._change = asyncio.Event()

    def _deal_room(self) -> None:
        """In order of arrival. A later model passes one that waits only if it will not be in that one's way."""
        residents = self._residents.values()
        holders = {one: one.claim for one in sorted(residents, key=_worth, reverse=True) if one.has_room}
        leavers: list[Resident] = []
        promised: dict[Resident, Claim] = {}  # who will be there once the first that waits has its room
        for one in residents:
            if one.has_room or not one.claim or not one.num_loans or one.refusal:
                continue
            in_the_way = choose_leavers(one.claim, one.capacity, holders)
            if not in_the_way and (not promised or fits([one.claim, *promised.values()], one.capacity)):
                one.has_room, holders[one] = True, one.claim
                promised |= {one: one.claim} if promised else {}
            elif pinned := [other.entry.name for other in in_the_way if other.is_pinned]:
                message = f"{one.entry.name} does not fit beside {pinned[0]}, which sleeps or has new weights."
                one.refusal = ApiError(503, f"{message} Give the server more memory.", code="model_too_large")
            elif not one.is_interactive and any(other.is_background for other in in_the_way):
                continue  # two batches would push each other out in turn
            elif not promised:
                leavers = in_the_way
                promised = {other: other.claim for other in (one, *holders) if other not in leavers}
        for one in residents:
            one.is_wanted_out = one in leavers

    def _deal_cores(self) -> None:
        """Batches pause while any model has a request, so until then their models need only one thread."""
        in_use = [one for one in self._residents.values() if one.num_loans and one.has_room and one.computes_here]
        busy = [one for one in in_use if one.is_interactive] or in_use
        wanted = {one: (one.entry.spec.engine.num_threads or self._num_cores) * one.num_processes for one in busy}
        # One that is alone has all its threads, even if it was given more than there are cores.
        shares = equal_shares(self._num_cores, wanted) if len(busy) > 1 else wanted
        for one in in_use:
            one.share_threads(max(1, shares.get(one, 1) // one.num_processes))

    def _has(self, resident: Resident) -> bool:
        return self._residents.get(resident.entry) is resident

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._change.wait()

    def _card(self, entry: Entry) -> ModelCard:
        footprint, resident = entry.footprint, self._residents.get(entry)
        served = resident.served if resident and not resident.fault else None
        seconds_left = resident.seconds_left if resident and served else math.inf
        max_model_len = footprint.max_model_len if footprint else 0
        return ModelCard(
            names=entry.spec.names,
            adapters=list(entry.adapter_paths),
            options=footprint.options if footprint else entry.spec.engine,
            capabilities=entry.capabilities,
            max_model_len=served.inputs.max_length if served else max_model_len,
            weight_bytes=footprint.weight_bytes if footprint else 0,
            served=served,
            memory_bytes=resident.memory_bytes() if resident and served else 0,
            expires_at=time.time() + seconds_left if seconds_left < math.inf else None,
        )


class _OtherNames:
    """Those that a new adapter of this model may not take."""

    def __init__(self, catalog: Catalog, entry: Entry) -> None:
        self._catalog, self._entry = catalog, entry

    def __contains__(self, name: object) -> bool:
        entries = self._catalog.entries
        return any(name in (one.spec.names if one is self._entry else one.all_names) for one in entries)


def _load_failure(entry: Entry, error: Exception) -> ApiError:
    cause = str(error) if isinstance(error, HeadraceError | OSError) else "The server's log has the cause."
    cause, code = cause.replace(f"{entry.spec.engine.model} ", f"{entry.name} "), getattr(error, "code", None)
    if code == "hub_unreachable":  # since the server keeps away from it
        remedy = f"Check its name, and run `headrace pull {entry.spec.engine.model}`."
        cause = f"Its files are not all on this machine, and a request never starts a download. {remedy}"
    code = code if code == "model_too_large" else "model_load_failed"
    return ApiError(503, f"{entry.name} cannot be loaded. {cause}", code=code)


def _worth(resident: Resident) -> tuple[bool, bool, bool, bool, bool, float]:
    """The lowest leaves first. Of two that are busy, one that has already stopped taking requests stays the choice."""
    return (
        resident.is_pinned,
        not resident.is_ending,
        resident.is_interactive,
        resident.num_loans > 0,
        not resident.is_wanted_out if resident.num_loans else resident.keep_alive == math.inf,
        resident.used_at,
    )
