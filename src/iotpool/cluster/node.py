"""One DataNode: its connections, and whether it has run without a break since they were made."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from ssl import SSLContext

from iotpool.cluster.settings import Settings
from iotpool.errors import ConnectError, Error, OutcomeUnknown
from iotpool.pool.process import after_fork
from iotpool.protocol.address import Address
from iotpool.protocol.connection import Connection, closed_on_error
from iotpool.protocol.messages import BINARY

CONNECT_TIMEOUT = 10.0


class Node:
    """A server that crashes can lose what it has acknowledged, and a client sees only broken sockets.

    So `interruptions` counts each loss of connections, and each new connection that may have reached a
    new run of the server. It is the same run only if an older connection is still open, and the server,
    which numbers sessions from its start, has not begun again.
    """

    def __init__(self, address: Address, settings: Settings, tls: SSLContext | None) -> None:
        self.address = address
        self.peer = address
        self.interruptions = 0
        self.outages = 0
        self._settings = settings
        self._tls = tls
        self._encoding = BINARY
        self._last_session_id = -1
        self._start_afresh()
        after_fork(self, Node._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._door = threading.Lock()
        self._failure: Error | None = None
        self._open: set[Connection] = set()

    @property
    def is_connected(self) -> bool:
        return bool(self._open)

    @contextmanager
    def first_alone(self) -> Iterator[None]:
        """While no connection is open, one attempt goes ahead and the others share its failure.

        A pool opens all its sessions at once, and as many wrong passwords could lock the account.
        """
        earlier_failure = self._failure
        with self._door:
            if self._failure is not None and self._failure is not earlier_failure:
                raise copy(self._failure) from self._failure.__cause__
            self.look_for_losses()
            if not self.is_connected:
                try:
                    yield
                except Error as error:
                    self._failure = error
                    raise
                return
        yield

    def dial(self, *, table_model: bool | None = None) -> Connection:
        """A new, logged-in connection that this node keeps no track of."""
        settings = self._settings
        state = settings.session_state
        timeout = min(settings.request_timeout, CONNECT_TIMEOUT)
        try:
            connection = Connection.open(
                self.address, tls=self._tls, timeout=timeout, encoding=self._encoding
            )
        except ConnectError:
            self.outages += self._last_session_id >= 0
            raise
        with closed_on_error(connection):
            self._encoding, self.peer = connection.encoding, connection.peer
            connection.timeout = settings.request_timeout
            try:
                connection.log_in(
                    settings.login,
                    table_model=state.table_model if table_model is None else table_model,
                    database=state.database,
                )
                connection.prepare_for_sql()  # or its first call would wait for this
            except OutcomeUnknown as error:
                raise ConnectError(f"cannot log in: {error}") from error
        return connection

    def dial_and_compare(self) -> tuple[Connection, bool]:
        """A new connection, and whether it reaches the same run as the open ones."""
        earlier_session_id = self._last_session_id
        connection = self.dial()
        with self._lock:
            self.look_for_losses()
            if connection.session_id <= earlier_session_id:
                self._lose(set(self._open))
            return connection, self.is_connected

    def track(self, connection: Connection) -> bool:
        """Watches a connection from now on. Returns whether it is the first to this run."""
        with self._lock:
            is_first = not self._open
            if is_first:
                self.interruptions += self._last_session_id >= 0
                self._last_session_id = -1
            self._last_session_id = max(self._last_session_id, connection.session_id)
            self._open.add(connection)
            return is_first

    def look_for_losses(self, failed: Connection | None = None) -> None:
        """Sockets that broke together count once, however late each comes to be used."""
        with self._lock:
            self._lose({each for each in self._open if each is failed or each.channel.hung_up()})

    def close(self, connection: Connection) -> None:
        with self._lock:
            self.look_for_losses(connection if connection.broken else None)
            self._open.discard(connection)
        connection.close()

    def _lose(self, connections: set[Connection]) -> None:
        if connections:
            self._open -= connections
            self.interruptions += 1
