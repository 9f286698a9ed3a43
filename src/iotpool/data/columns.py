"""Reads any sequence, NumPy array or Arrow array as a `Column`, sharing its memory where it can."""

from collections.abc import Callable, Mapping, Set
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.column import Column
from iotpool._core.columns.time_converter import TimeConverter
from iotpool._core.columns.values import column_of, ticks_of
from iotpool.data.from_numpy import NATIVE_TYPES, read_numpy
from iotpool.errors import DataError


def to_column(values: Any, clock: TimeConverter, name: str) -> Column:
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
        column = _read(values, clock, dates_as_times=False)
        return column if isinstance(column, Column) else column_of(column, clock)
    except DataError as error:
        error.column = name
        raise


def to_ticks(times: Any, clock: TimeConverter, name: str = "time") -> NDArray[np.int64]:
    """The times of rows, in the server's precision."""
    try:
        column = _read(times, clock, dates_as_times=True)
        return clock.row_times(column) if isinstance(column, Column) else ticks_of(column, clock)
    except DataError as error:
        error.column = name
        raise


def is_column(values: object) -> bool:
    """Whether this holds a value for each row, and is not one value."""
    if isinstance(values, str | bytes | bytearray | Mapping | Set):
        return False
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0


def _read(values: Any, clock: TimeConverter, *, dates_as_times: bool) -> Any:
    """A `Column`, or else the Python objects, which times and fields read differently."""
    if type(values) is np.ndarray and values.ndim:
        return read_numpy(values, clock, dates_as_times)
    if isinstance(values, (Column, list, tuple)):
        return values
    if type(values).__module__ == "pyarrow.lib" and hasattr(values, "null_count"):
        return _arrow_reader()(values, clock, dates_as_times)
    if not is_column(values):
        raise DataError(f"need a sequence with a value for each row, not {type(values).__name__}")
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    elif hasattr(values, "to_numpy") and isinstance(getattr(values, "dtype", None), np.dtype):
        values = values.to_numpy()
    if isinstance(values, np.ndarray):
        return read_numpy(values, clock, dates_as_times)
    if any(hasattr(values, way) for way in ("__arrow_c_array__", "__arrow_c_stream__", "to_numpy")):
        return _arrow_reader()(values, clock, dates_as_times)
    return values


@cache
def _arrow_reader() -> Callable[[Any, TimeConverter, bool], Any]:
    from iotpool.data.from_arrow import read_arrow

    return read_arrow
