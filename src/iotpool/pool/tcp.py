"""`TcpPool`: a pool of sockets to one server."""

import socket
from collections.abc import Callable, Hashable
from typing import Any

from iotpool.pool.network import SslOption, closed_on_error, is_quiet, open_socket, split_address, ssl_context
from iotpool.pool.options import seconds
from iotpool.pool.pool import Pool


class TcpPool(Pool[socket.socket]):
    """A pool of sockets. It never lends one that the peer has closed or that has unread bytes.

    Each is lent with `socket_timeout` set. `on_connect` can read a greeting or log in on a new one.
    """

    def __init__(
        self,
        address: str,
        *,
        server_id: Hashable = None,
        ssl: SslOption = None,
        connect_timeout: float = 10,
        socket_timeout: float | None = 60,
        on_connect: Callable[[socket.socket], object] | None = None,
        check: Callable[[socket.socket], object] | None = None,
        **pool_options: Any,
    ) -> None:
        host, port = split_address(address)
        context = ssl_context(ssl)
        seconds("connect_timeout", connect_timeout, finite=True)
        if socket_timeout is not None:
            seconds("socket_timeout", socket_timeout, finite=True)

        def create() -> socket.socket:
            sock = open_socket(host, port, context, connect_timeout)
            if on_connect is not None:
                with closed_on_error(sock):
                    on_connect(sock)
            return sock

        def is_fit(sock: socket.socket) -> object:
            sock.settimeout(socket_timeout)  # the last borrower may have changed it
            return is_quiet(sock) and (check is None or check(sock))

        super().__init__(
            create,
            close=_close,
            abandon=_close,
            check=is_fit,
            check_after=0,
            server_id=address if server_id is None else server_id,
            **pool_options,
        )


def _close(sock: socket.socket) -> None:
    sock.close()  # only drops this process's descriptor, so it is safe after fork
