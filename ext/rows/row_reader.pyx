"""Reads one row into memory of the calling thread, in the form that a `RowLog` keeps."""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.mem cimport PyMem_Malloc
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.stdint cimport INT32_MAX
from libc.string cimport memcpy

from iotpool._core.rows.rowlog cimport AS_GIVEN, cell_size, digits_of, put_cell
from iotpool._core.columns.scalar cimport DOUBLE, UNTYPED, WHOLE_NUMBER, Scalar
from iotpool._core.columns.values cimport read_scalar

from datetime import date

import numpy as np

from iotpool.errors import DataError

cdef tuple SERVER_CLOCKS = (TimeConverter("ms"), TimeConverter("us"), TimeConverter("ns"))
cdef object FLOAT64 = np.float64


cdef int grow_row(RowBuffer* row, Py_ssize_t size) except -1:
    if row.used + size > INT32_MAX:
        raise DataError("the row is larger than 2 GiB")
    cdef uint8_t* wider = <uint8_t*>PyMem_Malloc(2 * row.used + size)
    if wider == NULL:
        raise MemoryError
    memcpy(wider, row.start, row.used)
    free_row(row)
    row.start, row.capacity = wider, 2 * row.used + size
    return 0


cdef inline int read_value(RowBuffer* row, name, value, TimeConverter converter) except -1:
    cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
    try:
        owner = read_scalar(value, &cell, converter)  # no-cython-lint
    except DataError as error:
        error.column = name
        raise
    if type(value) is int:
        cell.type = WHOLE_NUMBER
    if row.used + cell_size(&cell) > row.capacity:
        grow_row(row, cell_size(&cell))
    row.used = put_cell(row.start + row.used, &cell) - row.start
    return 0


cdef inline bint read_float(RowBuffer* row, PyObject* value) noexcept:
    """The short way for most cells. It takes no reference, which would write to the caller's memory."""
    if type(<object>value) is not float or row.used + 9 > row.capacity:
        return False
    cdef Scalar cell = Scalar(DOUBLE, 0, PyFloat_AS_DOUBLE(<object>value), NULL, 0)
    if cell.real != cell.real:
        return False
    put_cell(row.start + row.used, &cell)
    row.used += 9
    return True


cdef int read_values(RowBuffer* row, tuple names, tuple values, TimeConverter converter) except -1:
    cdef Py_ssize_t index
    for index in range(len(values)):
        if not read_float(row, PyTuple_GET_ITEM(values, index)):
            read_value(row, names[index], values[index], converter)
    return 0


cdef inline bint is_builtin(value) noexcept:
    if type(value) is float or type(value) is int or type(value) is str or type(value) is bool:
        return True
    return value is None or type(value) is FLOAT64


cdef inline bint is_same_text(one, other) except -1:
    return type(one) is str and type(other) is str and one == other


cdef bint read_plain_dict(RowBuffer* row, tuple names, dict fields, TimeConverter converter) except -1:
    """Reads a dict that has just these names, and only built-in values. Returns false for any other.

    That runs no Python code, so nobody can change the dict meanwhile, and it needs no copy.
    """
    cdef Py_ssize_t position = 0, count = 0, used = row.used
    cdef PyObject* key = NULL
    cdef PyObject* item = NULL
    with cython.critical_section(fields):
        while count < len(names) and PyDict_Next(fields, &position, &key, &item):
            if key != PyTuple_GET_ITEM(names, count) and not is_same_text(names[count], <object>key):
                break
            if not read_float(row, item):
                value = <object>item
                if not is_builtin(value):
                    break
                read_value(row, names[count], value, converter)
            count += 1
        if count == len(names) == len(fields):
            return True
    row.used = used
    return False


cdef int read_time(RowBuffer* row, object time, TimeConverter converter, bint is_provisional) except -1:
    cdef Head* head = <Head*>row.start
    if converter is None:
        raise ValueError("the accumulator has no converter")
    head.digits = digits_of(converter.per_second)
    try:
        if is_provisional and converter.guarded and not isinstance(time, (date, np.datetime64, str)):
            head.time, head.digits = tick_of_any_server(time), head.digits | AS_GIVEN
        else:
            head.time = converter.tick(time)
    except DataError as error:
        error.column = "time"
        raise
    return 0


cdef object tick_of_any_server(time):
    """Returns an integer time unchanged, or raises if no precision would make it valid."""
    cdef TimeConverter converter
    errors = []
    for converter in SERVER_CLOCKS:
        try:
            return converter.tick(time)
        except DataError as error:
            errors.append(error)
    raise errors[0]
