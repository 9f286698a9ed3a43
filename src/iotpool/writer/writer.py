"""The batching writer, as its user sees it."""

import logging
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from time import monotonic
from typing import Self

from iotpool.client import Client
from iotpool.cluster.flush import Checkpoints
from iotpool.data.accumulate import RowAccumulator
from iotpool.data.types import Types
from iotpool.errors import DataError, OutcomeUnknown, PoolClosed, PoolTimeout, WriteError
from iotpool.pool.process import after_fork, at_exit
from iotpool.writer.engine import Engine
from iotpool.writer.failures import count_rows
from iotpool.writer.flow import Flow, WriterStats
from iotpool.writer.reporter import Reporter
from iotpool.writer.spool import Spool

log = logging.getLogger("iotpool.writer")

MAX_DELAY = 0.05
MAX_BYTES = 64 * 2**20
SPOOL_BYTES = 2**30
CLOSE_TIMEOUT = 60.0
EXIT_PATIENCE = 10.0

_RIPE_BYTES = 2**22
_STRIDE_BYTES = 2**19
_MOST_LANES = 32
_FEWEST_BYTES = 4096
_MOST_CHECKPOINTS = 8
_DROP_WARNING_INTERVAL = 60.0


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
    ) -> None:
        if not 0 <= max_delay < math.inf:
            raise ValueError(f"max_delay must be 0 or more seconds, not {max_delay}")
        if not _FEWEST_BYTES <= min(max_bytes, spool_bytes) <= max(max_bytes, spool_bytes) < 2**62:
            raise ValueError(f"max_bytes and spool_bytes must be sizes of at least {_FEWEST_BYTES} bytes")
        if on_full not in ("block", "raise", "drop"):
            raise ValueError(f"on_full must be 'block', 'raise' or 'drop', not {on_full!r}")
        if on_error is not None and not callable(on_error):
            raise TypeError(f"on_error must be callable, not {type(on_error).__name__}")
        super().__init__(client.tag_order, table=client.table_model, types=types, aligned=aligned)
        self._client, self._settings = client, client.caller.settings
        self._max_delay, self._max_bytes = max_delay, int(max_bytes)
        self._when_full, self._on_error = on_full, on_error
        self._spool = None
        if spool is not None:
            self._spool = Spool(Path(spool).absolute(), self._settings.database, int(spool_bytes))
        self._capacity = min(self._max_bytes // 2, self._spool.room) if self._spool else self._max_bytes
        self.ripe_size = min(_RIPE_BYTES, self._capacity // 8)
        self.stride = _STRIDE_BYTES
        self._wanted = 0
        self._why_closed = ""
        self._warned_at = -math.inf
        # One for each session of all nodes, up to where more would only make the batches smaller.
        self._lane_count = min(client.caller.pool.stats().max_size, _MOST_LANES)
        self._assemble()
        after_fork(self, Writer._after_fork)
        at_exit(self, Writer._at_exit)

    def _assemble(self) -> None:
        self._flow = Flow(self, self._lane_count, self._max_bytes)
        self._reporter = Reporter(self._flow, self._on_error)
        self._closing = threading.RLock()
        self._engine = Engine(self._client, self, self._flow, self._reporter, self._spool, self._max_delay)

    def stats(self) -> WriterStats:
        return self._flow.stats()

    def room(self) -> Future[None]:
        """Done when a `try_write` that returned False is worth repeating."""
        return self._flow.room(self._wanted)

    def flush(self, timeout: float | None = None, *, durable: bool = False) -> None:
        """Wait until the rows written so far are stored, and with ``durable`` on the server's disk.

        Raises WriteError for rows that failed since the last flush, unless ``on_error`` took them. Raises
        `NotDrained` after ``timeout``, or with none once nothing has moved for the pool's ``retry_timeout``
        and ``request_timeout`` together; the writer then keeps the rows and goes on.
        """
        deadline, written = _deadline(timeout), self._flow.written
        if durable:
            self._make_durable(written, deadline)
        else:
            self._drain(written, deadline)
        self._raise_failures()

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Take no more rows, and wait for those taken. Any still left stay in the spool, or fail."""
        deadline = _deadline(timeout)
        self._close(deadline, self._patience(deadline))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Writer: {self.stats()}>"

    def _on_growth(self) -> None:
        self._engine.dispatcher.note_rows()
        if self._flow.run is None:
            self._engine.start()

    def _on_full(self, size: int, wait: bool) -> bool | None:
        flow = self._flow
        with flow.lock:
            if flow.is_closed:
                raise PoolClosed("the writer is closed" + self._why_closed)
            if size > self._capacity:
                raise DataError(
                    f"the row takes {size:,} bytes, and the writer holds {self._capacity:,} in all"
                )
            if flow.has_room(size):
                return None
            if self.log:
                self._engine.start()  # Ctrl-C may have come between a row and `_on_growth`.
                self._engine.dispatcher.hurry()
            if self._when_full == "raise":
                raise PoolTimeout(f"the writer is full, with {count_rows(flow.stats().pending)} pending")
            if self._when_full == "drop":
                flow.dropped += 1
                if monotonic() > self._warned_at + _DROP_WARNING_INTERVAL:
                    self._warned_at = monotonic()
                    log.warning("the writer is full, and has dropped %s so far", count_rows(flow.dropped))
                return True
            if self._reporter.is_calling:  # It would wait for the room that its own report takes.
                self.limit = self.log.size + size
            elif wait:
                flow.progress.wait()
            else:
                self._wanted = size
                return False
            return None

    def _patience(self, deadline: float) -> float:
        """How long nothing may move. Only a wait without a deadline needs such a bound."""
        settings = self._settings
        return settings.retry_timeout + settings.request_timeout if deadline == math.inf else math.inf

    def _drain(self, written: int, deadline: float) -> None:
        if not self._engine.drain(written, deadline, self._patience(deadline)):
            raise self._engine.why_not_drained(written)

    def _make_durable(self, written: int, deadline: float) -> None:
        checkpoints = Checkpoints(self._client.caller)
        until = None if deadline == math.inf else deadline
        checkpoints.require(until)
        for _ in range(_MOST_CHECKPOINTS):
            self._drain(written, deadline)
            began = monotonic()
            if checkpoints.take(until):
                return self._engine.note_durable(began)
        raise OutcomeUnknown("the rows are stored, but connections kept breaking around the FLUSH")

    def _raise_failures(self) -> None:
        if not self._reporter.is_calling and (error := self._reporter.collect().as_error()):
            raise error

    def _close(self, deadline: float, patience: float) -> None:
        flow = self._flow
        with flow.lock:
            flow.is_closed = True
            flow.rebalance()
        # A second closer waits for the first, except in a callback that the first is waiting for.
        seconds = 0 if self._reporter.is_calling else min(deadline - monotonic(), threading.TIMEOUT_MAX)
        if not self._closing.acquire(timeout=max(seconds, 0)):
            return
        try:
            if not self._engine.is_finished:
                self._engine.drain(flow.written, deadline, patience)
                self._engine.finish()
            self._raise_failures()
        finally:
            self._closing.release()

    def _at_exit(self) -> None:
        try:
            self._close(monotonic() + CLOSE_TIMEOUT, EXIT_PATIENCE)
        except WriteError as error:
            log.error("at exit, %s", error)

    def _after_fork(self) -> None:
        """The rows so far are the parent's to send, and so is the spool."""
        is_closed = self._flow.is_closed
        if self._spool:
            self._spool.abandon()
            self._spool, is_closed = None, True
            self._why_closed = ": its spool belongs to the parent process"
        self._engine.stop_watching()
        self.take()
        self._assemble()
        self._flow.is_closed = is_closed
        self._flow.rebalance()


def _deadline(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout}")
    return math.inf if timeout is None else monotonic() + timeout
