"""Finds values that claim the same series and time, within a batch or anywhere in a load.

Equal values are no conflict, nor are rows that fill different columns. Of two that differ, the first
stays and the second is a `Conflict`, unless the last is to win.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.dedupe import compare, number_moments, pick_cells, shared_times
from iotpool.data.batch import Batch, Column, Devices
from iotpool.data.names import device_identity, tree_node
from iotpool.data.origin import Origin, Rows, Source, device_numbers, gather
from iotpool.data.spill import SpillFile
from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType

_DIFFERENT = 2  # as `compare` says it
_NO_SPAN = (np.iinfo(np.int64).max, np.iinfo(np.int64).min)
_NO_SPANS, _NO_EXTENTS = np.empty((0, 2), np.int64), np.empty((0, 5), np.int64)


class StoredValues(Protocol):
    """What the server holds at a batch's rows."""

    @property
    def by_type(self) -> Mapping[str, Sequence[Column]]: ...

    def compare(self, name: str, ours: Column) -> NDArray[np.uint8]: ...


ReadBack = Callable[[Batch], StoredValues | None]
"""Gives None if the user may not read."""


class Conflict(NamedTuple):
    """Cells of one column that differ from earlier ones. The twin is that of the first of ``rows``."""

    batch: Batch
    name: str
    rows: Rows
    twin_value: Any
    twin_origin: Origin
    twin_row: int

    def describe(self, time_converter: TimeConverter) -> str:
        """The series, the time, both values and both places of the first cell."""
        batch, row = self.batch, int(self.rows[0])
        series = series_text(batch.devices, batch.devices.keys[device_numbers(batch)[row]], self.name)
        column = batch.columns[batch.names.index(self.name)]

        def shown(value: Any) -> str:
            if value is None:
                return "one that this user may not read back"
            is_time = column.type == DataType.TIMESTAMP and isinstance(value, int)
            return time_text(value, time_converter) if is_time else f"{value!r:.60}"

        return (
            f"{series} has two values for {time_text(int(batch.times[row]), time_converter)}:"
            f" {shown(self.twin_value)} ({self.twin_origin.place(self.name, self.twin_row)})"
            f" and {shown(column.value(row))} ({Origin.of(batch).place(self.name, row)})"
        )


@dataclass(slots=True)
class Resolved:
    """A batch in which no device has a time twice, and what became of the duplicates."""

    batch: Batch
    conflicts: list[Conflict] = field(default_factory=list)
    resent: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    """For some columns, which cells are points that an earlier batch has given too."""


def overwriting_rows(batch: Batch, *, equal_too: bool = False) -> Rows:
    """A row number for each value that replaces a different one, or any, earlier in the batch."""
    found = [np.empty(0, np.int32)]
    if batch.repeats:
        moments, rows, _ = number_moments(batch)
        for column in batch.columns:
            holders, clashing = pick_cells(column, moments, len(rows), not equal_too)
            if equal_too:
                clashing = np.flatnonzero(column.without(holders[holders >= 0]).present()).astype(np.int32)
            found.append(clashing)
    return np.concatenate(found)


def merge_rows(
    batch: Batch, last_wins: bool, seen: Mapping[str, NDArray[np.bool_]] | None = None
) -> Resolved:
    """One row for each device and time. ``seen`` marks the cells that an earlier batch has given."""
    if not batch.repeats:
        return Resolved(batch, [], dict(seen or {}))
    moments, rows, devices = number_moments(batch)
    cells, conflicts, resent = [], [], {}
    for name, column in zip(batch.names, batch.columns, strict=True):
        holders, clashing = pick_cells(column, moments, len(rows), last_wins)
        cells.append(holders)
        if len(clashing):
            twins = holders[moments[clashing]]
            conflicts.append(_conflict(batch, name, clashing, twins, column, Origin.of(batch)))
        if seen and name in seen:
            resent[name] = seen[name][holders] & (holders >= 0)
    return Resolved(gather(batch, rows, devices, cells), conflicts, resent)


def device_identities(batch: Batch) -> list[Hashable]:
    """A key for each run that is the same in every batch, whatever the order of its tags."""
    table, names = batch.devices.table, batch.devices.tag_names
    if table is None:
        return batch.device_keys()
    return [device_identity(table, names, key) for key in batch.device_keys()]


