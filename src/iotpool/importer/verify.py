"""``--verify``: compares the cells of files with those in the database."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.dedupe import take
from iotpool.client import Client
from iotpool.data.batch import Batch, Column
from iotpool.data.duplicates import device_identities, merge_rows, series_text, time_text
from iotpool.data.names import sql_name
from iotpool.data.origin import Origin, Rows, Source
from iotpool.data.types import DataType
from iotpool.query.statements import query
from iotpool.schema.readback import DIFFERENT, SAME, StoredCells, stored_cells

#: How many differences are put into words.
LISTED = 100


@dataclass
class _Differences:
    """Cells of one series, from one piece of a file. ``counts`` is false once a later cell replaces one."""

    series: str
    source: Source
    rows: Rows
    times: NDArray[np.int64]
    ours: Column
    stored: Sequence[Column]
    counts: NDArray[np.bool_]


class Verifier:
    """Counts the values that the database lacks or holds otherwise. An empty cell claims nothing.

    With ``last_wins``, a value that differs is held back, because a later row may turn out to replace it.
    """

    def __init__(self, client: Client, *, last_wins: bool) -> None:
        self._client, self._last_wins = client, last_wins
        self._count = 0
        self._listed: list[str] = []
        self._held: dict[tuple[Hashable, str], list[_Differences]] = defaultdict(list)
        #: For each table, the last value of each attribute of each device.
        self._attributes: dict[str, dict[tuple[Hashable, str], tuple[str, str]]] = defaultdict(dict)

    def compare(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            if self._last_wins:
                batch = merge_rows(batch, last_wins=True).batch
            stored = stored_cells(self._client.executor, self._client.schema, batch)
            rows, devices = batch.row_numbers(), device_identities(batch)
            for name, column in zip(batch.names, batch.columns, strict=True):
                present, verdicts = column.present()[rows], stored.compare(name, column)[rows]
                if self._held:
                    for run, own in _by_run(batch, rows, present):
                        for earlier in self._held.get((devices[run], name), ()):
                            earlier.counts &= ~np.isin(earlier.times, batch.times[own])
                held = (verdicts == DIFFERENT) & self._last_wins
                for run, own in _by_run(batch, rows, held):
                    self._held[devices[run], name].append(_differences(batch, run, name, own, stored))
                certain = present & (verdicts != SAME) & ~held
                self._count += int(np.count_nonzero(certain))
                for run, own in _by_run(batch, rows, certain):
                    if len(self._listed) >= LISTED:
                        break
                    self._list(self._in_words(_differences(batch, run, name, own[:LISTED], stored)))
            self._note_attributes(batch, devices)

    def finish(self) -> tuple[int, tuple[str, ...]]:
        """How many cells differ, and the first of them in words."""
        for differences in (each for series in self._held.values() for each in series):
            self._count += int(np.count_nonzero(differences.counts))
            self._list(self._in_words(differences))
        for table in self._attributes:
            differing = list(self._compare_attributes(table))
            self._count += len(differing)
            self._list(differing)
        return self._count, tuple(self._listed)

    def _list(self, texts: Iterable[str]) -> None:
        self._listed += islice(texts, LISTED - len(self._listed))

    def _in_words(self, cells: _Differences) -> Iterator[str]:
        for row in np.flatnonzero(cells.counts).tolist():
            stored = next((column for column in cells.stored if column.value(row) is not None), None)
            yield (
                f"{cells.source.place(int(cells.rows[row]))}: {cells.series}"
                f" at {time_text(int(cells.times[row]), self._client.time_converter)}"
                f" is {self._value_text(cells.ours, row)} in the file, and"
                f" {'missing' if stored is None else self._value_text(stored, row)} in the database"
            )

    def _value_text(self, column: Column, row: int) -> str:
        value = column.value(row)
        if column.type == DataType.TIMESTAMP:
            return time_text(value, self._client.time_converter)
        return str(np.float32(value)) if column.type == DataType.FLOAT else f"{value!r:.60}"

    def _note_attributes(self, batch: Batch, identities: Sequence[Hashable]) -> None:
        devices = batch.devices
        for name, values in zip(
            devices.attribute_names, devices.labels[len(devices.tag_names) :], strict=False
        ):
            for identity, number in zip(identities, batch.runs[:, 0].tolist(), strict=True):
                if (value := values.value(number)) is not None:
                    series = series_text(devices, devices.keys[number], name)
                    self._attributes[str(devices.table)][identity, name] = series, value

    def _compare_attributes(self, table: str) -> Iterator[str]:
        tags = sorted(self._client.schema.table(self._client.executor, table).tags)
        stored: dict[Hashable, dict[str, str | None]] = {}
        if self._client.schema.table(self._client.executor, table).attributes:
            with query(self._client.executor, f"SHOW DEVICES FROM {sql_name(table)}", resend=True) as result:
                for row in result:
                    cells = dict(zip(result.columns, row, strict=True))
                    stored[table, *((tag, cells[tag]) for tag in tags if cells[tag] is not None)] = cells
        for (device, name), (series, ours) in self._attributes[table].items():
            if (theirs := stored.get(device, {}).get(name)) != ours:
                found = "missing" if theirs is None else repr(theirs)
                yield f"{series} is {ours!r} in the files, and {found} in the database"


def _by_run(batch: Batch, rows: Rows, chosen: NDArray[np.bool_]) -> Iterator[tuple[int, Rows]]:
    """Each run that has some of the chosen ``rows``, and those rows."""
    places = np.flatnonzero(chosen)
    ends = places.searchsorted(np.cumsum(batch.runs[:, 2] - batch.runs[:, 1]))
    starts = np.concatenate([[0], ends[:-1]])
    for run in np.flatnonzero(ends > starts).tolist():
        yield run, rows[places[starts[run] : ends[run]]]


def _differences(batch: Batch, run: int, name: str, rows: Rows, stored: StoredCells) -> _Differences:
    origin = Origin.of(batch)
    assert origin.source is not None
    return _Differences(
        series=series_text(batch.devices, batch.devices.keys[batch.runs[run, 0]], name),
        source=origin.source,
        rows=origin.rows_of(name, rows),
        times=batch.times[rows],
        ours=take(batch.columns[batch.names.index(name)], rows),
        stored=[take(column, rows) for column in stored.by_type.get(name, ())],
        counts=np.ones(len(rows), np.bool_),
    )
