"""`Connection`: one socket to one node, the session on it, and its calls."""

import logging
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from ssl import SSLContext
from time import monotonic
from typing import Any, Literal, Self, TypeVar

from iotpool._core.rpc.channel import Channel
from iotpool.errors import ConnectError, DataError, Error, OutcomeUnknown, ServerError
from iotpool.pool.network import closed_on_error, open_socket
from iotpool.protocol import structs, versions
from iotpool.protocol.address import Address
from iotpool.protocol.compression import Compressed
from iotpool.protocol.messages import BINARY, COMPACT, METHODS, PREFIX_SIZE, Encoding
from iotpool.protocol.redaction import outline, without_passwords
from iotpool.protocol.status import NO_DATABASE, Status
from iotpool.protocol.tls import TlsChannel

T = TypeVar("T")

log = logging.getLogger("iotpool.calls")

_PROTOCOL_VERSION = 2
_QUERY_GONE, _QUERY_TIMED_OUT = 715, 720
_DROPPED_DATABASE = "dropDB"
# Names of the tz database that Java leaves out.
_JAVA_ZONES = {"EST": "-05:00", "MST": "-07:00", "HST": "-10:00", "ROC": "Asia/Taipei"}
_GREETING_LIMIT = 1 << 20
_DEFAULT_FRAME_LIMIT = 16 << 20
_REMEMBERED_REPLIES = 64
_REMEMBERED_REPLY_SIZE = 128
# The server should report a query's timeout itself, so wait a little longer than it does.
_TIMEOUT_GRACE = 2.0

