"""Takes the intake's rows when they are due, spools them, and feeds the lanes. It never uses the network."""

import logging
import math
import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from iotpool._core.rows.accumulator import Accumulator
from iotpool.data.accumulate import RowLog
from iotpool.writer.failures import Report, SpoolError, count_rows
from iotpool.writer.flow import Flow, Mark
from iotpool.writer.progress import Marks
from iotpool.writer.reporter import Reporter
from iotpool.writer.spool import Spool
from iotpool.writer.window import Window

log = logging.getLogger("iotpool.writer")

_TICK = 1.0


@dataclass(slots=True)
class _Stretch:
    """Rows that are only on disk, up to this position."""

    end: int
    rows: int


class Dispatcher:
    def __init__(
        self,
        intake: Accumulator,
        flow: Flow,
        window: Window,
        reporter: Reporter,
        spool: Spool | None,
        max_delay: float,
    ) -> None:
        self._intake, self._flow, self._window, self._reporter = intake, flow, window, reporter
        self._spool = spool
        # Rows must have reached the spool by `max_delay`, not only have set out for it.
        self._delay = max_delay / 2 if spool else max_delay
        self._deadlines: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._backlog: deque[_Stretch | RowLog] = deque()
        self._busy = threading.RLock()
        self._disk_is_failing = False
        self._unspooled_until = 0
        if spool:
            flow.spool_room, flow.spool_end, flow.dealt = spool.room, spool.end, Mark(0, spool.marks.sent)
            flow.recovered = flow.waiting = spool.count_unsent()
            if spool.marks.sent < spool.end:
                self._backlog.append(_Stretch(spool.end, flow.recovered))
            window.inherit(spool.acknowledged(), recent_from=spool.marks.recent, was_closed=spool.was_closed)
            flow.rebalance()

    def note_rows(self) -> None:
        self._deadlines.put(monotonic() + self._delay)

    def hurry(self) -> None:
        self._deadlines.put(-math.inf)

    def note_progress(self) -> None:
        if self._spool:
            self._deadlines.put(math.inf)

    def serve(self, run: object, upkeep: Callable[[], None]) -> None:
        due = math.inf
        while self._flow.run is run:
            try:
                with self._busy:
                    if self._flow.run is not run:
                        return
                    if monotonic() >= due or self._intake.log.size >= self._intake.ripe_size:
                        due = math.inf
                        self._seal()
                    self._feed()
                    self.record_progress()
                upkeep()
            except Exception:
                log.exception("the writer's dispatcher goes on after an error")
            if self._flow.run is not run:
                return
            if self._intake.log and due == math.inf:
                due = monotonic() + self._delay
            with suppress(queue.Empty):
                due = min(due, self._deadlines.get(timeout=min(max(due - monotonic(), 0), _TICK)))
                while True:
                    due = min(due, self._deadlines.get_nowait())

    def record_progress(self) -> None:
        with self._busy:
            if self._spool:
                with self._flow.lock:
                    sent = self._flow.settled.position
                    kept, recent = self._window.first_positions(default=sent)
                self._spool.advance(Marks(kept, recent, sent))

    def forget_window(self) -> None:
        """Keeps a later writer on this spool from restoring any row that has been acknowledged."""
        with self._busy:
            if self._spool:
                self.record_progress()
                self._spool.advance(Marks.all_at(self._spool.marks.sent))

    def finish(self, *, is_verified: bool) -> list[RowLog]:
        """Once the threads are stopped. Returns the rows that are neither stored nor in the spool."""
        with self._busy:
            flow = self._flow
            self._seal()
            with flow.lock:
                lost = [each for each in self._backlog if isinstance(each, RowLog)]
                # Parts mix spooled rows with others, so after a failed write none can be vouched for.
                if not self._spool or self._unspooled_until > flow.settled.row:
                    lost = [part.log for parts in flow.queues for part in parts] + lost
            if self._spool:
                self.record_progress()
                self._spool.close(is_clean=is_verified)
                self._spool = None
            self._backlog.clear()
            return lost

    def _seal(self) -> None:
        flow = self._flow
        rows = flow.seal()
        if not rows:
            return
        is_spooled = self._append(rows)
        with flow.lock:
            flow.spool_end = self._spool.end if self._spool else 0
            if not self._backlog and self._lanes_have_room():
                self._deal(rows, flow.spool_end, is_spooled=is_spooled)
            elif not is_spooled:
                self._backlog.append(rows)
                return
            elif self._backlog and isinstance(last := self._backlog[-1], _Stretch):
                last.end, last.rows = flow.spool_end, last.rows + rows.rows
            else:
                self._backlog.append(_Stretch(flow.spool_end, rows.rows))
            flow.held_bytes -= rows.size
            flow.rebalance()

    def _deal(self, rows: RowLog, end: int, *, is_spooled: bool) -> None:
        self._flow.deal(rows, end)
        if not is_spooled:
            self._unspooled_until = self._flow.dealt.row

    def _append(self, rows: RowLog) -> bool:
        if not self._spool:
            return False
        try:
            self._spool.append(rows)
        except OSError as error:
            self._flow.unspooled += rows.rows
            if not self._disk_is_failing:
                log.error("cannot write to the spool, so rows wait in memory only: %s", error)
            self._disk_is_failing = True
            return False
        if self._disk_is_failing:
            log.warning("the spool takes rows again; it has missed %s", count_rows(self._flow.unspooled))
        self._disk_is_failing = False
        return True

    def _lanes_have_room(self) -> bool:
        return (
            not self._spool or self._flow.queued_bytes <= self._flow.max_bytes // 2 - self._intake.ripe_size
        )

    def _feed(self) -> None:
        flow, until = self._flow, monotonic() + self._delay / 2
        while self._backlog and self._lanes_have_room():
            first = self._backlog[0]
            if isinstance(first, RowLog):
                with flow.lock:
                    self._deal(first, flow.dealt.position, is_spooled=False)
                    flow.held_bytes -= first.size
            else:
                self._feed_from_disk(first)
            if isinstance(first, RowLog) or flow.dealt.position >= first.end:
                self._backlog.popleft()
            flow.rebalance()
            if monotonic() > until or self._intake.log.size >= self._intake.ripe_size:
                self.note_progress()  # New rows must not wait for a long backlog.
                return

    def _feed_from_disk(self, stretch: _Stretch) -> None:
        assert self._spool is not None
        block = self._spool.read(self._flow.dealt.position)
        end = min(block.end, stretch.end)
        if block.log is not None:
            stretch.rows -= block.rows
            self._flow.deal(block.log, end)
        # Damage since the rows were counted shows only in what is left over.
        lost = stretch.rows if end == stretch.end else 0 if block.log else min(block.rows, stretch.rows)
        stretch.rows -= lost
        if lost > 0 or block.log is None:
            with self._flow.lock:
                self._flow.skip(max(lost, 0), end)
                if lost > 0:
                    self._reporter.add(Report(lost, SpoolError(block.damage or "the spool is damaged")))
