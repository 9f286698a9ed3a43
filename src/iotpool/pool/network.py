"""Addresses, TLS settings and sockets, for every kind of pool."""

import os
import socket
import ssl as tls
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from iotpool.errors import ConnectError

SslOption = bool | str | os.PathLike[str] | tls.SSLContext | None

# Probes find a host that lost power, and keep a firewall from forgetting an idle connection.
# TCP_KEEPALIVE is the macOS name of TCP_KEEPIDLE.
KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


def split_address(address: str, default_port: int | None = None) -> tuple[str, int]:
    """The parts of ``host:port`` or ``[v6 address]:port``."""
    if not isinstance(address, str):
        raise TypeError(f"an address is text such as 'host:port', not {type(address).__name__}")
    if "@" in address:  # not echoed, as it may hold a password
        raise ValueError("an address is host:port, with no user or password in it")
    try:
        parts = urlsplit(f"//{address}")
        port = default_port if parts.port is None else parts.port
        if parts.hostname and port and parts.netloc == address:
            return parts.hostname, port
    except ValueError:
        pass
    raise ValueError(f"an address is host:port or [IPv6 address]:port, not {address!r}")


def ssl_context(ssl: SslOption) -> tls.SSLContext | None:
    """True trusts the system's authorities, and a path trusts those in that file. Both verify the host."""
    if ssl is None or ssl is False:
        return None
    if isinstance(ssl, tls.SSLContext):
        return ssl
    if ssl is not True and not isinstance(ssl, str | os.PathLike):
        raise TypeError(f"ssl must be True, a CA file or an SSLContext, not {type(ssl).__name__}")
    try:
        return tls.create_default_context(cafile=None if ssl is True else os.fspath(ssl))
    except OSError as error:
        raise ValueError(f"cannot read the CA file {ssl}: {error}") from error


@contextmanager
def closed_on_error(resource: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        resource.close()
        raise


def open_socket(host: str, port: int, context: tls.SSLContext | None, timeout: float) -> socket.socket:
    """Resolve the name afresh and connect. `timeout` stays set on the socket."""
    try:
        return prepare_socket(socket.create_connection((host, port), timeout), host, context)
    except OSError as error:
        raise ConnectError(f"cannot connect to {host}:{port}: {error}") from error


def prepare_socket(sock: socket.socket, host: str, context: tls.SSLContext | None) -> socket.socket:
    """Set the TCP options of a connected socket, and start TLS if there is a context."""
    with closed_on_error(sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return sock if context is None else context.wrap_socket(sock, server_hostname=host)


def is_quiet(sock: socket.socket) -> bool:
    """Whether the socket is open with nothing to read. If not, a byte may have been consumed."""
    timeout = sock.gettimeout()
    try:
        sock.setblocking(False)
        try:
            sock.recv(1)  # rather than poll, which would take a TLS session ticket for data
        finally:
            sock.settimeout(timeout)
    except (BlockingIOError, tls.SSLWantReadError):
        return True
    except OSError:
        pass
    return False
