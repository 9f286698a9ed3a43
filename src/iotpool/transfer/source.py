"""A server as the source of a transfer: its schema, and its rows cut into slices of time and devices."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import inf
from typing import Any, Protocol, Self

import numpy as np

from iotpool.cluster.executor import Executor
from iotpool.data.names import device_path, sql_name, tree_node
from iotpool.data.time import PER_SECOND
from iotpool.errors import DataError
from iotpool.query.arrow import in_chunks
from iotpool.query.datasets import Dataset, Device, DeviceCount, TableDataset, TimeRange
from iotpool.query.statements import query
from iotpool.schema.catalog import Catalog, list_automations, list_tables, list_tree
from iotpool.schema.introspect import require_readable
from iotpool.transfer.counts import Counts, CountsDiffer, find_devices, series_name
from iotpool.transfer.job import Observer, retried, retry

# A slice is one query, one file of an export, and the most that --resume repeats for each thread. It is large
# enough to make up for the fixed costs of a query and of a TsFile, and takes about a second.
SLICE_CELLS = 2_000_000
CHUNK_BYTES = 32 << 20
"""How much of a slice is in memory at once. Only a slice of long text has more."""

_SLACK = 1.5  # A slice may be this much larger, rather than be cut again.
_WEEK_SECONDS = 7 * 86400  # The default time partition. A TsFile loads fastest if it fills one.
_ROUNDING_ENCODINGS = ("RLE", "TS_2DIFF")


@dataclass(frozen=True)
class Slice:
    """Some devices of a dataset over a range of time, with an estimate of their cells."""

    dataset: int
    devices: Sequence[Device]
    times: TimeRange
    cells: int


class Source(Protocol):
    """A server or an exported folder."""

    catalog: Catalog
    datasets: list[Dataset]
    slices: list[Slice]

    def read(self, number: int) -> Iterator[Any]:
        """The rows of a slice, as Arrow tables of about `CHUNK_BYTES` at most."""

    def check(self, read: Counts, observer: Observer) -> None:
        """Raises if ``read``, which counts all slices, lacks values of the source."""


class ServerSource:
    """The rows that a server held in a range of time when the transfer was planned."""

    def __init__(
        self, executor: Executor, catalog: Catalog, times: TimeRange, slices: list[Slice], counts: Counts
    ) -> None:
        self.catalog, self.datasets, self.slices = catalog, catalog.datasets(), slices
        self._executor, self._times, self._counts = executor, times, counts

    @classmethod
    def plan(cls, executor: Executor, name: str | None, times: TimeRange) -> Self:
        """``name`` is a path of the tree or a table. None stands for all tables of the database."""
        catalog = retry(lambda: _list(executor, name))
        source = cls(executor, catalog, times, [], Counts())
        if {*catalog.ttls.values(), *(table.ttl for table in catalog.tables)} - {"INF"}:
            # Rows that arrive from now on must not make up for those that expire, in a later count.
            spans = [retry(partial(dataset.span, executor, None, times)) for dataset in source.datasets]
            latest = TimeRange.around(span.last for span in spans).last
            source._times = times if latest is None else TimeRange(times.first, latest)
        for number, dataset in enumerate(source.datasets):
            stored = source._count(dataset, None, source._times)
            source._counts.add_stored(dataset, stored)
            source.slices += source._slices_of(number, stored)
            if isinstance(dataset, TableDataset) and dataset.attributes and times == TimeRange():
                source._note_empty_devices(dataset, len(stored))
        source.slices.sort(key=lambda each: -inf if each.times.first is None else each.times.first)
        source._find_unrounded()
        return source

    @classmethod
    def from_json(cls, executor: Executor, saved: dict[str, Any]) -> Self:
        slices = [
            Slice(dataset, list(map(tuple, devices)), TimeRange(*times), cells)
            for dataset, devices, times, cells in saved["slices"]
        ]
        catalog, counts = Catalog.from_json(saved["catalog"]), Counts().add_json(saved["counts"])
        return cls(executor, catalog, TimeRange(*saved["times"]), slices, counts)

    def to_json(self) -> dict[str, Any]:
        return {
            "catalog": asdict(self.catalog),
            "times": self._times,
            "slices": [(each.dataset, each.devices, each.times, each.cells) for each in self.slices],
            "counts": self._counts.to_json(),
        }

    def read(self, number: int) -> Iterator[Any]:
        part = self.slices[number]
        if part.devices:
            batches = self.datasets[part.dataset].read(self._executor, part.devices, part.times)
            yield from in_chunks(batches, CHUNK_BYTES)

    def check(self, read: Counts, observer: Observer) -> None:
        """A series that was deleted from or has expired meanwhile is short only if it still has more."""
        if short := read.short_of(self._counts):
            now = Counts()
            for dataset in self.datasets:
                now.add_stored(dataset, self._count(dataset, None, self._times))
            still_short = read.short_of(now)
            for series, (found, count) in short.items():
                if series in still_short:
                    raise CountsDiffer(
                        f"only {found:,} of the {count:,} values of {series_name(*series)} were read."
                        " If it was changed meanwhile, start again without --resume"
                    )
            observer.note(f"{len(short):,} series lost values to deletions or a TTL while they were read.")
        if grown := self._counts.short_of(read):
            observer.note(f"{len(grown):,} series were written to while they were read.")

    def _count(
        self, dataset: Dataset, devices: Sequence[Device] | None, times: TimeRange
    ) -> list[DeviceCount]:
        return retry(lambda: list(dataset.count(self._executor, devices, times)))

    def _slices_of(self, number: int, stored: list[DeviceCount]) -> list[Slice]:
        """A dataset without rows gets one empty slice, so that an export has a file with its columns."""
        dataset = self.datasets[number]
        slices: list[Slice] = []
        stored.sort(key=lambda each: [tag or "" for tag in each.device])
        for part in dataset.parts(stored):
            cells = sum(each.rows for each in part) * max(len(dataset.fields), 1)
            for piece in self._cut(number, part, self._times, cells):
                before = slices[-1] if slices else None
                if before and before.devices == piece.devices and before.cells + piece.cells <= SLICE_CELLS:
                    times = TimeRange(before.times.first, piece.times.last)
                    slices[-1] = replace(before, times=times, cells=before.cells + piece.cells)
                else:
                    slices.append(piece)
        return slices or [Slice(number, [], TimeRange(), 0)]

    def _cut(
        self, number: int, stored: Sequence[DeviceCount], times: TimeRange, cells: float
    ) -> Iterator[Slice]:
        """Cuts between weeks if it can, then between devices, and only then within a device's week."""
        dataset, devices = self.datasets[number], [each.device for each in stored]
        if cells <= SLICE_CELLS * _SLACK:
            yield Slice(number, devices, times, round(cells))
            return
        # The fullest field shows how the rows are spread. It only chooses the cuts, so no row depends on it.
        values = sum((Counter(each.values) for each in stored), Counter[str]())
        probe = replace(dataset, fields={name: dataset.fields[name] for name, _ in values.most_common(1)})
        span = retry(partial(probe.span, self._executor, devices, times))
        pieces = int(cells // SLICE_CELLS) + 1
        cuts = _even_cuts(span, pieces, _WEEK_SECONDS * PER_SECOND[self.catalog.precision])
        if not cuts and len(stored) > 1:
            cells_per_row = cells / sum(each.rows for each in stored)
            for part in dataset.parts(stored, pieces):
                yield from self._cut(number, part, times, cells_per_row * sum(each.rows for each in part))
        elif cuts := cuts or _even_cuts(span, pieces, 1):
            windows = list(map(TimeRange, [times.first, *cuts], [*(cut - 1 for cut in cuts), times.last]))
            sizes = [sum(each.rows for each in self._count(probe, devices, window)) for window in windows]
            for window, size in zip(windows, sizes, strict=True):
                yield from self._cut(number, stored, window, cells * size / max(sum(sizes), 1))
        else:
            yield Slice(number, devices, times, round(cells))

    def _note_empty_devices(self, table: TableDataset, with_rows: int) -> None:
        sql = f"COUNT DEVICES FROM {sql_name(table.name)}"
        devices = retry(lambda: sum(count for (count,) in query(self._executor, sql, resend=True)))
        if devices > with_rows:
            self.catalog.left_out.append(
                f"Devices without rows are left out: {devices - with_rows:,} of the table {table.name}."
            )

    def _find_unrounded(self) -> None:
        """Reads the series whose encoding rounds, to see which would lose digits in a new one."""
        rounding: dict[str | None, list[str]] = {}
        for devices in self.catalog.devices:
            names = [
                series.name
                for series in devices.series
                if series.type in ("FLOAT", "DOUBLE") and series.encoding in _ROUNDING_ENCODINGS
            ]
            rounding |= dict.fromkeys(devices.paths if names else (), names)
        unrounded = set()
        for part in self.slices if rounding else ():
            if chosen := [device for device in part.devices if device[0] in rounding]:
                dataset = self.datasets[part.dataset]
                fields = {name: dataset.fields[name] for (path,) in chosen for name in rounding[path]}
                narrowed = replace(dataset, fields=fields)
                for path, name in self._with_many_decimals(narrowed, chosen, part.times):
                    if name in rounding[path]:
                        unrounded.add(f"{path}.{tree_node(name)}")
        self.catalog.unrounded = sorted(unrounded)

    def _with_many_decimals(
        self, dataset: Dataset, devices: Sequence[Device], times: TimeRange
    ) -> Iterator[tuple[str | None, str]]:
        for rows in retried(lambda: dataset.read(self._executor, devices, times)):
            found, numbers, _ = find_devices(dataset, rows)
            for name in dataset.fields:
                values = rows.column(name).to_numpy(zero_copy_only=False)
                with np.errstate(over="ignore"):
                    rounded = values.astype(np.float64).round(2).astype(values.dtype)
                for number in np.unique(numbers[(rounded != values) & ~np.isnan(values)]):
                    yield found[number][0], name


def _even_cuts(span: TimeRange, pieces: int, step: int) -> list[int]:
    """The multiples of ``step`` that cut a span into even pieces, or into as many as it has steps."""
    if span.first is None or span.last is None:
        return []
    steps = span.last // step - span.first // step + 1
    pieces = min(pieces, steps)
    return [(span.first // step + steps * piece // pieces) * step for piece in range(1, pieces)]


def _list(executor: Executor, name: str | None) -> Catalog:
    if executor.database is not None:
        catalog = list_tables(executor, name)
        if not catalog.databases:
            raise DataError(
                f"the source has no database {executor.database!r} that this user may see;"
                f" a path of the tree starts with root, as in root.{executor.database}"
            )
        if name is not None and not catalog.tables:
            raise DataError(
                f"the source has no table {name!r} in the database {executor.database!r}."
                f" {' '.join(catalog.left_out)}".rstrip()
            )
        return catalog
    root = str(name).removesuffix(".**")
    catalog = list_tree(executor, root if root == "root" else device_path(root))
    if not catalog.devices and not any(root in ("root", database) for database in catalog.databases):
        raise DataError(
            f"the source has no device at or below {root} that this user may see;"
            " check the spelling, and that the user has the READ privilege on it"
        )
    require_readable(executor, [path for devices in catalog.devices for path in devices.paths])
    catalog.left_out += list_automations(executor, catalog.root)
    return catalog
