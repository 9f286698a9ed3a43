"""Reads back what the server holds at the devices and times of a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.concat import join_columns
from iotpool._core.columns.dedupe import compare, take
from iotpool._core.columns.sort import distinct_rows, group
from iotpool._core.rpc.vector import Vector
from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch, Column
from iotpool.data.columns import date_digits
from iotpool.data.names import backquote, sql_name, sql_path
from iotpool.data.types import DataType
from iotpool.query.result import decoded_pages
from iotpool.query.statements import query
from iotpool.schema.cache import SchemaCache, Series
from iotpool.schema.introspect import describe_table, keeps_two_decimals, require_readable
from iotpool.schema.rejected import by_target

NULL, SAME, DIFFERENT = range(3)
"""What `StoredCells.compare` says of a cell."""

_DEVICES_A_QUERY = 256
_SERIES_A_QUERY = 2500  # The server plans a tree query series by series, in memory.
_TIMES_A_QUERY = 2000
# A range of times that holds more than twice a batch's rows, and this many, is mostly other data.
_SPARE_ROWS = 1000
_DTYPES = {DataType.INT32: np.int32, DataType.FLOAT: np.float32, DataType.DOUBLE: np.float64}


@dataclass(frozen=True)
class StoredCells:
    """What the server holds at a batch's rows. Columns have a cell for each row number of the batch."""

    names: tuple[str, ...]
    exists: NDArray[np.bool_]
    """For each run, and each of ``names``, whether its series exists."""
    has_row: NDArray[np.bool_]
    """In a table a row of nulls is a row. In the tree a row needs a value under one of ``names``."""
    by_type: Mapping[str, Sequence[Column]]
    """For each name that exists, a column for each type that it has. Devices of a tree may differ in it."""
    _batch: Batch
    _executor: Executor

    @cached_property
    def columns(self) -> dict[str, Column]:
        """One column for each name that exists. Where devices differ in its type, see `by_type`."""
        return {name: columns[0] for name, columns in self.by_type.items()}

    def present(self, name: str) -> NDArray[np.bool_]:
        """For each row, whether the server has a value under this name."""
        present = np.zeros_like(self.has_row)
        for column in self.by_type.get(name, ()):
            present |= column.present()
        return present

    def compare(self, name: str, ours: Column) -> NDArray[np.uint8]:
        """For each row NULL if either side has no value, else SAME or DIFFERENT, in the series' own type."""
        rows = np.arange(len(ours), dtype=np.int32)
        verdicts = np.where(ours.present() & self.present(name), DIFFERENT, NULL).astype(np.uint8)
        for column in self.by_type.get(name, ()):
            verdicts[compare(ours.cast(column.type), rows, column, rows) == SAME] = SAME
            if column.type in (DataType.FLOAT, DataType.DOUBLE) and self._batch.devices.table is None:
                self._excuse_rounding(name, ours.cast(DataType.DOUBLE), column, verdicts)
        return verdicts

    def _excuse_rounding(self, name: str, ours: Column, stored: Column, verdicts: NDArray[np.uint8]) -> None:
        """A series whose encoding keeps two decimals holds our value if it holds that value rounded."""
        suspects = (verdicts == DIFFERENT) & ours.present() & stored.present()
        suspects[suspects] = np.isclose(ours.values[suspects], stored.values[suspects], 1e-6, 0.005)
        for path, part in by_target(self._batch) if suspects.any() else ():
            rows = part.row_numbers()
            if suspects[rows].any() and keeps_two_decimals(self._executor, path, name):
                verdicts[rows[suspects[rows]]] = SAME


class _Answer(NamedTuple):
    """The rows that one query gave."""

    times: NDArray[np.int64]
    labels: Sequence[Column]  # the path or the tags; none if the query was for one device
    fields: Mapping[str, Column]


class _Match(NamedTuple):
    """Row numbers of the batch, and the position of each among an answer's fields."""

    rows: NDArray[np.int32]
    positions: NDArray[np.int32]
    fields: Mapping[str, Column]


_Keys = Sequence[tuple[str | None, ...]]
# Takes devices, a test of the column {time}, and a LIMIT clause.
_Select = Callable[[_Keys, str, str], _Answer]


class _Plan(NamedTuple):
    """Runs whose devices have the same fields, and how to ask for them."""

    runs: list[int]
    keys: Mapping[int, tuple[str | None, ...]]  # the path or the tags, by device number
    existing: Sequence[str]
    select: _Select
    runs_a_query: int


