from libc.stdint cimport int32_t

from iotpool._core.rows.rowlog cimport Head, RowLog


cdef class Owners:
    cdef list blocks, keys, attributes, labels
    cdef int32_t* device_of_origin
    cdef int32_t* owner_of_device
    cdef int32_t* local_numbers

    cdef settle_attributes(self, RowLog log)
    cdef number_table_owners(self)
    cdef object describe(self, int32_t* devices, Py_ssize_t rows, object labels)

    cdef inline int32_t owner_of(self, const Head* head) noexcept:
        return self.owner_of_device[self.device_of_origin[head.origin]]
