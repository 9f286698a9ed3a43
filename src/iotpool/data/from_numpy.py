"""Reads a NumPy array as a `Column`, or as Python objects where it holds those."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.column import Column
from iotpool._core.columns.time_converter import TimeConverter, epoch_counts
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


def read_numpy(array: NDArray[Any], clock: TimeConverter, dates_as_times: bool) -> Any:
    if array.ndim != 1:
        raise DataError(f"need an array of one dimension, not {array.ndim}")
    missing = None
    if type(array) is not np.ndarray:
        array, missing = np.asarray(array), np.ma.getmaskarray(array)
    if array.dtype in NATIVE_TYPES:
        return Column(NATIVE_TYPES[array.dtype], array, _validity(missing))
    kind = array.dtype.kind
    if kind == "M":
        return _read_datetimes(array, missing, clock, dates_as_times)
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
    array: NDArray[Any], missing: NDArray[np.bool_] | None, clock: TimeConverter, dates_as_times: bool
) -> Column:
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    missing = np.isnat(array) if missing is None else missing | np.isnat(array)
    if dates_as_times or np.datetime_data(array.dtype) != ("D", 1):
        counts, unit = epoch_counts(array)
        return clock.instants(Column(DataType.INT64, counts, _validity(missing)), unit, True)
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
