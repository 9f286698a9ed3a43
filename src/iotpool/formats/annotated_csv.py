"""Reads InfluxDB's annotated CSV: tables whose ``#datatype`` and ``#group`` rows describe their columns.

A query's result has one value a row, in ``_value`` under the name in ``_field``, or has been pivoted to a
column for each field. A file made for ``influx write`` gives the roles as types: measurement, tag, ignored.
"""

import base64
import csv
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from iotpool.errors import DataError
from iotpool.formats.arrays import Array, Rows, one_array, present, to_arrow, to_numpy
from iotpool.formats.input import Input
from iotpool.formats.line_protocol import read_points
from iotpool.formats.measurements import LOT_BYTES, TIME, MeasurementSource, OtherLines, Points, Values
from iotpool.formats.source import Fault, Line, ReadOptions, Source

_ANNOTATION = re.compile(rb"#(datatype|group|default|constant|timezone|concat)[, ]")
_OPENING = re.compile(rb"(?:\s*+#.*+)*?\s*+#datatype[, ]")
_QUERY_HEADER = b",result,table,"
_QUERY_COLUMNS = ("_start", "_stop")
_MAX_RECORD_LINES = 10_000
_ARROW_TYPES = {
    "double": pa.float64(),
    "long": pa.int64(),
    "unsignedLong": pa.int64(),
    "duration": pa.int64(),
    "boolean": pa.bool_(),
    "string": pa.string(),
    "dateTime": pa.timestamp("ns", "UTC"),
}
_ROLES = ("measurement", "tag", "field", "ignored", "base64Binary")
_SYNONYMS = {
    "": "field",
    "ignore": "ignored",
    "time": "dateTime",
    "long:strict": "long",
    "unsignedLong:strict": "unsignedLong",
    **{f"dateTime:{form}": "dateTime" for form in ("RFC3339", "RFC3339Nano", "number")},
}


class AnnotatedCsvSource(MeasurementSource):
    """One measurement of a file of annotated CSV."""

    format_name = "annotated CSV"


def recognizes(start: bytes) -> bool:
    """Whether a ``#datatype`` row is among the comments with which the file starts."""
    return _OPENING.match(start.replace(b"\0", b"").replace(b"\r", b"\n")) is not None


def open_sources(file: Input, options: ReadOptions, stack: ExitStack) -> list[Source]:
    return AnnotatedCsvSource.split(file, _Reader(file, options).lots(), options, stack)


