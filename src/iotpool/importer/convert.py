"""The second reading: a scan becomes batches in the types of the plan, and faults for what does not fit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.text.parse_time import Form
from iotpool.data.batch import Batch, Column, Devices
from iotpool.data.columns import to_column
from iotpool.data.origin import Origin
from iotpool.data.origin import Source as Place
from iotpool.data.pivot import pivot
from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.formats.arrays import Array, Rows, present, to_arrow, without
from iotpool.formats.cells import Cells, Notation, Values
from iotpool.formats.source import Fault
from iotpool.formats.times import Refusals, TimeCells
from iotpool.importer.column_types import NUMBER_TYPES
from iotpool.importer.plan import ColumnPlan, FilePlan, Plan
from iotpool.importer.scan import Scan
from iotpool.importer.time_plan import TimePlan

_DAY = 86_400
_YEAR_1000 = -30_610_224_000
_WHY_REFUSED = {
    DataType.BOOLEAN: "is not true or false",
    DataType.INT32: "is not an integer",
    DataType.INT64: "is not a 64-bit integer",
    DataType.FLOAT: "is not a number that a FLOAT can hold",
    DataType.DOUBLE: "is not a number that a DOUBLE can hold",
    DataType.DATE: "is not a date in the years 1000 to 9999",
    DataType.TIMESTAMP: "is not a time that the zone has exactly once and the server can hold",
    DataType.BLOB: "is not hexadecimal",
}

Numbers = NDArray[np.int32]


@dataclass
class Converted:
    """What became of the rows of one block."""

    #: For each row, how many values the batches hold.
    filled: NDArray[np.int32]
    batches: list[Batch] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    #: The rows without a value that are stored all the same, as a table does.
    empty_rows: list[Rows] = field(default_factory=list)


class Converter:
    """Converts the scans of one file. It may be called from several threads."""

    def __init__(self, plan: Plan, file: FilePlan) -> None:
        self.plan, self.file = plan, file
        # Devices whose series have the same types are converted together, by the types of the first.
        first_of_types: dict[frozenset[tuple[str, int]], str] = {}
        first_of_id: dict[int, str] = {}
        self.first_alike: dict[str, str] = {}
        for target in file.targets if file.routes else ():
            types = plan.existing[target]
            if id(types) not in first_of_id:
                first_of_id[id(types)] = first_of_types.setdefault(frozenset(types.items()), target)
            self.first_alike[target] = first_of_id[id(types)]
        self._needing_text = {
            file.roles.pivot[1] if file.roles.pivot else heading
            for heading, column in file.columns.items()
            if column.unit or plan.types_in(file, column) - NUMBER_TYPES - {DataType.BOOLEAN}
        }

    def can_convert(self, scan: Scan) -> bool:
        """False if the scan let go of text that turned out to be needed."""
        columns = (scan.values.get(name) for name in self._needing_text)
        return not any(isinstance(cells, Cells) and cells.source is None for cells in columns)

    def convert(self, scan: Scan, piece: int, place: Place) -> Converted:
        """Uses up the scan. ``place`` leads from the batches back to the lines."""
        return _Conversion(self, scan, place).run(piece)


class _Conversion:
    """The conversion of one scan. Throughout, ``rows`` are places in the scan, and rise.

    ``example`` is a device that has the same series as those of the rows, if labels choose their devices.
    """

    def __init__(self, converter: Converter, scan: Scan, place: Place) -> None:
        self._plan, self._file, self._first_alike = converter.plan, converter.file, converter.first_alike
        self._scan, self._place = scan, place
        self._all_rows = np.arange(len(scan.rows))
        self._result = Converted(np.zeros(scan.size, np.int32), faults=list(scan.faults))

    def run(self, piece: int) -> Converted:
        scan, pivot_columns = self._scan, self._file.roles.pivot
        self._ticks, refusals = self._file.time.ticks(scan.times, piece)
        examples, group_of_row = self._group_devices(refusals)
        if scan.name_of_row is not None:
            nameless = np.array([not name for name in scan.names])[scan.name_of_row]
            refusals.append((np.flatnonzero(nameless), f"column {pivot_columns[0]!r}: the name is missing"))
        for rows, reason in refusals:
            self._reject(rows, None, reason)
            group_of_row[rows] = -1
        add = self._add_pivoted if pivot_columns else self._add_columns
        for number, example in enumerate(examples):
            if len(rows := np.flatnonzero(group_of_row == number)):
                add(self._all_rows if len(rows) == len(scan.rows) else rows, example)
        return self._result

    def _group_devices(self, refusals: Refusals) -> tuple[list[str | None], Numbers]:
        """Groups the rows whose devices have the same series, and adds those with no device to ``refusals``.

        Returns one device of each group, or None where the columns name the target, and each row's group.
        """
        scan, routes = self._scan, self._file.routes
        if not routes or scan.key_of_row is None:
            return [None], np.zeros(len(scan.rows), np.int32)
        groups: dict[str | None, int] = {}
        group_of_key = []
        for number, (target, reason) in enumerate(map(routes.__getitem__, scan.keys)):
            group_of_key.append(groups.setdefault(self._first_alike[target], len(groups)) if target else -1)
            if reason is not None:
                refusals.append((np.flatnonzero(scan.key_of_row == number), reason))
        return list(groups), np.array(group_of_key, np.int32)[scan.key_of_row]

    def _add_columns(self, rows: Rows, example: str | None) -> None:
        scan, roles = self._scan, self._file.roles
        by_target: dict[str | None, dict[str, Column]] = defaultdict(dict)
        for heading, cells in scan.values.items():
            column = self._file.columns[heading]
            if heading not in scan.sparse and (
                array := self._values(_take(cells, rows), rows, heading, example)
            ):
                by_target[column.target][heading] = self._column(array, rows)
        for target, columns in by_target.items():
            self._result.batches.append(self._batch(rows, target, columns, example))
        if scan.sparse:
            self._add_sparse(rows, example)
        empty = rows[self._result.filled[_take(scan.rows, rows)] == 0] if roles.table else rows[:0]
        if by_target:
            self._result.empty_rows.append(scan.rows[empty])
        elif roles.attributes:
            self._reject(empty, None, "attributes cannot be stored without any value")

    def _add_sparse(self, rows: Rows, example: str | None) -> None:
        """The cells of sparse columns are like the readings of a pivot, which makes dense batches of them."""
        is_wanted = np.zeros(len(self._scan.rows), np.bool_)
        is_wanted[rows] = True
        alike = defaultdict(list)
        for heading, own_rows in self._scan.sparse.items():
            kept = np.flatnonzero(is_wanted[own_rows])
            if array := self._values(
                _take(self._scan.values[heading], kept), own_rows[kept], heading, example
            ):
                alike[self._file.columns[heading].target, array.type].append((heading, own_rows[kept], array))
        for parts in alike.values():
            headings, places, arrays = zip(*parts, strict=True)
            numbers = np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, places)))
            self._add_readings(np.concatenate(places), headings, numbers, pa.concat_arrays(arrays), example)

    def _add_pivoted(self, rows: Rows, example: str | None) -> None:
        scan = self._scan
        cells = scan.values.get(self._file.roles.pivot[1])
        if cells is None or scan.name_of_row is None:
            return
        # Names that are read in the same way are converted together.
        name_of_row = _take(scan.name_of_row, rows)
        alike = defaultdict(list)
        for number in np.flatnonzero(np.bincount(name_of_row)).tolist():
            column = self._file.columns[scan.names[number] or ""]
            alike[self._type_of(column, example), column.notation, column.refusal].append(number)
        for numbers in alike.values():
            names = [scan.names[number] or "" for number in numbers]
            renumbered = np.full(len(scan.names), -1, np.int32)
            renumbered[numbers] = range(len(numbers))
            chosen = np.flatnonzero(renumbered[name_of_row] >= 0)
            own_rows = _take(rows, chosen)
            if array := self._values(_take(cells, own_rows), own_rows, names[0], example):
                self._add_readings(own_rows, names, renumbered[name_of_row[chosen]], array, example)

    def _add_readings(
        self, rows: Rows, headings: Sequence[str], numbers: Numbers, array: Array, example: str | None
    ) -> None:
        """Adds values that each belong to the heading that their number gives. The rows need not rise."""
        labels, types = self._fields(headings, example)
        readings = self._batch(rows, self._file.columns[headings[0]].target, {}, example)
        for batch in pivot(readings, list(labels), numbers, self._column(array, rows), types=types):
            self._result.batches.append(batch.replace(source=replace(batch.source, labels=labels)))

    def _batch(
        self, rows: Rows, target: str | None, columns: dict[str, Column], example: str | None
    ) -> Batch:
        scan = self._scan
        chosen = slice(None) if rows is self._all_rows else rows
        labels, types = self._fields(columns, example)
        is_whole_block = rows is self._all_rows and len(rows) == scan.size
        origin = Origin(self._place, None if is_whole_block else scan.rows[rows].astype(np.int32), labels)
        if scan.key_of_row is None:
            devices, numbers = (
                Devices(target, [()]) if self._file.roles.table else Devices(None, [target]),
                None,
            )
        else:
            devices, numbers = self._devices(scan.key_of_row[chosen])
        ticks, aligned = self._ticks[chosen], self._plan.options.aligned
        return Batch(
            devices, ticks, labels, columns.values(), numbers, types=types, aligned=aligned, source=origin
        )

    def _fields(self, headings: Iterable[str], example: str | None) -> tuple[dict[str, str], dict[str, Any]]:
        """By their stored names: what the file calls some columns, and their types."""
        columns = {heading: self._file.columns[heading] for heading in headings}
        labels = {column.name: heading for heading, column in columns.items()}
        return labels, {column.name: self._type_of(column, example) for column in columns.values()}

    def _type_of(self, column: ColumnPlan, example: str | None) -> DataType | None:
        return self._plan.type_of(column, example or column.target)

    def _devices(self, key_of_row: Numbers) -> tuple[Devices, Numbers]:
        """The devices that some keys stand for, and each row's number among them."""
        file, keys, tags = self._file, self._scan.keys, len(self._file.roles.tags)
        used = np.flatnonzero(np.bincount(key_of_row)).tolist()
        if file.roles.table:
            of_keys: list[Any] = [keys[number][:tags] for number in used]
        else:
            of_keys = [file.routes[keys[number]].target for number in used]
        distinct = list(dict.fromkeys(of_keys))
        device_of_key = np.arange(len(keys), dtype=np.int32)
        if len(distinct) < len(keys):
            numbers = {device: number for number, device in enumerate(distinct)}
            device_of_key[used] = [numbers[device] for device in of_keys]
        if not file.roles.table:
            return Devices(None, distinct), device_of_key[key_of_row]
        # The server keeps the last value of an attribute.
        attributes: dict[str, list[str | None]] = {
            name: [None] * len(distinct) for name in file.labels[tags:]
        }
        if attributes:
            last_row = np.zeros(len(keys), np.intp)
            np.maximum.at(last_row, key_of_row, np.arange(len(key_of_row)))
            for number in sorted(used, key=last_row.__getitem__):
                for values, value in zip(attributes.values(), keys[number][tags:], strict=True):
                    if value is not None:
                        values[device_of_key[number]] = value
        return Devices(file.roles.target, distinct, file.labels[:tags], attributes), device_of_key[key_of_row]

    def _values(self, cells: Cells | Array, rows: Rows, heading: str, example: str | None) -> Array:
        """Some cells in their series' type, or None if none has a value. Misfits are rejected."""
        column = self._file.columns[heading]
        kind = self._type_of(column, example)
        heading = self._file.roles.pivot[1] if self._file.roles.pivot else heading
        if kind is None:
            filled = (
                cells.with_values(pa.nulls(len(rows))).refused if isinstance(cells, Cells) else present(cells)
            )
            if column.refusal is not None and filled is not None:
                self._reject(rows[filled], heading, column.refusal)
            return None
        if not isinstance(cells, Cells):
            array, refused = _from_arrow(cells, self._file.time)
        else:
            if column.unit and kind in NUMBER_TYPES:
                cells = cells.without_unit(column.unit)
            array, refused = _from_text(cells, kind, column.notation or Notation(), self._file.time)
        if refused is not None:
            self._reject(rows[refused], heading, f"the value {_WHY_REFUSED.get(kind, 'is not text')}")
        return None if array.null_count == len(array) else array

    def _column(self, array: Array, rows: Rows) -> Column:
        """Makes a column for a batch, and counts its values."""
        column, scan = to_column(array, self._file.time.time_converter, ""), self._scan
        if rows is self._all_rows and len(rows) == scan.size:
            self._result.filled += column.present() if column.null_count else 1
        else:
            self._result.filled += np.bincount(scan.rows[rows[column.present()]], minlength=scan.size)
        return column

    def _reject(self, rows: Rows, column: str | None, reason: str) -> None:
        if len(rows):
            self._result.faults.append(Fault(self._scan.rows[rows], column, reason))


