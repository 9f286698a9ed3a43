"""The batching writer, as its user sees it."""

import logging
import math
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Self

from iotpool.client import Client
from iotpool.data.accumulate import RowAccumulator
from iotpool.data.types import Types
from iotpool.errors import AuthError, DataError, Error, PoolClosed, PoolTimeout, WriteError, counted
from iotpool.ingest.failures import Failure, NotDrained, not_on_disk
from iotpool.pool.process import after_fork, at_exit, exit_deadline, halt_if_terminating, spawn
from iotpool.writer.buffer import Buffer, WriterStats
from iotpool.writer.dispatcher import Dispatcher
from iotpool.writer.errors import Reporter
from iotpool.writer.spool import Spool, SpoolError, SpoolFolder

log = logging.getLogger("iotpool.writer")

MAX_DELAY = 0.05
MAX_BYTES = 64 * 2**20
SPOOL_BYTES = 2**30
CLOSE_TIMEOUT = 60.0
EXIT_PATIENCE = 10.0

_RIPE_BYTES = 2**22
_STRIDE_BYTES = 2**19
_FEWEST_BYTES = 4096
_DROP_WARNING_INTERVAL = 60.0
_ADOPTION_INTERVAL = 2.0
_COUNTS = "accepted", "stored", "failed", "pending", "replayed", "spool_bytes"


