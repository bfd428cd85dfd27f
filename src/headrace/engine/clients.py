"""Chooses the client for engines that run in other processes."""

from headrace.core.options import EngineOptions
from headrace.engine.client import RemoteClient
from headrace.engine.link import ChildLink
from headrace.engine.process_client import ProcessClient


def start_client(options: EngineOptions, *, is_watched_idle: bool = True) -> RemoteClient:
    """It does not wait for the load. A health check needs a lone engine watched while it is idle too."""
    if options.data_parallel_size == 1:
        return ProcessClient(options, ChildLink(options, is_watched_idle=is_watched_idle))
    from headrace.engine.replicas.client import ReplicaClient

    return ReplicaClient(options)