def _take(cells: Any, rows: Rows) -> Any:
    """Some rising rows of an array or of `Cells`, without a copy if they are all."""
    if len(rows) == len(cells):
        return cells
    return cells.take(to_arrow(rows) if isinstance(cells, pa.Array) else rows)


def _from_text(cells: Cells, kind: DataType, notation: Notation, time: TimePlan) -> Values:
    match kind:
        case DataType.DOUBLE | DataType.FLOAT:
            return cells.reals(notation)
        case DataType.INT64 | DataType.INT32:
            return cells.integers(notation)
        case DataType.BOOLEAN:
            return cells.booleans()
        case DataType.BLOB:
            return cells.blobs()
        case DataType.DATE:
            return cells.with_values(_dates(cells.text, time))
        case DataType.TIMESTAMP:
            return cells.with_values(_timestamps(cells.text, time))
    return Values(cells.text)


def _from_arrow(array: Array, time: TimePlan) -> Values:
    """For a column with a type of its own, which the load casts. Only cells of no IoTDB type are refused."""
    kind = array.type
    if pa.types.is_timestamp(kind) and kind.tz is None:
        moments = _timestamps(array, time)
        return Values(moments, present(array) & ~present(moments))
    if pa.types.is_uint64(kind) or pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
        refused = np.zeros(len(array), np.bool_)
        refused[list(_unfit_rows(array, 0, time.time_converter))] = True
        if refused.any():
            return Values(without(array, refused), refused)
    return Values(array)


