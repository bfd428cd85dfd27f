"""The socket on which the server listens."""

import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

from headrace.core.errors import OptionError
from headrace.server.options import ServerOptions


@contextlib.contextmanager
def listening(options: ServerOptions) -> Iterator[socket.socket]:
    """A bound socket. A Unix socket's file is removed afterwards."""
    with _bind_path(options.uds) if options.uds else _bind_port(options) as listener:
        try:
            yield listener
        finally:
            if options.uds:
                Path(options.uds).unlink(missing_ok=True)


def is_local(listener: socket.socket) -> bool:
    """Whether only this machine can connect."""
    return listener.family == socket.AF_UNIX or ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _bind_path(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if _is_left_over(path):
            os.unlink(path)
        listener.bind(path)
        listener.listen()  # at once, or a second server would take it for left over while this one loads
    except OSError as error:
        listener.close()
        raise OptionError(f"Cannot listen on {path} ({error}). Choose another --uds.") from None
    return listener


def _is_left_over(path: str) -> bool:
    """Whether it is the socket of a server that was killed. Any other file stays."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED


def _bind_port(options: ServerOptions) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(
            options.host or None, options.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0])  # IPv4 if there is a choice
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OptionError(
            f"Cannot listen on {options.host}:{options.port} ({error}). Choose another --host or --port."
        ) from None
    return listener


def check_tls(options: ServerOptions) -> None:
    if options.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
            if options.ssl_ca_certs:
                context.load_verify_locations(options.ssl_ca_certs)
        except OSError as error:
            files = ", ".join(filter(None, (options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs)))
            raise OptionError(f"Cannot use {files} for TLS ({error}). Name PEM files that belong together.") from None