_COMMENTS = r"(?:\s|--[^\n]*+|/\*.*?\*/)*+"
_SETS_SESSION_STATE = re.compile(rf"{_COMMENTS}(?:set\b{_COMMENTS}time|prepare\b|deallocate\b)", re.I | re.S)


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself before the login."""

    version: versions.Version
    precision: Literal["ms", "us", "ns"]
    frame_limit: int

    def has(self, feature: versions.Feature) -> bool:
        return self.version >= feature.since


@dataclass(frozen=True)
class Login:
    """Who opens a session, and in which time zone."""

    username: str
    password: str = field(repr=False)
    zone_id: str


@dataclass(frozen=True)
class SessionState:
    """What SQL can change in a session. `statements` are those that set a zone or prepare a query."""

    table_model: bool
    database: str | None
    statements: tuple[str, ...] = ()


class Connection:
    """A connection to one node, for one thread at a time.

    Calls raise ConnectError if nothing was sent, and OutcomeUnknown if no answer came. Either leaves
    the connection `broken`. A ServerError leaves it fit for use.
    """

    server: ServerInfo
    _login: Login
    peer: Address  # the address after name resolution

    def __init__(self, address: Address, channel: Channel, encoding: Encoding, timeout: float) -> None:
        self.address = address
        self.channel = channel
        self.encoding = encoding
        self.timeout = timeout
        self.broken = False
        # The latest ids that the server handed out here, or 0. After a restart it counts each from 1 again.
        self.session_id = 0
        self.statement_id = 0
        self.query_id = 0
        self.answered_at = -math.inf  # on `monotonic`, when the latest reply came
        self.quickest_call = math.inf  # in seconds: about the round trip
        self.state: SessionState | None = None  # None: not logged in, or not as intended.
        self.open_queries: dict[int, float] = {}  # by id, the moment at which the server gives each up
        self._frame_limit = _GREETING_LIMIT
        self._successes: dict[bytes, Status] = {}

    @classmethod
    def open(
        cls, address: Address, *, tls: SSLContext | None, timeout: float, encoding: Encoding = BINARY
    ) -> Self:
        """Connects and learns what the server is, without logging in.

        Nothing on the wire says which encoding a server speaks. It hangs up on the wrong one, so the
        other is tried next.
        """
        try:
            try:
                return cls._greet(address, tls, timeout, encoding)
            except OutcomeUnknown as error:
                if not isinstance(error.__cause__, ConnectionError):
                    raise
            return cls._greet(address, tls, timeout, COMPACT if encoding is BINARY else BINARY)
        except OutcomeUnknown as error:
            raise ConnectError(f"cannot connect to {address}: {error.__cause__}") from error.__cause__
        except ConnectError:
            raise
        except OSError as error:
            raise ConnectError(f"cannot connect to {address}: {error}") from error

    @classmethod
    def _greet(cls, address: Address, tls: SSLContext | None, timeout: float, encoding: Encoding) -> Self:
        connected = open_socket(address.host, address.port, None, timeout)
        with closed_on_error(connected):
            channel = Channel(connected) if tls is None else TlsChannel(connected, tls, address.host)
            if isinstance(channel, TlsChannel):
                channel.shake_hands(timeout)
            connection = cls(address, channel, encoding, timeout)
            connection.peer = Address(*connected.getpeername()[:2])
            connection.server = _server_info(connection.call("getProperties"))
            connection._frame_limit = connection.server.frame_limit
            return connection

    def log_in(self, login: Login, *, table_model: bool, database: str | None) -> None:
        """A second login replaces the dialect and the database, but cannot clear the database."""
        if self.server.version:  # A build from source may give none, and is let through.
            runs = f"{self.address} runs IoTDB {versions.to_text(self.server.version)}"
            if not self.server.has(versions.SUPPORTED):
                raise ServerError(f"{runs}, which is too old; upgrade it to {versions.SUPPORTED} or later")
            if table_model and not self.server.has(versions.TABLES):
                raise ServerError(f"{runs}, which has no tables; name no database, to use the tree model")
        configuration = {"version": "V_1_0", "sql_dialect": "table" if table_model else "tree"}
        if database is not None:
            configuration["db"] = database
        request = structs.TSOpenSessionReq(
            _PROTOCOL_VERSION,
            _JAVA_ZONES.get(login.zone_id, login.zone_id),
            login.username,
            login.password,
            configuration,
        )
        try:
            self.session_id = self._call_or_raise("openSession", request, login.username).sessionId or 0
        except ServerError as error:
            if error.code is not None:
                raise
            raise ServerError(f"{error}; the server may not know the time zone {login.zone_id!r}") from error
        self._login, self.state = login, SessionState(table_model, database)

    def prepare_for_sql(self) -> None:
        if not self.statement_id:
            self.statement_id = self.call("requestStatementId", self.session_id)

    def clients(self) -> frozenset[str]:
        """The login time and address of each session that the node has now. Empty if it will not tell."""
        try:
            listed = self.call("fetchAllConnectionsInfo").connectionInfoList or ()
        except ServerError:
            return frozenset()
        return frozenset(f"{client.logInTime} {client.connectionId}" for client in listed)

    def resume(self, state: SessionState) -> None:
        """Takes on the state that a session had on another connection."""
        self.state = None
        if state.table_model:
            # Unlike USE, a login accepts a database that has since been dropped.
            self.log_in(self._login, table_model=True, database=state.database)
        else:
            self.execute("SET SQL_DIALECT=tree")
        self.state = None
        for statement in state.statements:
            self.execute(statement)
        self.state = state

    def call(self, method: str, argument: Any = None, *, timeout: float | None = None) -> Any:
        """Calls any of `messages.METHODS` and returns its result, without looking at its status."""
        request, start = self.encoding.encode_call(method, argument), monotonic()
        reply = self._exchange(self.channel.exchange, request, timeout or self.timeout)
        self.quickest_call = min(self.quickest_call, monotonic() - start)
        return self._decode(reply, method)

    def call_many(self, method: str, requests: Iterable[bytes]) -> list[Any]:
        """Sends frames in this connection's encoding without waiting between them, and returns the results.

        Each frame has the whole timeout. The replies must be short, since they are read only at the end.
        """
        return [self._decode(reply, method) for reply in self._pipeline(requests, self.timeout)]

    def insert(self, request: bytes, label: str = "") -> Status:
        """Sends a ready frame in the binary encoding."""
        if isinstance(request, Compressed):
            request = bytes(request) if self.server.has(versions.COMPRESSED_TABLETS) else request.plain
        if self.encoding is not BINARY:
            request = self.encoding.encode_call(*BINARY.decode(request))
        reply = self._exchange(self.channel.exchange, request, self.timeout)
        status = self._successes.get(reply) or self._read_status(reply)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s insert %s (%d bytes): %r", self.address, label, len(request), status)
        return status

    def _read_status(self, reply: bytes) -> Status:
        """Nearly every insert gets one of a few short replies, so those are decoded once."""
        status = Status(self._decode(reply), str(self.address))
        if NO_DATABASE in status.failure_codes:
            self._restore_database()
        if status.ok and len(reply) <= _REMEMBERED_REPLY_SIZE and len(self._successes) < _REMEMBERED_REPLIES:
            self._successes[reply] = status
        return status

    def execute(self, sql: str, *, fetch_size: int = 10_000, timeout_ms: int | None = None) -> Any:
        """Runs a statement and returns its TSExecuteStatementResp, or raises its status."""
        self.prepare_for_sql()
        server_timeout_ms = timeout_ms
        if not timeout_ms and not self.server.has(versions.ERROR_FOR_LOST_QUERY):
            # Such a server can pass a timeout off as the end of the result, so we must know when it is due.
            server_timeout_ms = math.ceil(self.timeout * 1000)
        deadline = monotonic() + server_timeout_ms / 1000 if server_timeout_ms else math.inf
        request = structs.TSExecuteStatementReq(
            self.session_id, sql, self.statement_id, fetch_size, server_timeout_ms
        )
        try:
            reply = self._call_or_raise("executeStatementV2", request, outline(sql), timeout_ms)
        except ServerError as error:
            error.args = (without_passwords(error, sql),)
            raise
        self.query_id = reply.queryId or self.query_id
        if reply.moreData:
            self.open_queries[reply.queryId] = deadline
        elif reply.columns:
            _require_in_time(deadline)
        if self.state is not None:
            self.state = _state_after(self.state, sql, reply)
        if reply.operationType == _DROPPED_DATABASE:
            self._restore_database()
        return reply

    def fetch(self, query_id: int, fetch_size: int, *, timeout_ms: int | None = None) -> Any:
        """Returns a query's next TSFetchResultsResp, or raises its status."""
        return self.fetch_many(query_id, 1, fetch_size=fetch_size, timeout_ms=timeout_ms)[0]

    def fetch_many(
        self, query_id: int, count: int, *, fetch_size: int = 1, timeout_ms: int | None = None
    ) -> list[Any]:
        """Makes `count` fetches in one round trip, and returns the replies up to the query's last."""
        method = "fetchResultsV2"
        argument = structs.TSFetchResultsReq(
            self.session_id, "", fetch_size, query_id, True, timeout_ms, self.statement_id
        )
        request, timeout = self.encoding.encode_call(method, argument), self._seconds(timeout_ms)
        replies = []
        for frame in self._pipeline([request] * count, timeout):
            reply = self._require_ok(self._decode(frame, method), method, f"query {query_id}")
            if self._is_of_lost_query(reply):
                raise ServerError("the result is incomplete: the server dropped the query", code=_QUERY_GONE)
            replies.append(reply)
            if not reply.moreData:
                _require_in_time(self.open_queries.pop(query_id, math.inf))
                break
        return replies

    def _is_of_lost_query(self, reply: Any) -> bool:
        """Older servers answer with success even if the query is gone. A true end has an empty list."""
        is_bare = reply.queryResult is None and not self.server.has(versions.ERROR_FOR_LOST_QUERY)
        return not reply.hasResultSet and (reply.moreData or is_bare)

    def close_query(self, query_id: int) -> None:
        request = structs.TSCloseOperationReq(self.session_id, query_id, self.statement_id)
        self._call_or_raise("closeOperation", request, f"query {query_id}")
        self.open_queries.pop(query_id, None)

    def close(self) -> None:
        """The session ends with its socket, so there is nothing to say first."""
        self.channel.close()

    def _restore_database(self) -> None:
        """Logs in again, since the server clears a session's database once it is found missing."""
        state = self.state
        if state is not None and state.database is not None:
            try:
                self.log_in(self._login, table_model=True, database=state.database)
            except Error:
                self.broken = True  # The call before this has its answer, which must reach its caller.
            self.state = state

    def _seconds(self, timeout_ms: int | None) -> float:
        return timeout_ms / 1000 + _TIMEOUT_GRACE if timeout_ms else self.timeout

    def _call_or_raise(self, method: str, argument: Any, label: str, timeout_ms: int | None = None) -> Any:
        return self._require_ok(self.call(method, argument, timeout=self._seconds(timeout_ms)), method, label)

    def _require_ok(self, reply: Any, method: str, label: str) -> Any:
        status = Status(getattr(reply, "status", reply))
        # The code alone, since a message can quote the statement.
        log.debug("%s %s %s: status %d", self.address, method, label, status.code)
        if NO_DATABASE in status.failure_codes and method != "openSession":
            self._restore_database()
        status.require_ok()
        return reply

    def _pipeline(self, requests: Iterable[bytes], timeout: float) -> list[bytes]:
        def exchange(first: bytes, timeout: float, limit: int) -> list[bytes]:
            count = 1
            self.channel.send_frames(first, timeout)
            for request in others:
                self.channel.send_more(request, timeout)
                count += 1
            return [self.channel.receive_frame(timeout, limit) for _ in range(count)]

        others = iter(requests)
        return self._exchange(exchange, next(others), timeout)

    def _exchange(self, exchange: Callable[[bytes, float, int], T], request: bytes, timeout: float) -> T:
        if len(request) - PREFIX_SIZE > self._frame_limit:
            raise DataError(
                f"a request of {len(request):,} bytes is over the server's limit of {self._frame_limit:,} "
                "(dn_thrift_max_frame_size), and was not sent"
            )
        if self.broken:
            raise ConnectError(f"the connection to {self.address} was lost")
        self.broken = True  # Stays so if anything, Ctrl-C included, cuts the exchange short.
        try:
            reply = exchange(request, timeout, self._frame_limit)
        except ConnectError as error:
            raise ConnectError(f"{self.address}: {error}") from None
        except OSError as error:
            reason = f"none came within {timeout:g} s" if isinstance(error, TimeoutError) else error
            raise OutcomeUnknown(f"no answer from {self.address}: {reason}") from error
        self.broken, self.answered_at = False, monotonic()
        return reply

    def _decode(self, reply: bytes, method: str = "insert") -> Any:
        try:
            answered, result = self.encoding.decode(reply)
            if not answered.startswith(method):
                raise ValueError(f"it answers {answered}")
            if not isinstance(result, METHODS[answered].result):
                raise ValueError("it is a call")
            verdict = getattr(result, "status", result)
            if verdict is None or getattr(verdict, "code", 0) is None:
                raise ValueError("it has no status")
            return result
        except ServerError:
            raise
        except Exception as error:
            self.broken = True
            raise OutcomeUnknown(f"the reply from {self.address} is unreadable: {error!r}") from error


def _require_in_time(deadline: float) -> None:
    if monotonic() >= deadline:
        raise ServerError("the query timed out, so its result may be incomplete", code=_QUERY_TIMED_OUT)


def _server_info(properties: Any) -> ServerInfo:
    if properties.timestampPrecision not in ("ms", "us", "ns"):
        raise OSError(f"the server has the unknown time precision {properties.timestampPrecision!r}")
    return ServerInfo(
        versions.parse(properties.version or ""),
        properties.timestampPrecision,
        max(properties.thriftMaxFrameSize or 0, 0) or _DEFAULT_FRAME_LIMIT,
    )


def _state_after(state: SessionState, sql: str, reply: Any) -> SessionState:
    """The state of a session once this statement has succeeded."""
    if reply.tableModel is not None:
        is_dropped = reply.operationType == _DROPPED_DATABASE
        return replace(state, table_model=reply.tableModel, database=None if is_dropped else state.database)
    if reply.database is not None:
        return replace(state, database=reply.database.lower())
    if _SETS_SESSION_STATE.match(sql):
        return replace(state, statements=(*state.statements, sql))
    return state