class _Keys(NamedTuple):
    """Which points a batch has, without their values."""

    devices: NDArray[np.int64]  # the index's number for the device of each run
    bounds: NDArray[np.int64]  # where each run starts and stops in `times` and `rows`
    times: NDArray[np.int64]
    rows: Rows
    filled: dict[str, NDArray[np.uint8] | None]  # for each column a bit a row; None if it has no null
    origin_rows: Any


@dataclass(slots=True, eq=False)
class _Entry:
    """An earlier batch. Once it has left memory, its keys and columns may have places in the spill file."""

    batch: Batch | None
    again: Callable[[], Batch] | None
    source: Source | None
    devices: NDArray[np.int64] | None
    keys: _Keys | int | None = None
    columns: int | None = None


class DuplicateIndex:
    """Compares each batch of a load with all earlier ones, in memory that does not grow with their rows.

    It keeps each device's span of times, which rows that come in order never reach into. For a batch that
    does, the earlier ones near it are looked at again. Those that cannot be made again have left their
    times in a temporary file, and ``read_back`` asks the server for their values.
    """

    def __init__(self, last_wins: bool, read_back: ReadBack) -> None:
        self._last_wins, self._read_back = last_wins, read_back
        self._spill = SpillFile()
        self._entries: list[_Entry] = []
        self._released = 0  # So many entries have left memory.
        self._device_numbers: dict[Hashable, int] = {}
        self._spans = _NO_SPANS  # by device number
        self._extents = _NO_EXTENTS  # the `_extent` of each entry

    def add(self, batch: Batch, again: Callable[[], Batch] | None) -> Resolved:
        """Resolve a batch, and remember it. ``again`` makes it once more."""
        devices = twins = None
        if self._entries:  # A load of one batch pays for no index.
            self._index_latest()
            devices = self._number_devices(batch)
            twins = self._search(batch, devices)
        resolved = merge_rows(batch, self._last_wins) if twins is None else twins.resolve()
        self._entries.append(_Entry(resolved.batch, again, Origin.of(batch).source, devices))
        return resolved

    def release(self, kept: int) -> None:
        """Let go of the batches, which are being sent, but for the latest: the next often adjoin those."""
        stop = len(self._entries) - max(kept, 1)
        for entry in self._entries[self._released : max(stop, 0)]:
            entry.keys = None if entry.again else self._spill.save(self._keys(entry))
            entry.batch = entry.devices = None
            self._released += 1

    def close(self) -> None:
        self._entries = []
        self._spill.close()

    def _number_devices(self, batch: Batch) -> NDArray[np.int64]:
        known = self._device_numbers
        numbers = [known.setdefault(key, len(known)) for key in device_identities(batch)]
        self._spans = _with_room(self._spans, len(known), _NO_SPAN)
        return np.array(numbers, np.int64)

    def _index_latest(self) -> None:
        entry = self._entries[-1]
        batch = self._batch(entry)
        devices = entry.devices = self._number_devices(batch) if entry.devices is None else entry.devices
        spans, known = batch.spans(), self._spans
        known[devices, 0] = np.minimum(known[devices, 0], spans[:, 0])
        known[devices, 1] = np.maximum(known[devices, 1], spans[:, 1])
        self._extents = _with_room(self._extents, len(self._entries), 0)
        self._extents[len(self._entries) - 1] = _extent(batch, devices, spans)

    def _search(self, batch: Batch, devices: NDArray[np.int64]) -> "_Twins | None":
        """None if the batch reaches into no span."""
        spans, known = batch.spans(), self._spans[devices]
        spans[:, 0], spans[:, 1] = np.maximum(spans[:, 0], known[:, 0]), np.minimum(spans[:, 1], known[:, 1])
        if not (reaching := spans[:, 0] <= spans[:, 1]).any():
            return None
        first, last, lowest, highest, names = _extent(batch, devices[reaching], spans[reaching])
        firsts, lasts, lows, highs, their_names = self._extents[: len(self._entries)].T
        overlap = (firsts <= last) & (first <= lasts) & (lows <= highest) & (lowest <= highs)
        if not (near := np.flatnonzero(overlap & (their_names & names != 0)).tolist()):
            return None
        twins = _Twins(batch, _keys_of(batch, devices), spans, self._last_wins)
        # The first value to be found for a point is the one that counts.
        for index in reversed(near) if self._last_wins else near:
            if not twins.unmatched:
                break
            entry = self._entries[index]
            keys = self._keys(entry)
            if matches := twins.match(keys):
                origin = Origin(entry.source, keys.origin_rows)
                if entry.batch or entry.again:
                    twins.compare(matches, self._columns(entry), origin)
                else:
                    twins.for_server.append((matches, origin))
        twins.ask_server(self._read_back)
        return twins

    def _keys(self, entry: _Entry) -> _Keys:
        if isinstance(entry.keys, int):
            return cast(_Keys, self._spill.load(entry.keys))
        if entry.keys is not None:
            return entry.keys
        batch = self._batch(entry)
        keys = _keys_of(batch, self._number_devices(batch) if entry.devices is None else entry.devices)
        entry.keys = keys if entry.batch else self._spill.save(keys)
        return keys

    def _columns(self, entry: _Entry) -> dict[str, Column]:
        if entry.columns is not None:
            return dict(self._spill.load(entry.columns))
        batch = self._batch(entry)
        columns = dict(zip(batch.names, batch.columns, strict=True))
        if entry.batch is None:
            entry.columns = self._spill.save(columns)
        return columns

    def _batch(self, entry: _Entry) -> Batch:
        if entry.batch is not None:
            return entry.batch
        assert entry.again is not None
        return merge_rows(entry.again(), self._last_wins).batch


