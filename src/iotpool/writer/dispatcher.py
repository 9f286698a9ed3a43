"""Moves a writer's rows along: from the intake when they are due, into the spool, and to the sender."""

import logging
import math
import queue
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from iotpool.client import Client
from iotpool.data.accumulate import RowAccumulator, RowLog
from iotpool.errors import counted
from iotpool.ingest.failures import Failure, NotDrained
from iotpool.ingest.rows import RowError
from iotpool.pool.process import drain_on_sigterm, spawn
from iotpool.writer.buffer import Buffer, Mark
from iotpool.writer.errors import Reporter, failure_of
from iotpool.writer.lanes import Lanes
from iotpool.writer.spool import Spool, SpoolError, SpoolFolder
from iotpool.writer.window import SpoolWindow

log = logging.getLogger("iotpool.writer")

_TICK = 1.0
_SPOOL_PATIENCE = 0.002


@dataclass(slots=True)
class _OnDisk:
    """Rows that are only in the spool, up to this position."""

    end: int
    count: int


class Dispatcher:
    """Its own thread runs while there are rows, and never uses the network. The sender's threads do."""

    def __init__(
        self,
        client: Client,
        intake: RowAccumulator,
        buffer: Buffer,
        reporter: Reporter,
        folder: SpoolFolder | None,
        spool: Spool | None,
        max_delay: float,
    ) -> None:
        self._client, self._intake, self._buffer, self._reporter = client, intake, buffer, reporter
        self._spool = spool
        self.lanes = Lanes(client, buffer, reporter, folder if spool else None, self._note_progress)
        # Rows must have reached the spool by `max_delay`, not only have set out for it.
        self._delay = max_delay / 2 if spool else max_delay
        self._deadlines: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._due = math.inf  # when the intake's rows must move on
        self._thread: threading.Thread | None = None
        self._busy = threading.RLock()  # for the spool and the backlog; taken before the buffer's lock
        self._backlog: deque[_OnDisk | RowLog] = deque()
        self._spool_waiters: list[tuple[int, Future[None]]] = []
        self._spooled_until = self._unspooled_until = 0
        self._disk_is_failing = False
        self.is_finished = False
        self.window = None if spool is None else SpoolWindow(spool, self.lanes.inserter, client.checkpointer)
        self._follow_server()
        if spool is not None:
            self._take_over(spool)

    def _take_over(self, spool: Spool) -> None:
        buffer = self._buffer
        self.lanes.owner.on_flushed, self.lanes.owner.on_deleted = self._record_progress, self._on_deleted
        buffer.spool_room, buffer.spool_end, buffer.dealt = spool.room, spool.end, Mark(0, spool.sent)
        unsent = sum(block.row_count for _, block in spool.blocks(spool.sent, spool.end, load=False))
        buffer.recovered = buffer.waiting = self._spooled_until = unsent
        buffer.spool_bytes = spool.size
        buffer.rebalance()
        if self.is_inheriting:
            self.lanes.run_first(self._inherit)
        if spool.sent < spool.end:
            self._backlog.append(_OnDisk(spool.end, unsent))
            buffer.note_arrival(0)
            self.hurry()

    @property
    def is_inheriting(self) -> bool:
        return self.window is not None and self.window.is_inherited

    def note_rows(self) -> None:
        """The intake has got its first row, or enough to send."""
        self._buffer.note_arrival(self._buffer.sealed)
        if self._intake.log.size >= self._intake.ripe_size:
            self.hurry()
        elif self._due == math.inf:
            self._wake(monotonic() + self._delay)

    def hurry(self) -> None:
        self.lanes.sender.hurry()
        self._wake(-math.inf)

    def spooled(self) -> Future[None]:
        """Spools on the caller's thread if it can, since handing over would take longer than writing."""
        waiter: Future[None] = Future()
        written = self._buffer.written
        # On the main thread, Ctrl-C could strike while the rows are between two places.
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main and self._busy.acquire(timeout=_SPOOL_PATIENCE):
            try:
                if not self.is_finished:
                    self._seal(linger=self._delay)
            finally:
                self._busy.release()
        with self._buffer.lock:
            if self._is_safe(written):
                waiter.set_result(None)
            elif self.is_finished:
                waiter.set_exception(NotDrained("the writer was closed before the rows were in the spool"))
            else:
                self._spool_waiters.append((written, waiter))
                self._wake(math.inf)
        return waiter

    def finish(self, error: NotDrained, *, is_verified: bool) -> None:
        """Ends the threads for good. Rows that are left stay in the spool, or fail with ``error``."""
        buffer, spool, checkpointer = self._buffer, self._spool, self._client.checkpointer
        with self._busy:
            if self.is_finished:
                return
            self.lanes.stop()
            self._seal()
            with buffer.lock:
                self.is_finished = True
                lost = [each for each in self._backlog if isinstance(each, RowLog)]
                # Parts mix spooled rows with others, so after a failed write none can be vouched for.
                if spool is None or self._unspooled_until > buffer.settled.row:
                    lost = [part.rows for part in buffer.parts] + lost
                count = sum(map(len, lost))
                buffer.waiting, buffer.failed = buffer.waiting - count, buffer.failed + count
                buffer.progress.notify_all()
            self._record_progress()
            self._spool = None
            self._backlog.clear()
        self._deadlines.put(math.inf)
        self._answer_spool_waiters(error)
        for rows in lost:
            self._reporter.tell_and_keep(failure_of(rows, dict.fromkeys(range(rows.rows), RowError(error))))
        with buffer.lock:
            buffer.parts.clear()
        if spool is None or self.window is None:
            checkpointer.log.hand_over(self.lanes.owner, checkpointer.owner)
        else:
            self.window.leave_to_pool()
            if buffer.waiting:
                log.warning("%s left in %s for the next writer", counted(buffer.waiting, "row"), spool.folder)
            elif not is_verified:
                log.warning("the next writer on %s will check whether the server has lost rows", spool.folder)
            spool.close(is_clean=is_verified)

    def _note_progress(self) -> None:
        if self._spool is not None:
            self._deadlines.put(math.inf)

    def _follow_server(self) -> None:
        server, settings = self._client.executor.known_server, self._client.executor.settings
        self._intake.follow(server.precision if server else None, settings.zone_id, settings.time_unit)

    def _wake(self, deadline: float) -> None:
        self._deadlines.put(deadline)
        with self._buffer.lock:
            if not (self.is_finished or (self._thread and self._thread.is_alive())):
                drain_on_sigterm()
                self._thread = spawn("writer", self._serve)

    def _serve(self) -> None:
        while not self._ends():
            if self._intake.log and self._due == math.inf:
                self._due = monotonic() + self._delay
            with suppress(queue.Empty):
                seconds = min(max(self._due - monotonic(), 0), _TICK)
                self._due = min(self._due, self._deadlines.get(timeout=seconds))
                while True:
                    self._due = min(self._due, self._deadlines.get_nowait())
            try:
                with self._busy:
                    if self.is_finished:
                        return
                    if monotonic() >= self._due or self._intake.log.size >= self._intake.ripe_size:
                        self._due = math.inf
                        self._seal()
                    elif self._spool_waiters:
                        self._seal(linger=self._delay)
                self._answer_spool_waiters()
                with self._busy:
                    self._feed()
                    self._record_progress()
                self._follow_server()
            except Exception as error:
                self.lanes.note_obstacle(error)
            while self.lanes.sender.run_if_no_thread():
                pass

    def _ends(self) -> bool:
        buffer, spool = self._buffer, self._spool
        with buffer.lock:
            is_busy = (
                self._intake.log
                or buffer.waiting
                or self._spool_waiters
                or self.lanes.untold_position < math.inf
                or not self._deadlines.empty()
            )
            if self.is_finished or not (
                is_busy or (spool and not spool.is_synced) or monotonic() < buffer.moved_at + _TICK
            ):
                self._thread, self._due = None, math.inf
            return self._thread is None

    def _seal(self, linger: float = 0) -> None:
        """Takes the intake's rows. A new part waits for more during ``linger``."""
        buffer = self._buffer
        if not (rows := buffer.seal()):
            return
        is_spooled = self._append(rows)
        with buffer.lock:
            if self._spool is not None:
                buffer.spool_end, buffer.spool_bytes = self._spool.end, self._spool.size
            if is_spooled:
                self._spooled_until = buffer.sealed
            else:
                self._unspooled_until = buffer.sealed
            if not self._backlog and self._lanes_have_room():
                self.lanes.deal(rows, buffer.spool_end, linger)
            elif not is_spooled:
                self._backlog.append(rows)
                return
            elif self._backlog and isinstance(last := self._backlog[-1], _OnDisk):
                last.end, last.count = buffer.spool_end, last.count + rows.rows
            else:
                self._backlog.append(_OnDisk(buffer.spool_end, rows.rows))
            buffer.held_bytes -= rows.size
            buffer.rebalance()

    def _append(self, rows: RowLog) -> bool:
        if self._spool is None:
            return False
        try:
            self._spool.append(rows)
        except OSError as error:
            self._buffer.unspooled += rows.rows
            if not self._disk_is_failing:
                log.error("cannot write to the spool, so rows wait in memory only: %s", error)
            self._disk_is_failing = True
            return False
        if self._disk_is_failing:
            log.warning(
                "the spool takes rows again; it has missed %s", counted(self._buffer.unspooled, "row")
            )
        self._disk_is_failing = False
        return True

    def _is_safe(self, count: int) -> bool:
        """Whether each of so many rows is in the spool, or has reached the server instead."""
        settled = self._buffer.settled.row
        return count <= settled or (count <= self._spooled_until and self._unspooled_until <= settled)

    def _answer_spool_waiters(self, error: NotDrained | None = None) -> None:
        with self._buffer.lock:
            verdicts = [(self._is_safe(count), count, waiter) for count, waiter in self._spool_waiters]
            self._spool_waiters = [(count, waiter) for is_safe, count, waiter in verdicts if not is_safe]
        for is_safe, _, waiter in verdicts:
            if is_safe and waiter.set_running_or_notify_cancel():
                waiter.set_result(None)
            elif not is_safe and error is not None and waiter.set_running_or_notify_cancel():
                waiter.set_exception(error)

    def _lanes_have_room(self) -> bool:
        buffer = self._buffer
        return self._spool is None or buffer.queued_bytes <= buffer.max_bytes // 2 - self._intake.ripe_size

    def _feed(self) -> None:
        """Moves the backlog into parts, as far as they have room."""
        buffer, until = self._buffer, monotonic() + self._delay / 2
        while self._backlog and self._lanes_have_room():
            first = self._backlog[0]
            if isinstance(first, RowLog):
                with buffer.lock:
                    self.lanes.deal(first, buffer.dealt.position)
                    buffer.held_bytes -= first.size
            else:
                self._feed_from_disk(first)
            if isinstance(first, RowLog) or buffer.dealt.position >= first.end:
                self._backlog.popleft()
            buffer.rebalance()
            if monotonic() > until or self._spool_waiters or self._intake.log.size >= self._intake.ripe_size:
                self._deadlines.put(math.inf)  # New rows must not wait for a long backlog.
                return

    def _feed_from_disk(self, backlog: _OnDisk) -> None:
        assert self._spool is not None
        block = self._spool.read(self._buffer.dealt.position)
        end = min(block.end, backlog.end)
        lost = min(block.row_count, backlog.count)
        if block.rows is not None:
            backlog.count, lost = backlog.count - block.row_count, 0
            self.lanes.deal(block.rows, end)
        if end == backlog.end:  # Damage since the rows were counted shows only in what is left over.
            lost = max(backlog.count, 0)
        backlog.count -= lost
        if lost or block.rows is None:
            with self._buffer.lock:
                if lost:
                    self._reporter.add(Failure(SpoolError(block.damage or "the spool is damaged"), lost))
                self._buffer.skip(lost, end)

    def _record_progress(self) -> None:
        with self._busy:
            if self._spool is not None and self.window is not None:
                with self._buffer.lock:
                    sent = int(min(self._buffer.settled.position, self.lanes.untold_position))
                with suppress(OSError):  # Without its notes, the next writer only checks more.
                    self.window.advance(sent)
                self._buffer.spool_bytes = self._spool.size

    def _on_deleted(self) -> None:
        with self._busy:
            if self._spool is not None and self.window is not None:
                self.window.note_deletion()

    def _inherit(self) -> bool:
        assert self.window is not None
        may_have_restarted = self.window.may_have_restarted()
        with self._busy:
            chunks = [] if self.is_finished else list(self.window.read_inherited(may_have_restarted))
        self.window.inherit(chunks, may_have_restarted)
        return True
