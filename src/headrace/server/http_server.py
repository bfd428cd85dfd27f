"""Runs the application under uvicorn, and drains it when it is told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator
from email.utils import formatdate
from typing import Any

import uvicorn

from headrace.core.errors import OptionError
from headrace.core.log import log_rarely, logger
from headrace.server import limits
from headrace.server.app import create_app
from headrace.server.batch.jobs import BatchJobs
from headrace.server.batch.store import BatchStore
from headrace.server.connections import Connections, NewProtocol
from headrace.server.errors import ApiError
from headrace.server.heap import keep_trimmed
from headrace.server.hosting.collection import ModelCollection
from headrace.server.listener import is_local
from headrace.server.options import ServerOptions

_UNHEALTHY_SECONDS = 5.0  # for which /health says 503 after the engine's death, so that a monitor can see why
_FAREWELL_SECONDS = 2.0  # for the last error events to be sent


class _Server(uvicorn.Server):
    """It gets no socket of its own: `Connections` accepts them, and hands each to uvicorn's HTTP protocol."""

    def __init__(self, config: uvicorn.Config, connections: Connections, listener: socket.socket) -> None:
        super().__init__(config)
        self.connections = connections
        self._listener = listener
        self._is_stopping = asyncio.Event()
        self._dated_at = 0

    def stop(self) -> None:
        self.should_exit = True
        self._is_stopping.set()

    def renew_date(self) -> None:
        """uvicorn's own loop does this, but wakes ten times a second for it."""
        if (now := int(time.time())) != self._dated_at:
            self._dated_at = now
            date = formatdate(now, usegmt=True).encode()
            self.server_state.default_headers = [(b"date", date), *self.config.encoded_headers]

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are ours: uvicorn would raise one again after draining, and so exit with a failure."""
        yield

    async def main_loop(self) -> None:
        accepting = asyncio.create_task(self.connections.accept(self._listener, self._protocols(), self.config.ssl))
        await self._is_stopping.wait()
        accepting.cancel()
        await asyncio.wait([accepting])
        self._listener.close()

    def _protocols(self) -> NewProtocol:
        server = self

        class Protocol(self.config.http_protocol_class):  # type: ignore[name-defined,misc]
            def __init__(self, state: dict[str, Any], on_lost: Callable[[], None]) -> None:
                super().__init__(config=server.config, server_state=server.server_state, app_state=state)
                self._on_lost = on_lost

            def data_received(self, data: bytes) -> None:
                server.renew_date()
                super().data_received(data)

            def connection_lost(self, exc: Exception | None) -> None:
                self._on_lost()
                super().connection_lost(exc)

        return Protocol


async def serve_http(
    models: ModelCollection, options: ServerOptions, listener: socket.socket, store: BatchStore | None
) -> None:
    jobs = BatchJobs(store, models, options) if store else None
    connections = Connections(create_app(models, options, jobs, is_local=is_local(listener)))
    config = uvicorn.Config(
        connections,
        log_level=options.uvicorn_log_level,
        access_log=not options.disable_uvicorn_access_log,
        root_path=options.root_path,
        lifespan="off",
        ws="none",
        timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
        ssl_ca_certs=options.ssl_ca_certs,
        ssl_cert_reqs=options.ssl_cert_reqs,
    )
    logging.getLogger("uvicorn.error").addFilter(_without_repeats)
    server = _Server(config, connections, listener)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    try:
        listener.listen(config.backlog)
    except OSError as error:  # two servers can bind one port while they load, and the first to listen has it
        raise OptionError(f"Cannot listen on {options.host}:{options.port} ({error}). Choose another --port.") from None
    _announce(models.summary, options, listener)
    stopping = _stop_when_due(server, models, signals, options.shutdown_timeout, jobs)
    chores = list(map(asyncio.create_task, (stopping, keep_trimmed(connections.until_in_use), connections.sweep())))
    if jobs:
        chores.append(asyncio.create_task(jobs.keep_running()))
    await server.serve([])
    for chore in chores:
        chore.cancel()
    await models.close()


async def _stop_when_due(
    server: _Server, models: ModelCollection, signals: asyncio.Queue[int], timeout: float, jobs: BatchJobs | None
) -> None:
    async def next_signal(seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(signals.get(), seconds)

    signalled, death = asyncio.create_task(signals.get()), asyncio.create_task(models.failure())
    causes: list[asyncio.Future[Any]] = [signalled, death]
    try:
        await asyncio.wait(causes, return_when=asyncio.FIRST_COMPLETED)
    finally:
        signalled.cancel()
        death.cancel()  # or the engine's end would call into a closed loop
    if jobs:
        jobs.stop()
    if death.done():
        logger.error("%s", death.result())
        await next_signal(_UNHEALTHY_SECONDS)
        server.stop()
    else:
        num_sequences = sum(served.llm.num_sequences for served in models.loaded())
        logger.info("Finishing %d sequences. Another signal stops them.", num_sequences)
        server.stop()
        await next_signal(timeout)
        models.fail_all(ApiError(503, "The server is shutting down. Try again.", code="shutting_down"))
    await asyncio.sleep(_FAREWELL_SECONDS)
    server.force_exit = True
    server.connections.drop_all()


def _without_repeats(record: logging.LogRecord) -> bool:
    """uvicorn warns of every malformed request, of which a client can send any number."""
    if record.levelno == logging.WARNING:
        log_rarely(str(record.msg), *(record.args or ()))
    return record.levelno != logging.WARNING


def _announce(what: str, options: ServerOptions, listener: socket.socket) -> None:
    if options.uds:
        logger.info("Serving %s on the Unix socket %s, with the API under /v1.", what, options.uds)
        return
    host, port = listener.getsockname()[:2]
    url = f"{'https' if options.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    logger.info("Serving %s at %s, with a chat page there and the API under /v1.", what, url)
    if not options.api_key and not is_local(listener):
        logger.warning("Anyone who can reach %s may use this server. --api-key guards it.", url)