_Matches = dict[str, tuple[Rows, Rows]]
"""For each column, rows of a batch and the rows of an earlier one that have the same points."""


class _Twins:
    """What earlier batches have given for the points of one batch."""

    def __init__(self, batch: Batch, keys: _Keys, spans: NDArray[np.int64], last_wins: bool) -> None:
        """``spans`` has the times of each run within which a twin can lie."""
        self._batch, self._keys, self._last_wins = batch, keys, last_wins
        self._columns = dict(zip(batch.names, batch.columns, strict=True))
        self._seen: dict[str, NDArray[np.bool_]] = {}
        self.for_server: list[tuple[_Matches, Origin]] = []
        self._conflicts: list[Conflict] = []
        firsts, lasts = (ends.repeat(keys.bounds[:, 1] - keys.bounds[:, 0]) for ends in spans.T)
        inside = keys.rows[(firsts <= keys.times) & (keys.times <= lasts)]
        self.unmatched = sum(int(column.present()[inside].sum()) for column in batch.columns)

    def match(self, earlier: _Keys) -> _Matches:
        """The cells that have a twin there, and had none so far."""
        keys, matches = self._keys, {}
        _, runs, their_runs = np.intersect1d(keys.devices, earlier.devices, True, return_indices=True)
        ours, theirs = shared_times(keys.times, keys.bounds[runs], earlier.times, earlier.bounds[their_runs])
        rows, twins = keys.rows[ours], earlier.rows[theirs]
        for name, column in self._columns.items() if len(rows) else ():
            if name in earlier.filled:
                seen = self._seen.setdefault(name, np.zeros(len(column), np.bool_))
                both = column.present()[rows] & ~seen[rows]
                if (bits := earlier.filled[name]) is not None:
                    both &= np.unpackbits(bits).view(np.bool_)[twins]
                if both.any():
                    matches[name] = rows[both], twins[both]
                    seen[rows[both]] = True
                    self.unmatched -= int(both.sum())
        return matches

    def compare(self, matches: _Matches, columns: Mapping[str, Column], origin: Origin) -> None:
        for name, (rows, twins) in matches.items():
            differs = compare(self._columns[name], rows, columns[name], twins) == _DIFFERENT
            if differs.any():
                self._conflicts.append(
                    _conflict(self._batch, name, rows[differs], twins[differs], columns[name], origin)
                )

    def ask_server(self, read_back: ReadBack) -> None:
        """Compare the matches whose earlier values only the server has."""
        if not self.for_server:
            return
        batch = self._batch
        wanted = np.concatenate([rows for matches, _ in self.for_server for rows, _ in matches.values()])
        runs = np.isin(batch.runs[:, 0], device_numbers(batch)[wanted])
        stored = read_back(batch.replace(runs=batch.runs[runs]))
        for name, column in self._columns.items():
            differing = column.present() if stored is None else stored.compare(name, column) == _DIFFERENT
            for matches, origin in self.for_server:
                rows, twins = matches.get(name, (wanted[:0], wanted[:0]))
                if (differs := differing[rows]).any():
                    conflict = _conflict(batch, name, rows[differs], twins[differs], None, origin)
                    columns = () if stored is None else stored.by_type[name]
                    values = [each.value(int(conflict.rows[0])) for each in columns]
                    value = next((value for value in values if value is not None), None)
                    self._conflicts.append(conflict._replace(twin_value=value))

    def resolve(self) -> Resolved:
        """The batch with its own rows merged and, unless the last wins, without the conflicting cells."""
        batch, conflicts = self._batch, self._conflicts
        if not self._last_wins:
            columns = dict(self._columns)
            for conflict in conflicts:
                columns[conflict.name] = columns[conflict.name].without(conflict.rows)
                self._seen[conflict.name][conflict.rows] = False
            batch = batch.replace(columns=columns.values())
        elif batch.repeats:  # Only a point's first value here overwrites that of an earlier batch.
            later = {
                name: overwriting_rows(batch.select([index]), equal_too=True)
                for index, name in enumerate(batch.names)
            }
            conflicts = [each._replace(rows=np.setdiff1d(each.rows, later[each.name])) for each in conflicts]
        resolved = merge_rows(batch, self._last_wins, self._seen)
        resolved.conflicts += conflicts
        return resolved


