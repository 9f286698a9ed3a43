# Every read of server data goes through this cursor, which never passes the end of its buffer.

from cpython.exc cimport PyErr_SetString
from libc.stdint cimport int32_t, uint8_t, uint32_t
from libc.string cimport memcpy

from iotpool._core.common.buffer cimport big_endian32


cdef struct Cursor:
    const uint8_t* position
    Py_ssize_t remaining


cdef inline Cursor open_cursor(bytes data):
    """The caller keeps `data` alive for as long as the cursor is used."""
    return Cursor(<const uint8_t*>data, len(data))


cdef inline const uint8_t* take(Cursor* cursor, Py_ssize_t size) except NULL:
    cdef const uint8_t* start = cursor.position
    if <size_t>size > <size_t>cursor.remaining:
        PyErr_SetString(ValueError, "it claims more bytes than it holds")
        return NULL
    cursor.position += size
    cursor.remaining -= size
    return start


cdef inline int take_byte(Cursor* cursor) except -1:
    return take(cursor, 1)[0]


cdef inline uint32_t load_int32(const uint8_t* data) noexcept nogil:
    cdef uint32_t value
    memcpy(&value, data, 4)
    return big_endian32(value)


cdef inline Py_ssize_t take_count(Cursor* cursor) except -1:
    """Reads a length, count or index, none of which may be negative."""
    cdef int32_t count = <int32_t>load_int32(take(cursor, 4))
    if count < 0:
        PyErr_SetString(ValueError, "it holds a negative count")
        return -1
    return count
