# Big-endian writes into a buffer that was sized first. Each returns the position after what it wrote.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy


cdef extern from "common/byteorder.h" nogil:
    uint16_t big_endian16(uint16_t value)
    uint32_t big_endian32(uint32_t value)
    uint64_t big_endian64(uint64_t value)
    void copy_big_endian32(void* target, const void* source, size_t count)
    void copy_big_endian64(void* target, const void* source, size_t count)


cdef inline bytes new_buffer(Py_ssize_t size):
    return PyBytes_FromStringAndSize(NULL, size)


cdef inline uint8_t* buffer_start(bytes buffer) noexcept:
    return <uint8_t*>PyBytes_AS_STRING(buffer)


cdef inline uint8_t* put_byte(uint8_t* out, uint8_t value) noexcept nogil:
    out[0] = value
    return out + 1


cdef inline uint8_t* put_raw(uint8_t* out, const void* data, size_t size) noexcept nogil:
    memcpy(out, data, size)
    return out + size


cdef inline uint8_t* put_text(uint8_t* out, const void* data, size_t size) noexcept nogil:
    """Most cells are short, and two copies of a fixed size, which may overlap, need no call."""
    cdef const uint8_t* end = <const uint8_t*>data + size
    if 8 <= size <= 16:
        memcpy(out, data, 8)
        memcpy(out + size - 8, end - 8, 8)
    elif 4 <= size < 8:
        memcpy(out, data, 4)
        memcpy(out + size - 4, end - 4, 4)
    else:
        memcpy(out, data, size)
    return out + size


cdef inline uint8_t* put_int16(uint8_t* out, uint16_t value) noexcept nogil:
    value = big_endian16(value)
    return put_raw(out, &value, 2)


cdef inline uint8_t* put_int32(uint8_t* out, uint32_t value) noexcept nogil:
    value = big_endian32(value)
    return put_raw(out, &value, 4)


cdef inline uint8_t* put_int64(uint8_t* out, uint64_t value) noexcept nogil:
    value = big_endian64(value)
    return put_raw(out, &value, 8)


cdef inline uint8_t* put_sized(uint8_t* out, const void* data, size_t size) noexcept nogil:
    return put_text(put_int32(out, <uint32_t>size), data, size)
