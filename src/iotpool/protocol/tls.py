"""`TlsChannel`: frames over TLS."""

import socket
import ssl
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TypeVar

from iotpool._core.rpc.channel import Channel, frame_size
from iotpool.protocol.messages import PREFIX_SIZE

T = TypeVar("T")

_READ_SIZE = 1 << 16


class TlsChannel(Channel):
    """A channel that encrypts. OpenSSL works on memory only, so the plain channel does all the waiting."""

    def __init__(self, connected: socket.socket, context: ssl.SSLContext, host: str) -> None:
        super().__init__(connected)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._has_sent = False

    def shake_hands(self, timeout: float) -> None:
        try:
            self._drive(self._tls.do_handshake, monotonic() + timeout)
        except (ConnectionError, TimeoutError) as error:
            raise OSError(f"{error} during the TLS handshake; is enable_thrift_ssl set there?") from error

    def exchange(self, request: bytes, timeout: float, limit: int) -> bytes:
        self.send_frames(request, timeout)
        reply = self.receive_frame(timeout, limit)
        if self._tls.pending():
            raise OSError("the server sent more than one reply")
        return reply

    def send_frames(self, frames: bytes, timeout: float) -> None:
        """Only encrypts. The bytes leave when their reply is first asked for, under its timeout."""
        if self._has_sent:  # Until the first reply, session tickets may arrive unasked.
            self.require_quiet()
        self._has_sent = True
        self._tls.write(frames)

    def send_more(self, frames: bytes, timeout: float) -> None:
        self.send(self._outgoing.read(), timeout)
        self._tls.write(frames)

    def receive_frame(self, timeout: float, limit: int) -> bytes:
        deadline = monotonic() + timeout
        prefix = self._read(PREFIX_SIZE, deadline)
        return prefix + self._read(frame_size(prefix, limit) - PREFIX_SIZE, deadline)

    def _read(self, size: int, deadline: float) -> bytes:
        pieces = []
        while size:
            piece = self._drive(partial(self._tls.read, min(size, _READ_SIZE)), deadline)
            if not piece:
                raise ConnectionResetError("the server closed the connection")
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def _drive(self, step: Callable[[], T], deadline: float) -> T:
        """Moves bytes between OpenSSL and the socket until `step` has all that it needs."""
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                pass
            if self._outgoing.pending:
                self.send(self._outgoing.read(), deadline - monotonic())
            self._incoming.write(self.receive(_READ_SIZE, deadline - monotonic()))
