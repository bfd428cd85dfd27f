"""The models that a server knows, and which of them a request means. It loads none."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from headrace.core.checks import show
from headrace.core.errors import HeadraceError, ModelError, OptionError
from headrace.core.log import logger
from headrace.core.metrics import Metric
from headrace.loading.local_models import find_local, local_models
from headrace.server.adapters import ServedAdapters
from headrace.server.errors import ApiError
from headrace.server.hosting.footprint import Footprint, download, measure
from headrace.server.hosting.names import folded_name, listed, match_name, unknown_model
from headrace.server.hosting.specs import ModelSpec, ServingPlan
from headrace.weights.hub import cache_folder

if TYPE_CHECKING:
    from headrace.weights.snapshot import Snapshot

T = TypeVar("T")

_THREAD_NAME = "headrace-catalog"


@dataclass(eq=False)
class Entry:
    spec: ModelSpec
    digest: str | None = None  # of the files, if it was found on this machine and not named
    footprint: Footprint | None = None  # None until it has been measured, and if that has failed
    is_measured: bool = False
    # These outlive a load.
    adapter_paths: dict[str, str] = field(init=False)
    adapters: tuple[str, ServedAdapters] | None = None  # with the fingerprint of the model that they were checked for
    snapshot: "Snapshot | None" = None  # of the latest update of its weights
    metrics: list[Metric] = field(default_factory=list)
    spellings: list[str] = field(default_factory=list)  # other names that requests have reached it by

    def __post_init__(self) -> None:
        self.adapter_paths = dict(self.spec.server.adapter_paths)

    @property
    def name(self) -> str:
        return self.spec.names[0]

    @property
    def all_names(self) -> list[str]:
        return [*self.spec.names, *self.adapter_paths]

    @property
    def capabilities(self) -> tuple[str, ...]:
        return self.footprint.capabilities if self.footprint else ()


class Catalog:
    """The named models come first, and then any that are found on this machine."""

    def __init__(self, plan: ServingPlan) -> None:
        self.named = [Entry(spec) for spec in plan.named]
        self.entries = self.named  # replaced whole, so any thread may read it
        self.is_pinned: Callable[[Entry], bool] = lambda entry: False  # then newer files do not take its name
        self._plan, self._download_dir = plan, plan.common.download_dir
        self._reader = ThreadPoolExecutor(1, _THREAD_NAME)
        self._scanning = asyncio.Lock()
        self._scanned_at = 0.0
        logger.addFilter(_is_from_elsewhere)
        names = self.names()
        if repeated := [name for name in names if names.count(name) > 1]:
            raise OptionError(f"Two models are named {show(repeated[0])}. Give each its own served-model-name.")

    def download_named(self) -> None:
        """Before the server listens. From then on engines read only the cache, as it does too unless it may pull."""
        failures = []
        for entry in self.named:
            try:
                download(entry.spec)
            except (HeadraceError, OSError) as error:
                failures.append(f"{entry.name} cannot be loaded. {error}")
        if failures and len(failures) == len(self.named) and not self._plan.serves_local:
            raise ModelError("\n".join(failures))
        for failure in failures:
            logger.error("%s", failure)
        cache_folder(None)  # which imports the hub's client, so that it does not read the variable below
        from huggingface_hub import constants

        os.environ["HF_HUB_OFFLINE"] = "1"
        if not self._plan.options.allow_pull:
            constants.HF_HUB_OFFLINE = True

    def names(self) -> list[str]:
        return [name for entry in self.entries for name in entry.all_names]

    async def listing(self) -> list[Entry]:
        """A model that was not named is left out if it cannot run."""
        await self.rescan()
        entries = self.entries
        for entry in entries:
            if not entry.is_measured:
                await self._read(partial(_measure_once, entry))
        return [entry for entry in entries if entry.footprint or not entry.digest]

    async def measure(self, entry: Entry) -> Footprint:
        """Anew, since its files may have changed."""
        footprint = await self._read(lambda: measure(entry.spec))
        entry.footprint, entry.is_measured = footprint, True
        return footprint

    async def named_beside(self, entry: Entry) -> list[Footprint] | None:
        """All the other models that may want memory, if they are known beforehand."""
        if self._plan.serves_local:
            return None
        return [one.footprint for one in await self.listing() if one.footprint and one is not entry]

    def match(self, name: str) -> Entry | None:
        by_name = {own: entry for entry in reversed(self.entries) for own in entry.all_names}
        return by_name.get(match_name(name, by_name) or "")

    async def find(self, name: str | None, needs: Sequence[str]) -> Entry:
        if not name:
            return self._choose(await self.listing(), needs)
        if (entry := self.match(name)) is None or entry.digest:  # it may have been downloaded or deleted meanwhile
            await self.rescan()
            entry = self.match(name) or await self._find_other_spelling(name)
        if entry is None:
            names = [own for one in await self.listing() for own in one.all_names]
            raise unknown_model(name, names, "`headrace pull` downloads another." if self._plan.serves_local else "")
        return entry

    async def rescan(self) -> None:
        asked_at = time.monotonic()
        async with self._scanning:
            # Callers that waited together share one scan.
            if not self._plan.serves_local or self._scanned_at > asked_at:
                return
            self._scanned_at = time.monotonic()
            found = await self._read(lambda: local_models(self._download_dir))
            kept = [entry for entry in self.entries if entry in self.named or entry.snapshot or self.is_pinned(entry)]
            taken = {folded_name(name) for entry in kept for name in entry.all_names}
            known = {(entry.name, entry.digest, entry.spec.engine.model): entry for entry in self.entries}
            self.entries = kept + [
                known.get((local.name, local.digest, local.location))
                or Entry(self._plan.local_spec(local.name, local.location), local.digest)
                for local in found
                if folded_name(local.name) not in taken
            ]

    async def _find_other_spelling(self, name: str) -> Entry | None:
        """Such as hf.co/owner/name, or a repository for its only GGUF model."""
        local = await self._read(lambda: find_local(name, self._download_dir)) if self._plan.serves_local else None
        entry = self.match(local.name) if local else None
        if entry and not match_name(name, entry.spellings):
            entry.spellings.append(name)
        return entry

    def _choose(self, entries: list[Entry], needs: Sequence[str]) -> Entry:
        """The first named model that can serve the route, or the only one on this machine."""
        capable = next(filter(None, ([one for one in entries if need in one.capabilities] for need in needs)), [])
        if capable and (len(capable) == 1 or not capable[0].digest):
            return capable[0]
        if len(entries) == 1:  # which says itself why it cannot
            return entries[0]
        remedy = f"Set model to one of {listed([one.name for one in capable])}."
        message = f"The request names no model. {remedy if capable else f'None here has the capability {needs[0]}.'}"
        raise ApiError(400, message, param="model", code="model_required")

    async def _read(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._reader, function)


def _measure_once(entry: Entry) -> None:
    if entry.is_measured:
        return
    try:
        entry.footprint = measure(entry.spec)
    except Exception:  # one damaged model must not fail a listing, and a request for it is told why
        entry.footprint = None
    entry.is_measured = True


def _is_from_elsewhere(record: logging.LogRecord) -> bool:
    """A model's notices are for when it is loaded, and its engine gives them then."""
    return not (record.threadName or "").startswith(_THREAD_NAME)
