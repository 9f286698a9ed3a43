"""Decides when a pool flushes the server, and when it must compare its log with the server first."""

import logging
import math
import random
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic, sleep
from typing import cast

from iotpool.cluster.executor import Executor, UrgentExecutor
from iotpool.cluster.flush import flush, flush_denied, may_flush
from iotpool.cluster.retry import is_transient, longer
from iotpool.data.names import sql_name
from iotpool.errors import (
    AuthError,
    ConnectError,
    Error,
    OutcomeUnknown,
    PoolClosed,
    PoolTimeout,
    ServerError,
    TransientError,
)
from iotpool.ingest.failures import Failure, Unreported, not_on_disk
from iotpool.ingest.inserter import Inserter
from iotpool.ingest.recovery import Recovery
from iotpool.ingest.unflushed import LogEntry, Owner, UnflushedLog
from iotpool.pool.process import after_fork, drain_on_sigterm, spawn
from iotpool.protocol.status import NO_PERMISSION
from iotpool.query.statements import execute
from iotpool.schema.cache import SchemaCache

log = logging.getLogger("iotpool.recovery")

_WATCH_INTERVAL = 0.25
_WARNING_INTERVAL = 60.0
# A statement that is refused with one of these has not begun.
_NOT_RUN = (700, 701, NO_PERMISSION)


