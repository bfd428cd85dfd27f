"""A server with one model, which is loaded before it listens and lives as long as it does."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import cached_property

from headrace.core.errors import HeadraceError
from headrace.server.hosting.capabilities import media_capabilities_without_download, text_capabilities
from headrace.server.hosting.collection import ModelCard, ModelCollection, engines_memory
from headrace.server.served_model import ServedModel


class SingleModel(ModelCollection):
    def __init__(self, served: ServedModel) -> None:
        self.only = self._served = served
        self.responses = served.responses
        self.common_options = served.inputs.model.options
        self.summary = served.model_names[0]

    async def cards(self) -> list[ModelCard]:
        return [await self.card(None)]

    async def names(self) -> list[str]:
        return [*self._served.model_names, *self._served.adapters.by_name]

    async def card(self, name: str | None, needs: Sequence[str] = ()) -> ModelCard:
        self._served.for_model(name)
        return await asyncio.to_thread(self._card)

    @contextlib.asynccontextmanager
    async def lend(
        self,
        name: str | None,
        needs: Sequence[str] = (),
        *,
        keep_alive: float | None = None,
        is_background: bool = False,
    ) -> AsyncIterator[ServedModel]:
        self._served.for_model(name)
        yield self._served

    def loaded(self) -> list[ServedModel]:
        return [self._served]

    async def unload(self, name: str) -> None:
        self._served.for_model(name)

    async def rescan(self) -> None:
        pass

    async def wanted_back(self, served: ServedModel) -> None:
        await asyncio.Event().wait()

    async def failure(self) -> str:
        return await asyncio.wrap_future(self._served.llm.client.ended)

    async def close(self) -> None:
        self._served.llm.client.check_alive()

    def _card(self) -> ModelCard:
        served = self._served
        return ModelCard(
            names=served.model_names,
            adapters=list(served.adapters.by_name),
            options=served.inputs.model.options,
            capabilities=self._capabilities,
            max_model_len=served.inputs.max_length,
            weight_bytes=served.llm.client.stats["weight_bytes"],
            served=served,
            memory_bytes=engines_memory(),
        )

    @cached_property
    def _capabilities(self) -> tuple[str, ...]:
        facts = self._served.inputs.model
        try:
            of_media = media_capabilities_without_download(facts.options)
        except (HeadraceError, OSError):  # its files may have gone since the load
            of_media = ()
        return text_capabilities(facts) + of_media
