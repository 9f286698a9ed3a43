"""Turns one column of a block into values of its series' type, and marks the cells that will not go."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from iotpool._core.text.parse_time import Form
from iotpool.data.columns import to_column
from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.formats.arrays import Array, present, to_arrow, without
from iotpool.formats.cells import Cells, Notation, Values
from iotpool.formats.times import TimeCells
from iotpool.importer.time_plan import TimePlan

#: The types whose values a scan has even when it has let go of the text.
FROM_NUMBERS = {DataType.BOOLEAN, DataType.INT32, DataType.INT64, DataType.FLOAT, DataType.DOUBLE}

_DAY = 86_400
_YEAR_1000 = -30_610_224_000
_REFUSED = {
    DataType.BOOLEAN: "is not true or false",
    DataType.INT32: "is not an integer",
    DataType.INT64: "is not a 64-bit integer",
    DataType.FLOAT: "is not a number that a FLOAT can hold",
    DataType.DOUBLE: "is not a number that a DOUBLE can hold",
    DataType.DATE: "is not a date in the years 1000 to 9999",
    DataType.TIMESTAMP: "is not a time that the zone has exactly once and the server can hold",
    DataType.BLOB: "is not hexadecimal",
}


def why_refused(kind: DataType) -> str:
    return f"the value {_REFUSED.get(kind, 'is not text')}"


def from_text(cells: Cells, kind: DataType, notation: Notation, time: TimePlan) -> Values:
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
            return cells.converted(_dates(cells.text, time))
        case DataType.TIMESTAMP:
            return cells.converted(_timestamps(cells.text, time))
    return Values(cells.text)


def from_arrow(array: Array, time: TimePlan) -> Values:
    """For a column with a type of its own. The loader casts it, but would stop at a cell of no IoTDB type."""
    kind = array.type
    if pa.types.is_timestamp(kind) and kind.tz is None:  # The loader knows only the pool's zone.
        moments = _timestamps(array, time)
        return Values(moments, present(array) & ~present(moments))
    if pa.types.is_uint64(kind) or pa.types.is_decimal(kind) or pa.types.is_date(kind):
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
    good &= (times.forms == int(Form.DATE)) | (times.forms == int(Form.LOCAL))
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
