"""Sends prepared batches by one method or the other, in order, and again after a lost connection."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Literal

from iotpool.client import Client
from iotpool.cluster.executor import PinnedExecutor
from iotpool.cluster.flush import Checkpoints
from iotpool.data.batch import Batch
from iotpool.errors import DataError, OutcomeUnknown, ServerError
from iotpool.frame.bulk import BulkSender
from iotpool.ingest.sender import Pipeline
from iotpool.schema.cast import Prepared
from iotpool.schema.rejected import RejectedCells
from iotpool.tsfile.thresholds import too_far, too_small

log = logging.getLogger("iotpool.frame")

Durable = bool | Literal["if_allowed"]

_HELD_BYTES = 2**26
_BATCH_BYTES = 2048


class BulkWrite:
    """One bulk write, by tablets or TsFiles, fed from one thread.

    ``on_done`` is called in that thread, once for every row that was sent, with parts of the batches
    that were given and the cells of them that were not stored.
    """

    def __init__(
        self,
        client: Client,
        *,
        method: str,
        durable: Durable,
        on_done: Callable[[Sequence[Batch], list[RejectedCells]], None],
    ) -> None:
        self._client, self._wanted, self._on_done = client, method, on_done
        self._checkpoints = Checkpoints(client.caller)
        if durable and durable != "if_allowed":
            self._checkpoints.require()
        self._flushes = bool(durable) and self._checkpoints.allowed
        sessions = client.caller.settings.pool_size * len(client.caller.cluster.nodes)
        self._width = 1 if isinstance(client.caller, PinnedExecutor) else sessions
        self._pipeline = Pipeline(client.inserter, self._width, on_done)
        self._held: deque[tuple[Sequence[Batch], int]] = deque()
        self._held_bytes = 0
        self._forgot = self._mending = False
        self.exposed = False
        """Whether a connection was lost after rows that are not durable had been let go of."""
        self._bulk: BulkSender | None = None
        self._loading = self._loaded = False
        self._objection = "it was asked for" if method == "tablets" else ""
        self._points = 0

    @property
    def method(self) -> str:
        return "tsfile" if self._loaded else "tablets"

    @property
    def reason(self) -> str:
        if not self._loaded:
            return self._objection or "there was nothing to send"
        why = "it was asked for" if self._wanted == "tsfile" else "it is quicker, and queries cannot tell"
        return f"{why}; some rows went as tablets: {self._objection}" if self._objection else why

    @property
    def durable(self) -> bool:
        """Whether all that was sent would survive a crash."""
        return not self._held and not self._forgot

    @property
    def in_doubt(self) -> bool:
        """Whether a crash may have undone what was acknowledged since the last checkpoint."""
        return not self.durable and (self.exposed or self._mending or self._checkpoints.interrupted)

    def plan(self, batches: Sequence[Batch]) -> None:
        """For a dry run: choose the method as `send` would, and send nothing."""
        self._loaded |= self._choose(batches) is not None

    def _choose(self, batches: Sequence[Batch]) -> BulkSender | None:
        """The sender of TsFiles if these batches are to go that way. Changes nothing on the server."""
        if self._wanted == "tablets":
            return None
        must_gain = self._wanted == "auto"
        objection = None
        if must_gain and self._bulk is None:
            objection = too_small(batches, False) or too_far(batches, self._client.caller, self._points)
        self._points += sum(batch.points() for batch in batches)
        if objection is None:
            self._bulk = self._bulk or BulkSender(self._client, self._on_loaded, self._on_file_refused)
            objection = self._bulk.objection(batches, must_gain)
        if objection is None:
            return self._bulk
        if not must_gain:
            raise DataError(f"method='tsfile' cannot be used: {objection}")
        self._objection = objection
        return None

    def send(self, prepared: Prepared) -> None:
        if not (batches := prepared.batches):
            return
        bulk = self._choose(batches)
        if self._loading != (bulk is not None):
            self.drain()
        if bulk is not None:
            if self._held:  # Sending these again later would undo the file.
                self.drain()
                self._flush()
            self._loading = True
            bulk.submit(batches)
        elif self._client.inserter.found(prepared):
            self._cast_again_and_send(batches)
        else:
            self._send_tablets(batches, self._pipeline)
        if prepared.creates:  # The next lookup would take a series that is still being made for missing.
            self.drain()

    def drain(self) -> None:
        if self._loading and self._bulk is not None:
            self._bulk.drain()
            self._loading = False
        self._pipeline.drain()

    def checkpoint(self) -> bool:
        """Wait until all is acknowledged and, if that was asked for and is allowed, durable."""
        self.drain()
        if self._held and self._flushes:
            self._flush()
        elif self._held and self._checkpoints.interrupted:
            self._checkpoints = Checkpoints(self._client.caller)
            self._resend()
        return self.durable

    def send_all_again(self, windows: Iterable[Sequence[Batch]]) -> None:
        """After a checkpoint, for a caller that still has all its rows."""
        self._repeat(windows)
        self.exposed = False

    def close(self) -> None:
        self._forgot |= bool(self._held)
        self._held.clear()
        if self._bulk is not None:
            self._bulk.close()
            self._bulk = None

    def _on_loaded(self, parts: Sequence[Batch], refusals: list[RejectedCells]) -> None:
        self._loaded = True
        self._on_done(parts, refusals)

    def _on_file_refused(self, parts: Sequence[Batch], reason: str) -> None:
        if self._wanted == "tsfile":
            raise ServerError(reason)
        self._loading, self._objection = False, reason
        self._client.schema.forget(parts)
        self._cast_again_and_send(parts)

    def _cast_again_and_send(self, batches: Sequence[Batch]) -> None:
        """Another client may have given a series another type, into which the server would cast tablets."""
        prepared = self._client.inserter.prepare(batches)
        if not (rejected := prepared.refusals):
            self._send_tablets(prepared.batches, self._pipeline)
            return
        self._pipeline.drain()
        pipeline = Pipeline(self._client.inserter, self._width, lambda _, refused: rejected.extend(refused))
        self._send_tablets(prepared.batches, pipeline)
        pipeline.drain()
        self._on_done(batches, rejected)

    def _send_tablets(self, batches: Sequence[Batch], pipeline: Pipeline) -> None:
        size = sum(
            _BATCH_BYTES + batch.rows * (8 + sum(column.mean_size() for column in batch.columns))
            for batch in batches
        )
        if self._held and self._held_bytes + size > _HELD_BYTES:
            self._make_room(size)
        self._held.append((batches, size))
        self._held_bytes += size
        pipeline.submit_all(self._client.inserter.requests(batches))

    def _make_room(self, size: int) -> None:
        if self._flushes or self._checkpoints.interrupted:
            self.checkpoint()
        while self._held and self._held_bytes + size > _HELD_BYTES:
            self._held_bytes -= self._held.popleft()[1]
            self._forgot = True

    def _flush(self) -> None:
        for batches, _ in () if self._client.table_model else self._held:
            for path in {path for batch in batches for path in batch.device_keys()}:
                self._checkpoints.wrote(path)
        deadline = None
        self._mending = True
        while not self._checkpoints.take():
            if deadline is not None and monotonic() > deadline:
                raise OutcomeUnknown("connections kept being lost, so the rows could not be made durable")
            deadline = deadline or monotonic() + self._client.caller.settings.retry_timeout
            self._resend()
        self._held.clear()
        self._held_bytes, self._mending = 0, False
        self._on_done([], [])

    def _resend(self) -> None:
        log.info("a connection was lost; sending again the rows that a crash may have undone")
        self.exposed |= self._forgot
        self._repeat(batches for batches, _ in self._held)

    def _repeat(self, windows: Iterable[Sequence[Batch]]) -> None:
        inserter, self._mending = self._client.inserter, True
        pipeline = Pipeline(inserter, self._width, lambda group, refusals: None)
        for batches in windows:
            pipeline.submit_all(inserter.requests(batches))
        pipeline.drain()
        self._mending = self._flushes