class _Table:
    """The annotations and header of a table, and those of its rows that have not been converted yet."""

    def __init__(self, heading: list[bytes]) -> None:
        self.heading = "\n" + b"\n".join(heading).decode() + "\n"
        self.header = heading[-1]
        self.records: list[bytes] = []
        self.numbers: list[int] = []
        self._names = _cells(self.header)
        self.width = len(self._names)
        self._types: dict[str, str] = {}
        self._defaults: dict[str, str] = {}
        self._grouped: dict[str, str] = {}
        for line in heading[:-1]:
            self._annotate(line)
        if self._names[-2:] == ["error", "reference"]:
            raise DataError("InfluxDB reports an error here, so the export is not complete; export again")
        if not self._types:
            raise DataError("this table has no #datatype row above it; export with all annotations")
        if len({*self._names} - {""}) < self.width - self._names.count(""):
            raise DataError("two columns have the same name; rename one")
        self._assign_roles()

    def _annotate(self, line: bytes) -> None:
        annotation = line[1:].replace(b" ", b",").partition(b",")[0].decode()
        cells = _cells(line[len(annotation) + 2 :])
        if annotation == "constant" and len(cells) > 1:
            name = cells[1] if len(cells) > 2 else f"_{cells[0]}"
            self._types[name], self._defaults[name] = cells[0], cells[-1]
            return
        values = {"datatype": self._types, "default": self._defaults, "group": self._grouped}.get(annotation)
        if values is None:
            raise DataError(f"#{annotation} is not supported; convert the file with: influx write dryrun")
        # After a comma the annotation has a column to itself, and after a space it shares the first.
        own_column = line[len(annotation) + 1 :].startswith(b",")
        values |= zip(self._names[own_column:], cells, strict=False)

    def _assign_roles(self) -> None:
        names = [name for name in dict.fromkeys([*self._names, *self._types]) if name]
        names = names[2:] if self.header.startswith(_QUERY_HEADER) else names
        given = {name: self._types.get(name, "") for name in names}
        types = self._types = {name: _SYNONYMS.get(kind, kind) for name, kind in given.items()}
        for name, kind in types.items():
            if kind not in _ARROW_TYPES and kind not in _ROLES:
                raise DataError(
                    f"the type {kind!r} of {name!r} is not supported;"
                    " convert the file with: influx write dryrun"
                )
        times = [name for name in names if types[name] == "dateTime"]
        if not times and TIME not in names:
            raise DataError(f"this table has no times; keep the column {TIME} in the query")
        self._time = TIME if TIME in names else times[-1]
        measurements = [name for name in names if name == "_measurement" or types[name] == "measurement"]
        self._measurement = next(iter(measurements), None)
        self._is_long = "_field" in names and "_value" in names
        taken = {self._time, self._measurement, *_QUERY_COLUMNS, *["_field", "_value"] * self._is_long}
        rest = [name for name in names if name not in taken and types[name] != "ignored"]
        self._tags = sorted(filter(self._is_tag, rest))
        self._fields = [name for name in rest if name not in self._tags]

    def _is_tag(self, name: str) -> bool:
        # Beside _field and _value, text is a tag even if the query has taken it out of the group key.
        is_label = self._is_long and self._types[name] == "string"
        return is_label or self._types[name] == "tag" or self._grouped.get(name) == "true"

    def take_points(self) -> Iterator[Points]:
        """Converts the rows so far."""
        columns, lines = self._columns(), pa.array(self.records, pa.string())
        numbers, self.records, self.numbers = np.array(self.numbers), [], []
        measurements = columns[self._measurement] if self._measurement else pa.nulls(len(lines), pa.string())
        for rows in _rows_by_value(measurements, *(columns[name].is_null() for name in self._tags)):
            chosen = to_arrow(rows)
            own = {name: cells.take(chosen) for name, cells in columns.items()}
            tags = {name: own[name] for name in self._tags if not own[name].null_count}
            measurement = measurements[rows[0]].as_py()
            points = Points(measurement, tags, own[self._time], [], numbers[rows], lines.take(chosen))
            points.heading = self.heading
            self._add_fields(points, own)
            yield points

    def _columns(self) -> dict[str, Array]:
        text, places = b"\n".join([*self.records, b""]), list(map(str, range(self.width)))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=places, use_threads=False, block_size=len(text) + 1),
            pyarrow.csv.ParseOptions(newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(places, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        found = dict(zip(self._names, map(one_array, table.columns), strict=True))
        columns = {name: found.get(name, pa.nulls(table.num_rows, pa.string())) for name in self._types}
        for name in columns:
            if self._defaults.get(name):
                columns[name] = columns[name].fill_null(self._defaults[name])
        return columns

    def _add_fields(self, points: Points, columns: dict[str, Array]) -> None:
        for name in self._fields:
            _add_values(points, name, self._types[name], columns[name], np.arange(len(points.numbers)))
        if not self._is_long:
            return
        kind, values = self._types["_value"], columns["_value"]
        if kind == "string":  # A bucket holds empty strings, and no nulls.
            values = values.fill_null("")
        for rows in _rows_by_value(columns["_field"]):
            if name := columns["_field"][rows[0]].as_py():
                _add_values(points, name, kind, values.take(to_arrow(rows)), rows)
            else:
                points.faults.append(Fault(rows, "_value", "_field is empty"))


def _cells(line: bytes) -> list[str]:
    return next(csv.reader([line.decode()]), [])


def _rows_by_value(*columns: Array) -> list[Rows]:
    """The rows of each distinct combination of these columns' values."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        encoded = column.dictionary_encode(null_encoding="encode")
        if len(encoded.dictionary) > 1:
            pairs = codes * len(encoded.dictionary) + to_numpy(encoded.indices, np.int32)
            codes = np.unique(pairs, return_inverse=True)[1]
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def _add_values(points: Points, name: str, kind: str, cells: Array, rows: Rows) -> None:
    """Adds a field's cells in their declared type, and a fault for those that are not of it."""
    cells, rows = cells.drop_null(), rows[present(cells)]
    if not len(rows):
        return
    if kind in _ARROW_TYPES:
        with suppress(pa.ArrowInvalid):
            points.fields.append(Values(name, rows, cells.cast(_ARROW_TYPES[kind])))
            return
    by_type = defaultdict(list)
    for row, cell in zip(rows.tolist(), cells, strict=True):
        try:
            value = _read_cell(cell, kind)
            by_type[value.type].append((row, value))
        except (ValueError, OverflowError):
            by_type[None].append((row, None))
    for arrow_type, pairs in by_type.items():
        own_rows, values = zip(*pairs, strict=True)
        if arrow_type is None:
            reason = f"the value is not of the type {kind} or is too large for IoTDB"
            points.faults.append(Fault(np.array(own_rows), name, reason))
        else:
            points.fields.append(Values(name, np.array(own_rows), pa.array(values, arrow_type)))


def _read_cell(cell: Any, kind: str) -> Any:
    """One Arrow scalar of text as a scalar of its type."""
    if kind == "base64Binary":
        return pa.scalar(base64.b64decode(cell.as_py(), validate=True))
    if kind != "field":
        return cell.cast(_ARROW_TYPES[kind])
    # The type "field" means a value as line protocol writes it.
    ((_, _, _, fields, _),), _ = read_points(f"m v={cell.as_py()} 0".encode())
    (value,) = fields.values()
    return pa.scalar(value)


class _Reader:
    """Tells the annotations, headers and rows of a file apart, and gathers the rows by their table."""

    def __init__(self, file: Input, options: ReadOptions) -> None:
        self._file = file
        self._texts = file.text(LOT_BYTES, options.encoding)
        self._lines: deque[bytes] = deque()
        self._tables: dict[tuple[bytes, ...], _Table] = {}
        self._table: _Table | None = None
        self._annotations: list[bytes] = []
        self._others = OtherLines()
        self._number = self._rejected_bytes = 0

    def lots(self) -> Iterator[Points | OtherLines]:
        while self._lines or self._read_more():
            self._sort_lines(len(self._lines))
            for table in self._tables.values():
                if table.records:
                    yield from table.take_points()
            yield self._others
            self._tables = {key: table for key, table in self._tables.items() if table is self._table}
            self._others, self._rejected_bytes = OtherLines(), 0

    def _read_more(self) -> bool:
        text, _ = next(self._texts, (b"", 0))
        self._lines.extend(text.splitlines(keepends=True))
        return bool(text)

    def _sort_lines(self, count: int) -> None:
        last = self._number + count
        while self._number < last and self._rejected_bytes < LOT_BYTES:
            whole_line = self._lines.popleft()
            line, table = whole_line.rstrip(b"\r\n"), self._table
            self._number += 1
            if line.startswith(b"#") or not line.strip(b", \t\0"):
                self._skip(line)
            elif table is None or line == table.header or line.startswith(_QUERY_HEADER):
                self._start_table(line)
            elif b'"' in line:
                self._add_quoted(whole_line, table)
            elif line.count(b",") + 1 == table.width:
                table.records.append(line)
                table.numbers.append(self._number)
            else:
                self._reject(line, table, f"the line does not have the header's {table.width} cells")

    def _skip(self, line: bytes) -> None:
        table = self._table
        if _ANNOTATION.match(line):
            self._annotations.append(line)
            self._table = None
            self._others.skipped["annotation"] += 1
        elif not line.startswith(b"#"):
            self._others.skipped["blank"] += 1
        elif table and line.count(b",") + 1 == table.width:
            self._reject(line, table, "the line starts with # like a comment but has the cells of a row")
        else:
            self._others.skipped["comment"] += 1

    def _start_table(self, header: bytes) -> None:
        self._others.skipped["header"] += 1
        if self._table is not None and header == self._table.header:
            return
        heading, self._annotations = [*self._annotations, header], []
        key = tuple(heading)
        try:
            self._table = self._tables[key] = self._tables.get(key) or _Table(heading)
        except (DataError, csv.Error) as error:
            raise self._file.error(error.args[0], self._number) from error

    def _add_quoted(self, first_line: bytes, table: _Table) -> None:
        """A quoted cell may go on over several lines. If they make no row, only the first is rejected."""
        taken = [first_line]

        def lines() -> Iterator[str]:
            yield first_line.decode()
            while len(taken) < _MAX_RECORD_LINES and (self._lines or self._read_more()):
                taken.append(self._lines.popleft())
                yield taken[-1].decode()

        with suppress(csv.Error):
            if len(next(csv.reader(lines(), strict=True))) == table.width:
                table.records.append(b"".join(taken).rstrip(b"\r\n"))
                table.numbers.append(self._number)
                self._number += len(taken) - 1
                return
        self._lines.extendleft(reversed(taken[1:]))
        reason = f"a quote is not closed or the line does not have the header's {table.width} cells"
        self._reject(first_line.rstrip(b"\r\n"), table, reason)

    def _reject(self, line: bytes, table: _Table, reason: str) -> None:
        self._rejected_bytes += len(table.heading) + len(line)
        self._others.malformed.append((Line(self._number, table.heading + line.decode()), reason))
