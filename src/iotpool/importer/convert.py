"""The second reading: a scan becomes batches in the types of the plan, and faults for what does not fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from iotpool.formats.times import Ticks, TimeCells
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
    """The conversion of one scan. Throughout, ``rows`` are places in the scan, and rise."""

    def __init__(self, converter: Converter, scan: Scan, place: Place) -> None:
        self._plan, self._file, self._first_alike = converter.plan, converter.file, converter.first_alike
        self._scan, self._place = scan, place
        self._result = Converted(np.zeros(scan.size, np.int32), faults=list(scan.faults))

    def run(self, piece: int) -> Converted:
        scan, routes = self._scan, self._file.routes
        self._ticks, refusals = self._file.time.ticks(scan.times, piece)
        targets: dict[str | None, int] = {None: 0}
        group = np.zeros(len(scan.rows), np.int32)
        if routes and scan.key_of_row is not None:
            targets.clear()
            of_key = np.full(len(scan.keys), -1, np.int32)
            for number, (target, reason) in enumerate(map(routes.__getitem__, scan.keys)):
                if target is None:
                    refusals.append((np.flatnonzero(scan.key_of_row == number), reason or ""))
                else:
                    of_key[number] = targets.setdefault(self._first_alike[target], len(targets))
            group = of_key[scan.key_of_row]
        if scan.name_of_row is not None:
            nameless = np.array([not name for name in scan.names])[scan.name_of_row]
            refusals.append(
                (np.flatnonzero(nameless), f"column {self._file.roles.pivot[0]!r}: the name is missing")
            )
        for rows, reason in refusals:
            self._reject(rows, None, reason)
            group[rows] = -1
        for target, number in targets.items():
            if len(rows := np.flatnonzero(group == number)):
                (self._add_pivoted if self._file.roles.pivot else self._add_columns)(rows, target)
        return self._result

    def _add_columns(self, rows: Rows, alike: str | None) -> None:
        """``alike`` is a device with the same series as those of the rows, if labels choose their devices."""
        scan, roles = self._scan, self._file.roles
        dense: dict[str | None, dict[str, Column]] = defaultdict(dict)
        sparse: dict[tuple[str | None, Any], list[tuple[str, Rows, Array]]] = defaultdict(list)
        types = {}
        for heading, cells in scan.values.items():
            column, own, kept = self._file.columns[heading], rows, rows
            if heading in scan.sparse:
                kept = np.flatnonzero(
                    rows[rows.searchsorted(scan.sparse[heading]) % len(rows)] == scan.sparse[heading]
                )
                own = scan.sparse[heading][kept]
            types[heading] = kind = self._plan.type_of(column, alike or column.target)
            array = self._values(_take(cells, kept), own, heading, column, kind)
            if array is not None and heading in scan.sparse:
                sparse[column.target, array.type].append((heading, own, array))
            elif array is not None:
                dense[column.target][heading] = self._column(array, own)
        for target, columns in dense.items():
            names = {self._file.columns[heading].name: heading for heading in columns}
            wanted = {name: types[heading] for name, heading in names.items()}
            self._result.batches.append(self._batch(rows, target, names, list(columns.values()), wanted))
        for (target, _), parts in sparse.items():
            headings, places, arrays = zip(*parts, strict=True)
            numbers = np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, places)))
            own = np.concatenate(places)
            self._pivot(
                own, target, headings, numbers, pa.concat_arrays(arrays), [types[each] for each in headings]
            )
        empty = rows[self._result.filled[_take(scan.rows, rows)] == 0] if roles.table else rows[:0]
        if dense:
            self._result.empty_rows.append(scan.rows[empty])
        elif roles.attributes:
            self._reject(empty, None, "attributes cannot be stored without any value")

    def _add_pivoted(self, rows: Rows, alike: str | None) -> None:
        scan, heading = self._scan, self._file.roles.pivot[1]
        assert scan.name_of_row is not None
        if heading not in scan.values:
            return
        # Names that are read in the same way are converted together.
        name_of_row = _take(scan.name_of_row, rows)
        together = defaultdict(list)
        for number in np.flatnonzero(np.bincount(name_of_row)).tolist():
            column = self._file.columns[scan.names[number] or ""]
            together[
                self._plan.type_of(column, alike or column.target), column.notation, column.refusal
            ].append(number)
        for (kind, _, _), numbers in together.items():
            names = [scan.names[number] or "" for number in numbers]
            renumbered = np.full(len(scan.names), -1, np.int32)
            renumbered[numbers] = range(len(numbers))
            chosen = np.flatnonzero(renumbered[name_of_row] >= 0)
            own, column = _take(rows, chosen), self._file.columns[names[0]]
            array = self._values(_take(scan.values[heading], own), own, heading, column, kind)
            if array is not None:
                self._pivot(
                    own, column.target, names, renumbered[name_of_row[chosen]], array, [kind] * len(names)
                )

    def _pivot(
        self,
        rows: Rows,
        target: str | None,
        headings: Sequence[str],
        numbers: Any,
        array: Array,
        types: Sequence[Any],
    ) -> None:
        """Adds readings that are each of the field that their number gives. Here the rows need not rise."""
        names = [self._file.columns[heading].name for heading in headings]
        readings = self._batch(rows, target, {}, [], {}, in_order=bool(self._file.roles.pivot))
        labels = dict(zip(names, headings, strict=True))
        for batch in pivot(
            readings, names, numbers, self._column(array, rows), types=dict(zip(names, types, strict=True))
        ):
            self._result.batches.append(batch.replace(source=replace(batch.source, labels=labels)))

    def _batch(
        self,
        rows: Rows,
        target: str | None,
        labels: dict[str, str],
        columns: list[Column],
        types: dict[str, Any],
        in_order: bool = True,
    ) -> Batch:
        scan = self._scan
        take: Any = _take if in_order else np.take
        devices, numbers = self._devices(
            target, None if scan.key_of_row is None else take(scan.key_of_row, rows)
        )
        is_whole = in_order and len(rows) == scan.size
        origin = Origin(self._place, None if is_whole else scan.rows[rows].astype(np.int32), labels)
        ticks: Ticks = take(self._ticks, rows)
        return Batch(
            devices,
            ticks,
            tuple(labels),
            columns,
            numbers,
            types=types,
            aligned=self._plan.options.aligned,
            source=origin,
        )

    def _devices(self, target: str | None, key_of_row: Any) -> tuple[Devices, Any]:
        """The devices that some keys stand for, and each row's number among them."""
        file, keys = self._file, self._scan.keys
        if key_of_row is None:
            return Devices(target, [()]) if file.roles.table else Devices(None, [target]), None
        tags = len(file.roles.tags)
        used = np.flatnonzero(np.bincount(key_of_row, minlength=len(keys))).tolist()
        numbers: dict[Any, int] = {}
        device_of_key = np.zeros(len(keys), np.int32)
        devices = (keys[each][:tags] if file.roles.table else file.routes[keys[each]].target for each in used)
        device_of_key[used] = [numbers.setdefault(device, len(numbers)) for device in devices]
        if not file.roles.table:
            return Devices(None, list(numbers)), device_of_key[key_of_row]
        # The server keeps the last value of an attribute.
        attributes: dict[str, list[str | None]] = {name: [None] * len(numbers) for name in file.labels[tags:]}
        if attributes:
            last_row = np.zeros(len(keys), np.intp)
            np.maximum.at(last_row, key_of_row, np.arange(len(key_of_row)))
            for each in sorted(used, key=last_row.__getitem__):
                for values, value in zip(attributes.values(), keys[each][tags:], strict=True):
                    if value is not None:
                        values[device_of_key[each]] = value
        return Devices(target, list(numbers), file.labels[:tags], attributes), device_of_key[key_of_row]

    def _values(
        self, cells: Cells | Array, rows: Rows, heading: str, column: ColumnPlan, kind: DataType | None
    ) -> Array:
        """Some cells in their series' type, or None if none has a value. Misfits are rejected."""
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
        column, scan = to_column(array, self._file.time.clock, ""), self._scan
        if len(rows) == scan.size and not scan.sparse:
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
        refused[list(_unfit_rows(array, 0, time.clock))] = True
        if refused.any():
            return Values(without(array, refused), refused)
    return Values(array)


