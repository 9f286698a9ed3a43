"""Columns and batches that grow a cell at a time."""

cimport cython

from iotpool._core.columns.column cimport new_values
from iotpool._core.common.memory cimport grow_with_zeros
from iotpool._core.columns.scalar cimport UNTYPED

import numpy as np


@cython.final
cdef class Draft:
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
cdef class Sheet:
    """A batch in the making."""

    def __cinit__(self):
        self.time_block, self.device_block, self.source_block = bytearray(), bytearray(), bytearray()
        self.drafts, self.last_source = [], -1

    cdef add_draft(self, Spec spec):
        cdef Draft draft = Draft()
        draft.spec, draft.sheet = spec, <PyObject*>self
        draft.value_block, draft.validity_block, draft.text = bytearray(), bytearray(), bytearray()
        self.drafts.append(draft)

    cdef reserve(self, Py_ssize_t rows):
        cdef Draft draft
        if self.rows + rows > self.capacity:
            self.capacity = 2 * self.rows + rows
            self.times = <int64_t*>grow_with_zeros(self.time_block, 8 * self.capacity)
            self.devices = <int32_t*>grow_with_zeros(self.device_block, 4 * self.capacity)
            self.sources = <int32_t*>grow_with_zeros(self.source_block, 4 * self.capacity)
            for draft in self.drafts:
                draft.reserve(self.capacity)
