# The Thrift envelope that all insert requests share. The field numbers are those of iotdb.thrift.

from libc.stdint cimport uint8_t
from libc.string cimport strlen

from iotpool._core.common.buffer cimport put_byte, put_int16, put_int32, put_int64, put_sized

cdef enum:
    THRIFT_BOOL = 2
    THRIFT_BYTE = 3
    THRIFT_I32 = 8
    THRIFT_I64 = 10
    THRIFT_BYTES = 11
    THRIFT_STRUCT = 12
    THRIFT_LIST = 15

    FIELD_SIZE = 3  # a field's header
    LIST_SIZE = 8  # the header of a field that holds a list

    TAG = 0
    FIELD = 1
    ATTRIBUTE = 2


cdef inline uint8_t* put_field(uint8_t* out, uint8_t kind, int number) noexcept nogil:
    return put_int16(put_byte(out, kind), number)


cdef inline uint8_t* put_items(uint8_t* out, uint8_t kind, Py_ssize_t count) noexcept nogil:
    return put_int32(put_byte(out, kind), count)


cdef inline uint8_t* put_list(uint8_t* out, int number, uint8_t kind, Py_ssize_t count) noexcept nogil:
    return put_items(put_field(out, THRIFT_LIST, number), kind, count)


cdef inline uint8_t* put_flag(uint8_t* out, int number, bint flag) noexcept nogil:
    return put_byte(put_field(out, THRIFT_BOOL, number), flag)


cdef inline Py_ssize_t envelope_size(const char* method) noexcept nogil:
    """The bytes of `open_request` and `close_request` together."""
    return 16 + strlen(method) + FIELD_SIZE + FIELD_SIZE + 8 + 2


cdef inline uint8_t* open_request(uint8_t* out, const char* method, Py_ssize_t size) noexcept nogil:
    """Start a frame of ``size`` bytes. The session and sequence ids are 0: the socket stands for both."""
    out = put_int32(put_int32(out, size - 4), 0x80010001U)
    out = put_int32(put_sized(out, method, strlen(method)), 0)
    return put_int64(put_field(put_field(out, THRIFT_STRUCT, 1), THRIFT_I64, 1), 0)


cdef inline uint8_t* close_request(uint8_t* out) noexcept nogil:
    return put_int16(out, 0)
