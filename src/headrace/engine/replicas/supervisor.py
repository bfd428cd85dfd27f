"""Keeps one replica running: starts it, reads its updates, and starts it again when it has died."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from headrace.core.errors import EngineDeadError, HeadraceError, ModelError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.request import Update
from headrace.engine.link import Death, Link
from headrace.engine.messages import State
from headrace.engine.process_client import SHUT_DOWN, ProcessClient
from headrace.engine.replicas.stats import at_rest, carried_on

if TYPE_CHECKING:
    from headrace.loading.tokenization import Tokenization

FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.5, 30.0
STABLE_SECONDS = 10.0  # a replica that has served so long gets the first delay again


class Fleet(Protocol):
    """What a supervisor tells of its replica, on its own thread."""

    state: State | None  # the arguments of the latest `set_state`

    def check_fit(self, stats: dict[str, Any], first: dict[str, Any], state: State | None) -> None:
        """It raises if a replica that has started again cannot stand in for the others."""

    def join(self, index: int, client: ProcessClient, state: State | None) -> bool:
        """False if that state is no longer the latest."""

    def note_updates(self, index: int, updates: list[Update]) -> None: ...

    def note_death(self, index: int, death: Death) -> None: ...

    def note_failed_start(self) -> None: ...


def next_delay(delay: float, seconds_served: float) -> float:
    """Before the next start, given the one before the last."""
    if not delay or seconds_served >= STABLE_SECONDS:
        return FIRST_DELAY_SECONDS
    return min(2 * delay, MAX_DELAY_SECONDS)


class Supervisor:
    def __init__(self, index: int, options: EngineOptions, new_link: Callable[[int], Link], fleet: Fleet) -> None:
        self.loaded: Future[Tokenization | None] = Future()  # at the first start. Only replica 0 has a tokenization
        self.first_stats: dict[str, Any] = {}
        self.num_failed_starts = 0  # in a row
        self.last_fault = ""
        self._index, self._options, self._new_link, self._fleet = index, options, new_link, fleet
        self._client: ProcessClient | None = None  # also while it loads
        # Those of its dead processes, and the client that serves. They change together, for other threads to read.
        self._stats: tuple[dict[str, Any], ProcessClient | None] = {}, None
        self._num_restarts = 0
        self._is_closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"replica {index}", daemon=True)

    @property
    def process_ids(self) -> list[int]:
        return client.process_ids if (client := self._client) else []

    def stats(self) -> dict[str, Any]:
        earlier, client = self._stats
        return (carried_on(earlier, client.stats) if client else earlier) | {
            "is_up": client is not None,
            "host": client.link.host if client else None,
            "pid": client.link.pid if client else None,
            "num_restarts": self._num_restarts,
        }

    def close(self) -> None:
        self._is_closed.set()
        if client := self._client:
            client.close()

    def _run(self) -> None:
        try:
            client = self._start(self._options, None)
            tokenization = client.wait_until_ready() if self._index else client.wait_until_loaded()  # type: ignore[func-returns-value]
            self.first_stats = client.stats
            self._join(client, None)
        except Exception as error:
            self.loaded.set_exception(error)
            return
        self.loaded.set_result(tokenization)
        delay = next_delay(0, self._serve(client))
        while not self._is_closed.wait(delay):
            restarted = self._restart()
            delay = next_delay(delay, self._serve(restarted) if restarted else 0)

    def _start(self, options: EngineOptions, state: State | None) -> ProcessClient:
        try:
            link = self._new_link(self._index)
        except OSError as error:
            raise ModelError(f"Cannot start replica {self._index} ({error}). Lower data_parallel_size.") from None
        client = self._client = ProcessClient(options, link, state)
        if self._is_closed.is_set():
            client.close()
        return client

    def _restart(self) -> ProcessClient | None:
        """Its cache gets the size that it had, whatever memory is free by now."""
        options, state = self._options, self._fleet.state
        if not options.kv_cache_memory_bytes:
            options = replace(options, kv_cache_tokens=self.first_stats["kv_cache_tokens"])
        try:
            (client := self._start(options, state)).wait_until_ready()
            self._fleet.check_fit(client.stats, self.first_stats, state)
            self._num_restarts += 1
            self._join(client, state)
        except Exception as error:  # whatever it is, it may pass
            self._discard_client()
            self.num_failed_starts += 1
            self.last_fault = str(error)
            if not self._is_closed.is_set():
                is_expected = isinstance(error, HeadraceError)
                logger.error("Replica %d cannot start yet. %s", self._index, error, exc_info=not is_expected)
                self._fleet.note_failed_start()
            return None
        logger.info("Replica %d is serving again.", self._index)
        return client

    def _join(self, client: ProcessClient, state: State | None) -> None:
        while not self._fleet.join(self._index, client, state):
            if self._is_closed.is_set() or not (state := self._fleet.state):
                raise EngineDeadError(SHUT_DOWN)
            change = client.begin_call("set_state", *state)
            while not change.done():
                client.updates()
            change.result()
        self.num_failed_starts = 0
        self._stats = self._stats[0], client

    def _serve(self, client: ProcessClient) -> float:
        """Until it dies. Returns the seconds."""
        began = time.monotonic()
        try:
            while True:
                if updates := client.updates():
                    self._fleet.note_updates(self._index, updates)
        except EngineDeadError:
            self._stats = at_rest(carried_on(self._stats[0], client.stats)), None
            self._client, self.last_fault = None, client.death.reason
        if not self._is_closed.is_set():
            logger.error("Replica %d is down, and will be started again. %s", self._index, client.death.reason)
            self._fleet.note_death(self._index, client.death)
        return time.monotonic() - began

    def _discard_client(self) -> None:
        client, self._client = self._client, None
        if client:
            client.link.close()
