"""Datasets: stored rows that fit one Arrow schema, read and counted by device and time without any SQL."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from iotpool.cluster.executor import Executor
from iotpool.data.names import backquote, sql_name, sql_path
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.query.arrow import arrow_schema
from iotpool.query.parallel import in_parallel, threads_for
from iotpool.query.result import Result, Row
from iotpool.query.statements import clock_of, query

T = TypeVar("T")

Device = tuple[str | None, ...]
"""A device of a table by the values of its tags, or a device of the tree as ``(path,)``."""

Filter = Mapping[str, Sequence[str | None]]
"""The values that some tags of a table must be among."""

_ALL: Sequence[Filter] = [{}]

# It replaces the server's own limit, which is a minute by default and also counts the time between pages.
_TIMEOUT = 3600
# The server plans a query series by series, and runs out of memory on many more than this.
_SERIES_PER_QUERY = 2500
# Devices share a schema as long as it has at most this many fields, or twice those of its narrowest device.
_ALWAYS_SHARED_WIDTH = 64
_DATASETS_TRIED = 16
_WIDER_TYPES = {
    DataType.INT32: (DataType.INT64, DataType.DOUBLE),
    DataType.INT64: (DataType.DOUBLE,),
    DataType.FLOAT: (DataType.DOUBLE,),
    DataType.TEXT: (DataType.STRING,),
    DataType.STRING: (DataType.TEXT,),
}


class TimeRange(NamedTuple):
    """Times in the server's ticks. Both ends are included, and None leaves an end open."""

    first: int | None = None
    last: int | None = None

    @classmethod
    def around(cls, ticks: Iterable[int | None]) -> "TimeRange":
        """From the least of some times to the greatest. Both ends are None if there is none."""
        given = [tick for tick in ticks if tick is not None]
        return cls(min(given, default=None), max(given, default=None))

    def conditions(self, time: str) -> list[str]:
        bounds = (">=", self.first), ("<=", self.last)
        return [f"{time} {operator} {tick}" for operator, tick in bounds if tick is not None]