def _unfit_rows(array: Array, first: int, time_converter: TimeConverter) -> Iterator[int]:
    try:
        to_column(array, time_converter, "")
    except DataError:
        if half := len(array) // 2:
            yield from _unfit_rows(array[:half], first, time_converter)
            yield from _unfit_rows(array[half:], first + half, time_converter)
        else:
            yield first


def _dates(text: Array, time: TimePlan) -> Array:
    times, good = TimeCells.scan(text).in_order(time.order)
    good &= (times.forms == int(Form.DATE)) | times.is_local()
    good &= (times.seconds % _DAY == 0) & (times.nanos == 0) & (times.seconds >= _YEAR_1000)
    return to_arrow((times.seconds // _DAY).astype(np.int32), good, pa.date32())


def _timestamps(cells: Array, time: TimePlan) -> Array:
    (times, good), time_converter = TimeCells.scan(cells).in_order(time.order), time.time_converter
    good &= times.forms >= int(Form.INTEGER if time_converter.time_unit else Form.DATE)
    ticks, refusals = times.ticks(time_converter, good)
    for rows, _ in refusals:
        good[rows] = False
    if time_converter.time_unit is None:
        integers = times.forms == int(Form.INTEGER)
        ticks[integers], good = times.seconds[integers], good | integers
    return to_arrow(ticks, good, pa.timestamp(time_converter.precision, "UTC"))
