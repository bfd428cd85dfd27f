"""The event order that the Responses API and Anthropic's share: one block after another, each opened and closed."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from headrace.frontend.outputs import Progress
from headrace.frontend.reply import Block
from headrace.server.job import Job
from headrace.server.protocols.common import Json, StreamableReply, event


class BlocksReply(StreamableReply):
    """Each abstract method gives events as objects with a "type"."""

    def __init__(self, job: Job, model: str, *, stream: bool) -> None:
        super().__init__(job, model, stream=stream)
        self.choice = job.choices[0]
        self.open: Block | None = None

    @abstractmethod
    def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def heartbeat(self) -> Json:
        """An event that changes nothing. A comment would not reach the idle timers of these APIs' clients."""

    @abstractmethod
    def open_block(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def extend_block(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def close_block(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def end(self) -> Iterable[Json]: ...

    def encode(self, data: Json) -> bytes:
        return event(data, data["type"])

    def opening_events(self) -> Iterator[bytes]:
        return map(self.encode, self.begin())

    def keep_alive(self) -> bytes:
        return self.encode(self.heartbeat())

    def events(self, progress: Progress) -> Iterator[bytes]:
        for block, is_new, text in progress.edits:
            if is_new:
                yield from self._close()
                self.open = block
                yield from map(self.encode, self.open_block(block))
            if text:
                yield from map(self.encode, self.extend_block(block, text))

    def closing_events(self) -> Iterator[bytes]:
        yield from self._close()
        yield from map(self.encode, self.end())

    def _close(self) -> Iterator[bytes]:
        return map(self.encode, self.close_block(self.open) if self.open else ())