class DeviceCount(NamedTuple):
    """What one device holds in a range of time. ``values`` counts each field that has any."""

    device: Device
    rows: int
    values: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Dataset(ABC):
    """Rows with the columns ``time``, ``tags``, ``attributes`` and ``fields``, in that order."""

    time: str = "time"
    tags: tuple[str, ...]
    attributes: tuple[str, ...] = ()
    fields: Mapping[str, DataType]

    @property
    def devices_per_query(self) -> int:
        return max(1, _SERIES_PER_QUERY // max(len(self.fields), 5))

    def parts(self, devices: Sequence[T], at_least: int = 1) -> list[Sequence[T]]:
        """The devices in even parts that each fit one query."""
        count = max(at_least, -(-len(devices) // self.devices_per_query))
        size = max(1, -(-len(devices) // count))
        return [devices[start : start + size] for start in range(0, len(devices), size)]

    def schema(self, executor: Executor) -> Any:
        labels = dict.fromkeys((*self.tags, *self.attributes), DataType.STRING)
        columns = {self.time: DataType.TIMESTAMP, **labels, **self.fields}
        return arrow_schema(columns.items(), self._roles(), clock_of(executor))

    def _roles(self) -> dict[str, str]:
        return {}

    def _by_field(self, counts: Iterable[int | None]) -> dict[str, int]:
        return {name: count for name, count in zip(self.fields, counts, strict=True) if count}

    @abstractmethod
    def read(self, executor: Executor, devices: Sequence[Device], times: TimeRange) -> Iterator[Any]:
        """The rows of one of `parts`, as record batches."""

    @abstractmethod
    def count(
        self, executor: Executor, devices: Sequence[Device] | None, times: TimeRange
    ) -> Iterator[DeviceCount]:
        """A count for each of these devices that has rows. None stands for all devices."""

    @abstractmethod
    def span(self, executor: Executor, devices: Sequence[Device] | None, times: TimeRange) -> TimeRange:
        """The first and the last time that these devices have within ``times``."""


@dataclass(frozen=True, kw_only=True)
class TableDataset(Dataset):
    """A table."""

    name: str

    def _roles(self) -> dict[str, str]:
        return dict.fromkeys(self.tags, "tag") | dict.fromkeys(self.attributes, "attribute")

    def read(self, executor: Executor, devices: Sequence[Device], times: TimeRange) -> Iterator[Any]:
        return self.read_matching(executor, self._filters(devices), times)

    def find_devices(self, executor: Executor, chosen: Filter, limit: int) -> list[Device]:
        """Up to ``limit`` of the devices that pass a filter."""
        with self._ask(executor, "SHOW DEVICES", [chosen], TimeRange(), f"LIMIT {limit}") as result:
            positions = [result.columns.index(tag) for tag in self.tags]
            return [tuple(row[position] for position in positions) for row in result]

    def read_matching(self, executor: Executor, filters: Sequence[Filter], times: TimeRange) -> Iterator[Any]:
        """The rows that pass any filter, by device and time."""
        schema = self.schema(executor)
        order = f"ORDER BY {_names((*self.tags, self.time))}"
        with self._ask(executor, f"SELECT {_names(schema.names)}", filters, times, order) as result:
            for batch in result.batches():
                yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)

    def count(
        self, executor: Executor, devices: Sequence[Device] | None, times: TimeRange
    ) -> Iterator[DeviceCount]:
        counts = [f"count({sql_name(name)})" for name in self.fields]
        columns = ", ".join([*map(sql_name, self.tags), "count(*)", *counts])
        grouping = f"GROUP BY {_names(self.tags)}" if self.tags else ""
        for row in self._aggregate(executor, columns, devices, times, grouping):
            rows, *values = row[len(self.tags) :]
            if rows:
                yield DeviceCount(row[: len(self.tags)], rows, self._by_field(values))

    def span(self, executor: Executor, devices: Sequence[Device] | None, times: TimeRange) -> TimeRange:
        columns = f"min({sql_name(self.time)}), max({sql_name(self.time)})"
        return TimeRange.around(chain.from_iterable(self._aggregate(executor, columns, devices, times, "")))

    def _aggregate(
        self,
        executor: Executor,
        columns: str,
        devices: Sequence[Device] | None,
        times: TimeRange,
        ending: str,
    ) -> Iterator[Row]:
        for filters in [_ALL] if devices is None else map(self._filters, self.parts(devices)):
            with self._ask(executor, f"SELECT {columns}", filters, times, ending) as result:
                yield from result.rows(ticks=True)

    def _filters(self, devices: Sequence[Device]) -> Sequence[Filter]:
        """One filter for the devices that differ only in their last tag."""
        if not self.tags:
            return _ALL
        siblings = defaultdict(list)
        for device in devices:
            siblings[device[:-1]].append(device[-1])
        return [
            dict(zip(self.tags, [*([value] for value in shared), last_values], strict=True))
            for shared, last_values in siblings.items()
        ]

    def _ask(
        self, executor: Executor, beginning: str, filters: Sequence[Filter], times: TimeRange, ending: str
    ) -> Result:
        params: list[Any] = []

        def is_among(tag: str, values: Sequence[str | None]) -> str:
            tests = [f"{sql_name(tag)} IS NULL"] if None in values else []
            if texts := [value for value in values if value is not None]:
                tests.append(f"{sql_name(tag)} {'=' if len(texts) == 1 else 'IN'} ?")
                params.append(texts[0] if len(texts) == 1 else texts)
            return f"({' OR '.join(tests or ['false'])})"

        conditions = times.conditions(sql_name(self.time))
        if all(filters):
            alternatives = [" AND ".join(is_among(*item) for item in each.items()) for each in filters]
            test = " OR ".join(alternatives)
            # In its index of devices the server takes a * for a wildcard. CASE keeps the test away from it.
            conditions.append(
                f"CASE WHEN {test} THEN true ELSE false END" if "*" in str(params) else f"({test})"
            )
        sql = f"{beginning} FROM {sql_name(self.name)} {_where(conditions)} {ending}"
        return query(executor, sql, params, timeout=_TIMEOUT, resend=True)


@dataclass(frozen=True, kw_only=True)
class TreeDataset(Dataset):
    """Devices of the tree whose fields agree in type. Its one tag is the device's path."""

    devices: Sequence[Device]

    def read(self, executor: Executor, devices: Sequence[Device], times: TimeRange) -> Iterator[Any]:
        if "Device" not in self.fields:
            return self._read(executor, devices, times, by_device=True)
        # ALIGN BY DEVICE fails on a field of this name.
        return chain.from_iterable(self._read(executor, [one], times, by_device=False) for one in devices)

    def _read(
        self, executor: Executor, devices: Sequence[Device], times: TimeRange, *, by_device: bool
    ) -> Iterator[Any]:
        schema, path = self.schema(executor), devices[0][0]
        with self._select(executor, map(backquote, self.fields), devices, times, by_device) as result:
            positions = _positions(result, len(self.fields))
            for batch in self._named_errors(result.batches(), path):
                columns = [batch.column(0), batch.column(1) if by_device else pa.repeat(path, len(batch))]
                for position, kind in zip(positions, schema.types[2:], strict=True):
                    columns.append(pa.nulls(len(batch), kind) if position is None else batch.column(position))
                if [column.type for column in columns] != schema.types:
                    raise DataError(f"a series of {path}, or of a device after it, has just changed its type")
                yield pa.RecordBatch.from_arrays(columns, schema=schema)

    def count(
        self, executor: Executor, devices: Sequence[Device] | None, times: TimeRange
    ) -> Iterator[DeviceCount]:
        for path, values in self._aggregate(executor, ["count"], devices, times):
            # The server counts no rows, but there are at least as many as any field has values.
            if by_field := self._by_field(values):
                yield DeviceCount((path,), max(by_field.values()), by_field)

    def span(self, executor: Executor, devices: Sequence[Device] | None, times: TimeRange) -> TimeRange:
        rows = self._aggregate(executor, ["min_time", "max_time"], devices, times)
        return TimeRange.around(tick for _, ticks in rows for tick in ticks)

    def _named_errors(self, batches: Iterator[Any], path: str | None) -> Iterator[Any]:
        """An unreadable value is reported under its field's name, instead of its column's number."""
        try:
            yield from batches
        except DataError as error:
            error.column = list(self.fields)[int(str(error.column).removeprefix("c"))]
            error.add_note(f"The value is in {path}, or in a device after it.")
            raise

    def _aggregate(
        self, executor: Executor, functions: list[str], devices: Sequence[Device] | None, times: TimeRange
    ) -> Iterator[tuple[str, list[int | None]]]:
        """Each device's path, and the result of each function for each field."""
        columns = [f"{function}({backquote(name)})" for function in functions for name in self.fields]

        def ask(part: Sequence[Device]) -> Iterator[list[tuple[str, list[int | None]]]]:
            with self._select(executor, columns, part, times, by_device=True) as result:
                positions = _positions(result, len(columns))
                rows = result.rows(ticks=True)
                yield [(row[0], [None if each is None else row[each] for each in positions]) for row in rows]

        parts = self.parts(self.devices if devices is None else devices)
        return chain.from_iterable(rows for _, rows in in_parallel(ask, parts, threads_for(executor)))

    def _select(
        self,
        executor: Executor,
        columns: Iterable[str],
        devices: Sequence[Device],
        times: TimeRange,
        by_device: bool,
    ) -> Result:
        """The columns are numbered, so that they can be found however the server spells them."""
        numbered = ", ".join(f"{column} AS c{number}" for number, column in enumerate(columns))
        paths = ", ".join(sql_path(str(path)) for (path,) in devices)
        sql = f"SELECT {numbered} FROM {paths} {_where(times.conditions('time'))}"
        return query(executor, f"{sql} ALIGN BY DEVICE" if by_device else sql, timeout=_TIMEOUT, resend=True)


def tree_datasets(devices: Mapping[str, Mapping[str, DataType | None]]) -> list[TreeDataset]:
    """Groups devices, given with the types of their fields, into as few datasets as fit them.

    An alias has the type None. Selecting it would give another series, so it cannot meet a field of its name.
    """
    alike = defaultdict(list)
    for path, types in devices.items():
        alike[tuple(sorted(types.items()))].append(path)
    groups: list[tuple[dict[str, DataType | None], list[str], int]] = []
    for signature, paths in sorted(alike.items(), key=lambda item: (len(item[0]), min(item[1]))):
        for union, members, max_width in groups[-_DATASETS_TRIED:]:
            agrees = all(union.get(name, kind) == kind for name, kind in signature)
            if agrees and len(union | dict(signature)) <= max_width:
                union.update(signature)
                members += paths
                break
        else:
            groups.append((dict(signature), paths, max(_ALWAYS_SHARED_WIDTH, 2 * len(signature))))
    return [_tree_dataset(union, members) for union, members, _ in groups]


def common_type(types: Iterable[DataType]) -> DataType | None:
    """The narrowest type for the values of all these. A DOUBLE holds an INT64 only up to 2**53."""
    given = set(types)
    for candidate in (*sorted(given, reverse=True), DataType.DOUBLE):
        if all(candidate == kind or candidate in _WIDER_TYPES.get(kind, ()) for kind in given):
            return candidate
    return None


def _tree_dataset(types: Mapping[str, DataType | None], paths: Iterable[str]) -> TreeDataset:
    fields = {name: kind for name, kind in sorted(types.items()) if kind is not None}
    taken, path_column = set(map(str.lower, fields)), "device"
    while path_column in taken:
        path_column += "_"
    return TreeDataset(tags=(path_column,), fields=fields, devices=[(path,) for path in sorted(paths)])


def _positions(result: Result, count: int) -> list[int | None]:
    """Where each numbered column is. The server leaves out one that none of the devices has."""
    position_of = {name: position for position, name in enumerate(result.columns)}
    return [position_of.get(f"c{number}") for number in range(count)]


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(sql_name, names))


def _where(conditions: Sequence[str]) -> str:
    return f"WHERE {' AND '.join(conditions)}" if conditions else ""
