from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t

from iotpool._core.columns.column cimport Column, store_fixed
from iotpool._core.common.memory cimport append
from iotpool._core.columns.scalar cimport Scalar, type_width


cdef struct Spec:
    int32_t name, type, wish


cdef class Draft:
    cdef Spec spec
    cdef PyObject* sheet
    cdef bytearray value_block, validity_block, text
    cdef uint8_t* values
    cdef uint8_t* validity

    cdef reserve(self, Py_ssize_t rows)
    cdef Column finish(self, Py_ssize_t rows)


cdef class Sheet:
    cdef readonly Py_ssize_t generation
    cdef Py_ssize_t rows, capacity, last_source
    cdef object labels
    cdef bint aligned
    cdef list drafts
    cdef bytearray time_block, device_block, source_block
    cdef int64_t* times
    cdef int32_t* devices
    cdef int32_t* sources

    cdef add_draft(self, Spec spec)
    cdef reserve(self, Py_ssize_t rows)


cdef inline int put_value(Draft draft, Py_ssize_t row, const Scalar* cell) except -1:
    draft.validity[row >> 3] |= 1 << (row & 7)
    if type_width(cell.type):
        store_fixed(draft.values, row, cell)
    else:
        append(draft.text, cell.data, cell.size)
        (<int64_t*>draft.values)[row + 1] = cell.size
    return 0


cdef inline Py_ssize_t row_for(Sheet sheet, int32_t source, int64_t time, int32_t device) except -1:
    """The sheet's row for a row of the log. The rows of a device come in order."""
    if sheet.last_source != source:
        if sheet.rows == sheet.capacity:
            sheet.reserve(1)
        sheet.times[sheet.rows], sheet.devices[sheet.rows] = time, device
        sheet.sources[sheet.rows] = sheet.last_source = source
        sheet.rows += 1
    return sheet.rows - 1
