"""`Transport`: buffers that paho takes for its socket, so that many packets share one system call."""

import io
import socket
import ssl
from contextlib import suppress
from typing import Any, Self

from iotpool.pool.network import prepare_socket

CHUNK = 256 << 10
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Transport(ssl.SSLContext):
    """What stands between paho and its socket.

    `tls_set_context` is paho's one public hook for replacing the socket, so this is a TLS context whose
    wrapped socket is itself: two buffers. The real socket, with real TLS if that is wanted, is `socket`.
    Its owner fills `incoming`, calls `flush`, and closes it.
    """

    socket: socket.socket
    incoming: io.BytesIO
    outgoing: bytearray
    #: Once set, paho reads the end of the connection after `incoming`.
    has_ended: bool
    _host: str
    _tls: ssl.SSLContext | None
    _sending: bytes

    @classmethod
    def to(cls, host: str, tls: ssl.SSLContext | None) -> Self:
        transport = cls(ssl.PROTOCOL_TLS_CLIENT)
        transport._host, transport._tls = host, tls
        return transport

    @property
    def wants_to_write(self) -> bool:
        return bool(self._sending or self.outgoing)

    def flush(self) -> None:
        """Sends as much as the socket takes."""
        with suppress(*WOULD_BLOCK):
            while self.wants_to_write:
                if not self._sending:  # TLS wants the same bytes again after a partial write
                    self._sending = bytes(self.outgoing[:CHUNK])
                    del self.outgoing[:CHUNK]
                self._sending = self._sending[self.socket.send(self._sending) :]

    def wrap_socket(self, sock: Any, *_: Any, **__: Any) -> Any:
        self.socket = prepare_socket(sock, self._host, self._tls)
        self.incoming, self.outgoing, self._sending, self.has_ended = io.BytesIO(), bytearray(), b"", False
        return self

    def recv(self, size: int) -> bytes:
        if (data := self.incoming.read(size)) or self.has_ended:
            return data
        raise BlockingIOError

    def send(self, data: bytes) -> int:
        self.outgoing += data
        return len(data)

    def _ignore(self, *_: object) -> None:
        pass

    do_handshake = settimeout = setblocking = close = _ignore
