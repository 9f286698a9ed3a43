"""A typed, immutable column over memory that is laid out as Arrow or NumPy keeps it."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint32_t

from iotpool._core.columns.scalar cimport (
    BLOB,
    BOOLEAN,
    INT64,
    UNTYPED,
    cast_scalar,
    fits_double,
    is_real,
    is_text,
    is_utf8,
)

import numpy as np

from iotpool.errors import DataError

ctypedef fused offset:
    int32_t
    int64_t


cdef struct Span:
    void* start
    Py_ssize_t count, width, stride


cdef Span span_of(object array, int layout) except *:
    """Where an array's items are. They stay there while somebody holds the array."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, layout)
    cdef Span span = Span(view.buf, view.len // view.itemsize, view.itemsize, view.itemsize)
    if view.ndim == 1 and view.strides != NULL:
        span.stride = view.strides[0]
    PyBuffer_Release(&view)
    return span


cdef void* address(object array) except? NULL:
    return span_of(array, PyBUF_C_CONTIGUOUS).start


cdef object copy_numbers(object numbers):
    """NumPy's own copy would give up the GIL, which can take longer to get back."""
    cdef Span span = span_of(numbers, PyBUF_C_CONTIGUOUS)
    copy = np.empty(span.count, np.int64 if span.width == 8 else np.int32)
    if copy.dtype != numbers.dtype:
        raise ValueError("offsets and indices must be int32 or int64")
    memcpy(address(copy), span.start, span.count * span.width)
    return copy


cdef bint ascend_within(const offset* offsets, Py_ssize_t cells, Py_ssize_t size) noexcept:
    cdef Py_ssize_t cell
    cdef offset signs = offsets[0]
    for cell in range(cells):  # in a form that vectorizes
        signs |= offsets[cell + 1] | <offset>(<size_t>offsets[cell + 1] - <size_t>offsets[cell])
    return signs >= 0 and offsets[cells] <= size


cdef object damaged():
    return DataError("the array is damaged: a cell lies outside its buffer or dictionary")


cdef object new_values(int type, Py_ssize_t length):
    if type == BOOLEAN:
        return np.zeros(length, np.bool_)
    if is_real(type):
        return np.zeros(length, np.float64 if type == DOUBLE else np.float32)
    return np.zeros(length, np.int64 if type_width(type) == 8 else np.int32)


cdef inline bint is_nan(const Cells* cells, Py_ssize_t row) noexcept nogil:
    cdef double real = 0
    cdef float single = 0
    if cells.type == DOUBLE:
        memcpy(&real, cells.values + row * cells.stride, 8)
        return real != real
    memcpy(&single, cells.values + row * cells.stride, 4)
    return single != single


cdef extern from "columns/scan.h" nogil:
    bint has_nan64(const void* values, size_t count)
    bint has_nan32(const void* values, size_t count)
    void clear_nans64(const void* values, size_t octets, uint8_t* validity)
    void clear_nans32(const void* values, size_t octets, uint8_t* validity)


cdef bint has_nan(const Cells* cells, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t row
    if cells.stride == cells.width:
        return has_nan64(cells.values, length) if cells.width == 8 else has_nan32(cells.values, length)
    for row in range(length):
        if is_nan(cells, row):
            return True
    return False


cdef void clear_nans(Cells cells, Py_ssize_t length, uint8_t* validity) noexcept nogil:
    cdef Py_ssize_t row, done = 0
    if cells.stride == cells.width:
        done = length - length % 8
        if cells.width == 8:
            clear_nans64(cells.values, length // 8, validity)
        else:
            clear_nans32(cells.values, length // 8, validity)
    for row in range(done, length):
        validity[row >> 3] &= ~(is_nan(&cells, row) << (row & 7))


cdef class Column:
    """One field's values as the server keeps them: TIMESTAMP in its ticks, DATE as yyyymmdd. NaN is null.

    Text and BLOB take ``offsets`` into the bytes of ``values``, and with ``indices`` those are the entries
    of a dictionary. Only ``values`` is shared. The rest decides sizes, so it is copied and checked: whatever
    happens to the caller's memory, an encoder writes just as many bytes as it measured.
    """

    def __init__(self, int type, values, validity=None, Py_ssize_t first_bit=0, offsets=None, indices=None):
        cdef Span span = span_of(values, PyBUF_STRIDES if type_width(type) else PyBUF_C_CONTIGUOUS)
        cdef bint nan = False, is_sound
        cdef uint8_t* bitmap
        self.values, self.cells.values = values, <const uint8_t*>span.start
        self.cells.type, self.cells.width = type, type_width(type)
        if self.cells.width:
            if span.width != self.cells.width:
                raise ValueError("the values do not have the width of their type")
            self.length, self.cells.stride = span.count, span.stride
        else:
            self.offsets = copy_numbers(offsets)
            self.length, self.cells.offsets = len(self.offsets) - 1, address(self.offsets)
            self.cells.wide_offsets = self.offsets.itemsize == 8
            if self.length < 0:
                is_sound = False
            elif self.cells.wide_offsets:
                is_sound = ascend_within(<const int64_t*>self.cells.offsets, self.length, span.count)
            else:
                is_sound = ascend_within(<const int32_t*>self.cells.offsets, self.length, span.count)
            if not is_sound:
                raise damaged()
            if indices is not None:
                self.indices = copy_numbers(indices.astype(np.int32, copy=False))
                self.length, self.cells.indices = len(self.indices), <const int32_t*>address(self.indices)
        if validity is not None:
            self.copy_validity(validity, first_bit)
        if self.indices is not None:
            self.check_indices()
        if is_real(type):
            if self.length < SHORT:
                nan = has_nan(&self.cells, self.length)
            else:
                with nogil:
                    nan = has_nan(&self.cells, self.length)
        if nan:
            bitmap = self.own_validity()
            if self.length < SHORT:
                clear_nans(self.cells, self.length, bitmap)
            else:
                with nogil:
                    clear_nans(self.cells, self.length, bitmap)
        count_nulls(self)

    cdef copy_validity(self, validity, Py_ssize_t first_bit):
        cdef Span span = span_of(validity, PyBUF_C_CONTIGUOUS)
        cdef Py_ssize_t stop = (first_bit + self.length + 7) // 8
        if first_bit < 0 or span.count < stop:
            raise damaged()
        self.validity = (<const char*>span.start)[first_bit // 8:stop]
        self.cells.validity, self.cells.first_bit = <const uint8_t*><bytes>self.validity, first_bit % 8

    cdef check_indices(self):
        cdef Py_ssize_t row
        cdef size_t entries = len(self.offsets) - 1
        for row in range(self.length):
            if <uint32_t>self.cells.indices[row] >= entries and is_present(&self.cells, row):
                raise damaged()

    @staticmethod
    def nulls(Py_ssize_t length, int type=UNTYPED):
        """A column of nothing but nulls, at a bit a row."""
        validity = np.zeros(length // 8 + 1, np.uint8)
        if type_width(type):
            return Column(type, np.broadcast_to(new_values(type, 1), length), validity)
        cdef Column column = Column(type, b"", offsets=np.zeros(1, np.int32))
        column.length = column.null_count = length
        column.validity, column.cells.validity = validity, <const uint8_t*>address(validity)
        return column

    def __len__(self):
        return self.length

    @property
    def type(self):
        return self.cells.type

    def value(self, Py_ssize_t row):
        """One cell as None, bool, int, float, str or bytes."""
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        if not 0 <= row < self.length:
            raise IndexError(row)
        if not is_present(&self.cells, row):
            return None
        load_cell(&self.cells, row, &cell)
        if is_text(cell.type):
            return cell.data[:cell.size].decode("utf-8")
        if cell.type == BLOB:
            return <bytes>cell.data[:cell.size]
        if is_real(cell.type):
            return cell.real
        return cell.integer != 0 if cell.type == BOOLEAN else cell.integer

    def present(self):
        """A boolean for each row: true where it is not null."""
        if self.cells.validity == NULL:
            return np.ones(self.length, np.bool_)
        cdef Py_ssize_t skipped = self.cells.first_bit
        bitmap = np.frombuffer(self.validity, np.uint8)
        bits = np.unpackbits(bitmap, count=skipped + self.length, bitorder="little")
        return bits[skipped:].view(np.bool_)

    def without(self, rows):
        """This column with the given rows null."""
        present = self.present()
        present[rows] = False
        cdef Column column = self.retyped(self.cells.type)
        column.validity = np.packbits(present, bitorder="little")
        column.cells.validity, column.cells.first_bit = <const uint8_t*>address(column.validity), 0
        count_nulls(column)
        return column

    def cast(self, int type):
        """This column in another type, with a null wherever that would have changed the value."""
        cdef Scalar cell = Scalar(self.cells.type, 0, 0, NULL, 0)
        cdef Py_ssize_t row
        if type == self.cells.type:
            return self
        if self.null_count == self.length or not cast_scalar(&cell, type):
            return Column.nulls(self.length, type)
        if self.cells.type == BLOB:
            return self.retyped(type).without(rows_that_are_not_utf8(self))
        if type_width(type) == self.cells.width and not is_real(type) and not is_real(self.cells.type):
            return self.retyped(type)
        cdef Column column = Column(type, new_values(type, self.length), self.validity, self.cells.first_bit)
        cdef uint8_t* validity = column.own_validity()
        with nogil:
            for row in range(self.length):
                if is_present(&self.cells, row):
                    load_cell(&self.cells, row, &cell)
                    if cast_scalar(&cell, type):
                        store_fixed(<uint8_t*>column.cells.values, row, &cell)
                    else:
                        clear_bit(validity, row)
        count_nulls(column)
        return column

    def has_wide_integer(self):
        """Whether the server would change a value if the series turned out to be DOUBLE."""
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        cdef Py_ssize_t row
        cdef bint is_wide = False
        if self.is_wide is None:
            for row in range(self.length if self.cells.type == INT64 else 0):
                load_cell(&self.cells, row, &cell)
                is_wide |= not fits_double(cell.integer) and is_present(&self.cells, row)
            self.is_wide = is_wide
        return self.is_wide

    def text_bytes(self):
        """An upper bound for the bytes of any one cell. It reads no cell."""
        if self.cells.width or self.null_count == self.length:
            return 0
        return int(self.offsets[len(self.offsets) - 1] - self.offsets[0])

    def sizes(self):
        """The bytes in each cell of a text or BLOB column that is not all null."""
        sizes = np.diff(self.offsets)
        return (sizes if self.indices is None else sizes.take(self.indices, mode="clip")) * self.present()

    def mean_size(self):
        """Roughly the bytes that a cell takes in a tablet."""
        if self.cells.width:
            return self.cells.width
        return 4 + self.text_bytes() // max(len(self.offsets) - 1, 1)

    cdef Column retyped(self, int type):
        cdef Column column = Column.__new__(Column)
        column.cells, column.length, column.null_count = self.cells, self.length, self.null_count
        column.values, column.validity = self.values, self.validity
        column.offsets, column.indices = self.offsets, self.indices
        column.cells.type = type
        return column

    cdef uint8_t* own_validity(self) except NULL:
        """Swap the bitmap of a column under construction for a copy that may be changed."""
        if self.cells.validity == NULL:
            self.validity = bytearray(b"\xff") * (self.length // 8 + 1)
        else:
            self.validity = np.packbits(self.present(), bitorder="little")
        self.cells.validity, self.cells.first_bit = <const uint8_t*>address(self.validity), 0
        return <uint8_t*>self.cells.validity


cdef list rows_that_are_not_utf8(Column column):
    cdef Py_ssize_t row, size = 0
    cdef list rows = []
    for row in range(column.length):
        if is_present(&column.cells, row):
            data = cell_text(&column.cells, row, &size)
            if not is_utf8(data, size):
                rows.append(row)
    return rows


cdef void count_nulls(Column column) noexcept:
    if column.cells.validity != NULL:
        column.null_count = column.length - count_present(&column.cells, 0, column.length)
    if column.null_count == 0:
        column.validity, column.cells.validity = None, NULL
