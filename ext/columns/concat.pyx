"""Copies several columns into one."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from iotpool._core.columns.column cimport Cells, Column, address, cell_text, clear_bit, is_present, new_values
from iotpool._core.columns.scalar cimport UNTYPED, type_width

import numpy as np


cdef Py_ssize_t text_size(const Cells* cells, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t row, size = 0, total = 0
    for row in range(length):
        if is_present(cells, row):
            cell_text(cells, row, &size)
            total += size
    return total


cdef void copy_text(const Cells* cells, Py_ssize_t length, uint8_t* out, int64_t* offsets) noexcept nogil:
    cdef Py_ssize_t row, size
    cdef const uint8_t* data
    for row in range(length):
        size = 0
        if is_present(cells, row):
            data = cell_text(cells, row, &size)
            memcpy(out + offsets[row], data, size)
        offsets[row + 1] = offsets[row] + size


cdef void copy_fixed(const Cells* cells, Py_ssize_t length, uint8_t* out) noexcept nogil:
    cdef Py_ssize_t row
    if cells.stride == cells.width:
        memcpy(out, cells.values, length * cells.width)
    else:
        for row in range(length):
            memcpy(out + row * cells.width, cells.values + row * cells.stride, cells.width)


def join_columns(tuple columns not None, int type):
    """One column of ``type``, which each of them has unless it is untyped."""
    cdef Column column
    cdef Py_ssize_t length = 0, size = 0, start = 0, row, width = type_width(type)
    cdef int64_t* starts = NULL
    for column in columns:
        if column.cells.type != type and column.cells.type != UNTYPED:
            raise ValueError("the columns differ in type")
        length += column.length
        size += 0 if width else text_size(&column.cells, column.length)
    values = new_values(type, length) if width else np.empty(size, np.uint8)
    offsets = None if width else np.zeros(length + 1, np.int64)
    if not width:
        starts = <int64_t*>address(offsets)
    validity = np.full(length // 8 + 1, 0xFF, np.uint8)
    out, bitmap = <uint8_t*>address(values), <uint8_t*>address(validity)
    for column in columns:
        if not width:
            copy_text(&column.cells, column.length, out, starts + start)
        elif column.cells.type == type:
            copy_fixed(&column.cells, column.length, out + start * width)
        for row in range(column.length if column.null_count else 0):
            if not is_present(&column.cells, row):
                clear_bit(bitmap, start + row)
        start += column.length
    return Column(type, values, validity, 0, offsets)