class Writer(RowAccumulator):
    """Takes single rows from any number of threads, and stores them in the background.

    Get one from `SessionPool.writer`.
    """

    def __init__(
        self,
        client: Client,
        *,
        max_delay: float = MAX_DELAY,
        max_bytes: int = MAX_BYTES,
        on_full: str = "block",
        on_error: Callable[[WriteError], object] | None = None,
        spool: str | os.PathLike[str] | None = None,
        spool_bytes: int = SPOOL_BYTES,
        types: Types | None = None,
        aligned: bool = True,
        abandoned: Spool | None = None,
    ) -> None:
        """With ``abandoned``, the part of a worker that is gone, it only sends the rows of that."""
        if not 0 <= max_delay < math.inf:
            raise ValueError(f"max_delay must be 0 or more seconds, not {max_delay}")
        if not _FEWEST_BYTES <= min(max_bytes, spool_bytes) <= max(max_bytes, spool_bytes) < 2**62:
            raise ValueError(f"max_bytes and spool_bytes must be sizes of at least {_FEWEST_BYTES} bytes")
        if on_full not in ("block", "raise", "drop"):
            raise ValueError(f"on_full must be 'block', 'raise' or 'drop', not {on_full!r}")
        if on_error is not None and not callable(on_error):
            raise TypeError(f"on_error must be callable, not {type(on_error).__name__}")
        super().__init__(client.tag_order, table=client.table_model, types=types, aligned=aligned)
        self._client, self._settings = client, client.executor.settings
        self._max_delay, self._max_bytes = max_delay, int(max_bytes)
        self._when_full, self._on_error = on_full, on_error
        self._folder = None
        if spool is not None:
            self._folder = SpoolFolder(Path(spool).absolute(), self._settings.database, int(spool_bytes))
        self.stride = _STRIDE_BYTES
        self._wanted, self._needs_spool = 0, False
        self._warned_at = -math.inf
        self._closing = threading.RLock()
        self._assemble(abandoned or (self._folder.claim() if self._folder else None))
        self._open(adopts=abandoned is None)
        after_fork(self, Writer._after_fork)
        at_exit(self, Writer._send_now, first=True)
        at_exit(self, Writer._at_exit)

    def _assemble(self, spool: Spool | None) -> None:
        """It takes no rows until `_open`."""
        self._spool = spool
        self._capacity = min(self._max_bytes // 2, spool.room) if spool else self._max_bytes
        self.ripe_size = min(_RIPE_BYTES, self._capacity // 8)
        self._adopted: list[Writer] = []
        self._adopted_counts = dict.fromkeys(_COUNTS, 0)
        self._has_ended = threading.Event()
        self._buffer = buffer = Buffer(self, self._max_bytes)
        self._reporter = Reporter(buffer, self._on_error)
        self._dispatcher = Dispatcher(
            self._client, self, buffer, self._reporter, self._folder, spool, self._max_delay
        )

    def _open(self, *, adopts: bool) -> None:
        if adopts and self._spool is not None:
            self._adopt_abandoned_parts()
            # Their rows are older than any that this writer will get.
            earlier = [other._buffer for other in self._adopted]
            if earlier:
                self._dispatcher.lanes.run_first(lambda: all(map(_has_sent_what_it_can, earlier)))
            with suppress(RuntimeError):
                spawn("spool-parts", _watch_folder, weakref.ref(self), self._has_ended)
        self._buffer.is_closed = self._needs_spool = False
        self._buffer.rebalance()

    def stats(self) -> WriterStats:
        """With a spool, they include the rows that it has taken over from workers that are gone."""
        with self._buffer.lock:
            own, ended, others = self._buffer.stats(), self._adopted_counts, self._adopted
        everyone = [own, *[other.stats() for other in others]]
        totals: dict[str, Any] = {
            name: sum([getattr(each, name) for each in everyone], ended[name]) for name in _COUNTS
        }
        return replace(own, **totals, oldest_pending=max([each.oldest_pending for each in everyone]))

    def room(self) -> Future[None]:
        """Done when a `try_write` that returned False is worth repeating."""
        return self._buffer.room(self._wanted)

    def spooled(self) -> Future[None]:
        """Done when the rows written so far are in the spool, where they outlast this process."""
        if self._folder is None:
            raise SpoolError("this writer has no spool; give it one with pool.writer(spool=FOLDER)")
        return self._dispatcher.spooled()

    def flush(self, timeout: float | None = None, *, durable: bool = False) -> None:
        """Wait until the rows written so far are stored, and with ``durable`` on the server's disk.

        Raises WriteError for rows that failed since the last flush, unless ``on_error`` took them. Raises
        `NotDrained` after ``timeout``, or with none once nothing has moved for the pool's ``retry_timeout``
        and ``request_timeout`` together; the writer then keeps the rows and goes on.
        """
        deadline = _deadline(timeout)
        patience = self._patience(deadline)
        if durable:
            self._client.checkpointer.require_flush(min(deadline, monotonic() + patience))
        self._drain(deadline, patience, checkpoint=durable, is_required=durable)
        for other in self._adopted:
            other.flush(None if timeout is None else max(deadline - monotonic(), 0), durable=durable)
        if not self._reporter.is_calling:
            self._reporter.raise_failures(queued_too=False)

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Take no more rows, and wait until those taken are on the server's disk, if the user may FLUSH.

        Rows that are still unsent when time runs out stay in the spool, or fail.
        """
        deadline = _deadline(timeout)
        self._close(deadline, self._patience(deadline))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Writer: {self.stats()}>"

    def _on_growth(self) -> None:
        self._dispatcher.note_rows()

    def _on_full(self, size: int, wait: bool) -> bool | None:
        if self._needs_spool:
            with self._closing:
                if self._needs_spool and self._folder is not None:
                    self._assemble(self._folder.claim())
                    self._open(adopts=True)
        if self._buffer.is_closed and not self._reporter.is_calling:
            halt_if_terminating()
        buffer = self._buffer
        with buffer.lock:
            if buffer.is_closed:
                raise PoolClosed("the writer is closed")
            if size > self._capacity:
                raise DataError(
                    f"the row takes {size:,} bytes, and the writer holds {self._capacity:,} in all"
                )
            if buffer.has_room(size):
                return None
            self._send_now()
            if self._when_full == "raise":
                raise PoolTimeout(
                    f"the writer is full, with {counted(buffer.stats().pending, 'row')} pending"
                )
            if self._when_full == "drop":
                buffer.dropped += 1
                if monotonic() > self._warned_at + _DROP_WARNING_INTERVAL:
                    self._warned_at = monotonic()
                    log.warning(
                        "the writer is full, and has dropped %s so far", counted(buffer.dropped, "row")
                    )
                return True
            if self._reporter.is_calling:  # It would wait for the room that its own report takes.
                self.limit = self.log.size + size
            elif wait:
                buffer.progress.wait()
            else:
                self._wanted = size
                return False
            return None

    def _send_now(self) -> None:
        if self._buffer.settled.row < self._buffer.written:
            self._dispatcher.hurry()

    def _patience(self, deadline: float) -> float:
        """How long nothing may move. Only a wait without a deadline needs such a bound."""
        settings = self._settings
        return settings.retry_timeout + settings.request_timeout if deadline == math.inf else math.inf

    def _drain(
        self, deadline: float, patience: float, *, checkpoint: bool, is_required: bool = False
    ) -> None:
        """Waits until the rows so far are settled, a crash has taken none, and all failures are told."""
        buffer, reporter, dispatcher = self._buffer, self._reporter, self._dispatcher
        written, checkpointer = buffer.written, self._client.checkpointer
        if dispatcher.is_finished:
            if pending := buffer.stats().pending:
                raise NotDrained(
                    f"the writer is closed, with {counted(pending, 'row')} in its spool", count=pending
                )
            return
        self._send_now()
        if not self._wait(
            lambda: buffer.settled.row >= written and not dispatcher.is_inheriting, deadline, patience
        ):
            count = min(buffer.stats().pending, written - buffer.settled.row)
            raise NotDrained(
                f"{counted(count, 'row')} not stored yet: {self._obstacle()}", count=count
            ) from buffer.last_error
        try:
            if written or (self._spool and self._spool.kept < self._spool.sent):
                until = min(deadline, monotonic() + patience)
                if checkpoint:
                    checkpointer.checkpoint(until, is_required=is_required)
                else:
                    checkpointer.recover(until)
        except Error as error:
            if isinstance(error, AuthError) and is_required:
                raise
            raise not_on_disk(error) from error
        if checkpoint:
            checkpointer.report_exposed(is_asked=True)
        if not self._client.executor.is_cut_off:
            dispatcher.lanes.inserter.report_casts(if_due=False)
        added = 0 if reporter.is_calling else reporter.added
        if not self._wait(lambda: reporter.told >= added, deadline, patience):
            raise NotDrained("the writer is still calling on_error")

    def _wait(self, is_done: Callable[[], bool], deadline: float, patience: float) -> bool:
        """Gives up at the deadline, or when nothing has moved for ``patience``."""
        buffer, began = self._buffer, monotonic()
        with buffer.lock:
            while not is_done():
                seconds = min(deadline, max(began, buffer.moved_at) + patience) - monotonic()
                if seconds <= 0 or self._dispatcher.is_finished:
                    return False
                buffer.progress.wait(min(seconds, 1))
        return True

    def _obstacle(self) -> str:
        errors = [pool.last_error for pool in self._client.executor.pool.pools.values()]
        error = next(filter(None, [self._buffer.last_error, *errors]), None)
        return f"time ran out ({error})" if error else "time ran out"

    def _close(self, deadline: float, patience: float) -> None:
        buffer, reporter = self._buffer, self._reporter
        with buffer.lock:
            buffer.is_closed, self._needs_spool = True, False
            buffer.rebalance()
        # A second closer waits for the first, except in a callback that the first is waiting for.
        seconds = 0 if reporter.is_calling else min(deadline - monotonic(), threading.TIMEOUT_MAX)
        if not self._closing.acquire(timeout=max(seconds, 0)):
            return
        with ExitStack() as stack:
            stack.callback(self._closing.release)
            if not reporter.is_calling:
                stack.callback(reporter.raise_failures, queued_too=True)
            if self._dispatcher.is_finished:
                return
            self._has_ended.set()
            for other in self._adopted:
                stack.callback(other._close, deadline, patience)
            try:
                self._drain(deadline, patience, checkpoint=self._settings.durable)
            except NotDrained as error:
                is_only_unflushed = not buffer.stats().pending and reporter.told >= reporter.added
                self._finish(is_verified=False)
                if self._spool is None and is_only_unflushed:
                    reporter.tell_and_keep(Failure(error))
            else:
                self._finish(is_verified=True)

    def _finish(self, *, is_verified: bool) -> None:
        unsent = NotDrained(f"the writer was closed, and {self._obstacle()}")
        self._dispatcher.finish(unsent, is_verified=is_verified)

    def _adopt_abandoned_parts(self) -> None:
        """Gives each part of a worker that is gone a writer of its own, until its rows are stored."""
        assert self._folder is not None
        for other in self._adopted:
            if not other._buffer.waiting and not other._dispatcher.is_inheriting:
                try:
                    other.close()
                except WriteError as error:
                    self._reporter.keep(Failure(error, error.count, rows=partial(list, error.rows)))
                stats = replace(other.stats(), spool_bytes=0)
                with self._buffer.lock:
                    self._adopted = [each for each in self._adopted if each is not other]
                    self._adopted_counts = {
                        name: self._adopted_counts[name] + getattr(stats, name) for name in _COUNTS
                    }
        with self._closing:
            for part in () if self._has_ended.is_set() else self._folder.claim_abandoned():
                other = Writer(
                    self._client,
                    max_bytes=self._max_bytes,
                    on_error=self._on_error,
                    spool=self._folder.path,
                    spool_bytes=self._folder.max_bytes,
                    abandoned=part,
                )
                self._adopted = [*self._adopted, other]

    def _at_exit(self) -> None:
        try:
            self._close(exit_deadline(CLOSE_TIMEOUT), EXIT_PATIENCE)
            if not self._dispatcher.is_finished:  # Another thread is closing it, and takes too long.
                self._finish(is_verified=False)
                self._reporter.raise_failures(queued_too=True)
        except Error as error:
            log.error("at exit, %s", error)

    def _after_fork(self) -> None:
        """The rows so far are the parent's to send. The child takes a part of the spool at its first row."""
        is_open = self._needs_spool or not self._buffer.is_closed
        if self._spool is not None:
            self._spool.abandon()
        self.take()
        self._closing = threading.RLock()
        self._assemble(None)
        self._needs_spool = is_open and self._folder is not None
        if is_open and not self._needs_spool:
            self._open(adopts=False)


def _has_sent_what_it_can(buffer: Buffer) -> bool:
    with buffer.lock:
        return buffer.waiting == sum(len(part.rows) for part in buffer.parts if part.obstacle)


def _watch_folder(reference: "weakref.ref[Writer]", has_ended: threading.Event) -> None:
    while not has_ended.wait(_ADOPTION_INTERVAL) and (writer := reference()) is not None:
        try:
            writer._adopt_abandoned_parts()
        except (OSError, Error) as error:
            log.warning("the rows that another worker has left in the spool must wait: %s", error)
        del writer


def _deadline(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout}")
    return math.inf if timeout is None else monotonic() + timeout
