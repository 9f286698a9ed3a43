from libc.stdint cimport uint8_t

from iotpool._core.tsfile.pages cimport Page, Pages


cdef object compress(Pages pages, Py_ssize_t field_count)
cdef uint8_t* put_block(uint8_t* out, const Page* page, const uint8_t* raw) noexcept nogil


cdef inline size_t block_bound(size_t size) noexcept nogil:
    return size + size // 128 + 16
