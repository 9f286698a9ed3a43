from cpython.mem cimport PyMem_Free
from libc.stdint cimport uint8_t

from iotpool._core.columns.time_converter cimport TimeConverter
from iotpool._core.rows.rowlog cimport Head

cdef enum:
    STACK_BYTES = 2048


cdef struct Stage:
    uint8_t* start
    Py_ssize_t used, capacity
    uint8_t stack[STACK_BYTES]


cdef inline void open_stage(Stage* stage) noexcept:
    stage.start, stage.used, stage.capacity = stage.stack, sizeof(Head), STACK_BYTES


cdef inline void close_stage(Stage* stage) noexcept:
    if stage.start != stage.stack:
        PyMem_Free(stage.start)


cdef int stage_time(Stage* stage, object time, TimeConverter clock, bint is_provisional) except -1
cdef int stage_values(Stage* stage, tuple names, tuple values, TimeConverter clock) except -1
cdef bint stage_usual(Stage* stage, tuple names, dict fields, TimeConverter clock) except -1
