from libc.stdint cimport int32_t

from iotpool._core.rows.rowlog cimport Head, RowLog


cdef class DeviceIndex:
    cdef list blocks, keys, attributes, labels
    cdef int32_t* device_of_origin
    cdef int32_t* group_of_device
    cdef int32_t* local_numbers

    cdef find_last_attributes(self, RowLog log)
    cdef group_table_devices(self)
    cdef object describe(self, int32_t* devices, Py_ssize_t rows, object labels)

    cdef inline int32_t group_of(self, const Head* head) noexcept:
        return self.group_of_device[self.device_of_origin[head.origin]]
