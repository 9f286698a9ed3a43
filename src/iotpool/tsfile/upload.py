"""Sends TsFiles to a server, which loads them, the way another server's pipe would."""

import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic

from iotpool.cluster.executor import Executor
from iotpool.errors import ConnectError, OutcomeUnknown, PoolTimeout
from iotpool.pool.process import after_fork
from iotpool.protocol import structs
from iotpool.protocol.connection import Connection, Login
from iotpool.protocol.messages import BINARY, PREFIX_SIZE, Encoding
from iotpool.protocol.status import Status
from iotpool.tsfile.encode import Parts, sized

_METHOD, _VERSION = "pipeTransfer", 1
_PIECE, _SEAL, _SEAL_WITH_OPTIONS, _HANDSHAKE = 4, 5, 9, 51
_PIECE_BYTES = 2**19  # Java gives a larger array a region of its own, which sets off its collector.
_IDLE_SECONDS = 30  # A firewall may have forgotten an older connection, which would then time out.


@dataclass(frozen=True)
class TsFile:
    """A file's bytes, in parts, and the node that holds its region if that is known."""

    parts: Parts
    node: str | None = None


class Uploader:
    """Uploads files from any thread, on connections outside the pool, which it keeps for the next file."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._closed = False
        self._forget_connections()
        after_fork(self, Uploader._forget_connections)

    def upload(self, file: TsFile, goes_on: Callable[[], bool]) -> None:
        """Makes one attempt. Returns when the rows are on the server's disk, or ``goes_on`` says no."""
        if not file.parts:
            return
        try:
            closer, transfer = self._take(file.node)
            with closer:
                transfer.load(file.parts, self._executor.database, goes_on)
                if goes_on():
                    self._idle[file.node].append((closer.pop_all(), transfer, monotonic()))
        except (ConnectError, OutcomeUnknown):
            self.close_idle()  # They are probably as dead, and each would cost an attempt.
            raise
        if self._closed:
            self.close_idle()

    def close(self) -> None:
        self._closed = True
        self.close_idle()

    def _take(self, node: str | None) -> tuple[ExitStack, "Transfer"]:
        with suppress(IndexError):
            while True:
                closer, transfer, used = self._idle[node].pop()
                if monotonic() - used < _IDLE_SECONDS:
                    return closer, transfer
                closer.close()
        with ExitStack() as closer:
            try:
                connection = closer.enter_context(self._executor.dedicated(node))
            except PoolTimeout as error:
                raise ConnectError(str(error)) from error
            transfer = Transfer(connection, self._executor.settings.login)
            return closer.pop_all(), transfer

    def close_idle(self) -> None:
        """Closes the connections that carry no file just now."""
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop()[0].close()

    def _forget_connections(self) -> None:
        self._idle: dict[str | None, deque[tuple[ExitStack, Transfer, float]]] = defaultdict(deque)


def _pairs(pairs: Mapping[str, str]) -> bytes:
    return len(pairs).to_bytes(4) + b"".join(sized(key) + sized(value) for key, value in pairs.items())


class Transfer:
    """A connection that carries only files. The server drops an unfinished file when it closes."""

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

    def load(self, file: Parts, database: str | None, goes_on: Callable[[], bool]) -> None:
        """Returns once the rows are on the server's disk, or when ``goes_on`` says to give up."""
        # Nothing waits for a piece's answer: the server refuses to seal a file that lacks one.
        self._send(self._requests(file, database, goes_on))

    def _requests(self, file: Parts, database: str | None, goes_on: Callable[[], bool]) -> Iterator[bytes]:
        name, length = f"{secrets.token_hex(16)}.tsfile", 0
        step = min(_PIECE_BYTES, self._connection.server.frame_limit // 2)
        for part in file:
            for start in range(0, len(part), step):
                data = part[start : start + step]
                yield self._request(_PIECE, sized(name) + length.to_bytes(8) + len(data).to_bytes(4), data)
                length += len(data)
                if not goes_on():
                    return
        if database is None:
            yield self._request(_SEAL, sized(name) + length.to_bytes(8))
        else:
            one, options = (1).to_bytes(4), _pairs({f"DATABASE_NAME_{name}": database})
            yield self._request(_SEAL_WITH_OPTIONS, one + sized(name) + one + length.to_bytes(8) + options)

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
