# A row is a Head, then a cell for each name of its layout: a type byte, and unless that says null,
# 8 bytes, or a 4-byte length and that many bytes. The type byte of a bare Python int is WHOLE_NUMBER.
# Nothing is aligned. The spool stores this as it is.

from libc.stdint cimport int8_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from iotpool._core.columns.scalar cimport BLOB, UNTYPED, Scalar, is_real, is_text

cdef enum:
    # Set in a head's `digits` if its time is an integer in the precision of a server not yet reached.
    AS_GIVEN = 0x80
    # Roughly what an origin or a layout, and each text in it, takes as Python objects.
    ENTRY_BYTES = 256
    TEXT_BYTES = 64


cdef packed struct Head:
    uint32_t size, origin, layout
    uint8_t digits  # of a second, in the time and in TIMESTAMP cells
    int64_t time


cdef class RowLog:
    cdef readonly list origins, layouts
    cdef readonly Py_ssize_t rows, size
    cdef uint8_t* data
    cdef Py_ssize_t used, capacity
    cdef dict numbers

    cdef Head* extend_by(self, Py_ssize_t size) except NULL
    cdef uint32_t number_of(self, tuple entry, list entries) except? 0


cdef Py_ssize_t weigh(tuple entry) except -1
cpdef object device_of(tuple origin)


cdef inline Head* next_head(Head* head) noexcept nogil:
    return <Head*>(<uint8_t*>head + head.size)


cdef inline bint is_sized(int type) noexcept nogil:
    return is_text(type) or type == BLOB


cdef inline Py_ssize_t cell_size(const Scalar* cell) noexcept nogil:
    return 1 if cell.type == UNTYPED else 5 + cell.size if is_sized(cell.type) else 9


cdef inline uint8_t* put_cell(uint8_t* out, const Scalar* cell) noexcept nogil:
    cdef uint32_t size = <uint32_t>cell.size
    out[0] = <uint8_t>cell.type
    if is_real(cell.type):
        memcpy(out + 1, &cell.real, 8)
    elif is_sized(cell.type):
        memcpy(out + 1, &size, 4)
        memcpy(out + 5, cell.data, size)
    elif cell.type != UNTYPED:
        memcpy(out + 1, &cell.integer, 8)
    return out + cell_size(cell)


cdef inline uint8_t* get_cell(uint8_t* at, Scalar* cell) noexcept nogil:
    cdef uint32_t size = 0
    cell.type = <int8_t>at[0]
    if is_real(cell.type):
        memcpy(&cell.real, at + 1, 8)
    elif is_sized(cell.type):
        memcpy(&size, at + 1, 4)
        cell.data, cell.size = at + 5, size
    elif cell.type != UNTYPED:
        memcpy(&cell.integer, at + 1, 8)
    return at + cell_size(cell)


cdef inline uint8_t digits_of(int64_t per_second) noexcept nogil:
    return 3 if per_second == 1000 else 6 if per_second == 1000000 else 9