def stored_cells(
    executor: Executor, schema: SchemaCache, batch: Batch, names: Sequence[str] | None = None
) -> StoredCells:
    """What is stored under ``names`` (default: the batch's). Raises AuthError if the user may not read."""
    names = batch.names if names is None else tuple(names)
    exists = np.zeros((len(batch.runs), len(names)), np.bool_)
    matches: list[_Match] = []
    plan = _plan_for_tree if batch.devices.table is None else _plan_for_table
    for runs, keys, existing, select, step in plan(executor, schema, batch, names):
        exists[runs] = [name in existing for name in names]
        for start in range(0, len(runs), step):
            matches += _read(batch.replace(runs=batch.runs[runs[start : start + step]]), keys, select)
    has_row = np.zeros(len(batch.times), np.bool_)
    for match in matches:
        has_row[match.rows] = True
    by_type = {name: columns for name in names if (columns := _gather(matches, name, len(batch.times)))}
    return StoredCells(names, exists, has_row, by_type, batch, executor)


def table_has_rows_within(executor: Executor, schema: SchemaCache, batch: Batch) -> bool:
    """Whether a table may have a row of the batch's devices between its first and its last time."""
    for plan in _plan_for_table(executor, schema, batch, ()):
        if plan.runs and len(plan.select(list(plan.keys.values()), _span_test(batch), "LIMIT 1").times):
            return True
    return False


def _span_test(batch: Batch) -> str:
    spans = batch.spans()
    return f"{{time}} >= {spans.min()} AND {{time}} <= {spans.max()}"


