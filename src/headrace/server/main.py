"""The server's life: bind, load, serve."""

import contextlib
import gc
import socket
from pathlib import Path

from headrace.core.collector import collector_paused
from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.engine.client import RemoteClient
from headrace.engine.clients import start_client
from headrace.server.batch.store import BatchStore
from headrace.server.hosting.specs import ServingPlan
from headrace.server.listener import check_tls, is_local, listening
from headrace.server.options import ServerOptions, ServiceOptions


def serve(plan: ServingPlan) -> None:
    check_tls(plan.options)
    # The address is bound before the load, so that a port in use is known at once.
    with listening(plan.options) as listener, _open_store(plan.options) as store:
        if only := plan.only:
            _serve_one(only.engine, only.server, listener, store)
        else:
            _serve_several(plan, listener, store)


def _serve_one(
    engine_options: EngineOptions, options: ServerOptions, listener: socket.socket, store: BatchStore | None
) -> None:
    with start_engine(engine_options, options) as client:
        with collector_paused():  # these take half a second to import, in which the engine loads the model
            import asyncio

            from headrace.api.async_llm import AsyncLLM
            from headrace.server.hosting.single import SingleModel
            from headrace.server.http_server import serve_http
            from headrace.server.served_model import ServedModel

        served = ServedModel(AsyncLLM(client), options)  # outside the event loop, so that Ctrl-C stops the load
        gc.freeze()  # so that a full collection, which stops the event loop, passes over all that was imported
        asyncio.run(serve_http(SingleModel(served), options, listener, store))


def _serve_several(plan: ServingPlan, listener: socket.socket, store: BatchStore | None) -> None:
    plan.check_adapters()
    if plan.serves_local and not is_local(listener):  # as after `headrace serve $MODEL`, with that variable unset
        logger.warning(
            "%s, so other machines are offered EVERY model on this one, Ollama's included. `headrace list` shows them.",
            "--allow-pull is on" if plan.named else "No model is named",
        )
    with collector_paused():
        import asyncio

        from headrace.server.hosting.catalog import Catalog
        from headrace.server.hosting.pool import ModelPool
        from headrace.server.http_server import serve_http

    catalog = Catalog(plan)
    catalog.download_named()
    gc.freeze()
    asyncio.run(serve_http(ModelPool(catalog, plan), plan.options, listener, store))


def _open_store(options: ServerOptions) -> contextlib.AbstractContextManager[BatchStore | None]:
    if options.batch_dir is None:
        return contextlib.nullcontext()
    return contextlib.closing(BatchStore(Path(options.batch_dir).expanduser()))


def start_engine(engine_options: EngineOptions, options: ServiceOptions) -> contextlib.closing[RemoteClient]:
    """It does not wait for the load."""
    if (options.adapter_paths or getattr(options, "lora_root", None)) and not engine_options.enable_lora:
        raise OptionError("--lora-modules and --lora-root need --enable-lora. Add it.")
    return contextlib.closing(start_client(engine_options))
