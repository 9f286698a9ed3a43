"""Stores a log's rows as tablets, and says which of them failed for good."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from iotpool.client import Client
from iotpool.cluster.executor import Executor
from iotpool.data.accumulate import RowLog, Sheets
from iotpool.data.batch import Batch
from iotpool.errors import AuthError, DataError, PoolClosed
from iotpool.ingest.inserter import Inserter
from iotpool.protocol.status import INTERNAL_ERROR, SEVERAL_ERRORS, UNCLASSIFIED
from iotpool.writer.failures import Fault, is_passing

# What a server that is shutting down may say of rows that have nothing wrong with them.
_UNCLASSIFIED = frozenset({UNCLASSIFIED, SEVERAL_ERRORS, INTERNAL_ERROR})

Outcome = tuple[dict[int, Fault], int]
"""The rows that failed for good, and the number of duplicates."""
Look = Callable[[Sequence[Batch]], None]


class Storer:
    def __init__(self, client: Client) -> None:
        self._table = client.table_model
        self._caller = _RevocableExecutor(client.caller.settings, client.caller.cluster)
        self._inserter = Inserter(self._caller, client.schema)

    def revoke(self) -> None:
        """No insert leaves from now on. One that is being retried would else undo what is written next."""
        self._caller.is_revoked = True

    def connect(self) -> None:
        """Connecting anew counts as an interruption, so it must come before their count is noted."""
        while not self._caller.reachable_nodes():
            # A session whose socket has died is still lent if it was in use a moment ago.
            with closing(self._caller.pin()) as session:
                if session.connection and session.connection.channel.hung_up():
                    session.abandon()
                else:
                    return

    def store(self, rows: RowLog, is_last_try: bool, look: Look | None = None) -> Outcome:
        """Raises if another try may fare better. ``look`` sees the batches before they leave."""
        interruptions = self._caller.interruptions
        if bad_times := rows.retime(self._caller.server.precision):
            others = np.array([row not in bad_times for row in range(rows.rows)])
            faults, duplicates = self._store_apart(rows, [others], is_last_try, look)
            return faults | {row: Fault(error) for row, error in bad_times.items()}, duplicates
        try:
            sheets = Sheets(rows, table=self._table)
            if look:
                look(sheets.batches)
            refusals = self._inserter.write(sheets.batches)
        except Exception as error:
            # A lookup can fail in many ways while a server starts or stops, so only time tells.
            if is_passing(error) or not (is_last_try or isinstance(error, AuthError)):
                raise
            targets = sorted({origin[0] for origin in rows.origins})
            if len(targets) == 1:
                return {row: Fault(error) for row in range(rows.rows)}, 0
            first = np.array([origin[0] < targets[len(targets) // 2] for origin in rows.origins])
            first = first[rows.heads()[1]]
            return self._store_apart(rows, [first, ~first], is_last_try, look)
        faults = {}
        for refusal in refusals:
            if isinstance(refusal.error, DataError):
                refusal.error.row = None  # a row of a batch, which the user never saw
            elif refusal.error.code in _UNCLASSIFIED and self._caller.interruptions != interruptions:
                raise refusal.error
            for row in sheets.log_rows(refusal.batch, refusal.rows).tolist():
                fault = faults.setdefault(row, Fault(refusal.error))
                fault.columns += refusal.batch.names
        return faults, _count_duplicates(sheets)

    def _store_apart(
        self, rows: RowLog, shares: list[NDArray[np.bool_]], is_last_try: bool, look: Look | None
    ) -> Outcome:
        faults, duplicates = {}, 0
        for share in shares:
            numbers = np.flatnonzero(share).tolist()
            failed, count = self.store(rows.select(share), is_last_try, look)
            faults.update({numbers[row]: fault for row, fault in failed.items()})
            duplicates += count
        return faults, duplicates


class _RevocableExecutor(Executor):
    is_revoked = False

    def require_writable(self) -> None:
        if self.is_revoked:
            raise PoolClosed("the writer is closed")


def _count_duplicates(sheets: Sheets) -> int:
    rows = [sheets.log_rows(batch, _overwriting_rows(batch)) for batch in sheets.batches if batch.repeats]
    return len(np.unique(np.concatenate(rows))) if rows else 0


def _overwriting_rows(batch: Batch) -> NDArray[np.int32]:
    rows = batch.row_numbers()
    starts = np.diff(batch.times[rows], prepend=0) != 0
    starts[batch.runs[:, 1]] = True
    points = np.cumsum(starts)
    overwrites = np.zeros(len(rows), np.bool_)
    for column in batch.columns:
        present = np.flatnonzero(column.present()[rows])
        overwrites[present[1:]] |= np.diff(points[present]) == 0
    return rows[overwrites]
