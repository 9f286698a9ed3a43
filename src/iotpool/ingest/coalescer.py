"""Lets concurrent `insert_record` calls that find no free session share a request."""

import threading
from collections import deque
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from time import monotonic, sleep

from iotpool.client import Client
from iotpool.data.accumulate import RowAccumulator, RowLog, Sheets, device_of, joined
from iotpool.data.rows import RowRecord
from iotpool.errors import Error, PoolTimeout
from iotpool.ingest.inserter import Inserter
from iotpool.pool.process import after_fork, spawn
from iotpool.schema.rejected import error_for
from iotpool.writer.failures import is_passing

_LINGER = 1.0
_MOST_CALLS = 8192
_SLOW = 0.01  # seconds for a request
_LONGEST_GATHERING = 0.025


@dataclass(slots=True)
class _Call:
    row: RowLog
    future: Future[None]
    deadline: float


@dataclass
class _Lane:
    """A device keeps to one lane, which has one request in flight, so the row submitted last wins."""

    arrived: threading.Condition
    calls: deque[_Call] = field(default_factory=deque)
    is_running: bool = False
    awaited: int = 0
    """The lane wakes when so many calls wait."""


class Coalescer:
    """A call waits ``wait_timeout`` for its request to leave, and is then retried like any insert."""

    def __init__(self, client: Client) -> None:
        self._caller, self._schema, self._table = client.caller, client.schema, client.table_model
        self._accumulator = RowAccumulator(client.tag_order, table=self._table)
        self._start_afresh()
        after_fork(self, Coalescer._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._lanes = [_Lane(threading.Condition(self._lock)) for _ in range(self._caller.settings.pool_size)]
        self._is_timing = False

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
        server, settings = self._caller.known_server, self._caller.settings
        self._accumulator.follow(server.precision if server else None, settings.zone_id, settings.time_unit)
        call = _Call(RowLog(), Future(), monotonic() + self._caller.pool.wait_timeout)
        self._accumulator.add_record(target, record, call.row)
        lane = self._lanes[hash(device_of(call.row.origins[0])) % len(self._lanes)]
        with self._lock:
            lane.calls.append(call)
            if len(lane.calls) >= lane.awaited:
                lane.arrived.notify()
            was_running, was_timing, lane.is_running = lane.is_running, self._is_timing, True
            self._is_timing |= was_running
        if not was_running:
            spawn("coalesce", self._serve, lane)
        elif not was_timing:
            spawn("coalesce-timer", self._keep_deadlines)
        return call.future

    def _serve(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                if not lane.arrived.wait_for(lambda: lane.calls, _LINGER):
                    lane.is_running = False
                    return
                deadline = lane.calls[0].deadline
            try:
                session = self._caller.pin(deadline=deadline)
            except Exception as error:
                is_timeout = isinstance(error, PoolTimeout)
                _fail(self._take(lane, max(deadline, monotonic()) if is_timeout else None), error)
                continue
            # Only now, so that all who came during the wait go along.
            calls, began = self._take(lane), monotonic()
            with closing(session):
                verdicts = self._send(Inserter(session, self._schema), calls)
                seconds, expected = monotonic() - began, len(lane.calls) + len(calls)
                if seconds < _SLOW or expected < 2:
                    session.close()  # or it would look taken to those who are answered now
                    _answer(calls, verdicts)
                else:
                    _answer(calls, verdicts)
                    self._gather(lane, min(expected, _MOST_CALLS), seconds)

    def _gather(self, lane: _Lane, expected: int, request_seconds: float) -> None:
        """Those just answered mostly call again at once. Leaving without them costs each a round trip.

        The lane keeps its session meanwhile, or the first of them would take it for a single row.
        """
        with self._lock:
            left = lane.calls[0].deadline - monotonic() if lane.calls else self._caller.pool.wait_timeout
            patience = min(request_seconds / 4, left / 4, _LONGEST_GATHERING)
            lane.awaited = expected
            lane.arrived.wait_for(lambda: len(lane.calls) >= expected, patience)
            lane.awaited = 0

    def _keep_deadlines(self) -> None:
        """For the calls behind a request that is being retried."""
        while True:
            with self._lock:
                deadlines = [lane.calls[0].deadline for lane in self._lanes if lane.calls]
                if not deadlines:
                    self._is_timing = False
                    return
            sleep(min(max(min(deadlines) - monotonic(), 0), _LINGER))
            for lane in self._lanes:
                if late := self._take(lane, monotonic()):
                    group = self._caller.pool
                    reason = f"no session became free in {group.wait_timeout:g} s ({group.pools})"
                    _fail(late, PoolTimeout(f"{reason}; the row was not sent"))

    def _take(self, lane: _Lane, due: float | None = None) -> list[_Call]:
        """The waiting calls that are not cancelled: all, or those whose deadline is ``due`` or earlier."""
        taken: list[_Call] = []
        with self._lock:
            while lane.calls and len(taken) < _MOST_CALLS and (due is None or lane.calls[0].deadline <= due):
                taken.append(lane.calls.popleft())
        return [call for call in taken if call.future.set_running_or_notify_cancel()]

    def _send(self, inserter: Inserter, calls: list[_Call]) -> list[Exception | None]:
        """Each call's verdict. One whose row had a part in a failure is sent alone, to get its own."""
        try:
            log = joined([call.row for call in calls])
            if bad_times := log.retime(inserter.caller.server.precision):
                others = iter(
                    self._send(inserter, [c for row, c in enumerate(calls) if row not in bad_times])
                )
                return [bad_times.get(row) or next(others) for row in range(len(calls))]
            sheets = Sheets(log, table=self._table)
            refusals = inserter.write(sheets.batches)
            if refusals and len(calls) == 1:
                return [error_for(refusals, sum(batch.points() for batch in sheets.batches))]
            refused = {row for each in refusals for row in sheets.log_rows(each.batch, each.rows).tolist()}
            doubtful = _with_later_writes(log, refused) if refused else []
        except Exception as error:
            if len(calls) < 2 or is_passing(error) or not isinstance(error, Error):
                return [error] * len(calls)
            doubtful = list(range(len(calls)))
        verdicts: list[Exception | None] = [None] * len(calls)
        outage = None
        for row in doubtful:
            verdicts[row] = verdict = outage or self._send(inserter, [calls[row]])[0]
            outage = verdict if is_passing(verdict) else None
        return verdicts


def _with_later_writes(log: RowLog, rows: set[int]) -> list[int]:
    """Adds the rows that overwrite one of these, so that the last still wins when they are sent again."""
    devices, points, chosen = list(map(device_of, log.origins)), set(), []
    for row, (time, origin) in enumerate(zip(*[array.tolist() for array in log.heads()], strict=True)):
        if row in rows or (devices[origin], time) in points:
            points.add((devices[origin], time))
            chosen.append(row)
    return chosen


def _answer(calls: list[_Call], verdicts: list[Exception | None]) -> None:
    for call, verdict in zip(calls, verdicts, strict=True):
        if verdict is None:
            call.future.set_result(None)
        else:
            call.future.set_exception(verdict)


def _fail(calls: list[_Call], error: Exception) -> None:
    for call in calls:
        call.future.set_exception(error)
