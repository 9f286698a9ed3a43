"""Lets concurrent `insert_record` calls that find no free session share a request."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic, sleep

from iotpool.cluster.executor import Executor
from iotpool.data.accumulate import RowAccumulator, RowLog, device_of, joined
from iotpool.data.rows import RowRecord
from iotpool.errors import PoolTimeout
from iotpool.ingest.inserter import Inserter
from iotpool.ingest.rows import RowError, store_rows
from iotpool.ingest.sender import Lane, Sender
from iotpool.pool.pool import timeout_error
from iotpool.pool.process import after_fork, spawn
from iotpool.schema.rejected import error_for

_MOST_CALLS = 8192
_SLOW_REQUEST = 0.01  # in seconds
_LONGEST_GATHERING = 0.025
_LONGEST_SLEEP = 1.0


@dataclass(slots=True)
class _Call:
    row: RowLog
    future: Future[None]
    deadline: float


class Coalescer:
    """Gathers the calls of each lane into one job. A device keeps to its lane, so its last row wins.

    A call waits ``wait_timeout`` for its request to leave, and is then retried like any insert.
    """

    def __init__(
        self, executor: Executor, accumulator: RowAccumulator, inserter_on: Callable[[Executor], Inserter]
    ) -> None:
        self._executor, self._accumulator, self._inserter_on = executor, accumulator, inserter_on
        self._start_afresh()
        after_fork(self, Coalescer._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._arrived = threading.Condition(self._lock)
        self._sender = Sender("coalesce", lambda: self._lanes)
        self._open: dict[Lane, deque[_Call]] = {}  # the latest job of each lane, until it begins
        self._waiting: dict[int, deque[_Call]] = {}  # all that have not begun
        self._awaited: dict[Lane, int] = {}
        self._timer: threading.Thread | None = None
        self.resize()

    def resize(self) -> None:
        """Follows the size of the pool."""
        with self._lock:
            self._lanes, self._open = self._executor.width, {}

    def insert(self, target: str, record: RowRecord) -> None:
        future = self.submit(target, record)
        try:
            future.result()
        finally:
            future.cancel()

    def submit(self, target: str, record: RowRecord) -> Future[None]:
        """Does no I/O. A row that cannot be stored as given raises here."""
        if not isinstance(record, RowRecord):
            raise TypeError(f"need a RowRecord, not {type(record).__name__}")
        server, settings = self._executor.known_server, self._executor.settings
        self._accumulator.follow(server.precision if server else None, settings.zone_id, settings.time_unit)
        call = _Call(RowLog(), Future(), monotonic() + self._executor.pool.wait_timeout)
        self._accumulator.add_record(target, record, call.row)
        with self._lock:
            lane = Lane(hash(device_of(call.row.origins[0])) % self._lanes, self._lanes)
            calls = self._open.get(lane)
            if calls is not None and len(calls) < _MOST_CALLS:
                calls.append(call)
                if len(calls) == self._awaited.get(lane):
                    self._arrived.notify_all()
                return call.future
            calls = deque([call])
            self._sender.submit(partial(self._send, lane, calls), lane)
            self._open[lane] = self._waiting[id(calls)] = calls
            if self._timer is None:
                with suppress(RuntimeError):
                    self._timer = spawn("coalesce-timer", self._keep_deadlines)
        while self._sender.run_if_no_thread():
            pass
        return call.future

    def _send(self, lane: Lane, waiting: deque[_Call]) -> None:
        while True:
            with self._lock:
                if not waiting:
                    self._take_all(lane, waiting)
                    return
                deadline = waiting[0].deadline
            try:
                session = self._executor.pin(deadline=deadline)
                break
            except Exception as error:
                due = max(deadline, monotonic()) if isinstance(error, PoolTimeout) else float("inf")
                _answer(self._take(waiting, due), error)
        with closing(session):
            # Only now, so that all who came during the wait go along.
            calls, began = self._take_all(lane, waiting), monotonic()
            verdicts = self._store(session, calls)
            seconds, expected = monotonic() - began, len(self._open.get(lane, ())) + len(calls)
            is_worth_gathering = seconds >= _SLOW_REQUEST and expected > 1
            if not is_worth_gathering:
                session.close()  # or it would look taken to those who are answered now
            for call, verdict in zip(calls, verdicts, strict=True):
                _answer([call], verdict)
            if is_worth_gathering:
                self._gather(lane, min(expected, _MOST_CALLS), seconds)

    def _store(self, session: Executor, calls: list[_Call]) -> list[Exception | None]:
        try:
            errors = store_rows(self._inserter_on(session), joined([call.row for call in calls])).errors
        except Exception as error:
            return [error] * len(calls)
        return [_verdict(call, errors[row]) if row in errors else None for row, call in enumerate(calls)]

    def _gather(self, lane: Lane, expected: int, request_seconds: float) -> None:
        """Those just answered mostly call again at once. Leaving without them costs each a round trip.

        The lane keeps its session meanwhile, or the first of them would take it for a single row.
        """
        with self._lock:
            waiting = self._open.get(lane)
            left = waiting[0].deadline - monotonic() if waiting else self._executor.pool.wait_timeout
            patience = min(request_seconds / 4, left / 4, _LONGEST_GATHERING)
            self._awaited[lane] = expected
            self._arrived.wait_for(lambda: len(self._open.get(lane, ())) >= expected, patience)
            del self._awaited[lane]

    def _keep_deadlines(self) -> None:
        """Fails the calls whose time runs out behind a request that is being retried."""
        group = self._executor.pool
        while True:
            sleep(min(group.wait_timeout / 4, _LONGEST_SLEEP))
            with self._lock:
                jobs = list(self._waiting.values())
                if not jobs:
                    self._timer = None
                    return
            for waiting in jobs:
                if calls := self._take(waiting, monotonic()):
                    _answer(calls, timeout_error(group.pools, group.wait_timeout))

    def _take_all(self, lane: Lane, waiting: deque[_Call]) -> list[_Call]:
        with self._lock:
            self._waiting.pop(id(waiting), None)
            if self._open.get(lane) is waiting:
                del self._open[lane]
            return self._take(waiting, float("inf"))

    def _take(self, waiting: deque[_Call], due: float) -> list[_Call]:
        """The calls that are not cancelled, and whose deadline is ``due`` or earlier."""
        taken: list[_Call] = []
        with self._lock:
            while waiting and waiting[0].deadline <= due:
                taken.append(waiting.popleft())
        return [call for call in taken if call.future.set_running_or_notify_cancel()]


def _verdict(call: _Call, failed: RowError) -> Exception:
    if not failed.cells:
        return failed.error
    ((_, _, fields),) = call.row.read(1)
    return error_for(failed.cells, sum(value is not None for value in fields.values()))


def _answer(calls: list[_Call], error: Exception | None) -> None:
    for call in calls:
        if error is None:
            call.future.set_result(None)
        else:
            call.future.set_exception(error)
