"""Reads Python objects as typed values, singly or into a column."""

from cpython.bytes cimport PyBytes_AS_STRING
from cpython.datetime cimport PyDate_Check, PyDateTime_Check, date_day, date_month, date_year, import_datetime
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint8_t
from libc.string cimport memcpy

from iotpool._core.columns.column cimport Column, address, clear_bit, new_values, store_fixed
from iotpool._core.columns.scalar cimport (
    BLOB,
    BOOLEAN,
    DATE,
    FLOAT,
    INT32,
    INT64,
    STRING,
    TIMESTAMP,
    cast_scalar,
    common_type,
    type_width,
)

import sys
from decimal import Decimal

import numpy as np

from iotpool.errors import DataError

import_datetime()


cdef object read_other(object value, Scalar* out, TimeConverter converter):
    cdef int overflow = 0
    out.type = UNTYPED
    if value is None:
        pass
    elif value is True or value is False:
        out.type, out.integer = BOOLEAN, value is True
    elif isinstance(value, int):
        out.type, out.integer = INT64, PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            raise DataError("the integer does not fit in 64 bits; convert it to float or str")
    elif isinstance(value, str):
        try:
            out.type, out.data = STRING, <const uint8_t*>PyUnicode_AsUTF8AndSize(value, &out.size)
        except UnicodeEncodeError as error:
            raise DataError("the text is not valid Unicode; store it as bytes") from error
        return value
    elif isinstance(value, float):
        return read_scalar(float(value), out, converter)
    elif isinstance(value, (bytes, bytearray, memoryview)):
        value = value if type(value) is bytes else bytes(memoryview(value))
        out.type, out.data, out.size = BLOB, <const uint8_t*>PyBytes_AS_STRING(value), len(value)
        return value
    elif PyDateTime_Check(value):
        if value == value:
            out.type, out.integer = TIMESTAMP, converter.instant(value)
    elif PyDate_Check(value):
        if date_year(value) < 1000:
            raise DataError("a DATE must lie in the years 1000 to 9999")
        out.type, out.integer = DATE, date_year(value) * 10000 + date_month(value) * 100 + date_day(value)
    elif isinstance(value, np.generic):
        read_numpy(value, out, converter)
    elif isinstance(value, Decimal):
        return read_scalar(decimal_as_number(value), out, converter)
    elif not is_missing(value):
        raise unsupported(value)
    return None


cdef read_numpy(value, Scalar* out, TimeConverter converter):
    dtype = value.dtype
    if dtype.kind == "M":
        if value != value:
            return
        if np.datetime_data(dtype)[0] == "D" and PyDate_Check(day := value.item()):
            read_other(day, out, converter)
        else:
            out.type, out.integer = TIMESTAMP, converter.instant(value)
    elif dtype.kind in "biu":
        read_other(bool(value) if dtype.kind == "b" else int(value), out, converter)
        if out.type == INT64 and dtype.itemsize <= (4 if dtype.kind == "i" else 2):
            out.type = INT32
    elif dtype.kind == "f" and (float(value) == value or value != value):
        read_scalar(float(value), out, converter)
        if out.type == DOUBLE and dtype.itemsize <= 4:
            out.type = FLOAT
    else:
        raise unsupported(value)


cdef object decimal_as_number(value):
    if value.is_nan():
        return None
    real = float(value)
    # 2**60 shows as 1.152921504606847e18, so a whole number can have a float's digits without being it.
    if INT64_MIN <= value <= INT64_MAX and value == value.to_integral_value() and int(value) != real:
        return int(value)
    if Decimal(repr(real)) == value:
        return real
    raise DataError(f"{value} has more digits than a DOUBLE keeps; convert it to float or str")


cdef bint is_missing(value) except -1:
    # Another thread may be halfway through importing pandas.
    return value is np.ma.masked or value is getattr(sys.modules.get("pandas"), "NA", None)


cdef object unsupported(value):
    return DataError(
        f"IoTDB has no type for {type(value).__name__}; convert it to a number, str, bytes, date or datetime"
    )


cdef dict snapshot(object mapping, str what):
    """A copy that neither another thread nor a value's own methods can change while it is read."""
    if type(mapping) is dict:
        return (<dict>mapping).copy()
    if not hasattr(mapping, "items"):
        raise TypeError(f"{what} must map names to values, not be a {type(mapping).__name__}")
    return dict(mapping.items())


def is_null(value):
    """Whether a value is one of the spellings of "missing"."""
    if type(value) is float:
        return <double>value != <double>value
    if isinstance(value, Decimal):
        return value.is_nan()
    if isinstance(value, (float, np.floating, np.datetime64, np.timedelta64)) or PyDateTime_Check(value):
        return bool(value != value)
    return value is None or is_missing(value)


def column_of(values, TimeConverter converter not None):
    """A column in the type that Python values have in common. ``clock`` serves datetimes only."""
    cdef tuple cells = tuple(values)  # so that nobody changes it between the passes
    cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
    cdef Py_ssize_t row = 0, length = len(cells), total = 0, used = 0
    cdef int type = UNTYPED
    cdef int64_t* ends = NULL
    offsets = None
    try:
        for row in range(length):
            read_scalar(cells[row], &cell, converter)
            type = common_type(type, cell.type)
            if cell.type == STRING or cell.type == BLOB:
                total += cell.size
        if type == UNTYPED:
            return Column.nulls(length)
        if type_width(type):
            data = new_values(type, length)
        else:
            data, offsets = np.empty(total, np.uint8), np.zeros(length + 1, np.int64)
            ends = <int64_t*>address(offsets) + 1
        validity = bytearray(b"\xff") * (length // 8 + 1)
        out = <uint8_t*>address(data)
        bitmap = <uint8_t*>address(validity)
        for row in range(length):
            owner = read_scalar(cells[row], &cell, converter)  # no-cython-lint
            if cell.type == UNTYPED:
                clear_bit(bitmap, row)
            elif not cast_scalar(&cell, type):
                raise DataError(
                    f"{cells[row]!r:.60} cannot be stored unchanged in one type with the column's other"
                    " values; give them all the same type"
                )
            elif ends == NULL:
                store_fixed(out, row, &cell)
            elif used + cell.size > total:
                raise DataError("a value changed while it was read")
            else:
                memcpy(out + used, cell.data, cell.size)
                used += cell.size
            if ends != NULL:
                ends[row] = used
    except DataError as error:
        error.row = row
        raise
    return Column(type, data, validity, 0, offsets)


def ticks_of(times, TimeConverter converter not None):
    """The times of rows as an array of ticks, from Python values."""
    cdef tuple cells = tuple(times)
    cdef Py_ssize_t row = 0
    ticks = np.empty(len(cells), np.int64)
    out = <int64_t*>address(ticks)
    try:
        for row in range(len(cells)):
            out[row] = converter.tick(cells[row])
    except DataError as error:
        error.row = row
        raise
    return ticks


def mixed_type(types):
    """The type of a new series that is given values of all these types."""
    cdef int mixed = UNTYPED
    for type in types:
        mixed = common_type(mixed, type)
    return mixed
