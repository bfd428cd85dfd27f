"""The engine's process. It ends when its socket to the server closes."""

import os
import queue
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NoReturn

from headrace.core.children import LENGTH_BYTES
from headrace.core.errors import HeadraceError, RequestError
from headrace.core.options import EngineOptions
from headrace.core.request import Constraint, Request, Update
from headrace.engine.build import load_engine
from headrace.engine.core import EngineCore
from headrace.loading.model import Model
from headrace.loading.tokenization import TextSide, load_text_side
from headrace.server import wire

_CHECK_SECONDS = 1.0

# Requests to add, ids to cancel, or a request that failed before it was added.
Command = list[tuple[Request, Constraint | None]] | wire.Cancel | Update


class Worker:
    """One thread reads the socket, one compiles grammars, and the main one steps."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._options: Future[EngineOptions] = Future()
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._uncompiled: queue.SimpleQueue[list[Request]] = queue.SimpleQueue()
        self._compiling: set[int] = set()  # ids that have not been cancelled meanwhile

    def run(self) -> NoReturn:
        threading.Thread(target=self._receive, daemon=True).start()
        try:
            model = Model(self._options.result())
            engine = load_engine(model)
            threading.Thread(target=self._compile, args=(model,), daemon=True).start()
            self._serve(engine)
        except (HeadraceError, MemoryError) as error:
            self._connection.sendall(wire.frame(wire.Failure(str(error) or "The engine ran out of memory.")))
        except ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _serve(self, engine: EngineCore) -> NoReturn:
        updates: list[Update] = []
        while True:
            self._connection.sendall(wire.frame(wire.Report(updates, engine.stats())))
            updates = []
            for command in self._pending_commands(engine):
                if isinstance(command, Update):
                    updates.append(command)
                elif isinstance(command, wire.Cancel):
                    for request_id in command.request_ids:
                        self._compiling.discard(request_id)
                        engine.scheduler.remove(request_id)
                else:
                    for request, constraint in command:
                        if not constraint or request.id in self._compiling:
                            self._compiling.discard(request.id)
                            engine.scheduler.add(request, constraint)
            if engine.scheduler.sequences:
                updates += engine.step()

    def _pending_commands(self, engine: EngineCore) -> Iterator[Command]:
        while not engine.scheduler.sequences:
            try:
                yield self._commands.get(timeout=_CHECK_SECONDS)
                break
            except queue.Empty:
                engine.check()
        while not self._commands.empty():
            yield self._commands.get()

    def _receive(self) -> None:
        try:
            stream = self._connection.makefile("rb")
            while length := int.from_bytes(stream.read(LENGTH_BYTES), "little"):
                match wire.to_engine.decode(stream.read(length)):
                    case wire.Load(options):
                        self._options.set_result(EngineOptions(**options))
                    case wire.Add(requests) if requests[0].grammar:
                        self._compiling.update(request.id for request in requests)
                        self._uncompiled.put(requests[::-1])
                    case wire.Add(requests):
                        self._commands.put([(request, None) for request in requests])
                    case wire.Cancel() as cancel:
                        self._commands.put(cancel)
        finally:
            os._exit(0)  # even in the middle of loading or of a step

    def _compile(self, model: Model) -> None:
        text_side: TextSide | None = None  # a tokenizer takes memory, and only grammars need one here
        while requests := self._uncompiled.get():
            request = requests.pop()
            try:
                if request.id in self._compiling:
                    text_side = text_side or load_text_side(model)
                    self._commands.put([(request, text_side.constraint(request))])
            except Exception as error:  # whatever it is, it must end only this request
                message = str(error) if isinstance(error, RequestError) else f"The grammar failed: {error!r}"
                self._compiling.discard(request.id)
                self._commands.put(Update(request.id, [], 0, time.monotonic(), finish_reason="error", error=message))
            if requests:  # behind the jobs that have come meanwhile, so that one with many sequences holds up no other
                self._uncompiled.put(requests)


def main(socket_fd: str) -> NoReturn:
    Worker(socket.socket(fileno=int(socket_fd))).run()
