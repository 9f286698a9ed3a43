"""Where a writer's rows are, and how much room is left. It does no I/O; one lock guards all of it."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from iotpool._core.rows.accumulator import Accumulator
from iotpool.data.accumulate import RowLog

PART_BYTES = 3 * 2**19


@dataclass(frozen=True, slots=True)
class WriterStats:
    """Rows. Always, ``accepted == stored + failed + dropped + pending``."""

    accepted: int
    stored: int
    failed: int
    dropped: int
    pending: int
    duplicates: int
    """Those that overwrote a value of the same batch."""
    replayed: int
    """Those that were sent again because the server had lost them."""
    unspooled: int
    """Those that the spool's disk did not take."""


class Mark(NamedTuple):
    """A place in the stream of rows: how many came before it, and where it is in the spool."""

    row: int
    position: int


@dataclass(slots=True, eq=False)
class Part:
    """Rows for one lane, none from before ``mark``. It grows until it is full or is being sent."""

    log: RowLog
    mark: Mark
    is_open: bool = True


class Flow:
    """Rows pass from the intake's log, through the dispatcher's hands, into the parts of the lanes."""

    def __init__(self, intake: Accumulator, lanes: int, max_bytes: int) -> None:
        self.lock = threading.RLock()
        self.progress = threading.Condition(self.lock)
        self.queues: list[deque[Part]] = [deque() for _ in range(lanes)]
        self.ready = [threading.Condition(self.lock) for _ in range(lanes)]
        self.run: object | None = None
        """The threads that were started with this token go on while it is here."""
        self.is_closed = False
        self.max_bytes = max_bytes
        self.spool_room: int | None = None
        """With a spool, half of the budget is for rows on their way to it, and half for the lanes."""
        self.spool_end = 0
        self.dealt = Mark(0, 0)
        self.queued_bytes = self.held_bytes = 0
        self.waiting = self.recovered = 0
        self.stored = self.failed = self.dropped = self.duplicates = self.replayed = self.unspooled = 0
        self.moved_at = monotonic()
        self._intake = intake
        self._first = self._taken = intake.accepted
        self._part_bytes = min(PART_BYTES, max_bytes // (2 * lanes) + 1)
        self._room_waiters: list[Future[None]] = []
        self.rebalance()

    @property
    def written(self) -> int:
        """The `Mark.row` that the next row will get."""
        return self.recovered + self._intake.accepted - self._first

    @property
    def settled(self) -> Mark:
        """Every row before this is stored or has failed."""
        return min([parts[0].mark for parts in self.queues if parts], default=self.dealt)

    def stats(self) -> WriterStats:
        with self.lock:
            written = self.written
            in_intake = written - self.recovered + self._first - self._taken
            return WriterStats(
                accepted=written + self.dropped,
                stored=self.stored,
                failed=self.failed,
                dropped=self.dropped,
                pending=in_intake + self.waiting,
                duplicates=self.duplicates,
                replayed=self.replayed,
                unspooled=self.unspooled,
            )

    def seal(self) -> RowLog:
        """The intake's rows, which now count as held."""
        with self.lock:
            log = self._intake.take()
            self._taken += log.rows
            self.waiting += log.rows
            self.held_bytes += log.size
            return log

    def deal(self, log: RowLog, end: int) -> None:
        """Gives the next rows to the lanes. They end at this position of the spool."""
        with self.lock:
            parts = [
                parts[-1]
                if parts and parts[-1].is_open and parts[-1].log.size < self._part_bytes
                else Part(RowLog(), self.dealt)
                for parts in self.queues
            ]
            logs = [part.log for part in parts]
            before = sum(each.size for each in logs)
            log.deal(logs)
            self.queued_bytes += sum(each.size for each in logs) - before
            self.dealt = Mark(self.dealt.row + log.rows, end)
            for part, queue, ready in zip(parts, self.queues, self.ready, strict=True):
                if part.log and not (queue and queue[-1] is part):
                    queue.append(part)
                    ready.notify()

    def skip(self, rows: int, end: int) -> None:
        """The next rows are lost."""
        with self.lock:
            self.dealt = Mark(self.dealt.row + rows, end)
            self._settle(rows, rows)

    def finish(self, lane: int, failed: int) -> None:
        """A lane is done with its first part."""
        with self.lock:
            log = self.queues[lane].popleft().log
            self.queued_bytes -= log.size
            self._settle(log.rows, failed)

    def note_replay(self, rows: int, failed: int) -> None:
        """Rows that counted as stored were sent again. Those of an earlier writer never did."""
        failed = min(failed, self.stored)
        self.replayed += rows
        self.stored, self.failed = self.stored - failed, self.failed + failed

    def _settle(self, rows: int, failed: int) -> None:
        self.waiting -= rows
        self.stored += rows - failed
        self.failed += failed
        self.moved_at = monotonic()
        self.rebalance()

    def rebalance(self) -> None:
        """Tells the intake how large its log may grow, and wakes all who wait for room or progress."""
        with self.lock:
            if self.spool_room is None:
                room = self.max_bytes - self.queued_bytes
            else:
                room = min(self.max_bytes // 2, self.spool_room - (self.spool_end - self.settled.position))
            self._intake.limit = -1 if self.is_closed else room - self.held_bytes
            self.progress.notify_all()
            waiters, self._room_waiters = self._room_waiters, []
            for waiter in waiters:
                if waiter.set_running_or_notify_cancel():
                    waiter.set_result(None)

    def has_room(self, size: int) -> bool:
        return size <= self._intake.limit - self._intake.log.size

    def room(self, size: int) -> Future[None]:
        waiter: Future[None] = Future()
        with self.lock:
            if self.is_closed or self.has_room(size):
                waiter.set_result(None)
            else:
                if len(self._room_waiters) % 1024 == 1023:
                    self._room_waiters = [each for each in self._room_waiters if not each.cancelled()]
                self._room_waiters.append(waiter)
        return waiter

    def stop(self) -> None:
        with self.lock:
            self.run = None
            self.wake_lanes()
            self.progress.notify_all()

    def wake_lanes(self) -> None:
        with self.lock:
            for ready in self.ready:
                ready.notify()
