"""Chooses the client for engines that run in other processes."""

from headrace.core.options import EngineOptions
from headrace.engine.client import RemoteClient
from headrace.engine.process_client import ProcessClient


def start_client(options: EngineOptions) -> RemoteClient:
    """It does not wait for the load."""
    if options.data_parallel_size == 1:
        return ProcessClient(options)
    from headrace.engine.replicas.client import ReplicaClient

    return ReplicaClient(options)
