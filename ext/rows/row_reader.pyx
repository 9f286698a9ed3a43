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


cdef int widen_stage(Stage* stage, Py_ssize_t size) except -1:
    if stage.used + size > INT32_MAX:
        raise DataError("the row is larger than 2 GiB")
    cdef uint8_t* wider = <uint8_t*>PyMem_Malloc(2 * stage.used + size)
    if wider == NULL:
        raise MemoryError
    memcpy(wider, stage.start, stage.used)
    close_stage(stage)
    stage.start, stage.capacity = wider, 2 * stage.used + size
    return 0


cdef inline int stage_value(Stage* stage, name, value, TimeConverter clock) except -1:
    cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
    try:
        owner = read_scalar(value, &cell, clock)  # no-cython-lint
    except DataError as error:
        error.column = name
        raise
    if type(value) is int:
        cell.type = WHOLE_NUMBER
    if stage.used + cell_size(&cell) > stage.capacity:
        widen_stage(stage, cell_size(&cell))
    stage.used = put_cell(stage.start + stage.used, &cell) - stage.start
    return 0


cdef inline bint stage_float(Stage* stage, PyObject* value) noexcept:
    """The short way for most cells. It takes no reference, which would write to the caller's memory."""
    if type(<object>value) is not float or stage.used + 9 > stage.capacity:
        return False
    cdef Scalar cell = Scalar(DOUBLE, 0, PyFloat_AS_DOUBLE(<object>value), NULL, 0)
    if cell.real != cell.real:
        return False
    put_cell(stage.start + stage.used, &cell)
    stage.used += 9
    return True


cdef int stage_values(Stage* stage, tuple names, tuple values, TimeConverter clock) except -1:
    cdef Py_ssize_t index
    for index in range(len(values)):
        if not stage_float(stage, PyTuple_GET_ITEM(values, index)):
            stage_value(stage, names[index], values[index], clock)
    return 0


cdef inline bint is_builtin(value) noexcept:
    if type(value) is float or type(value) is int or type(value) is str or type(value) is bool:
        return True
    return value is None or type(value) is FLOAT64


cdef inline bint is_same_text(one, other) except -1:
    return type(one) is str and type(other) is str and one == other


cdef bint stage_usual(Stage* stage, tuple names, dict fields, TimeConverter clock) except -1:
    """Reads a dict that has just these names, and built-in values; of any other, nothing.

    That runs no Python code, so nobody can change the dict meanwhile, and it needs no copy.
    """
    cdef Py_ssize_t position = 0, count = 0, used = stage.used
    cdef PyObject* key = NULL
    cdef PyObject* item = NULL
    with cython.critical_section(fields):
        while count < len(names) and PyDict_Next(fields, &position, &key, &item):
            if key != PyTuple_GET_ITEM(names, count) and not is_same_text(names[count], <object>key):
                break
            if not stage_float(stage, item):
                value = <object>item
                if not is_builtin(value):
                    break
                stage_value(stage, names[count], value, clock)
            count += 1
        if count == len(names) == len(fields):
            return True
    stage.used = used
    return False


cdef int stage_time(Stage* stage, object time, TimeConverter clock, bint is_provisional) except -1:
    cdef Head* head = <Head*>stage.start
    if clock is None:
        raise ValueError("the accumulator has no clock")
    head.digits = digits_of(clock.per_second)
    try:
        if is_provisional and clock.guarded and not isinstance(time, (date, np.datetime64, str)):
            head.time, head.digits = tick_of_any_server(time), head.digits | AS_GIVEN
        else:
            head.time = clock.tick(time)
    except DataError as error:
        error.column = "time"
        raise
    return 0


cdef object tick_of_any_server(time):
    """An integer as it is, unless no server would take it, whatever its precision."""
    cdef TimeConverter clock
    errors = []
    for clock in SERVER_CLOCKS:
        try:
            return clock.tick(time)
        except DataError as error:
            errors.append(error)
    raise errors[0]
