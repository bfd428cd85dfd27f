"""What the server and its engine process say to each other: MessagePack, each message after its length."""

from typing import Any

import msgspec

from headrace.core.children import framed
from headrace.core.request import Request, Update


class Load(msgspec.Struct, tag=True):
    options: dict[str, Any]


class Add(msgspec.Struct, tag=True):
    requests: list[Request]


class Cancel(msgspec.Struct, tag=True):
    request_ids: list[int]


class Report(msgspec.Struct, tag=True):
    """Sent once the model has loaded, and then after every step or cancellation."""

    updates: list[Update]
    stats: dict[str, Any]


class Failure(msgspec.Struct, tag=True):
    message: str


to_engine = msgspec.msgpack.Decoder[Load | Add | Cancel](Load | Add | Cancel)
from_engine = msgspec.msgpack.Decoder[Report | Failure](Report | Failure)


def frame(message: msgspec.Struct) -> bytes:
    return framed(msgspec.msgpack.encode(message))
