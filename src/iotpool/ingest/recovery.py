"""Compares the log with the server: restores what is certainly lost, and reports what is doubtful.

A crash takes the end of a region's writes, and another client may have corrected or deleted rows. Only the
last logged value of a cell counts. Where the server does not have it:

- If the server has nothing there, or an earlier value of ours, and no later row of the device has survived,
  the cell is lost, and is resent.
- If a later row proves that our write survived, somebody has changed the cell since, and it stays as it is.
- Otherwise it is doubtful. A value that is not ours may be a correction, or what our lost write replaced.

A row proves that only if it is new: one that was sent a second time is there whether it survived or not.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.dedupe import take
from iotpool.cluster.retry import is_transient
from iotpool.data.batch import Batch, Column
from iotpool.data.names import device_identity
from iotpool.data.time import PER_SECOND
from iotpool.data.types import DataType
from iotpool.errors import AuthError, OutcomeUnknown, ServerError, counted
from iotpool.ingest.failures import KEPT_ROWS, FailedRow, Failure
from iotpool.ingest.inserter import Inserter
from iotpool.ingest.logged_rows import to_batches
from iotpool.ingest.unflushed import LogEntry, Owner, UnflushedLog
from iotpool.protocol.status import EXPIRED
from iotpool.schema.readback import DIFFERENT, NULL, SAME, stored_cells

log = logging.getLogger("iotpool.recovery")

BLIND_SECONDS = 600.0
"""How much of its log is resent for a user who may not read."""

# Further verdicts on a cell: its series is gone, the user may not read it, or the server fails to show it.
_GONE, _HIDDEN, _UNKNOWN = 3, 4, 5
_ROW = ""  # In a table a row of nulls is a row. It counts as a cell of this name.

_Mask = NDArray[np.bool_]
_Positions = NDArray[np.int64]
InserterFor = Callable[[str | None, Owner], Inserter]
"""Gives an inserter for a database, whose writes are logged under an owner."""


class _Cells(NamedTuple):
    """The last logged value of each device and time, for one field name."""

    positions: _Positions
    verdicts: NDArray[np.uint8]
    has_earlier_value: _Mask
    """Whether the server has a value that we wrote there before."""
    all_positions: _Positions
    """Those of the earlier values too. ``cell_numbers`` has the cell of each."""
    cell_numbers: _Positions


class Recovery:
    """One comparison of the whole log with the server. Nobody else may write meanwhile.

    With ``is_last_try``, rows that the server keeps failing to show are doubtful.
    """

    def __init__(
        self, unflushed: UnflushedLog, inserter_for: InserterFor, precision: str, *, is_last_try: bool
    ) -> None:
        self._inserter_for, self._is_last_try = inserter_for, is_last_try
        self._entries = [entry for entry in unflushed.entries() if entry.request]
        self._batches, self._starts = to_batches(self._entries)
        self._precision = precision
        self._ticks_a_second, self._began_at = PER_SECOND[precision], unflushed.began_at
        self._times, self._devices = np.zeros((2, self._starts[-1]), np.int64)
        self._is_in_new_series = np.zeros(len(self._times), np.bool_)
        self._number_devices(unflushed.created())
        found = defaultdict(list)
        for batch in self._batches:
            for name, positions, verdicts in self._read_back(batch):
                found[name].append((positions, verdicts))
        self._cells = {name: self._last_values(name, parts) for name, parts in found.items()}

    def forget_deleted(self) -> None:
        """After a statement of the pool with no restart around it, what is missing was deleted."""
        unread = np.zeros(len(self._times), np.bool_)
        changed: set[Owner] = set()
        for name, cells in self._cells.items():
            changed |= self._void(name, np.isin(cells.verdicts, (NULL, _GONE)))
            unread[cells.positions[cells.verdicts >= _HIDDEN]] = True
        still_doubtful = set(self._entry_numbers(np.flatnonzero(unread)).tolist())
        for number, entry in enumerate(self._entries):
            entry.may_be_deleted = number in still_doubtful
            if entry.may_be_deleted:
                changed.add(entry.owner)
        for owner in changed:
            owner.on_deleted()

    def restore(self, *, is_cluster: bool) -> None:
        """After a restart. What is resent enters the log again, so a second crash cannot take it.

        In a cluster a later row proves nothing, since a replica may have taken it after the crash.
        """
        survivors = self._surviving_rows() & (not is_cluster)
        is_new = self._new_rows()
        has_later_row = self._has_later(survivors, self._devices)
        # Other days may lie in other regions, each with a log of its own.
        days = np.unique(self._times // (86_400 * self._ticks_a_second), return_inverse=True)[1]
        has_survived = is_new & self._has_later(survivors & is_new, self._devices * len(days) + days)
        had_no_value = self._is_in_new_series & self._is_first_request_of_device()
        is_in_progress = self._by_row(lambda entry: entry.owner.is_in_progress)
        may_be_deleted = self._by_row(lambda entry: entry.may_be_deleted)
        acknowledged_at = self._by_row(lambda entry: entry.acknowledged_at)
        latest = acknowledged_at[self._by_row(lambda entry: entry.is_before_restart)].max(initial=0)
        is_recent = acknowledged_at >= latest - BLIND_SECONDS

        lost, doubtful, settled, unchecked = {}, {}, {}, set()
        for name, cells in self._cells.items():
            rows, verdicts = cells.positions, cells.verdicts
            is_foreign = (verdicts == DIFFERENT) & ~cells.has_earlier_value
            is_missing = (verdicts == NULL) | ((verdicts == DIFFERENT) & ~is_foreign)
            is_lost = (is_missing & ~has_later_row[rows]) | ((verdicts == _HIDDEN) & is_recent[rows])
            is_lost = (is_lost & ~may_be_deleted[rows]) | (is_in_progress[rows] & (verdicts != SAME))
            was_changed = (verdicts == _GONE) | (is_foreign & had_no_value[rows])
            was_changed |= (is_foreign | is_missing) & has_survived[rows]
            settled[name] = (verdicts != SAME) & ~is_lost
            is_unchecked = settled[name] & (verdicts == _HIDDEN)
            unchecked.update(self._entry_numbers(rows[is_unchecked]).tolist())
            lost[name], doubtful[name] = rows[is_lost], rows[settled[name] & ~was_changed & ~is_unchecked]
            if (settled[name] & (verdicts == _GONE)).any():
                log.warning("rows of the field %r are not restored, since their series is gone", name)

        for batch in self._parts(doubtful):
            reason = (
                "the server has restarted, and does not show these rows as they were written. A crash may"
                " have taken them, or another client changed them; to be sure, write them again"
            )
            self._report(batch, np.arange(batch.rows), OutcomeUnknown(reason))
        for owner in {self._entries[number].owner for number in unchecked}:
            reason = (
                "the server has restarted, and may have lost acknowledged rows that are too old to be resent"
                " unseen. To guard against this, write as a user who may read or FLUSH"
            )
            owner.on_failure(Failure(OutcomeUnknown(reason)))
        for name, cells_to_forget in settled.items():
            self._void(name, cells_to_forget)
        for batch in self._parts(lost):
            self._resend(batch)
        for name, positions in lost.items():  # They are in the log again, where they count as new.
            self._strike(name, positions)

    def _number_devices(self, created: Mapping[str, frozenset[str]]) -> None:
        numbers: dict[Hashable, int] = {}
        for batch in self._batches:
            devices, source = batch.devices, batch.source
            keys = [(source.database, devices.table, _identity(batch, key)) for key in devices.keys]
            targets = devices.keys if devices.table is None else [devices.table] * len(keys)
            own = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
            is_new = np.array(
                [created.get(target, frozenset()).issuperset(batch.names) for target in targets]
            )
            self._times[source.positions] = batch.times
            self._devices[source.positions] = own[source.device_numbers]
            self._is_in_new_series[source.positions] = is_new[source.device_numbers]

    def _read_back(self, batch: Batch) -> Iterator[tuple[str, _Positions, NDArray[np.uint8]]]:
        """For each field, the positions of the rows that have a value, and the verdict on each."""
        present = {name: column.present() for name, column in zip(batch.names, batch.columns, strict=True)}
        if batch.devices.table is not None:
            present[_ROW] = ~np.any(list(present.values()), axis=0)
        try:
            verdicts = self._verdicts(batch)
        except ServerError as error:
            if is_transient(error) or not (isinstance(error, AuthError) or self._is_last_try):
                raise
            verdict = _HIDDEN if isinstance(error, AuthError) else _UNKNOWN
            verdicts = dict.fromkeys(present, np.full(batch.rows, verdict, np.uint8))
        for name, rows in present.items():
            yield name, batch.source.positions[rows], verdicts[name][rows]

    def _verdicts(self, batch: Batch) -> dict[str, NDArray[np.uint8]]:
        inserter = self._inserter_for(batch.source.database, batch.source.owner)
        stored = stored_cells(inserter.executor, inserter.schema, batch)
        exists = np.zeros((batch.rows, len(batch.names)), np.bool_)
        exists[batch.row_numbers()] = np.repeat(stored.exists, batch.runs[:, 2] - batch.runs[:, 1], axis=0)
        verdicts = {
            name: np.where(exists[:, index], stored.compare(name, batch.columns[index]), _GONE)
            for index, name in enumerate(batch.names)
        }
        verdicts[_ROW] = np.where(stored.has_row, SAME, np.where(exists.all(axis=1), NULL, _GONE))
        return verdicts

    def _last_values(self, name: str, parts: Sequence[tuple[_Positions, NDArray[np.uint8]]]) -> _Cells:
        positions, verdicts = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        void = [
            start + entry.void[name]
            for entry, start in zip(self._entries, self._starts, strict=False)
            if entry.void and name in entry.void
        ]
        order = np.lexsort((positions, self._times[positions], self._devices[positions]))
        if void:
            order = order[~np.isin(positions[order], np.concatenate(void))]
        positions, verdicts = positions[order], verdicts[order]
        is_last = np.ones(len(positions), np.bool_)
        is_last[:-1] = (np.diff(self._devices[positions]) != 0) | (np.diff(self._times[positions]) != 0)
        cell_numbers: _Positions = np.cumsum(is_last) - is_last
        has_earlier_value = np.zeros(np.count_nonzero(is_last), np.bool_)
        has_earlier_value[cell_numbers[~is_last & (verdicts == SAME)]] = True
        return _Cells(positions[is_last], verdicts[is_last], has_earlier_value, positions, cell_numbers)

    def _surviving_rows(self) -> _Mask:
        """Rows from before the restart that the server has whole, and not from another write of ours."""
        has_value, is_spoiled = np.zeros((2, len(self._times)), np.bool_)
        for cells in self._cells.values():
            has_value[cells.positions[~cells.has_earlier_value]] = True
            is_spoiled[cells.positions[cells.verdicts != SAME]] = True
        return np.asarray(has_value & ~is_spoiled & self._by_row(lambda entry: entry.is_before_restart))

    def _new_rows(self) -> _Mask:
        """Rows that are in order of time, in a series or at a time that is younger than the log."""
        seconds = self._times / self._ticks_a_second
        is_live = (self._began_at <= seconds) & (seconds <= self._by_row(lambda entry: entry.acknowledged_at))
        order, ranks = self._ranks(self._devices)
        is_in_order = np.ones(len(order), np.bool_)
        is_in_order[order[1:]] = ranks[1:] > np.maximum.accumulate(ranks)[:-1]
        return np.asarray(is_in_order & (is_live | self._is_in_new_series))

    def _has_later(self, among: _Mask, groups: _Positions) -> _Mask:
        """For each row, whether one of ``among`` in its group is later both in the log and in time."""
        order, ranks = self._ranks(groups, descending=True)
        highest_from_here = np.maximum.accumulate(np.where(among[order], ranks, ranks.min(initial=0))[::-1])
        has_later = np.zeros(len(order), np.bool_)
        has_later[order] = highest_from_here[::-1] > ranks
        return has_later

    def _ranks(self, groups: _Positions, *, descending: bool = False) -> tuple[_Positions, _Positions]:
        """The rows by group and then by position, and for each a number that orders by group and time."""
        groups = np.unique(groups, return_inverse=True)[1]
        order = np.argsort(-groups if descending else groups, kind="stable")
        return order, (groups * len(order) + np.unique(self._times, return_inverse=True)[1])[order]

    def _is_first_request_of_device(self) -> _Mask:
        requests = self._entry_numbers(np.arange(len(self._times)))
        _, first_rows = np.unique(self._devices, return_index=True)
        is_first: _Mask = requests == requests[first_rows][self._devices]
        return is_first

    def _by_row(self, value: Callable[[LogEntry], Any]) -> NDArray[Any]:
        return np.repeat([value(entry) for entry in self._entries], np.diff(self._starts))

    def _entry_numbers(self, positions: _Positions) -> _Positions:
        return np.searchsorted(self._starts, positions, side="right") - 1

    def _void(self, name: str, chosen: _Mask) -> set[Owner]:
        """Strikes these cells from the log, with their earlier values. Returns whose they were."""
        cells = self._cells[name]
        return self._strike(name, cells.all_positions[chosen[cells.cell_numbers]])

    def _strike(self, name: str, positions: _Positions) -> set[Owner]:
        positions = np.sort(positions)
        numbers, firsts = np.unique(self._entry_numbers(positions), return_index=True)
        for number, own in zip(numbers.tolist(), np.split(positions, firsts)[1:], strict=True):
            entry = self._entries[number]
            entry.void = void = entry.void or {}
            void[name] = np.union1d(void.get(name, own[:0]), own - self._starts[number])
        return {self._entries[number].owner for number in numbers.tolist()}

    def _parts(self, chosen: Mapping[str, _Positions]) -> Iterator[Batch]:
        """Batches with only these cells."""
        masks = {name: np.zeros(len(self._times), np.bool_) for name, rows in chosen.items() if len(rows)}
        for name, mask in masks.items():
            mask[chosen[name]] = True
        for batch in self._batches:
            source = batch.source
            wanted = {name: masks[name][source.positions] for name in (*batch.names, _ROW) if name in masks}
            rows = np.flatnonzero(np.any(list(wanted.values()), axis=0)).astype(np.int32)
            if len(rows):
                columns = [
                    take(
                        column, np.where(wanted[name][rows] if name in wanted else False, rows, np.int32(-1))
                    )
                    for name, column in zip(batch.names, batch.columns, strict=True)
                ]
                times, devices = batch.times[rows], source.device_numbers[rows]
                yield Batch(
                    batch.devices, times, batch.names, columns, devices, aligned=batch.aligned, source=source
                )

    def _resend(self, batch: Batch) -> None:
        owner = batch.source.owner
        log.warning(
            "the server has restarted and lost acknowledged rows; resending %s", counted(batch.rows, "row")
        )
        for rejected in self._inserter_for(batch.source.database, owner).write([batch]):
            if getattr(rejected.error, "code", None) != EXPIRED:  # Past its TTL, it would be gone anyway.
                is_rejected = np.isin(batch.row_numbers(), rejected.rows)
                cells = batch.select([batch.names.index(name) for name in rejected.batch.names])
                self._report(cells, np.flatnonzero(is_rejected), rejected.error)
        owner.on_resent(batch.rows)

    def _report(self, batch: Batch, places: _Positions, error: Exception) -> None:
        """``places`` count rows in the batch's own order."""
        devices = np.repeat(batch.runs[:, 0], batch.runs[:, 2] - batch.runs[:, 1])
        pairs = np.column_stack([batch.row_numbers(), devices])[places]
        for start in range(0, len(pairs), KEPT_ROWS):
            some = pairs[start : start + KEPT_ROWS]
            target = batch.devices.table or batch.devices.keys[some[0, 1]]
            rows = partial(_failed_rows, batch, some, error, self._precision)
            batch.source.owner.on_failure(Failure(error, len(some), target, rows))


def _identity(batch: Batch, key: Any) -> Hashable:
    table = batch.devices.table
    return str(key) if table is None else device_identity(table, batch.devices.tag_names, key)


def _failed_rows(batch: Batch, pairs: _Positions, error: Exception, precision: str) -> list[FailedRow]:
    devices, failed = batch.devices, []
    for row, device in pairs.tolist():
        cells = zip(batch.names, batch.columns, strict=True)
        fields = {
            name: _value(column, row, precision) for name, column in cells if column.value(row) is not None
        }
        key = devices.keys[device]
        tags = dict(zip(devices.tag_names, key, strict=True)) if devices.table else {}
        failed.append(
            FailedRow(devices.table or key, int(batch.times[row]), fields, tags, {}, (*fields,), error)
        )
    return failed


def _value(column: Column, row: int, precision: Any) -> Any:
    value = column.value(row)
    if column.type == DataType.DATE:
        return date(value // 10_000, value // 100 % 100, value % 100)
    return np.datetime64(value, precision) if column.type == DataType.TIMESTAMP else value
