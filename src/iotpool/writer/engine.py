"""Starts a writer's threads, waits for them, and ends them."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from iotpool.client import Client
from iotpool.data.accumulate import RowAccumulator
from iotpool.writer.dispatch import Dispatcher
from iotpool.writer.failures import Fault, NotDrained, Report, count_rows
from iotpool.writer.flow import Flow
from iotpool.writer.lanes import Lanes
from iotpool.writer.reporter import Reporter
from iotpool.writer.spool import ClosedSpool, Spool
from iotpool.writer.window import Window

log = logging.getLogger("iotpool.writer")

_LINGER = 1.0


class Engine:
    """Its threads run only while there are rows, in the replay window too."""

    def __init__(
        self,
        client: Client,
        intake: RowAccumulator,
        flow: Flow,
        reporter: Reporter,
        spool: Spool | None,
        max_delay: float,
    ) -> None:
        self.is_finished = False
        self._client, self._intake, self._flow, self._reporter = client, intake, flow, reporter
        self._spool = spool
        self._window = Window(client.caller)
        self.dispatcher = Dispatcher(intake, flow, self._window, reporter, spool, max_delay)
        self._lanes = Lanes(client, flow, self._window, reporter, self.dispatcher.note_progress)
        self._follow_server()
        if flow.waiting or self._window:
            self.start()

    def start(self) -> None:
        flow = self._flow
        with flow.lock:
            if flow.run is not None or self.is_finished:
                return
            flow.run = run = object()
            jobs: list[tuple[str, Callable[..., None], tuple[object, ...]]] = [
                ("writer", self.dispatcher.serve, (run, self._upkeep)),
                ("writer-errors", self._reporter.serve, (run,)),
                *[("writer-lane", self._lanes.serve, (run, lane)) for lane in range(len(flow.queues))],
            ]
            self._client.deletion_watchers.append(self._watch_deletion)
            try:
                for name, job, arguments in jobs:
                    threading.Thread(target=job, args=arguments, name=f"iotpool-{name}", daemon=True).start()
            except BaseException:
                self._stop()
                raise

    def drain(self, written: int, deadline: float, patience: float) -> bool:
        """Waits until that many rows are settled, the window is beyond doubt, and failures are told."""
        flow, reporter = self._flow, self._reporter
        with flow.lock:
            if self.is_finished:
                return flow.stats().pending == 0
            if flow.settled.row < written:
                self.start()
                self.dispatcher.hurry()
            if not self._wait(lambda: flow.settled.row >= written and self._is_sound(), deadline, patience):
                return False
            added = 0 if reporter.is_calling else reporter.added
            return self._wait(lambda: reporter.told >= added, deadline, patience)

    def why_not_drained(self, written: int) -> NotDrained:
        flow = self._flow
        with flow.lock:
            if flow.settled.row < written:
                count = min(flow.stats().pending, written - flow.settled.row)
                error = NotDrained(f"{count_rows(count)} not stored yet: {self._obstacle()}", count=count)
            elif self._window.is_in_doubt:
                count = self._window.rows
                error = NotDrained(f"{count_rows(count)} not checked yet: {self._doubt()}", count=count)
            else:
                error = NotDrained("the writer is still calling on_error or checking a deletion", count=0)
        error.__cause__ = self._lanes.last_error
        return error

    def note_durable(self, before: float) -> None:
        with self._flow.lock:
            self._window.release(before)

    def finish(self) -> None:
        """Ends the threads for good. Rows that are left stay in the spool, or are reported."""
        flow = self._flow
        with flow.lock:
            self.is_finished = True
            self._lanes.storer.revoke()
            self._stop()
            is_in_doubt = self._window.is_in_doubt
        unsent = self.dispatcher.finish(is_verified=not is_in_doubt)
        losses = [(rows, NotDrained(f"the writer was closed, and {self._obstacle()}")) for rows in unsent]
        with flow.lock:
            count = sum(map(len, unsent))
            flow.waiting, flow.failed = flow.waiting - count, flow.failed + count
            if is_in_doubt and not self._spool:
                losses += [(rows, NotDrained(self._doubt())) for rows in self._window.logs()]
            self._window.release(math.inf)
            for parts in flow.queues:
                parts.clear()
        if self._spool:
            if (watcher := ClosedSpool(self._spool.folder)) not in self._client.deletion_watchers:
                self._client.deletion_watchers.append(watcher)
            if flow.waiting:
                log.warning("%s left in %s for the next writer", count_rows(flow.waiting), self._spool.folder)
            elif is_in_doubt:
                log.warning("the next writer on %s will check what the server has lost", self._spool.folder)
        for rows, error in losses:
            report = Report(rows.rows, error, rows, [Fault(error)] * rows.rows)
            self._reporter.call_back(report)
            self._reporter.keep(report)

    def stop_watching(self) -> None:
        with suppress(ValueError):
            self._client.deletion_watchers.remove(self._watch_deletion)

    def _stop(self) -> None:
        self._flow.stop()
        self._reporter.wake()
        self.dispatcher.hurry()
        self.stop_watching()

    def _upkeep(self) -> None:
        self._follow_server()
        flow, window, reporter = self._flow, self._window, self._reporter
        with flow.lock:
            window.expire()
            is_checking = window or window.deleting or window.has_deletions or self._lanes.is_mending
            is_busy = self._intake.log or flow.waiting or is_checking or reporter.told < reporter.added
            if is_busy or flow.run is None or monotonic() < flow.moved_at + _LINGER:
                return
            self._stop()
            if self._intake.log:  # Its writer may have seen the threads still running.
                self.start()
        self.dispatcher.record_progress()

    def _follow_server(self) -> None:
        server, settings = self._client.caller.known_server, self._client.caller.settings
        self._intake.follow(server.precision if server else None, settings.zone_id, settings.time_unit)

    def _is_sound(self) -> bool:
        if self._window.needs_mending:
            self._flow.ready[0].notify()
        return not (self._lanes.is_mending or self._window.has_deletions or self._window.is_in_doubt)

    def _wait(self, is_done: Callable[[], bool], deadline: float, patience: float = math.inf) -> bool:
        """Under the flow's lock. Gives up at the deadline, or when nothing has moved for ``patience``."""
        flow, began = self._flow, monotonic()
        while not is_done():
            seconds = min(deadline, max(began, flow.moved_at) + patience) - monotonic()
            if seconds <= 0 or flow.run is None:
                return False
            flow.progress.wait(min(seconds, 1))
        return True

    def _obstacle(self) -> str:
        errors = [pool.last_error for pool in self._client.caller.pool.pools.values()]
        error = next(filter(None, [self._lanes.last_error, *errors]), None)
        return f"time ran out ({error})" if error else "time ran out"

    def _doubt(self) -> str:
        return f"the server acknowledged them but may have crashed since, and {self._obstacle()}"

    @contextmanager
    def _watch_deletion(self, can_wait: bool) -> Iterator[None]:
        """First restores what a crash took, so that whatever is missing afterwards was deleted."""
        flow, window = self._flow, self._window
        seconds = self._client.caller.pool.wait_timeout if can_wait else 0
        with flow.lock:
            self._wait(lambda: bool(window.deleting) or self._is_sound(), monotonic() + seconds)
            window.deleting += 1
        try:
            self.dispatcher.forget_window()
            yield
        finally:
            with flow.lock:
                window.deleting -= 1
                window.has_deletions = flow.run is not None
                self._wait(lambda: bool(window.deleting) or self._is_sound(), monotonic() + seconds)
            self.dispatcher.forget_window()
