from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from iotpool._core.common.bits cimport count_bits
from iotpool._core.columns.scalar cimport DOUBLE, FLOAT, Scalar, type_width


cdef enum:
    # Below this many cells, giving up the GIL costs more than the work: getting it back can take 5 ms.
    SHORT = 16384


cdef struct Cells:
    int type
    Py_ssize_t width  # 0 for text and BLOB
    const uint8_t* values  # row r starts at values + r * stride; for text, all the bytes
    Py_ssize_t stride
    const uint8_t* validity  # Arrow's bitmap, 1 = present; NULL when no cell is null
    Py_ssize_t first_bit
    const void* offsets  # text only: int64 if wide_offsets, else int32
    bint wide_offsets
    const int32_t* indices  # dictionary-coded text only: the entry of offsets for each row


cdef class Column:
    cdef Cells cells
    cdef readonly Py_ssize_t length, null_count
    cdef readonly object values
    cdef object validity, offsets, indices
    cdef object is_wide  # None until `has_wide_integer` has looked

    cdef copy_validity(self, validity, Py_ssize_t first_bit)
    cdef check_indices(self)
    cdef Column retyped(self, int type)
    cdef uint8_t* own_validity(self) except NULL


cdef void* address(object array) except? NULL
cdef object new_values(int type, Py_ssize_t length)


cdef inline bint is_present(const Cells* cells, Py_ssize_t row) noexcept nogil:
    cdef size_t bit = cells.first_bit + row
    return cells.validity == NULL or (cells.validity[bit >> 3] >> (bit & 7)) & 1


cdef inline Py_ssize_t count_present(const Cells* cells, Py_ssize_t row, Py_ssize_t stop) noexcept nogil:
    """For cells that have a bitmap."""
    cdef Py_ssize_t count = 0
    cdef uint64_t bits = 0
    while row < stop:
        if (cells.first_bit + row) & 7 == 0 and row + 64 <= stop:
            memcpy(&bits, cells.validity + ((cells.first_bit + row) >> 3), 8)
            count, row = count + count_bits(bits), row + 64
        else:
            count, row = count + is_present(cells, row), row + 1
    return count


cdef inline const uint8_t* cell_text(const Cells* cells, Py_ssize_t row, Py_ssize_t* size) noexcept nogil:
    """The bytes of a text or BLOB cell that is present."""
    cdef Py_ssize_t start
    if cells.indices != NULL:
        row = cells.indices[row]
    if cells.wide_offsets:
        start = (<const int64_t*>cells.offsets)[row]
        size[0] = (<const int64_t*>cells.offsets)[row + 1] - start
    else:
        start = (<const int32_t*>cells.offsets)[row]
        size[0] = (<const int32_t*>cells.offsets)[row + 1] - start
    return cells.values + start


cdef inline void load_cell(const Cells* cells, Py_ssize_t row, Scalar* out) noexcept nogil:
    """Read a cell that is present. NumPy's memory need not be aligned, hence the copies."""
    cdef const uint8_t* cell = cells.values + row * cells.stride
    cdef int32_t narrow = 0
    cdef float single = 0
    out.type = cells.type
    if cells.type == DOUBLE:
        memcpy(&out.real, cell, 8)
    elif cells.type == FLOAT:
        memcpy(&single, cell, 4)
        out.real = single
    elif cells.width == 8:
        memcpy(&out.integer, cell, 8)
    elif cells.width == 4:
        memcpy(&narrow, cell, 4)
        out.integer = narrow
    elif cells.width == 1:
        out.integer = cell[0] != 0
    else:
        out.data = cell_text(cells, row, &out.size)


cdef inline void store_fixed(uint8_t* values, Py_ssize_t row, const Scalar* value) noexcept nogil:
    """Write a fixed-width value into an aligned array of its own type."""
    if value.type == DOUBLE:
        (<double*>values)[row] = value.real
    elif value.type == FLOAT:
        (<float*>values)[row] = <float>value.real
    elif type_width(value.type) == 8:
        (<int64_t*>values)[row] = value.integer
    elif type_width(value.type) == 4:
        (<int32_t*>values)[row] = <int32_t>value.integer
    else:
        values[row] = <uint8_t>value.integer


cdef inline void clear_bit(uint8_t* bitmap, size_t bit) noexcept nogil:
    bitmap[bit >> 3] &= ~(1 << (bit & 7))
