from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t

from iotpool._core.columns.column cimport Column, store_fixed
from iotpool._core.common.memory cimport append
from iotpool._core.columns.scalar cimport Scalar, type_width


cdef struct ColumnSpec:
    int32_t name, type, declared


cdef class ColumnBuilder:
    cdef ColumnSpec spec
    cdef PyObject* batch
    cdef bytearray value_block, validity_block, text
    cdef uint8_t* values
    cdef uint8_t* validity

    cdef reserve(self, Py_ssize_t rows)
    cdef Column finish(self, Py_ssize_t rows)


cdef class BatchBuilder:
    cdef readonly Py_ssize_t generation
    cdef Py_ssize_t rows, capacity, last_source
    cdef object labels
    cdef bint aligned
    cdef list columns
    cdef bytearray time_block, device_block, source_block
    cdef int64_t* times
    cdef int32_t* devices
    cdef int32_t* sources

    cdef add_column(self, ColumnSpec spec)
    cdef reserve(self, Py_ssize_t rows)


cdef inline int put_value(ColumnBuilder column, Py_ssize_t row, const Scalar* cell) except -1:
    column.validity[row >> 3] |= 1 << (row & 7)
    if type_width(cell.type):
        store_fixed(column.values, row, cell)
    else:
        append(column.text, cell.data, cell.size)
        (<int64_t*>column.values)[row + 1] = cell.size
    return 0


cdef inline Py_ssize_t row_for(BatchBuilder batch, int32_t source, int64_t time, int32_t device) except -1:
    """The batch's row for a row of the log. The rows of a device come in order."""
    if batch.last_source != source:
        if batch.rows == batch.capacity:
            batch.reserve(1)
        batch.times[batch.rows], batch.devices[batch.rows] = time, device
        batch.sources[batch.rows] = batch.last_source = source
        batch.rows += 1
    return batch.rows - 1
