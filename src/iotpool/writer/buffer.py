"""A writer's buffer: where its rows are, and how much room is left. It does no I/O."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import dropwhile
from typing import NamedTuple

from iotpool._core.rows.accumulator import Accumulator
from iotpool.data.accumulate import RowLog
from iotpool.errors import Error
from iotpool.ingest.sender import Lane


@dataclass(frozen=True, slots=True)
class WriterStats:
    """A writer's state. Of its rows always ``accepted == stored + failed + dropped + pending``."""

    accepted: int
    stored: int
    failed: int
    dropped: int
    pending: int
    duplicates: int
    """Rows that overwrote a value of the same batch."""
    replayed: int
    """Rows that were sent again because the server had lost them."""
    unspooled: int
    """Rows that the spool's disk did not take."""
    spool_bytes: int
    oldest_pending: float
    """The age in seconds of the oldest pending row, or 0."""
    last_stored: datetime | None
    last_error: Exception | None
    """Why rows are waiting. None again once rows have been stored."""


class Mark(NamedTuple):
    """A place in the stream of rows: how many came before it, and where it is in the spool."""

    row: int
    position: int


@dataclass(slots=True, eq=False)
class Part:
    """Rows of one lane, none from before ``mark``. It grows until it is full or is being sent."""

    rows: RowLog
    mark: Mark
    lane: Lane
    is_open: bool = True
    obstacle: Error | None = None
    """What the server has said of its rows, which wait for that to be mended."""
    failing_since: float | None = None