def _plan_for_tree(
    executor: Executor, schema: SchemaCache, batch: Batch, names: Sequence[str]
) -> Iterator[_Plan]:
    paths = batch.device_keys()
    distinct = list(dict.fromkeys(paths))
    found = dict(zip(distinct, schema.devices(executor, distinct, names), strict=True))
    require_readable(executor, [path for path, series in found.items() if not series.types])
    keys = {device: (path,) for device, path in zip(batch.runs[:, 0].tolist(), paths, strict=True)}
    # ALIGN BY DEVICE fails where devices differ in a field's type, and on a field that is called Device.
    alike = defaultdict(list)
    for run, path in enumerate(paths):
        alike[tuple(map(found[path].types.get, names))].append(run)
    for types, runs in alike.items():
        if existing := [name for name, kind in zip(names, types, strict=True) if kind is not None]:
            step = 1 if "Device" in existing else min(_DEVICES_A_QUERY, _SERIES_A_QUERY // len(existing) + 1)
            yield _Plan(runs, keys, existing, partial(_select_in_tree, executor, existing), step)


def _select_in_tree(executor: Executor, names: Sequence[str], keys: _Keys, test: str, limit: str) -> _Answer:
    aliases = {f"c{index}": name for index, name in enumerate(names)}
    fields = ", ".join(f"{backquote(name)} AS {alias}" for alias, name in aliases.items())
    devices = ", ".join(sql_path(str(path)) for (path,) in keys)
    sql = f"SELECT {fields} FROM {devices} WHERE {test.format(time='time')} {limit}"
    columns = dict(_columns(executor, sql if len(keys) == 1 else f"{sql} ALIGN BY DEVICE"))
    return _Answer(
        columns["Time"].values,
        [columns["Device"]] if "Device" in columns else [],
        {name: columns[alias] for alias, name in aliases.items() if alias in columns},
    )


def _plan_for_table(
    executor: Executor, schema: SchemaCache, batch: Batch, names: Sequence[str]
) -> Iterator[_Plan]:
    table = str(batch.devices.table)
    series = schema.table(executor, table)
    if not (series.types or series.tags):
        describe_table(executor, table, or_hidden=False)  # Raises if the table is only hidden.
        return
    devices, keys = batch.runs[:, 0].tolist(), {}
    for device, key in zip(devices, batch.device_keys(), strict=True):
        given = dict(zip(batch.devices.tag_names, key, strict=True))
        if all(value is None or tag in series.tags for tag, value in given.items()):
            keys[device] = tuple(map(given.get, series.tags))
    runs = [run for run, device in enumerate(devices) if device in keys]
    existing = [name for name in names if name in series.types]
    select = partial(_select_in_table, executor, table, series, existing)
    yield _Plan(runs, keys, existing, select, _DEVICES_A_QUERY)


def _select_in_table(
    executor: Executor, table: str, series: Series, names: Sequence[str], keys: _Keys, test: str, limit: str
) -> _Answer:
    time, tags = series.time, series.tags
    tests, params = [test.format(time=sql_name(time))], []
    for tag, values in zip(map(sql_name, tags), map(set, zip(*keys, strict=True)), strict=True):
        choices = [f"{tag} IS NULL"] if None in values else []
        if values := values - {None}:
            choices.append(f"{tag} IN ?")
            params.append(values)
        either = " OR ".join(choices)
        # In its index of devices the server takes a * for a wildcard. CASE keeps the test away from it.
        tests.append(f"CASE WHEN {either} THEN true ELSE false END" if "*" in str(values) else f"({either})")
    selected = ", ".join(map(sql_name, [time, *tags, *names]))
    sql = f"SELECT {selected} FROM {sql_name(table)} WHERE {' AND '.join(tests)} {limit}"
    times, *others = (column for _, column in _columns(executor, sql, params))
    return _Answer(times.values, others[: len(tags)], dict(zip(names, others[len(tags) :], strict=True)))


def _read(batch: Batch, keys: Mapping[int, tuple[str | None, ...]], select: _Select) -> Iterator[_Match]:
    """Asks for the batch's whole range of times or, if that is mostly other data, for each time by name."""

    def devices_of(part: Batch) -> _Keys:
        return [keys[device] for device in np.unique(part.runs[:, 0]).tolist()]

    most = 2 * batch.rows + _SPARE_ROWS
    answer = select(devices_of(batch), _span_test(batch), f"LIMIT {most}")
    if len(answer.times) < most:
        yield _match(batch, keys, answer)
        return
    while batch.rows:
        part, batch = batch.cut(_TIMES_A_QUERY)
        times = np.unique(part.times[part.row_numbers()]).tolist()
        # With a range beside the list, IoTDB 2.0.12 can leave out rows of a table that are still in memory.
        test = f"{{time}} IN ({', '.join(map(str, times))})"
        yield _match(part, keys, select(devices_of(part), test, ""))


def _match(batch: Batch, keys: Mapping[int, tuple[str | None, ...]], answer: _Answer) -> _Match:
    rows = batch.row_numbers()
    positions = np.full(len(rows), -1, np.int32)
    if len(answer.times):
        numbers, first_rows = distinct_rows(answer.labels) if answer.labels else (None, np.zeros(1, int))
        labels = [tuple(label.value(row) for label in answer.labels) for row in first_rows.tolist()]
        order, runs, _ = group(answer.times, numbers, len(labels))
        order = np.arange(len(answer.times), dtype=np.uint32) if order is None else order
        stored = {labels[number]: order[start:stop] for number, start, stop in runs.tolist()}
        wanted, done = batch.times[rows], 0
        for device, start, stop in batch.runs.tolist():
            ours = slice(done, done := done + stop - start)
            if (theirs := stored.get(keys[device] if answer.labels else ())) is not None:
                nearest = theirs.take(answer.times[theirs].searchsorted(wanted[ours]), mode="clip")
                positions[ours] = np.where(answer.times[nearest] == wanted[ours], nearest.astype(int), -1)
    return _Match(rows[positions >= 0], positions[positions >= 0], answer.fields)


def _gather(matches: Sequence[_Match], name: str, length: int) -> list[Column]:
    """A column of ``length`` cells for each type that the answers have under this name."""
    by_type = defaultdict(list)
    for match in matches:
        if name in match.fields:
            by_type[match.fields[name].type].append(match)
    columns = []
    for kind, alike in by_type.items():
        picks, offset = np.full(length, -1, np.int32), 0
        for match in alike:
            picks[match.rows] = match.positions + offset
            offset += len(match.fields[name])
        columns.append(take(join_columns(tuple(match.fields[name] for match in alike), kind), picks))
    return columns


def _columns(executor: Executor, sql: str, params: Sequence[Any] = ()) -> list[tuple[str, Column]]:
    """A query's whole result."""
    with query(executor, sql, params, resend=True) as result:
        pages = [list(map(_to_column, page)) for page in decoded_pages(result)]
        return [
            (name, join_columns(tuple(page[index] for page in pages), kind))
            for index, (name, kind) in enumerate(zip(result.columns, result.types, strict=True))
        ]


def _to_column(vector: Vector) -> Column:
    kind = DataType(vector.kind)
    buffers: list[Any] = vector.arrow_buffers()
    validity, data, *text = buffers
    if text:
        return Column(kind, text[0], validity, offsets=np.frombuffer(data, np.int32))
    values: NDArray[Any]
    if kind == DataType.BOOLEAN:
        values = np.unpackbits(np.frombuffer(data, np.uint8), count=vector.rows, bitorder="little")
    elif kind == DataType.DATE:
        values = date_digits(np.frombuffer(data, np.int32).astype("M8[D]"))
    else:
        values = np.frombuffer(data, _DTYPES.get(kind, np.int64))
    return Column(kind, values, validity)
