"""What a process client and the engine's process say to each other. Each message is a pickle."""

from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.core.errors import HeadraceError
from headrace.core.options import EngineOptions
from headrace.core.request import Request, Update

if TYPE_CHECKING:
    from headrace.engine.placement import Placement
    from headrace.weights.snapshot import Snapshot

State = tuple["Snapshot | None", int]  # the arguments of the core's `set_state`


class Load(NamedTuple):
    options: EngineOptions
    placement: "Placement | None" = None  # of a replica
    state: State | None = None  # of one that takes the place of another


class Add(NamedTuple):
    requests: list[Request]
    caller: int | None = None  # by default they are a new one's


class SetPaused(NamedTuple):
    request_ids: list[int]
    is_paused: bool


class Abort(NamedTuple):
    request_ids: list[int]


class Stop(NamedTuple):
    """The process ends once its prefix cache on disk is written."""


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]


class Refusal(NamedTuple):
    """In place of a call that could not be sent, so that the results keep their order."""

    error: HeadraceError


class Description(NamedTuple):
    """Sent while the weights load, so that the client builds its tokenizer meanwhile."""

    tokenization: bytes


class Report(NamedTuple):
    """Sent once the model has loaded, and then after every step or command."""

    updates: list[Update]
    stats: dict[str, Any]
    results: list[Any]  # of calls, in their order. One that was refused has its HeadraceError


class Heartbeat(NamedTuple):
    """Sent each second in which the kernels have got further, so that a long step is not taken for a hang."""


class Failure(NamedTuple):
    """The last message."""

    error: HeadraceError