class Buffer:
    """Rows pass from the intake's log, through the spool if there is one, into parts. One lock guards it."""

    def __init__(self, intake: Accumulator, max_bytes: int) -> None:
        self.lock = threading.RLock()
        self.progress = threading.Condition(self.lock)
        self.parts: dict[Part, None] = {}  # oldest first
        self.is_closed = True  # until the writer is whole
        self.max_bytes = max_bytes
        self.spool_room: int | None = None
        """With a spool, half of the budget is for rows on their way to it, and half for the parts."""
        self.spool_end = self.spool_bytes = 0
        self.dealt = Mark(0, 0)
        """Every row before this has been put into a part."""
        self.queued_bytes = self.held_bytes = 0
        self.waiting = self.recovered = 0
        self.stored = self.failed = self.dropped = self.duplicates = self.replayed = self.unspooled = 0
        self.last_error: Exception | None = None
        self.moved_at = time.monotonic()
        self._stored_at: float | None = None
        self._arrivals: deque[tuple[int, float]] = deque()  # a row's number, and when it came
        self._intake = intake
        self._first = self._taken = intake.accepted
        self._latest_parts: list[Part | None] = []
        self._room_waiters: list[Future[None]] = []
        self.rebalance()

    @property
    def written(self) -> int:
        """The `Mark.row` that the next row will get."""
        return self.recovered + self._intake.accepted - self._first

    @property
    def sealed(self) -> int:
        """The number of the intake's first row."""
        return self.recovered + self._taken - self._first

    @property
    def settled(self) -> Mark:
        """Every row before this is stored or has failed."""
        return next(iter(self.parts)).mark if self.parts else self.dealt

    def stats(self) -> WriterStats:
        with self.lock:
            written = self.written
            pending = written - self.sealed + self.waiting
            return WriterStats(
                accepted=written + self.dropped,
                stored=self.stored,
                failed=self.failed,
                dropped=self.dropped,
                pending=pending,
                duplicates=self.duplicates,
                replayed=self.replayed,
                unspooled=self.unspooled,
                spool_bytes=self.spool_bytes,
                oldest_pending=time.monotonic() - self._arrivals[0][1] if pending and self._arrivals else 0.0,
                last_stored=None if self._stored_at is None else datetime.fromtimestamp(self._stored_at, UTC),
                last_error=self.last_error,
            )

    def note_arrival(self, row: int) -> None:
        """This row has just come. A long backlog keeps ever fewer such notes."""
        now, arrivals = time.monotonic(), self._arrivals
        with self.lock:
            if self.settled.row >= row:
                arrivals.clear()
            if not arrivals or (
                row > arrivals[-1][0] and now - arrivals[-1][1] > (now - arrivals[0][1]) / 100
            ):
                arrivals.append((row, now))

    def seal(self) -> RowLog:
        """Takes the intake's rows, which now count as held."""
        with self.lock:
            rows = self._intake.take()
            self._taken += rows.rows
            self.waiting += rows.rows
            self.held_bytes += rows.size
            return rows

    def deal(self, rows: RowLog, end: int, lanes: int, part_bytes: int) -> list[Part]:
        """Puts the next rows, which end at this position of the spool, into parts. Returns the new ones."""
        with self.lock:
            full = min(part_bytes, self.max_bytes // (2 * lanes) + 1)
            latest = self._latest_parts if len(self._latest_parts) == lanes else [None] * lanes
            parts = [
                part
                if part and part.is_open and part.rows.size < full
                else Part(RowLog(), self.dealt, Lane(n, lanes))
                for n, part in enumerate(latest)
            ]
            logs = [part.rows for part in parts]
            before = sum(log.size for log in logs)
            rows.deal(logs)
            self.queued_bytes += sum(log.size for log in logs) - before
            self.dealt = Mark(self.dealt.row + rows.rows, end)
            self._latest_parts = [part if part.rows else None for part in parts]
            new = [part for part in parts if part.rows and part not in self.parts]
            self.parts.update(dict.fromkeys(new))
            return new

    def merge_following(self, part: Part) -> list[Part]:
        """Moves the rows that wait behind a part into it, or into new parts of the other lanes."""
        with self.lock:
            following = list(self.parts)[list(self.parts).index(part) + 1 :]
            lanes = part.lane.lanes
            # From the first part with another number of lanes on, all wait behind this one.
            blocked = list(dropwhile(lambda later: later.lane.lanes == lanes, following))
            in_lane = [
                later for later in following[: len(following) - len(blocked)] if later.lane == part.lane
            ]
            new = [Part(RowLog(), blocked[0].mark, Lane(n, lanes)) for n in range(lanes)] if blocked else []
            logs = [part.rows if each.lane == part.lane else each.rows for each in new]
            self.queued_bytes -= sum(each.rows.size for each in (part, *in_lane, *blocked))
            for later in in_lane:
                part.rows.extend(later.rows)
            for later in blocked:
                later.rows.deal(logs)
            for later in *in_lane, *blocked:
                later.rows, later.is_open = RowLog(), False
                del self.parts[later]
            new = [each for each in new if each.rows]
            self.queued_bytes += sum(each.rows.size for each in (part, *new))
            self.parts.update(dict.fromkeys(new))
            return new

    def skip(self, count: int, end: int) -> None:
        """The next rows are lost."""
        with self.lock:
            self.dealt = Mark(self.dealt.row + count, end)
            self._settle(count, count)

    def finish(self, part: Part, failed: int, left: RowLog) -> None:
        """A part's rows are stored or have failed, but for those ``left``."""
        with self.lock:
            done = part.rows.rows - left.rows
            self.queued_bytes -= part.rows.size - left.size
            part.rows = left
            if not left:
                del self.parts[part]
            if done:
                self._settle(done, failed)

    def note_resent(self, count: int) -> None:
        with self.lock:
            self.replayed += count

    def note_lost(self, count: int) -> None:
        """Rows that counted as stored have failed after all. Those of an earlier writer never counted."""
        with self.lock:
            count = min(count, self.stored)
            self.stored, self.failed = self.stored - count, self.failed + count

    def _settle(self, count: int, failed: int) -> None:
        self.waiting -= count
        self.stored += count - failed
        self.failed += failed
        self.moved_at = time.monotonic()
        if count > failed:
            self._stored_at = time.time()
        while len(self._arrivals) > 1 and self._arrivals[1][0] <= self.settled.row:
            self._arrivals.popleft()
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
