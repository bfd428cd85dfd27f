"""The server's life: bind, load, serve, drain."""

import asyncio
import contextlib
import ipaddress
import signal
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn

from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.server.app import create_app
from headrace.server.errors import ApiError
from headrace.server.heap import keep_trimmed
from headrace.server.listener import check_tls, listening
from headrace.server.options import ServerOptions
from headrace.server.served_model import ServedModel

_UNHEALTHY_SECONDS = 5.0  # for which /health says 503 after the engine's death, so that a monitor can see why
_FAREWELL_SECONDS = 2.0  # for the last error events to be sent


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are ours: uvicorn would raise one again after draining, and so exit with a failure."""
        yield


def serve(engine_options: EngineOptions, options: ServerOptions) -> None:
    check_tls(options)
    # The address is bound before the load, so that a port in use is known at once.
    with listening(options) as listener, ServedModel.open(engine_options, options) as service:
        asyncio.run(_serve(service, options, listener))


async def _serve(service: ServedModel, options: ServerOptions, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(service, options, service.inputs.model.options.max_num_seqs),
        log_level=options.uvicorn_log_level,
        access_log=not options.disable_uvicorn_access_log,
        root_path=options.root_path,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # above the clients' own, or they would reuse a connection just as it closes
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
        ssl_ca_certs=options.ssl_ca_certs,
        ssl_cert_reqs=options.ssl_cert_reqs,
    )
    server = _Server(config)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    listener.listen(config.backlog)
    _announce(service, options, listener)
    stopping = asyncio.create_task(_stop_when_due(server, service, signals, options.shutdown_timeout))
    trimming = asyncio.create_task(keep_trimmed())
    await server.serve([listener])
    trimming.cancel()
    stopping.cancel()
    service.llm.client.check_alive()


async def _stop_when_due(server: _Server, service: ServedModel, signals: asyncio.Queue[int], timeout: float) -> None:
    async def next_signal(seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(signals.get(), seconds)

    signalled, death = asyncio.create_task(signals.get()), asyncio.wrap_future(service.llm.client.ended)
    causes: list[asyncio.Future[Any]] = [signalled, death]
    await asyncio.wait(causes, return_when=asyncio.FIRST_COMPLETED)
    signalled.cancel()
    if death.done():
        logger.error("%s", death.result())
        await next_signal(_UNHEALTHY_SECONDS)
        server.should_exit = True
    else:
        logger.info("Finishing %d sequences. Another signal stops them.", service.llm.num_sequences)
        server.should_exit = True
        await next_signal(timeout)
        service.llm.fail_all(ApiError(503, "The server is shutting down. Try again.", code="shutting_down"))
    await asyncio.sleep(_FAREWELL_SECONDS)
    server.force_exit = True
    for connection in list(server.server_state.connections):
        connection.transport.abort()


def _announce(service: ServedModel, options: ServerOptions, listener: socket.socket) -> None:
    if options.uds:
        logger.info("Serving %s on the Unix socket %s, with the API under /v1.", service.model_names[0], options.uds)
        return
    host, port = listener.getsockname()[:2]
    url = f"{'https' if options.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    logger.info("Serving %s at %s, with a chat page there and the API under /v1.", service.model_names[0], url)
    if not options.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach %s may use this server. --api-key guards it.", url)
