"""One server address: its connections, and whether the server behind it has restarted."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from ssl import SSLContext
from time import monotonic
from typing import Self

from iotpool.cluster.settings import Settings
from iotpool.errors import ConnectError, Error, OutcomeUnknown, ServerError
from iotpool.pool.network import closed_on_error
from iotpool.pool.process import after_fork
from iotpool.protocol.address import Address
from iotpool.protocol.connection import Connection
from iotpool.protocol.messages import BINARY

CONNECT_TIMEOUT = 10.0

_QUICKEST_RESTART = 2.0  # in seconds; no server starts faster
_MOST_CLIENTS = 4096
# A restarted server's counters could pass the old ones by chance, but hardly all by as little as this.
_MOST_GROWTH = 1 / 32
_SPARE_SESSIONS = 16
_FEWEST_QUERIES = 256


@dataclass(eq=False)
class ServerRun:
    """One run of a server process, from its start to its end, and the signs by which we know it again."""

    session_id: int
    query_id: int
    clients: frozenset[str]
    """Connections that it had, ours and other clients'. Each is named by its address and login time."""
    answered_at: float = -_QUICKEST_RESTART
    connections: set[Connection] = field(default_factory=set)
    is_cut_off: bool = False
    """Whether our last connection to it broke."""

    @classmethod
    def of(cls, connection: Connection) -> Self:
        return cls(connection.session_id, connection.query_id, connection.clients())

    def latest_query_id(self) -> int:
        return max([self.query_id, *[connection.query_id for connection in self.connections.copy()]])

    def goes_on_in(self, later: "ServerRun", connection: Connection) -> bool:
        """Whether a restart can be excluded, given what ``connection`` has just seen of its server."""
        if not self.clients.isdisjoint(later.clients):
            return True  # No connection survives a restart.
        new_sessions = later.session_id - self.session_id
        if self.connections or not 0 < new_sessions <= _SPARE_SESSIONS + self.session_id * _MOST_GROWTH:
            return False
        if monotonic() < self.answered_at + _QUICKEST_RESTART:
            return True
        if self.query_id < _FEWEST_QUERIES:
            return False
        with suppress(ServerError):
            connection.execute("SHOW VERSION")  # to learn the server's count of queries
        return 0 < connection.query_id - self.query_id <= self.query_id * _MOST_GROWTH


class Node:
    """The connections to one address, grouped by the run of the server that each has reached.

    A server that crashes can lose what it has acknowledged, so `restarts` counts every restart that
    cannot be excluded. An address has several runs at once only behind a load balancer.
    """

    def __init__(self, address: Address, settings: Settings, tls: SSLContext | None) -> None:
        self.address = address
        self.peer = address
        self.restarts = 0
        self._settings = settings
        self._tls = tls
        self._encoding = BINARY
        self._start_afresh()
        after_fork(self, Node._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._first_attempt = threading.Lock()
        self._failure: Error | None = None
        self.runs: tuple[ServerRun, ...] = ()  # replaced whole, so that readers need no lock
        self.is_cut_off = False
        """Whether one of the runs is."""

    @property
    def is_connected(self) -> bool:
        return any(run.connections for run in self.runs)

    @contextmanager
    def first_alone(self) -> Iterator[None]:
        """While no connection is open, one attempt goes ahead and the others share its failure.

        A pool opens all its sessions at once, and as many wrong passwords could lock the account.
        """
        earlier_failure = self._failure
        with self._first_attempt:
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

    def dial(self) -> Connection:
        """A new, logged-in connection that this node keeps no track of."""
        settings, state = self._settings, self._settings.session_state
        timeout = min(settings.request_timeout, CONNECT_TIMEOUT)
        connection = Connection.open(self.address, tls=self._tls, timeout=timeout, encoding=self._encoding)
        with _logging_in(connection):
            self._encoding, self.peer = connection.encoding, connection.peer
            connection.timeout = settings.request_timeout
            connection.log_in(settings.login, table_model=state.table_model, database=state.database)
            connection.prepare_for_sql()  # or its first call would wait for this
        return connection

    def track(self, connection: Connection) -> bool:
        """Watches a connection from now on. Returns whether it is the only one to its run."""
        with _logging_in(connection):
            seen = ServerRun.of(connection)
            self.look_for_losses()
            known = next((run for run in self.runs if run.goes_on_in(seen, connection)), None)
        with self._lock:
            # Another login may have found the same new run meanwhile.
            run = next((run for run in self.runs if not run.clients.isdisjoint(seen.clients)), known)
            if run is None or run not in self.runs:
                self.restarts += bool(self.runs)
                run = seen
                self.runs = (*[other for other in self.runs if other.connections], run)
            run.session_id = max(run.session_id, seen.session_id)
            run.clients = seen.clients | run.clients if len(run.clients) < _MOST_CLIENTS else seen.clients
            run.connections.add(connection)
            run.is_cut_off = False
            self.is_cut_off = any(run.is_cut_off for run in self.runs)
            return len(run.connections) == 1

    def look_for_losses(self, failed: Connection | None = None) -> None:
        """Forgets the connections that the server has closed. It sends nothing."""
        with self._lock:
            for run in self.runs:
                for lost in [each for each in run.connections if each is failed or each.channel.hung_up()]:
                    _remove(run, lost)
                    run.is_cut_off = not run.connections
                    self.is_cut_off |= run.is_cut_off

    def give_up_lost_runs(self) -> None:
        """Takes each run to which no connection is open for ended."""
        with self._lock:
            connected = tuple(run for run in self.runs if run.connections)
            self.restarts += len(connected) < len(self.runs)
            self.runs, self.is_cut_off = connected, False

    def close(self, connection: Connection) -> None:
        with self._lock:
            self.look_for_losses(connection if connection.broken else None)
            for run in self.runs:
                if connection in run.connections:
                    _remove(run, connection)
        connection.close()


def _remove(run: ServerRun, connection: Connection) -> None:
    run.connections.remove(connection)
    run.query_id = max(run.query_id, connection.query_id)
    run.answered_at = max(run.answered_at, connection.answered_at)


@contextmanager
def _logging_in(connection: Connection) -> Iterator[None]:
    """A login that gets no answer has changed nothing, so it counts as a failure to connect."""
    with closed_on_error(connection):
        try:
            yield
        except OutcomeUnknown as error:
            raise ConnectError(f"cannot log in: {error}") from error
