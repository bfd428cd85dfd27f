"""The methods for training loops, which `LLM`, `LLMEngine` and `AsyncLLM` share."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.api.controls import Controls
    from headrace.api.local_engine import LocalEngine

Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]] | Any


class TrainingMethods:
    _engine: "LocalEngine"

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Level 0 only stops, 1 frees the cache, and 2 frees the weights too. Until `wake_up`, requests are refused.

        Unfinished requests are aborted, or with `mode="wait"` run to their ends. At level 0, "keep" pauses them and
        queues new ones. `reset_connector` has no effect, since prefixes on disk are stored under their weights.
        """
        self._engine.controls.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Whether it is now awake. With `tags`, it wakes once both "weights" and "kv_cache" have been named."""
        return self._engine.controls.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.controls.is_sleeping

    def update_weights(self, weights: Weights, *, mode: str = "wait") -> None:
        """Replaces all the weights with a copy of a folder's, a torch model's, or named NumPy or torch arrays.

        Earlier requests end on the old weights, unless `mode="abort"`, and later ones wait for the new. It raises
        ModelError, and changes nothing, if a tensor is missing, unknown, misshapen or not finite.
        """
        self._engine.controls.update_weights(weights, mode)


class AsyncTrainingMethods:
    """As `LLM`'s. A change that has begun is completed even if its task is cancelled."""

    controls: "Controls"

    async def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        await _on_thread(self.controls.sleep, level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        return bool(await _on_thread(self.controls.wake_up, tags))

    async def is_sleeping(self) -> bool:
        return self.controls.is_sleeping

    async def update_weights(self, weights: Weights, *, mode: str = "wait") -> None:
        await _on_thread(self.controls.update_weights, weights, mode)


async def _on_thread(function: Any, *arguments: object) -> object:
    """Of its own. Changes that wait for requests must not take up the loop's threads, which those requests need."""
    import asyncio  # which programs that use only `LLM` never import
    from concurrent.futures import ThreadPoolExecutor

    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(function, *arguments))
    finally:
        thread.shutdown(wait=False)
