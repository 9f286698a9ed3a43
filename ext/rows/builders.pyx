"""Columns and batches that grow a cell at a time."""

cimport cython

from iotpool._core.columns.column cimport new_values
from iotpool._core.common.memory cimport grow_with_zeros
from iotpool._core.columns.scalar cimport UNTYPED

import numpy as np


@cython.final
cdef class ColumnBuilder:
    """A column in the making. For text, ``values`` has the size of each cell until `finish`."""

    cdef reserve(self, Py_ssize_t rows):
        cdef Py_ssize_t width = type_width(self.spec.type) or 8
        if self.spec.type != UNTYPED:
            self.values = <uint8_t*>grow_with_zeros(self.value_block, (rows + 1) * width)
            self.validity = <uint8_t*>grow_with_zeros(self.validity_block, rows // 8 + 1)

    cdef Column finish(self, Py_ssize_t rows):
        cdef Py_ssize_t row
        cdef int type = self.spec.type
        if type == UNTYPED:
            return Column.nulls(rows)
        if type_width(type):
            values = np.frombuffer(self.value_block, new_values(type, 0).dtype, rows)
            return Column(type, values, self.validity_block)
        for row in range(rows):
            (<int64_t*>self.values)[row + 1] += (<int64_t*>self.values)[row]
        offsets = np.frombuffer(self.value_block, np.int64, rows + 1)
        return Column(type, self.text, self.validity_block, 0, offsets)


@cython.final
cdef class BatchBuilder:
    """A batch in the making."""

    def __cinit__(self):
        self.time_block, self.device_block, self.source_block = bytearray(), bytearray(), bytearray()
        self.columns, self.last_source = [], -1

    cdef add_column(self, ColumnSpec spec):
        cdef ColumnBuilder column = ColumnBuilder()
        column.spec, column.batch = spec, <PyObject*>self
        column.value_block, column.validity_block, column.text = bytearray(), bytearray(), bytearray()
        self.columns.append(column)

    cdef reserve(self, Py_ssize_t rows):
        cdef ColumnBuilder column
        if self.rows + rows > self.capacity:
            self.capacity = 2 * self.rows + rows
            self.times = <int64_t*>grow_with_zeros(self.time_block, 8 * self.capacity)
            self.devices = <int32_t*>grow_with_zeros(self.device_block, 4 * self.capacity)
            self.sources = <int32_t*>grow_with_zeros(self.source_block, 4 * self.capacity)
            for column in self.columns:
                column.reserve(self.capacity)
