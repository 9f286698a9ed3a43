"""Stores a writer's parts through the sender, and decides which of their rows must wait."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from time import monotonic

import numpy as np

from iotpool.client import Client
from iotpool.data.accumulate import RowLog
from iotpool.data.batch import Batch
from iotpool.data.duplicates import overwriting_rows
from iotpool.errors import OutcomeUnknown, PartialCast, WriteError
from iotpool.ingest.failures import Failure
from iotpool.ingest.rows import Outcome, RowError, store_rows
from iotpool.ingest.sender import AGAIN, Lane, Sender
from iotpool.ingest.unflushed import Owner
from iotpool.schema.rejected import RejectedCells
from iotpool.writer.buffer import Buffer, Part
from iotpool.writer.errors import Reporter, failure_of, save_failed_rows
from iotpool.writer.spool import SpoolFolder

log = logging.getLogger("iotpool.writer")

_MOST_LANES = 32  # More would only make the batches smaller.
_WARNING_INTERVAL = 60.0
_PART_BYTES = 24 * 2**20  # A part grows only while it waits, and long tablets cost the server less.
_BACKLOG_BYTES = 3 * 2**19  # With so much waiting, rows go into one lane, so that its parts grow large.
_FILE_BYTES = 2**22  # Such a part may be loaded as TsFiles.
_SECONDS_WITHOUT_FILES = 10.0  # after a large part has proved unfit for them
_ALL_LANES = Lane(0, 0)


class Lanes:
    """One lane for each session of the pool. A device keeps to its lane, so its order survives retries."""

    def __init__(
        self,
        client: Client,
        buffer: Buffer,
        reporter: Reporter,
        folder: SpoolFolder | None,
        on_progress: Callable[[], None],
    ) -> None:
        self._client, self._buffer, self._reporter = client, buffer, reporter
        self._folder, self._on_progress = folder, on_progress
        self.owner = Owner(self._on_lost, buffer.note_resent, is_spooled=folder is not None)
        self.inserter = client.inserter_on(client.executor.stoppable(), self.owner)
        self.sender = Sender("writer-lane", self._count)
        self._untold: deque[tuple[int, int]] = deque()  # a failure's number, and the position of its part
        self._unbegun: dict[Part, Callable[[], object]] = {}
        self._warned_at = self._try_files_at = -math.inf

    @property
    def untold_position(self) -> float:
        """From where the spool has failed rows that the callback has not had yet."""
        with self._buffer.lock:
            while self._untold and self._untold[0][0] <= self._reporter.told:
                self._untold.popleft()
            return min([position for _, position in self._untold], default=math.inf)

    def deal(self, rows: RowLog, end: int, linger: float = 0) -> None:
        """Takes the next rows, which end at this position of the spool. A new part waits for ``linger``."""
        buffer = self._buffer
        with buffer.lock:
            lanes = self._count()
            if waiting := next((part for part in buffer.parts if part.obstacle), None):
                lanes = waiting.lane.lanes  # Parts of other lanes would have to wait behind it.
            elif not buffer.stored:
                lanes = 1  # Several would each ask the server for the same types.
            elif buffer.queued_bytes >= _BACKLOG_BYTES and monotonic() >= self._try_files_at:
                lanes = 1
            self._submit(buffer.deal(rows, end, lanes, _PART_BYTES), linger)

    def run_first(self, job: Callable[[], bool]) -> None:
        """Holds back the rows that are dealt from now on, and repeats ``job`` until it returns True."""

        def attempt() -> object:
            try:
                is_done = job()
            except Exception as error:
                self.note_obstacle(error)
                return AGAIN
            self._buffer.rebalance()
            return None if is_done else AGAIN

        with self._buffer.lock:
            self.sender.submit(attempt, _ALL_LANES)

    def stop(self) -> None:
        """For good. Waiting rows fail if the next writer would send stored ones again with them."""
        self.inserter.executor.stop()
        self.sender.close()
        buffer = self._buffer
        with buffer.lock:
            has_stored_later_rows = buffer.dealt.row - buffer.settled.row > sum(
                len(part.rows) for part in buffer.parts
            )
            for part in list(buffer.parts) if self._folder and has_stored_later_rows else ():
                if part.obstacle is not None:
                    errors = dict.fromkeys(range(len(part.rows)), RowError(part.obstacle))
                    self._save(failure := failure_of(part.rows, errors))
                    self._reporter.keep(failure)
                    buffer.finish(part, len(errors), RowLog())
            self._unbegun.clear()
            self._untold.clear()  # `close` raises for them.

    def note_obstacle(self, error: Exception) -> None:
        self._buffer.last_error = error
        if not self.inserter.executor.is_stopped and monotonic() > self._warned_at + _WARNING_INTERVAL:
            self._warned_at = monotonic()
            log.warning("the writer keeps its rows and tries again after: %s", error)

    def _count(self) -> int:
        return min(self._client.executor.width, _MOST_LANES)

    def _submit(self, parts: list[Part], linger: float = 0) -> None:
        for part in parts:
            work = self._unbegun[part] = partial(self._store, part)
            self.sender.submit(work, part.lane, delay=linger)

    def _store(self, part: Part) -> object:
        """A lane's job. It keeps the rows that wait for something that time or an administrator can mend."""
        buffer, executor = self._buffer, self.inserter.executor
        with buffer.lock:
            part.is_open = False
            self._unbegun.pop(part, None)
            if executor.is_stopped:
                return None
            if part.obstacle is not None:  # The rows behind must not wait for those that are kept.
                new = buffer.merge_following(part)
                for merged in [each for each in self._unbegun if each not in buffer.parts]:
                    self.sender.cancel(self._unbegun.pop(merged))
                self._submit(new)
        try:
            is_large = part.rows.size >= _FILE_BYTES and part.lane.lanes == 1
            outcome = store_rows(self.inserter, part.rows, self._write_in_bulk if is_large else None)
        except Exception as error:
            part.failing_since = None
            self.note_obstacle(error)
            return AGAIN
        errors, left = outcome.errors, self._keep_waiting_rows(part, outcome)
        failure = failure_of(part.rows, errors) if errors else None
        if failure is not None:
            self._save(failure)
        repeating = [batch for batch in outcome.batches if batch.repeats and not left]
        overwriting = [batch.source[overwriting_rows(batch, equal_too=True)] for batch in repeating]
        with buffer.lock:
            if executor.is_stopped:
                return None
            if failure is not None:
                self._reporter.add(failure)
                if self._folder is not None:
                    self._untold.append((self._reporter.added, part.mark.position))
            buffer.duplicates += len(np.unique(np.concatenate(overwriting))) if overwriting else 0
            buffer.finish(part, len(errors), left)
            buffer.last_error = next((each.obstacle for each in buffer.parts if each.obstacle), None)
        self._on_progress()
        return AGAIN if left else None

    def _write_in_bulk(self, batches: Sequence[Batch]) -> list[RejectedCells]:
        prepared = self.inserter.prepare(batches)
        rejected = prepared.refusals.copy()
        write = self._client.bulk_write(
            method="auto",
            durable=False,
            on_done=lambda _, cells: rejected.extend(cells),
            inserter=self.inserter,
        )
        with closing(write):
            write.send(prepared)
            try:
                write.checkpoint()
            except PartialCast as error:
                self._on_lost(Failure(error))
            except WriteError as error:
                self._on_lost(Failure(error, error.count, rows=partial(list, error.rows)))
        if write.exposed:
            raise OutcomeUnknown("the server has restarted while the rows were sent")
        if write.method == "tablets":
            self._try_files_at = monotonic() + _SECONDS_WITHOUT_FILES
        return rejected

    def _keep_waiting_rows(self, part: Part, outcome: Outcome) -> RowLog:
        """All rows of the targets that must wait. Their errors are taken out of the outcome."""
        buffer, rows, errors, now = self._buffer, part.rows, outcome.errors, monotonic()
        is_last_try = now > (part.failing_since or now) + self._client.executor.settings.retry_timeout
        waiting = [
            row
            for row, each in errors.items()
            if each.is_target_denied or (each.is_unexplained and not is_last_try)
        ]
        # The spool cannot let go of the stored rows behind them, which must not fill it.
        stored_bytes = buffer.dealt.position - part.mark.position - buffer.queued_bytes
        if not waiting or (buffer.spool_room is not None and stored_bytes > buffer.spool_room // 2):
            return RowLog()
        part.failing_since, part.obstacle = part.failing_since or now, errors[waiting[0]].error
        self.note_obstacle(part.obstacle)
        targets = np.array([origin[0] for origin in rows.origins], object)[rows.heads()[1]]
        kept_targets = set(targets[waiting])
        is_kept = [target in kept_targets for target in targets]
        for row in np.flatnonzero(is_kept).tolist():
            errors.pop(row, None)
        return rows.select(is_kept)

    def _on_lost(self, failure: Failure) -> None:
        self._save(failure)
        self._buffer.note_lost(failure.count)
        self._reporter.add(failure)

    def _save(self, failure: Failure) -> None:
        if self._folder is not None:
            precision = self._client.executor.server.precision
            save_failed_rows(failure, self._folder.path, precision, self._folder.max_bytes)
