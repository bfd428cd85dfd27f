"""Takes adapters' files to a replica on another host, which cannot read the front end's."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from headrace.core.adapters import AdapterRef
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.request import Request
from headrace.engine import messages
from headrace.weights.adapters.copies import AdapterCopies
from headrace.weights.adapters.folder import AdapterFiles

_PIECE_BYTES = 16 << 20
_NUM_IDLE = 16  # copies that are kept though no request has them

Key = tuple[bytes, str]  # an adapter's folder and digest


class AdapterReceiver:
    """On the replica's host."""

    def __init__(self) -> None:
        self._copies = AdapterCopies()
        self._folders: dict[Key, Path] = {}

    def find(self, ref: AdapterRef, kept: set[Key]) -> AdapterRef | None:
        """As this host has it, if it does. All copies but the `kept` ones are deleted."""
        for key in self._folders.keys() - kept:
            shutil.rmtree(self._folders.pop(key), ignore_errors=True)
        folder = os.fsdecode(self._folders.get(_key(ref), ref.folder))
        try:
            if os.path.isdir(folder) and (files := AdapterFiles.find(folder)).digest() == ref.digest:
                return replace(ref, folder=os.fsencode(folder), version=files.version())
        except ModelError:
            pass
        return None

    def append(self, ref: AdapterRef, name: str, piece: bytes) -> str:
        """Returns any failure's message."""
        try:
            if _key(ref) not in self._folders:
                self._folders[_key(ref)] = self._copies.new_folder()
            with (self._folders[_key(ref)] / name).open("ab") as file:
                file.write(piece)
        except OSError as error:
            return str(error)
        return ""


class AdapterSender:
    """`ask` calls a method of the receiver by its name."""

    def __init__(self, ask: Callable[..., Any], host: str) -> None:
        self.is_sending = False  # and so the engine has not yet got the work that it seems to owe
        self._ask, self._host = ask, host
        self._theirs: dict[Key, AdapterRef] = {}  # the least recently used first
        self._in_use: WeakValueDictionary[int, AdapterRef] = WeakValueDictionary()  # unfinished requests hold these

    def localised(self, message: object) -> object:
        """As that host can use it. If an adapter cannot be sent, the replica fails just the requests that want it."""
        if isinstance(message, messages.Add):
            return message._replace(requests=list(map(self._localised, message.requests)))
        return message

    def _localised(self, request: Request) -> Request:
        if not (ref := request.adapter):
            return request
        self._in_use[id(ref)] = ref
        if not (theirs := self._theirs.pop(_key(ref), None) or self._send(ref)):
            return request
        self._theirs[_key(ref)] = theirs
        return replace(request, adapter=replace(theirs, name=ref.name))

    def _send(self, ref: AdapterRef) -> AdapterRef | None:
        wanted = {*map(_key, self._in_use.values()), *list(self._theirs)[-_NUM_IDLE:]}
        self._theirs = {key: theirs for key, theirs in self._theirs.items() if key in wanted}
        self.is_sending = True
        try:
            if not (theirs := self._ask("find", ref, set(self._theirs))):
                self._send_files(ref)
                theirs = self._ask("find", ref, {*self._theirs, _key(ref)})
        except ModelError as error:
            logger.error("The adapter %r cannot be sent to %s. %s", ref.name, self._host, error)
            return None
        finally:
            self.is_sending = False
        return theirs  # type: ignore[no-any-return]

    def _send_files(self, ref: AdapterRef) -> None:
        files = AdapterFiles.find(os.fsdecode(ref.folder))
        for stored in (files.config, files.weights):
            with stored.open() as file:
                while piece := file.read(_PIECE_BYTES):
                    if failure := self._ask("append", ref, stored.path.name, piece):
                        raise ModelError(failure)


def _key(ref: AdapterRef) -> Key:
    return ref.folder, ref.digest
