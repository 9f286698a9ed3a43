from libc.stdint cimport int64_t


cdef class TimeConverter:
    cdef readonly object precision, zone_id, time_unit, zone
    cdef readonly int64_t per_second
    cdef int64_t unit_per_second, farthest
    cdef bint guarded
    cdef dict day_offsets, rejects

    cpdef int64_t tick(self, object time) except? -1
    cpdef int64_t instant(self, object moment) except? -1
    cdef reject(self, Py_ssize_t row, error)
    cdef int64_t from_integer(self, int64_t number) except? -1 nogil
    cdef int64_t from_real(self, double number) except? -1 nogil
    cdef int64_t in_range(self, int64_t ticks) except? -1 nogil
    cdef int64_t from_parts(self, int64_t seconds, int64_t nanoseconds) except? -1 nogil
    cdef object day_offset(self, int64_t day)
    cdef int64_t offset_at(self, int64_t local_seconds) except? -1
