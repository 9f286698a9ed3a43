"""Compares acknowledged rows with what the server holds, and tells a crash from other clients' changes."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool.client import Client
from iotpool.data.accumulate import RowLog, Sheets, device_of
from iotpool.data.batch import Batch
from iotpool.data.time import PER_SECOND
from iotpool.errors import AuthError, Error
from iotpool.schema.cache import targets_of
from iotpool.schema.cast import conform
from iotpool.writer.failures import is_passing
from iotpool.writer.readback import read_back

log = logging.getLogger("iotpool.writer")

Mask = NDArray[np.bool_]
Priors = dict[tuple[Hashable, int], dict[str, Any]]
"""For a device and a time, the values that were there before ours."""

_CELLS_AT_ONCE = 100_000


class Audit:
    """Masks have an entry for each row of ``log``.

    Each of ``priors`` comes with the first row that was sent after they were seen.
    ``early`` rows were acknowledged before the first lost connection. ``rewrites`` went to times that may
    have had values. With ``is_last_try``, rows that the server fails to show count as unreadable.
    """

    def __init__(
        self,
        client: Client,
        log: RowLog,
        *,
        early: Mask,
        rewrites: Mask,
        priors: Iterable[tuple[int, Priors]],
        is_last_try: bool,
    ) -> None:
        self.log = log
        self._client, self._early, self._rewrites, self._is_last_try = client, early, rewrites, is_last_try
        self._times, origins = log.heads()
        numbers: dict[Hashable, int] = {}
        of_origin = [numbers.setdefault(device_of(origin), len(numbers)) for origin in log.origins]
        self._devices, self._device_count = np.array(of_origin, np.int64)[origins], len(numbers)
        self._priors: dict[tuple[int | None, int], list[tuple[int, dict[str, Any]]]] = defaultdict(list)
        for row, seen in priors:
            for (device, time), values in seen.items():
                self._priors[numbers.get(device), time].append((row, values))
        self._missing = np.zeros(log.rows, np.bool_)  # it has no value, or the one from before ours
        self._changed = np.zeros(log.rows, np.bool_)  # it has a value that we never saw
        self._unknown = np.zeros(log.rows, np.bool_)
        self._has_value = np.zeros(log.rows, np.bool_)  # it was compared, and is more than nulls
        self._gone: dict[int, tuple[str, ...]] = {}

    def gone_cells(self) -> dict[int, tuple[str, ...]]:
        """For each row, the fields that are not shown to have our value."""
        self._compare(np.ones(self.log.rows, np.bool_))
        return self._gone

    @property
    def found_missing(self) -> bool:
        return bool(self._missing.any())

    def rows_to_resend(self, *, was_down: bool, old: int = 0) -> Mask:
        """Each device's rows from its first lost one.

        The first ``old`` rows have had time to expire or be deleted, so only a lost end counts among them.
        """
        self._compare_enough()
        numbers = np.arange(self.log.rows)
        lost = self._missing | (self._unknown & was_down & (numbers >= old))
        if self.found_missing:
            intact = self._early & self._has_value & ~(self._missing | self._changed)
            last_intact = np.full(self._device_count, -1)
            np.maximum.at(last_intact, self._devices[intact], numbers[intact])
            is_at_end = numbers > last_intact[self._devices]
            # There was a crash, so a strange value may be the one that a lost row should have replaced.
            lost |= self._changed & (self._rewrites | is_at_end)
            lost &= is_at_end | (numbers >= old)
        first_lost = np.full(self._device_count, self.log.rows)
        np.minimum.at(first_lost, self._devices[lost], numbers[lost])
        return numbers >= first_lost[self._devices]

    def _compare_enough(self) -> None:
        """A crash takes the end of a region's log. Where that end is there, a gap is somebody's deletion."""
        done = self._last_of_each_day() | ~self._early | self._of_devices(self._unordered())
        done |= self._rewrites.any()
        self._compare(done)
        if not self.found_missing:
            proves_nothing = done & (self._changed | ~self._has_value)
            more = ~done & self._of_devices(proves_nothing)
            self._compare(more)
            done |= more
        if self.found_missing:
            self._compare(~done)

    def _of_devices(self, rows: Mask) -> Mask:
        """All rows of the devices that have one of these."""
        return np.isin(self._devices, self._devices[rows])

    def _unordered(self) -> Mask:
        order = np.argsort(self._devices, kind="stable")
        times, unordered = self._times[order], np.zeros(self.log.rows, np.bool_)
        unordered[order[1:]] = (np.diff(self._devices[order]) == 0) & (times[1:] <= times[:-1])
        return unordered

    def _last_of_each_day(self) -> Mask:
        """Of each device's early rows. Other days may be in other regions, each with a log of its own."""
        rows = np.flatnonzero(self._early)
        rows = rows[np.argsort(self._devices[rows], kind="stable")]
        days = self._times[rows] // (86_400 * PER_SECOND[self._client.caller.server.precision])
        last = np.zeros(self.log.rows, np.bool_)
        last[rows[:-1]] = (np.diff(self._devices[rows]) != 0) | (np.diff(days) != 0)
        last[rows[-1:]] = True
        return last

    def _compare(self, rows: Mask) -> None:
        """In slices of time, which keeps memory small and all writes of one point together."""
        times = np.sort(self._times[rows])
        width = max([len(names) for names, _, _ in self.log.layouts], default=1)
        starts = np.unique(times[:: max(_CELLS_AT_ONCE // max(width, 1), 100)])
        slices = np.searchsorted(starts, self._times, side="right")
        for number in range(1, len(starts) + 1):
            self._compare_slice(rows & (slices == number))

    def _compare_slice(self, wanted: Mask) -> None:
        client, numbers = self._client, np.flatnonzero(wanted)
        sheets = Sheets(self.log.select(wanted), table=client.table_model)
        order = numbers[np.lexsort((self._times[numbers], self._devices[numbers]))]
        same = (np.diff(self._devices[order]) == 0) & (np.diff(self._times[order]) == 0)
        repeated = {*order[1:][same].tolist(), *order[:-1][same].tolist()}
        histories = defaultdict(list)
        for batch, stored in self._read(sheets):
            own = batch.row_numbers()
            rows = numbers[sheets.log_rows(batch, own)].tolist()
            if stored is None:
                self._unknown[rows] = True
                self._gone.update({row: self._gone.get(row, ()) + batch.names for row in rows})
                continue
            filled = np.any([column.present()[own] for column in batch.columns], axis=0)
            self._has_value[np.compress(filled, rows)] = True
            lengths = (batch.runs[:, 2] - batch.runs[:, 1]).tolist()
            keys = [
                key for key, length in zip(batch.device_keys(), lengths, strict=True) for _ in range(length)
            ]
            values = zip(*[map(column.value, own.tolist()) for column in batch.columns], strict=True)
            nothing = (None,) * len(batch.names)
            for row, key, time, ours in zip(rows, keys, batch.times[own].tolist(), values, strict=True):
                theirs = stored.get((key, time), nothing)
                if ours != theirs or row in repeated:
                    device = int(self._devices[row])
                    for name, value, found in zip(batch.names, ours, theirs, strict=True):
                        if value is not None:
                            histories[device, time, name].append((row, value, found))
        for (device, time, name), writes in histories.items():
            self._judge(name, sorted(writes), self._priors.get((device, time), ()))

    def _judge(
        self, name: str, writes: list[tuple[int, Any, Any]], priors: Iterable[tuple[int, dict[str, Any]]]
    ) -> None:
        """``writes`` has (row, our value, the server's) for each time that we wrote one point."""
        found = writes[0][2]
        kept = max((index + 1 for index, (_, value, _) in enumerate(writes) if value == found), default=0)
        if kept == len(writes):
            return
        # A value that was seen only after our last write is somebody's correction.
        was_before = any(row <= writes[-1][0] and values.get(name) == found for row, values in priors)
        if kept or found is None or was_before:
            self._missing[writes[kept][0]] = True
        else:
            self._changed[writes[0][0]] = True
        for row, _, _ in writes[kept:]:
            self._gone[row] = (*self._gone.get(row, ()), name)

    def _read(self, sheets: Sheets) -> Iterator[tuple[Batch, dict[tuple[Any, int], tuple[Any, ...]] | None]]:
        """Each batch in its series' types, with the server's rows, or None if those cannot be read."""
        client = self._client
        client.schema.forget(sheets.batches)
        try:
            entries, _ = client.schema.entries_for(client.caller, sheets.batches)
        except Error as error:
            self._bear(error)
            yield from ((batch, None) for batch in sheets.batches)
            return
        for batch in conform(sheets.batches, entries, client.caller.server.frame_limit).batches:
            try:
                yield batch, read_back(client, batch, entries[targets_of(batch)[0]].series)
            except Error as error:
                self._bear(error)
                yield batch, None

    def _bear(self, error: Error) -> None:
        """Raises, unless it is no use asking again."""
        if not (self._is_last_try or (isinstance(error, AuthError) and not is_passing(error))):
            raise error
        log.log(
            logging.WARNING if self._is_last_try else logging.INFO,
            "the server does not say whether it still has some acknowledged rows: %s",
            error,
        )
