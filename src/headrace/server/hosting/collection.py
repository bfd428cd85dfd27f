"""The one interface to a server's models, whether it has one or several."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import psutil

from headrace.core.errors import HeadraceError
from headrace.core.metrics import Metric
from headrace.core.options import EngineOptions
from headrace.server.response_store import ResponseStore
from headrace.server.served_model import ServedModel


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What is known of a model at one moment, loaded or not."""

    names: Sequence[str]
    adapters: Sequence[str]
    options: EngineOptions  # its `model` is where it is loaded from
    capabilities: Sequence[str]
    max_model_len: int
    weight_bytes: int
    served: ServedModel | None  # if it is loaded. Only one that has been lent may run a request
    memory_bytes: int = 0  # that its processes hold now
    expires_at: float | None = None  # by `time.time`. None is never

    @property
    def name(self) -> str:
        return self.names[0]


class ModelCollection(ABC):
    """For the event loop.

    A `name` may be any of a model's or its adapters', in any spelling that `match_name` takes. An unknown one raises
    a 404. Without a name, the model is chosen by the capabilities in `needs`.
    """

    responses: ResponseStore
    summary: str  # what is served, for the log
    common_options: EngineOptions  # for a model that has none of its own, such as one that is being downloaded
    num_waiting = 0  # requests, for their model to load
    only: ServedModel | None = None  # of a server whose one model is always loaded

    @abstractmethod
    async def cards(self) -> list[ModelCard]:
        """It loads nothing."""

    @abstractmethod
    async def names(self) -> list[str]:
        """All that requests may use, with those of adapters."""

    @abstractmethod
    async def card(self, name: str | None, needs: Sequence[str] = ("completion",)) -> ModelCard: ...

    @abstractmethod
    def lend(
        self,
        name: str | None,
        needs: Sequence[str] = ("completion",),
        *,
        keep_alive: float | None = None,
        is_background: bool = False,
    ) -> AbstractAsyncContextManager[ServedModel]:
        """Loads the model if need be, and keeps it for the block and then for `keep_alive` seconds.

        For an adapter's name it lends the base, whose `for_model` gives the adapter. A loan that `is_background`
        takes no cores from the others.
        """

    @abstractmethod
    def loaded(self) -> list[ServedModel]: ...

    def metrics(self) -> list[Metric]:
        return [metric for served in self.loaded() for metric in served.metrics()]

    @abstractmethod
    async def unload(self, name: str) -> None:
        """If it is idle, its memory is free on return. Otherwise it leaves after its last request."""

    @abstractmethod
    async def rescan(self) -> None:
        """After a model has been downloaded or deleted."""

    @abstractmethod
    async def wanted_back(self, served: ServedModel) -> None:
        """Returns once another model waits for this one's memory, so that a batch can give way."""

    @abstractmethod
    async def failure(self) -> str:
        """Returns, with the reason, once the server can do nothing more."""

    def fail_all(self, error: HeadraceError) -> None:
        """Ends every request."""
        for served in self.loaded():
            served.llm.fail_all(error)

    @abstractmethod
    async def close(self) -> None: ...


def engines_memory() -> int:
    """The resident bytes of all the processes that this one has started."""
    return sum(map(resident_bytes, psutil.Process().children(recursive=True)))


def resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:  # it has just ended
        return 0
