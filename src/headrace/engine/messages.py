"""What a process client and the engine's process say to each other. Each message is a pickle."""

from typing import Any, NamedTuple

from headrace.core.errors import HeadraceError
from headrace.core.options import EngineOptions
from headrace.core.request import Request, Update


class Load(NamedTuple):
    options: EngineOptions


class Add(NamedTuple):
    requests: list[Request]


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