class Checkpointer:
    """Looks after one pool's log. A checkpoint is a FLUSH with no restart since the log was last checked.

    A ``deadline`` bounds waiting and retrying. A thread watches for restarts while the log has entries.
    """

    def __init__(self, executor: Executor, schema: SchemaCache) -> None:
        self._executor, self._schema = UrgentExecutor(executor.settings, executor.cluster), schema
        self.log = UnflushedLog(executor, on_growth=self._start_watching, make_room=self._make_room)
        self.owner = Owner(self._keep_failure)
        """Of plain inserts, and of the rows of frames and writers that have ended."""
        self.deleted_at = -math.inf
        """When a statement of the pool may last have deleted rows."""
        self._may_flush: bool | None = None
        self._dead_nodes: set[int] = set()
        self._is_closed = False
        self._start_afresh()
        after_fork(self, Checkpointer._start_afresh)

    def _start_afresh(self) -> None:
        self.log.reset()
        self._executor.deadline = None
        self._turn = threading.RLock()
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._watcher: threading.Thread | None = None
        self._due = math.inf
        self._unreported = Unreported()
        self._exposed: set[Owner] = set()
        self._failing_since: float | None = None
        self._warned_at = -math.inf

    def may_flush(self, *, ask_again: bool = False, deadline: float | None = None) -> bool:
        if self._may_flush is None or (ask_again and not self._may_flush):
            with self._in_turn(deadline):
                self._may_flush = may_flush(self._executor)
        return self._may_flush

    def require_flush(self, deadline: float | None = None) -> None:
        if not self.may_flush(ask_again=True, deadline=deadline):
            raise flush_denied(self._executor)

    @property
    def is_in_doubt(self) -> bool:
        """Whether a crash may have taken rows that have not been restored yet. It sends nothing."""
        executor = self._executor
        executor.look_for_losses()
        return bool(self.log) and not executor.is_unbroken_since(self.log.restarts)

    def recover(self, deadline: float | None = None) -> None:
        """Restores what a crash has taken. With no sign of a restart it does nothing."""
        if self.is_in_doubt:
            with self._in_turn(deadline):
                self._run(self._check, deadline)

    def checkpoint(self, deadline: float | None = None, *, is_required: bool = False) -> bool:
        """True when all that was acknowledged is on the server's disk.

        If the user may not flush, it returns False or, with ``is_required``, raises.
        """
        if not self.log:
            return True
        with self._in_turn(deadline):
            self._may_flush = cast("bool | None", self._may_flush or None)  # It may have been granted since.
            self._run(self._flush, deadline)
            if is_required and self._may_flush is False:
                raise flush_denied(self._executor)
            return self._may_flush is not False

    def save(self, deadline: float | None) -> None:
        """The checkpoint before the pool ends. Raises WriteError if rows may be lost that no spool has."""
        if not self._is_closed and not self._executor.is_cut_off:
            with suppress(Error):
                self.log.catch_up()
        if self.log.capacity and not self._is_closed:
            entries = self.log.entries()
            is_spooled = bool(entries) and all(entry.owner.is_spooled for entry in entries)
            try:
                self.checkpoint(monotonic() if is_spooled else deadline)
            except Error as error:
                if not is_spooled:
                    self.owner.on_failure(Failure(not_on_disk(error)))
        self.raise_failures()

    def report_exposed(self, *, is_asked: bool) -> None:
        """Tells those whose rows were not in the log at a restart. Without a log they must have asked."""
        reason = (
            "the server has restarted, and may have lost acknowledged rows that the pool has no copy of."
            " To guard against this, write as a user who may FLUSH, with durable=True"
        )
        for owner in self._exposed.copy():
            if is_asked or self.log.capacity or owner.is_in_progress:
                self._exposed.discard(owner)
                owner.on_failure(Failure(OutcomeUnknown(reason)))

    def flush_late_rows(self, places: Collection[str]) -> None:
        """Flushes only rows that came out of order, which makes nothing else durable."""
        executor = UrgentExecutor(self._executor.settings, self._executor.cluster)
        flush(executor, places, late_rows_only=True)

    def request_checkpoint(self) -> None:
        """Has one taken soon, in the background."""
        if self._may_flush is not False:
            self._due = -math.inf
            self._wake.set()

    def adopt(self, entries: Sequence[LogEntry], places: Sequence[str], *, may_have_restarted: bool) -> int:
        """Takes on what an earlier process had in its log. Returns the number of the entry after them."""
        with self._in_turn(None):
            end = self.log.first
            self.log.prepend(entries, places)
            if may_have_restarted:
                self.log.restarts = -1
            return end

    @contextmanager
    def deleting(self) -> Iterator[None]:
        """Around a statement that may delete rows, which must then never come back from the log."""
        self.recover()
        if self.log.size:
            with suppress(Error):  # A server that cannot flush, as with a full disk, must still delete.
                self.checkpoint(monotonic() + _WATCH_INTERVAL)
        may_have_run = True
        try:
            yield
        except Error as error:
            never_left = isinstance(error, ConnectError | PoolTimeout | PoolClosed)
            may_have_run = not (never_left or getattr(error, "code", None) in _NOT_RUN)
            raise
        finally:
            if may_have_run:
                self._forget_deleted()

    def raise_failures(self) -> None:
        with self._lock:
            unreported, self._unreported = self._unreported, Unreported()
        unreported.raise_if_any()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _forget_deleted(self) -> None:
        self.deleted_at = monotonic()
        entries = [entry for entry in self.log.entries() if entry.request]
        for entry in entries:
            entry.may_be_deleted = True
        # If this fails, the marks stay: after a restart such rows are reported, and not restored.
        with suppress(Error):
            if not entries or self.checkpoint(monotonic() + _WATCH_INTERVAL):
                return
        with (
            suppress(Error),
            self._in_turn(monotonic() + _WATCH_INTERVAL),
            self.log.paused(),
            self._comparison() as comparison,
        ):
            if self._executor.count_restarts() == self.log.restarts:
                return comparison.forget_deleted()
        for owner in {entry.owner for entry in entries}:
            owner.on_deleted()

    @contextmanager
    def _in_turn(self, deadline: float | None) -> Iterator[None]:
        settings = self._executor.settings
        seconds = settings.retry_timeout + settings.request_timeout
        if deadline is not None:
            seconds = max(deadline - monotonic(), 4 * _WATCH_INTERVAL)
        if not self._turn.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            raise PoolTimeout("an earlier checkpoint has not ended yet")
        earlier_deadline, self._executor.deadline = self._executor.deadline, deadline
        try:
            yield
        finally:
            self._executor.deadline = earlier_deadline
            self._turn.release()

    def _run(self, step: Callable[[], bool], deadline: float | None) -> None:
        """Repeats a step until it says that it is done."""
        ends_at, pause = deadline or monotonic() + self._executor.settings.retry_timeout, 0.0
        while True:
            try:
                if step():
                    return
                error: Error = OutcomeUnknown("the server keeps restarting")
            except Error as failure:
                is_down = is_transient(failure) and not self._executor.pool.is_active
                if isinstance(failure, AuthError | PoolClosed) or (is_down and deadline is None):
                    raise
                # A server that is starting or stopping fails in many ways, so only time tells.
                self._failing_since = None if is_transient(failure) else self._failing_since or monotonic()
                error = failure
            if pause and monotonic() + pause >= ends_at:
                raise error
            sleep(pause)
            pause = longer(pause)

    def _check(self) -> bool:
        """Makes sure that the server has all of the log. False if it has restarted again meanwhile."""
        restarts, unflushed = self._executor.count_restarts(), self.log
        if restarts == unflushed.restarts or not unflushed:
            return True
        with unflushed.paused():
            if any(entry.request for entry in unflushed.entries()):
                with self._comparison() as comparison:
                    if self._executor.count_restarts() != restarts:
                        return False
                    is_cluster = len(self._executor.cluster.nodes) > 1 or bool(self._dead_nodes)
                    comparison.restore(is_cluster=is_cluster)
            if self._executor.count_restarts() != restarts:
                return False
            unflushed.restarts, self._failing_since = restarts, None
            for entry in unflushed.entries():
                entry.is_before_restart = True
        self._exposed.update(unflushed.take_owners_of_dropped())
        self.report_exposed(is_asked=False)
        return True

    def _flush(self) -> bool:
        if self.is_in_doubt and not self._check():
            return False
        end, places = self.log.places()
        if self._may_flush is False or not self.log:
            return self._check()
        try:
            dead_nodes = flush(self._executor, places)
        except ServerError as error:
            if error.code != NO_PERMISSION:
                raise
            self._may_flush = False
            return self._check()
        self._may_flush = True
        if not dead_nodes <= self._dead_nodes:
            self.log.restarts = -1
        self._dead_nodes = dead_nodes
        if self._executor.count_restarts() != self.log.restarts:
            return False
        for owner in self.log.release(end):
            owner.on_flushed()
        self._set_timer()
        return True

    @contextmanager
    def _comparison(self) -> Iterator[Recovery]:
        executor = self._executor
        self._schema.clear()
        with ExitStack() as stack:
            places: dict[str | None, tuple[Executor, SchemaCache]] = {
                executor.database: (executor, self._schema)
            }

            def inserter_for(database: str | None, owner: Owner) -> Inserter:
                if database not in places:  # A borrowed session has written these rows after USE.
                    session = stack.enter_context(executor.pinned())
                    execute(session, f"USE {sql_name(str(database))}", resend=True)
                    places[database] = session, SchemaCache()
                return Inserter(*places[database], self.log, owner)

            since = self._failing_since
            is_last_try = since is not None and monotonic() > since + executor.settings.retry_timeout / 2
            yield Recovery(self.log, inserter_for, executor.server.precision, is_last_try=is_last_try)

    def _make_room(self) -> bool:
        try:
            return self._may_flush is not False and self.checkpoint()
        except ServerError as error:  # It is no fault of the write that needs the room.
            reason = f"the pool's log is full, and FLUSH failed: {error}"
            raise TransientError(reason, code=error.code) from error

    def _keep_failure(self, failure: Failure) -> None:
        log.error("%s", failure)
        with self._lock:
            self._unreported.add(failure)

    def _set_timer(self) -> None:
        """With jitter, so that a fleet of clients does not flush in step."""
        self._due = monotonic() + self._executor.settings.checkpoint_interval * random.uniform(0.8, 1)

    def _start_watching(self) -> None:
        with self._lock:
            if self._watcher is None:
                drain_on_sigterm()
                self._set_timer()
                with suppress(RuntimeError):  # Without a thread, a full log and `close` still flush.
                    self._watcher = spawn("checkpoints", _watch, weakref.ref(self), self._wake)
            elif self.log.size >= self.log.capacity // 2:
                self._wake.set()

    def _look(self) -> bool:
        """One round of the watching thread. False when it is to end."""
        with self._lock:
            if self._is_closed or not self.log.size:
                self._watcher = None
                return False
        is_half_full = self.log.size >= self.log.capacity // 2
        # An outage is waited out in short turns, so that a caller with a deadline gets one too.
        deadline = monotonic() + 2 * _WATCH_INTERVAL
        try:
            if monotonic() >= self._due:
                if not self.checkpoint(deadline):
                    self._set_timer()
            elif is_half_full and self._may_flush is not False:
                self.checkpoint(deadline)
            else:
                self.recover(deadline)
        except Exception as error:
            if monotonic() > self._warned_at + _WARNING_INTERVAL and not self._is_closed:
                self._warned_at = monotonic()
                level = logging.INFO if is_transient(error) else logging.WARNING
                log.log(level, "acknowledged rows are not known to be on the server's disk yet: %s", error)
        return True


def _watch(reference: "weakref.ref[Checkpointer]", wake: threading.Event) -> None:
    """Holds the checkpointer weakly, so that a pool that is dropped unclosed keeps no thread."""
    while True:
        wake.wait(_WATCH_INTERVAL)
        wake.clear()
        checkpointer = reference()
        if checkpointer is None or not checkpointer._look():
            return
        del checkpointer
