"""Takes an update's weights to a replica on another host, which cannot read the front end's copy of them."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from headrace.core.errors import ModelError
from headrace.engine import messages

if TYPE_CHECKING:
    from headrace.weights.snapshot import Snapshot


class SnapshotReceiver:
    """On the replica's host. It holds the copies' files open, each under a number."""

    def __init__(self) -> None:
        self._files: dict[int, tuple[IO[bytes], Path]] = {}

    def begin(self, snapshot: "Snapshot", kept: set[int]) -> bool:
        """Whether it must be sent. All copies but the `kept` ones are deleted."""
        for number in self._files.keys() - kept:
            self._files.pop(number)[0].close()
        return not snapshot.is_in_reach

    def append(self, number: int, piece: bytes) -> str:
        """Returns any failure's message, which Ray would bury in a traceback."""
        from headrace.weights.snapshot import append, new_file

        try:
            if number not in self._files:
                self._files[number] = new_file()
            append(self._files[number][0], piece)
        except ModelError as error:
            if number in self._files:
                self._files.pop(number)[0].close()
            return str(error)
        return ""

    def finish(self, number: int, snapshot: "Snapshot") -> "Snapshot":
        return snapshot.moved_to(self._files[number][1])


class SnapshotSender:
    """`ask` calls a method of the receiver by its name. A copy is kept for as long as its original."""

    def __init__(self, ask: Callable[..., Any], host: str) -> None:
        self.is_sending = False  # and so the engine has not yet got the work that it seems to owe
        self._ask, self._host = ask, host
        self._numbers = itertools.count()
        self._copies: WeakKeyDictionary[Snapshot, tuple[int, Snapshot]] = WeakKeyDictionary()

    def localised(self, message: object) -> object:
        """As that host can use it. If its weights find no room there, a call is refused, and a load raises."""
        match message:
            case messages.Load(state=(snapshot, level)) if snapshot:
                return message._replace(state=(self._copy_of(snapshot), level))
            case messages.Call("check_weights" | "set_state" as name, (snapshot, *others)) if snapshot:
                try:
                    return messages.Call(name, (self._copy_of(snapshot), *others))
                except ModelError as error:
                    return messages.Refusal(ModelError(str(error)))
        return message

    def _copy_of(self, snapshot: "Snapshot") -> "Snapshot":
        if snapshot in self._copies:
            return self._copies[snapshot][1]
        if not self._ask("begin", snapshot, {number for number, _ in self._copies.values()}):
            return snapshot
        number, self.is_sending = next(self._numbers), True
        try:
            for piece in itertools.chain([b""], snapshot.pieces()):
                if failure := self._ask("append", number, piece):
                    raise ModelError(f"On {self._host}: {failure}")
        finally:
            self.is_sending = False
        self._copies[snapshot] = number, (copy := self._ask("finish", number, snapshot))
        return copy  # type: ignore[no-any-return]
