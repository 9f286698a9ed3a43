"""The one path of every call: borrow a session, send, judge the status, retry, give the session back."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Self, TypeVar, cast

from iotpool.cluster.cluster import Cluster
from iotpool.cluster.retry import RETRIABLE, Retry
from iotpool.cluster.settings import Settings
from iotpool.errors import ConnectError, Error, PoolClosed, PoolTimeout, ServerError
from iotpool.pool import Lease
from iotpool.protocol.connection import Connection, ServerInfo, SessionState
from iotpool.protocol.status import NOT_LOGGED_IN, Status

T = TypeVar("T")

log = logging.getLogger("iotpool.calls")


class Executor:
    """Makes calls on whichever session is free. `node` is a server id, and only a preference.

    A `deadline` is on `time.monotonic`. It bounds waiting and retrying, but never cuts an exchange short.
    """

    def __init__(self, settings: Settings, cluster: Cluster | None = None) -> None:
        self.settings = settings
        self.cluster = cluster or Cluster(settings)
        self.pool = self.cluster.group
        self._stops: tuple[threading.Event, ...] = ()
        self._home = settings.session_state

    @property
    def known_server(self) -> ServerInfo | None:
        return self.cluster.server

    @property
    def server(self) -> ServerInfo:
        return self.cluster.server or self.call(lambda connection: connection.server, resend=True)

    @property
    def database(self) -> str | None:
        """Where table writes go."""
        return self._home.database

    @property
    def table_dialect(self) -> bool:
        return self._home.table_model

    @property
    def width(self) -> int:
        """How many requests may be in flight at once: one for each session of each node."""
        return self.pool.stats().max_size

    @property
    def restarts(self) -> int:
        """Grows with each restart of a server that cannot be excluded."""
        return sum([node.restarts for node in self.cluster.nodes.values()])

    @property
    def is_cut_off(self) -> bool:
        """Whether all connections to some server have broken, so that it may be restarting."""
        return any(node.is_cut_off for node in self.cluster.nodes.values())

    def is_unbroken_since(self, restarts: int) -> bool:
        """Whether `restarts` still has this value and no server is cut off. Every insert asks."""
        for node in self.cluster.nodes.values():
            if node.is_cut_off:
                return False
            restarts -= node.restarts
        return not restarts

    def look_for_losses(self) -> None:
        """Brings `is_cut_off` up to date. It looks at every socket, but sends nothing."""
        for node in self.cluster.nodes.values():
            node.look_for_losses()

    def count_restarts(self) -> int:
        """`restarts`, once some server has answered and each of the others is reached or given up."""
        self.call(Connection.clients, resend=True)
        self.look_for_losses()
        nodes = self.cluster.nodes.values()
        if sum(len(node.runs) for node in nodes) > 1:
            for node in nodes:
                if not all(run.connections for run in node.runs):
                    with ExitStack() as stack:
                        with suppress(ConnectError):
                            stack.callback(node.close, self.cluster.connect(node))
                        node.give_up_lost_runs()
        return self.restarts

    def stoppable(self) -> Self:
        """A twin with a `stop` of its own, which also stops when this one does."""
        twin = copy(self)
        twin._stops = (*self._stops, threading.Event())
        return twin

    def stop(self) -> None:
        """No insert leaves from now on. One that is being retried would else undo what is written next."""
        self._stops[-1].set()

    @property
    def is_stopped(self) -> bool:
        return any(stop.is_set() for stop in self._stops)

    def require_writable(self) -> None:
        """Asked before every attempt at an insert. Raises if none may leave."""
        if self._stops and self.is_stopped:
            raise PoolClosed("the write was stopped")

    def reachable_nodes(self) -> list[str]:
        """The server ids that `node` can choose among just now."""
        return [server_id for server_id, node in self.cluster.nodes.items() if node.is_connected]

    def call(
        self,
        operation: Callable[[Connection], T],
        *,
        resend: bool,
        deadline: float | None = None,
        node: str | None = None,
    ) -> T:
        """Runs `operation` on a session. Without `resend`, it is run again only if its request never left."""
        return self._repeat(operation, self._retry(resend, deadline), node)

    def send(self, request: bytes, *, label: str = "", node: str | None = None) -> Status:
        """Sends an insert frame until it gets a success or a lasting refusal, and returns that."""
        status = self.try_send(request, label=label, node=node)
        return status or self.call(partial(self._insert, request, label), resend=True, node=node)

    def try_send(self, request: bytes, *, label: str = "", node: str | None = None) -> Status | None:
        """Like `send`, but None if no session is free. The first attempt is written out, for speed."""
        self.require_writable()
        lease = self.pool.try_lease(prefer=node)
        if lease is None:
            return None
        connection = lease.value
        try:
            status = connection.insert(request, label)
            if status.retriable:
                raise status.error()
        except BaseException as error:
            self._give_back(lease, error)
            if not isinstance(error, RETRIABLE):
                raise
            failure = error
        else:
            lease.release()
            return status
        retry = self._retry(True, None)
        retry.pause_or_raise(failure)
        elsewhere = self.cluster.other_than(str(connection.address))
        return self._repeat(partial(self._insert, request, label), retry, elsewhere)

    def pin(self, *, deadline: float | None = None) -> "PinnedExecutor":
        """Borrows one session until the returned executor is closed."""
        lease = self._borrow(self._retry(False, deadline).seconds_left, None)
        return PinnedExecutor(self, _Hold(lease, self._home), owns_hold=True)

    def release_session(self) -> None:
        """Before a long wait: lets others use a session that this holds. The next call borrows one again."""

    def pinned(self) -> closing["PinnedExecutor"]:
        return closing(self.pin())

    @contextmanager
    def dedicated(self, node: str | None = None) -> Iterator[Connection]:
        """A new connection outside the pool, for calls that leave state behind. Nothing on it is retried."""
        address = self.call(lambda connection: connection.address, resend=False, node=node)
        chosen = self.cluster.nodes[str(address)]
        connection = self.cluster.connect(chosen)
        try:
            yield connection
        finally:
            chosen.close(connection)

    def close(self) -> None:
        self.pool.close()

    def retry(self) -> Retry:
        """The retries and deadline of a call that borrows no session."""
        return self._retry(True, None)

    def _retry(self, resend: bool, deadline: float | None) -> Retry:
        return Retry(
            resend=resend,
            wait_timeout=self.pool.wait_timeout,
            retry_timeout=self.settings.retry_timeout,
            deadline=deadline,
        )

    def _repeat(self, operation: Callable[[Connection], T], retry: Retry, node: str | None) -> T:
        while True:
            try:
                lease = self._borrow(retry.seconds_left, node)
            except (PoolTimeout, PoolClosed) as error:
                if retry.failure is None:
                    raise
                raise retry.failure from error
            connection = lease.value
            try:
                return self._attempt(operation, lease)
            except RETRIABLE as error:
                if isinstance(error, ConnectError) and not connection.broken:
                    raise
                retry.pause_or_raise(error)
                node = self.cluster.other_than(str(connection.address))

    def _attempt(self, operation: Callable[[Connection], T], lease: Lease[Connection]) -> T:
        try:
            result = operation(lease.value)
        except BaseException as error:
            self._give_back(lease, error)
            raise
        self._give_back(lease, None)
        return result

    def _insert(self, request: bytes, label: str, connection: Connection) -> Status:
        self.require_writable()
        status = connection.insert(request, label)
        if status.retriable:
            raise status.error()
        return status

    def _borrow(self, timeout: float, node: str | None) -> Lease[Connection]:
        return self.pool.lease(timeout, prefer=node)

    def _give_back(self, lease: Lease[Connection], error: BaseException | None) -> None:
        connection = lease.value
        is_fit = self._is_fit(connection, error)
        if is_fit and connection.state != self._home:
            log.warning("USE, SET SQL_DIALECT and PREPARE end with their call; run them in `pool.session()`")
        self._end(lease, keep=is_fit)

    def _is_fit(self, connection: Connection, error: BaseException | None) -> bool:
        if connection.broken:
            self.cluster.note_loss(connection, timed_out=isinstance(error and error.__cause__, TimeoutError))
            return False
        if isinstance(error, ServerError):
            return error.code != NOT_LOGGED_IN
        # Any other exception may have come between a reply and our note of what it changed.
        return error is None or isinstance(error, Error)

    def _end(self, lease: Lease[Connection], *, keep: bool) -> None:
        """A session that differs from a new one in any way is replaced, not mended."""
        connection = lease.value
        if keep and connection.state == self._home and not connection.open_queries:
            lease.release()
        else:
            lease.discard()


class UrgentExecutor(Executor):
    """Makes the calls that writers wait for. Since they may hold every session, it opens one more."""

    deadline: float | None = None
    """For every call that is given none."""

    def _retry(self, resend: bool, deadline: float | None) -> Retry:
        return super()._retry(resend, self.deadline if deadline is None else deadline)

    def _borrow(self, timeout: float, node: str | None) -> Lease[Connection]:
        if (lease := self.pool.try_lease(prefer=node)) is not None:
            return lease
        self.look_for_losses()
        for server_id in self.reachable_nodes():
            chosen = self.cluster.nodes[server_id]
            with suppress(ConnectError):
                return cast(Lease[Connection], _ExtraSession(self.cluster.connect(chosen), chosen.close))
        return super()._borrow(timeout, node)


@dataclass
class _ExtraSession:
    """Stands in for the lease of a session that no pool holds."""

    value: Connection
    close: Callable[[Connection], None]

    def release(self) -> None:
        self.close(self.value)

    discard = release


@dataclass
class _Hold:
    """A borrowed session, and the state that must outlive its socket."""

    lease: Lease[Connection] | None
    state: SessionState
    closed: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)


class PinnedExecutor(Executor):
    """Makes every call on one session, one call at a time. A new socket takes on the old one's state."""

    def __init__(self, parent: Executor, hold: _Hold, *, owns_hold: bool) -> None:
        super().__init__(parent.settings, parent.cluster)
        self._parent = parent
        self._hold = hold
        self._owns_hold = owns_hold

    @property
    def database(self) -> str | None:
        return self._hold.state.database

    @property
    def table_dialect(self) -> bool:
        return self._hold.state.table_model

    @property
    def connection(self) -> Connection | None:
        lease = self._hold.lease
        return None if lease is None else lease.value

    def require_writable(self) -> None:
        super().require_writable()
        self._parent.require_writable()
        # Over a connection that has a database, the server acknowledges tree writes and loses them.
        state, home = self._hold.state, self._home
        if state.table_model != home.table_model:
            model = "table" if home.table_model else "tree"
            raise Error(f"this pool writes to the {model} model: SET SQL_DIALECT={model} before inserting")
        if home.database and not state.database:
            raise Error("this session has lost its database to SET SQL_DIALECT: USE one before inserting")

    @property
    def width(self) -> int:
        return 1

    def reachable_nodes(self) -> list[str]:
        return []

    def call(
        self,
        operation: Callable[[Connection], T],
        *,
        resend: bool,
        deadline: float | None = None,
        node: str | None = None,
        on: Connection | None = None,
    ) -> T:
        """With `on`, the call belongs to that connection, and raises ConnectError if it is gone."""
        with self._hold.lock:
            if on is None:
                return super().call(partial(self._in_state, operation), resend=resend, deadline=deadline)
            self._require_open()
            lease = self._hold.lease
            if lease is None or lease.value is not on:
                raise ConnectError(f"the connection to {on.address} was lost")
            return self._attempt(operation, lease)

    def try_send(self, request: bytes, *, label: str = "", node: str | None = None) -> Status | None:
        if not self._hold.lock.acquire(blocking=False):
            return None
        try:
            return self.call(partial(self._insert, request, label), resend=True)
        finally:
            self._hold.lock.release()

    def pin(self, *, deadline: float | None = None) -> "PinnedExecutor":
        self._require_open()
        return PinnedExecutor(self, self._hold, owns_hold=False)

    def close(self) -> None:
        """Gives the session back. On a nested pin it does nothing."""
        if self._owns_hold:
            with self._hold.lock:
                if (lease := self._let_go()) is not None:
                    with suppress(Error):  # In a forked child, the lease is the parent's to end.
                        self._end(lease, keep=True)

    def release_session(self) -> None:
        hold = self._hold
        if hold.lock.acquire(blocking=False):
            try:
                if (lease := hold.lease) is not None and not lease.value.open_queries:
                    hold.lease = None
                    self._end(lease, keep=True)
            finally:
                hold.lock.release()

    def abandon(self) -> None:
        """Has the session replaced, without waiting or I/O, so that a finalizer may call it."""
        if self._owns_hold and (lease := self._let_go()) is not None:
            lease.discard()

    def _let_go(self) -> Lease[Connection] | None:
        hold = self._hold
        lease, hold.lease, hold.closed = hold.lease, None, True
        return lease

    def _require_open(self) -> None:
        if self._hold.closed:
            raise PoolClosed("this session has been given back to the pool")

    def _in_state(self, operation: Callable[[Connection], T], connection: Connection) -> T:
        if connection.state != self._hold.state:
            connection.resume(self._hold.state)
        try:
            return operation(connection)
        finally:
            self._hold.state = connection.state or self._hold.state

    def _retry(self, resend: bool, deadline: float | None) -> Retry:
        return self._parent._retry(resend, deadline)

    def _borrow(self, timeout: float, node: str | None) -> Lease[Connection]:
        self._require_open()
        if self._hold.lease is None:
            self._hold.lease = self._parent._borrow(timeout, node)
        return self._hold.lease

    def _give_back(self, lease: Lease[Connection], error: BaseException | None) -> None:
        if not self._is_fit(lease.value, error):
            self._hold.lease = None
            lease.discard()
