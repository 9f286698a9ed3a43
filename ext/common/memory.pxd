# Blocks of memory as bytearrays, so that they are freed with their owner. Growing may move a block.

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset


cdef inline uint8_t* resize(bytearray block, Py_ssize_t size) except NULL:
    PyByteArray_Resize(block, size)
    return <uint8_t*>PyByteArray_AS_STRING(block)


cdef inline void* grow_with_zeros(bytearray block, Py_ssize_t size) except NULL:
    cdef Py_ssize_t old = len(block)
    cdef uint8_t* start = resize(block, size)
    memset(start + old, 0, size - old)
    return start


cdef inline int append(bytearray block, const void* data, Py_ssize_t size) except -1:
    cdef Py_ssize_t old = len(block)
    memcpy(resize(block, old + size) + old, data, size)
    return 0


cdef inline void* allocate(list blocks, Py_ssize_t count, Py_ssize_t size) except NULL:
    """Zeros that last as long as ``blocks``."""
    cdef bytearray block = bytearray()
    blocks.append(block)
    return grow_with_zeros(block, count * size + 1)
