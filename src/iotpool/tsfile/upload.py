"""Sends TsFiles to a server, which loads them, the way another server's pipe would."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from iotpool.protocol import structs
from iotpool.protocol.connection import Connection, Login
from iotpool.protocol.messages import BINARY, PREFIX_SIZE, Encoding
from iotpool.protocol.status import Status
from iotpool.tsfile.encode import TsFile

_METHOD, _VERSION = "pipeTransfer", 1
_PIECE, _SEAL, _SEAL_WITH_OPTIONS, _HANDSHAKE = 4, 5, 9, 51
_PIECE_BYTES = 2**19  # Java gives a larger array a region of its own, which sets off its collector.


def _sized(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(4) + encoded


def _pairs(pairs: Mapping[str, str]) -> bytes:
    return len(pairs).to_bytes(4) + b"".join(_sized(key) + _sized(value) for key, value in pairs.items())


class Transfer:
    """Takes a connection over for good. The server drops an unfinished file when that closes."""

    def __init__(self, connection: Connection, login: Login) -> None:
        self._connection = connection
        options = {
            "clusterID": "iotpool",
            "timestampPrecision": connection.server.precision,
            "username": login.username,
            "password": login.password,
            "convertOnTypeMismatch": "false",  # or 7.6 would become 7 without a word
            "validateTsFile": "true",
            "loadTsFileStrategy": "sync",
            "markAsPipeRequest": "false",  # or a pipe could take it for an echo, and not pass it on
        }
        self._send([self._request(_HANDSHAKE, _pairs(options))])

    def load(self, file: TsFile, database: str | None, goes_on: Callable[[], bool]) -> None:
        """Returns once the rows are on the server's disk, or when ``goes_on`` says to give up."""
        # Nothing waits for a piece's answer: the server refuses to seal a file that lacks one.
        self._send(self._requests(file, database, goes_on))

    def _requests(self, file: TsFile, database: str | None, goes_on: Callable[[], bool]) -> Iterator[bytes]:
        name, length = f"{secrets.token_hex(16)}.tsfile", 0
        step = min(_PIECE_BYTES, self._connection.server.frame_limit // 2)
        for part in file:
            for start in range(0, len(part), step):
                data = part[start : start + step]
                yield self._request(_PIECE, _sized(name) + length.to_bytes(8) + len(data).to_bytes(4), data)
                length += len(data)
                if not goes_on():
                    return
        if database is None:
            yield self._request(_SEAL, _sized(name) + length.to_bytes(8))
        else:
            one, options = (1).to_bytes(4), _pairs({f"DATABASE_NAME_{name}": database})
            yield self._request(_SEAL_WITH_OPTIONS, one + _sized(name) + one + length.to_bytes(8) + options)

    def _request(self, kind: int, *body: bytes | memoryview) -> bytes:
        encoding = self._connection.encoding
        return _binary_frame(kind, body) if encoding is BINARY else _frame(encoding, kind, b"".join(body))

    def _send(self, requests: Iterable[bytes]) -> None:
        for reply in self._connection.call_many(_METHOD, requests):
            Status(reply.status).require_ok()


def _frame(encoding: Encoding, kind: int, body: bytes) -> bytes:
    return encoding.encode_call(_METHOD, structs.TPipeTransferReq(_VERSION, kind, body))


def _binary_frame(kind: int, body: Sequence[bytes | memoryview]) -> bytes:
    """Copies the body once, where `thrift` does so five times. Only two stop bytes follow it."""
    empty, size = _frame(BINARY, kind, b""), sum(map(len, body))
    prefix = (len(empty) - PREFIX_SIZE + size).to_bytes(PREFIX_SIZE)
    return b"".join([prefix, empty[PREFIX_SIZE:-6], size.to_bytes(4), *body, empty[-2:]])
