"""Reads any sequence, NumPy array or Arrow array as a `Column`, sharing its memory where it can."""

from collections.abc import Callable, Mapping, Set
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.column import Column
from iotpool._core.columns.time_converter import TimeConverter, epoch_counts
from iotpool._core.columns.values import column_of, ticks_of
from iotpool.data.types import DataType
from iotpool.errors import DataError

NATIVE_TYPES: dict[np.dtype[Any], DataType] = {
    np.dtype(np.bool_): DataType.BOOLEAN,
    np.dtype(np.int32): DataType.INT32,
    np.dtype(np.int64): DataType.INT64,
    np.dtype(np.float32): DataType.FLOAT,
    np.dtype(np.float64): DataType.DOUBLE,
}
_FIRST_DATE, _LAST_DATE = np.datetime64("1000-01-01"), np.datetime64("9999-12-31")


def to_column(values: Any, time_converter: TimeConverter, name: str) -> Column:
    """A column in the data's own type."""
    if type(values) is Column:
        return values
    if (
        type(values) is np.ndarray
        and values.ndim == 1
        and (kind := NATIVE_TYPES.get(values.dtype)) is not None
    ):
        return Column(kind, values)  # the usual case, which counts in wide and in small tablets
    try:
        column = _read(values, time_converter, dates_as_times=False)
        return column if isinstance(column, Column) else column_of(column, time_converter)
    except DataError as error:
        error.column = name
        raise


def to_ticks(times: Any, time_converter: TimeConverter, name: str = "time") -> NDArray[np.int64]:
    """The times of rows, in the server's precision."""
    try:
        column = _read(times, time_converter, dates_as_times=True)
        return (
            time_converter.row_times(column)
            if isinstance(column, Column)
            else ticks_of(column, time_converter)
        )
    except DataError as error:
        error.column = name
        raise


def is_column(values: object) -> bool:
    """Whether this holds a value for each row, and is not one value."""
    if isinstance(values, str | bytes | bytearray | Mapping | Set):
        return False
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0


def _read(values: Any, time_converter: TimeConverter, *, dates_as_times: bool) -> Any:
    """A `Column`, or else the Python objects, which times and fields read differently."""
    if type(values) is np.ndarray and values.ndim:
        return read_numpy(values, time_converter, dates_as_times)
    if isinstance(values, (Column, list, tuple)):
        return values
    if type(values).__module__ == "pyarrow.lib" and hasattr(values, "null_count"):
        return _arrow_reader()(values, time_converter, dates_as_times)
    if not is_column(values):
        raise DataError(f"need a sequence with a value for each row, not {type(values).__name__}")
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    elif hasattr(values, "to_numpy") and isinstance(getattr(values, "dtype", None), np.dtype):
        values = values.to_numpy()
    if isinstance(values, np.ndarray):
        return read_numpy(values, time_converter, dates_as_times)
    if any(hasattr(values, way) for way in ("__arrow_c_array__", "__arrow_c_stream__", "to_numpy")):
        return _arrow_reader()(values, time_converter, dates_as_times)
    return values


@cache
def _arrow_reader() -> Callable[[Any, TimeConverter, bool], Any]:
    from iotpool.data.from_arrow import read_arrow

    return read_arrow


def read_numpy(array: NDArray[Any], time_converter: TimeConverter, dates_as_times: bool) -> Any:
    """A `Column`, or Python objects where the array holds those."""
    if array.ndim != 1:
        raise DataError(f"need an array of one dimension, not {array.ndim}")
    missing = None
    if type(array) is not np.ndarray:
        array, missing = np.asarray(array), np.ma.getmaskarray(array)
    if array.dtype in NATIVE_TYPES:
        return Column(NATIVE_TYPES[array.dtype], array, _validity(missing))
    kind = array.dtype.kind
    if kind == "M":
        return _read_datetimes(array, missing, time_converter, dates_as_times)
    if kind in "iu" or (kind == "f" and array.itemsize <= 8):
        if kind == "u" and array.itemsize == 8:
            _refuse(array >= 2**63, missing, "the integer does not fit in INT64; convert it to float or str")
        narrow, wide = (np.float32, np.float64) if kind == "f" else (np.int32, np.int64)
        array = array.astype(narrow if np.can_cast(array.dtype, narrow) else wide)
        return Column(NATIVE_TYPES[array.dtype], array, _validity(missing))
    if kind == "m":
        raise DataError("IoTDB has no type for durations; convert them to a number of seconds")
    cells = array.tolist()
    for row in () if missing is None else np.flatnonzero(missing):
        cells[row] = None
    return cells


def _read_datetimes(
    array: NDArray[Any],
    missing: NDArray[np.bool_] | None,
    time_converter: TimeConverter,
    dates_as_times: bool,
) -> Column:
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    missing = np.isnat(array) if missing is None else missing | np.isnat(array)
    if dates_as_times or np.datetime_data(array.dtype) != ("D", 1):
        counts, unit = epoch_counts(array)
        return time_converter.instants(Column(DataType.INT64, counts, _validity(missing)), unit, True)
    _refuse(
        (array < _FIRST_DATE) | (array > _LAST_DATE), missing, "a DATE must lie in the years 1000 to 9999"
    )
    return Column(DataType.DATE, date_digits(array), _validity(missing))


def date_digits(days: NDArray[np.datetime64]) -> NDArray[np.int32]:
    """Dates as the server keeps them: yyyymmdd."""
    months = days.astype("M8[M]")
    year, month = np.divmod(months.view(np.int64), 12)
    digits = (year + 1970) * 10000 + (month + 1) * 100 + (days - months).view(np.int64) + 1
    return np.asarray(digits, np.int32)


def _refuse(bad: NDArray[np.bool_], missing: NDArray[np.bool_] | None, message: str) -> None:
    if missing is not None:
        bad &= ~missing
    if bad.any():
        raise DataError(message, row=int(bad.argmax()))


def _validity(missing: NDArray[np.bool_] | None) -> NDArray[np.uint8] | None:
    return None if missing is None else np.packbits(~missing, bitorder="little")