def _unfit_rows(array: Array, first: int, clock: TimeConverter) -> Iterator[int]:
    try:
        to_column(array, clock, "")
    except DataError:
        if half := len(array) // 2:
            yield from _unfit_rows(array[:half], first, clock)
            yield from _unfit_rows(array[half:], first + half, clock)
        else:
            yield first


def _dates(text: Array, time: TimePlan) -> Array:
    times, good = TimeCells.scan(text).in_order(time.order)
    good &= (times.forms == int(Form.DATE)) | times.is_local()
    good &= (times.seconds % _DAY == 0) & (times.nanos == 0) & (times.seconds >= _YEAR_1000)
    return to_arrow((times.seconds // _DAY).astype(np.int32), good, pa.date32())


def _timestamps(cells: Array, time: TimePlan) -> Array:
    (times, good), clock = TimeCells.scan(cells).in_order(time.order), time.clock
    good &= times.forms >= int(Form.INTEGER if clock.time_unit else Form.DATE)
    ticks, refusals = times.ticks(clock, good)
    for rows, _ in refusals:
        good[rows] = False
    if clock.time_unit is None:
        integers = times.forms == int(Form.INTEGER)
        ticks[integers], good = times.seconds[integers], good | integers
    return to_arrow(ticks, good, pa.timestamp(clock.precision, "UTC"))
