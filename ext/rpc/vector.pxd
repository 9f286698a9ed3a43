from libc.stdint cimport int32_t, uint8_t


cdef class Vector:
    cdef readonly int kind
    cdef readonly Py_ssize_t rows, null_count
    cdef Py_ssize_t width, capacity, text_size
    cdef bytearray _present, _values, _text
    cdef uint8_t* present
    cdef uint8_t* values
    cdef uint8_t* text

    cdef int reserve(self, Py_ssize_t rows) except -1
    cdef int reserve_text(self, Py_ssize_t size) except -1
    cdef inline int32_t* offsets(self) noexcept:
        return <int32_t*>self.values
    cdef list _objects(self)
