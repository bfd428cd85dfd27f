"""Runs an engine in this process, on the thread that asks for its updates."""

import contextlib
import queue
from collections.abc import Callable, Sequence
from typing import Any

from headrace.core.errors import HeadraceError
from headrace.core.request import Constraint, LogitsProcessor, Request, Update
from headrace.engine.core import EngineCore
from headrace.engine.logits_processors import chain_of

Command = Callable[[EngineCore], object]


class LocalClient:
    """An `EngineClient`. `call`, `updates` and `wait` use the core itself, so only one thread may be in them."""

    def __init__(
        self,
        core: EngineCore,
        constrain: Callable[[Request], Constraint | None],
        chain: Callable[[Request], LogitsProcessor | None] = chain_of,
    ) -> None:
        self._core: EngineCore | None = core
        self._constrain, self._chain = constrain, chain
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()

    @property
    def core(self) -> EngineCore:
        """With every earlier command applied."""
        if self._core is None:
            raise HeadraceError("This engine has been closed. Make a new one.")
        while not self._commands.empty():
            self._commands.get()(self._core)
        return self._core

    def add(self, requests: Sequence[Request], caller: int | None = None) -> None:
        """Grammars are compiled and processors imported on the caller's thread. If one fails, nothing is added."""
        prepared = [(request, self._constrain(request), self._chain(request)) for request in requests]

        def add_all(core: EngineCore) -> None:
            for request, constraint, processor in prepared:
                core.add(request, constraint, processor, requests[0].id if caller is None else caller)

        self.defer(add_all)

    def set_paused(self, request_ids: Sequence[int], is_paused: bool) -> None:
        self.defer(lambda core: core.set_paused(request_ids, is_paused))

    def abort(self, request_ids: Sequence[int]) -> None:
        def abort_all(core: EngineCore) -> None:
            for request_id in request_ids:
                core.abort(request_id)

        self.defer(abort_all)

    def defer(self, command: Command) -> None:
        """Runs `command` before the next step."""
        self._commands.put(command)

    def call(self, name: str, *arguments: Any) -> Any:
        return getattr(self.core, name)(*arguments)

    def updates(self) -> list[Update]:
        core = self.core
        return core.step() if core.has_requests else []

    def wait(self, seconds: float) -> bool:
        """Whether there is a request to run, or a command has come, within so long."""
        if self._core and self._core.has_requests:
            return True
        with contextlib.suppress(queue.Empty):
            command = self._commands.get(timeout=seconds)
            if self._core:
                command(self._core)
            return True
        return False

    def close(self) -> None:
        core, self._core = self._core, None
        if core:
            core.close()
