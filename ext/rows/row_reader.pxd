from cpython.mem cimport PyMem_Free
from libc.stdint cimport uint8_t

from iotpool._core.columns.time_converter cimport TimeConverter
from iotpool._core.rows.rowlog cimport Head

cdef enum:
    STACK_BYTES = 2048


cdef struct RowBuffer:
    # One row in the form of a `RowLog`. It lies in `stack` until it outgrows that.
    uint8_t* start
    Py_ssize_t used, capacity
    uint8_t stack[STACK_BYTES]


cdef inline void init_row(RowBuffer* row) noexcept:
    row.start, row.used, row.capacity = row.stack, sizeof(Head), STACK_BYTES


cdef inline void free_row(RowBuffer* row) noexcept:
    if row.start != row.stack:
        PyMem_Free(row.start)


cdef int read_time(RowBuffer* row, object time, TimeConverter converter, bint is_provisional) except -1
cdef int read_values(RowBuffer* row, tuple names, tuple values, TimeConverter converter) except -1
cdef bint read_plain_dict(RowBuffer* row, tuple names, dict fields, TimeConverter converter) except -1
