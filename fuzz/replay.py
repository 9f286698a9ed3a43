"""A connection whose server has said all that it will."""

import socket
from contextlib import contextmanager

from thrift.Thrift import TMessageType

from iotpool._core.rpc.channel import Channel
from iotpool.protocol.address import Address
from iotpool.protocol.connection import Connection, ServerInfo
from iotpool.protocol.messages import BINARY, COMPACT

ENCODINGS = BINARY, COMPACT


class Replay(Channel):
    def send_frames(self, frames, timeout):
        pass

    def exchange(self, request, timeout, limit):
        return self.receive_frame(timeout, limit)


@contextmanager
def replaying(stream, encoding):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            theirs.sendall(stream)
        connection = Connection(Address("127.0.0.1", 1), Replay(ours), encoding, timeout=60)
        connection.server = ServerInfo((2, 0, 12), "ms", 1 << 20)
        yield connection


def reply(encoding, method, result, kind=TMessageType.REPLY):
    return encoding.encode(method, kind, 0, result)


def framed(payload):
    return len(payload).to_bytes(4) + payload