def _conflict(
    batch: Batch, name: str, rows: Rows, twins: Rows, values: Column | None, origin: Origin
) -> Conflict:
    """Puts first the row that comes first in the input."""
    first = int(np.argmin(Origin.of(batch).rows_of(name, rows)))
    twin = int(twins[first])
    return Conflict(
        batch, name, np.roll(rows, -first), None if values is None else values.value(twin), origin, twin
    )


def _keys_of(batch: Batch, devices: NDArray[np.int64]) -> _Keys:
    rows, lengths = batch.row_numbers(), batch.runs[:, 2] - batch.runs[:, 1]
    stops = lengths.cumsum()
    filled = {
        name: np.packbits(column.present()) if column.null_count else None
        for name, column in zip(batch.names, batch.columns, strict=True)
    }
    bounds = np.stack([stops - lengths, stops], axis=1)
    return _Keys(devices, bounds, batch.times[rows], rows, filled, Origin.of(batch).rows)


def _extent(batch: Batch, devices: NDArray[np.int64], spans: NDArray[np.int64]) -> tuple[int, ...]:
    """The first and last time, the lowest and highest device number, and a bit for each column's name."""
    if not len(devices):
        return 0, 0, 0, 0, 0
    names = sum({1 << hash(name) % 63 for name in batch.names})
    return int(spans.min()), int(spans.max()), int(devices.min()), int(devices.max()), names


def _with_room(table: NDArray[np.int64], rows: int, blank: Any) -> NDArray[np.int64]:
    if rows <= len(table):
        return table
    return np.concatenate([table, np.full((rows, table.shape[1]), blank, np.int64)])


def series_text(devices: Devices, key: Any, name: str) -> str:
    """A series as messages name it. ``key`` is one of ``devices.keys``."""
    if devices.table is None:
        return f"{key}.{tree_node(name)}"
    tags = [f"{tag}={text!r}" for tag, text in zip(devices.tag_names, key, strict=True)]
    return f"{devices.table}.{name}" + (f" of {', '.join(tags)}" if tags else "")


def time_text(tick: int, time_converter: TimeConverter) -> str:
    """ISO 8601 in the pool's zone, or the bare number if no calendar reaches it."""
    seconds, fraction = divmod(tick, time_converter.per_second)
    try:
        moment = datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)
        text = moment.astimezone(time_converter.zone).isoformat()
    except OverflowError:
        return str(tick)
    return (
        f"{text[:19]}.{fraction:0{len(str(time_converter.per_second)) - 1}}{text[19:]}" if fraction else text
    )
