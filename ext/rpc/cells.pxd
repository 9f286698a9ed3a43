# Gathers one column of a tablet, and its null bitmap, into a request.

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from iotpool._core.columns.batch cimport Rows, Run, count_values, look_ahead, row_at
from iotpool._core.common.buffer cimport (
    copy_big_endian32,
    copy_big_endian64,
    put_byte,
    put_int32,
    put_int64,
    put_raw,
    put_sized,
)
from iotpool._core.columns.column cimport Cells, cell_text, is_present


cdef struct Extent:
    Py_ssize_t size, nulls


cdef inline Extent measure_field(const Cells* cells, const Rows* rows, Py_ssize_t count) noexcept nogil:
    cdef Extent extent = Extent(count * (cells.width or 4), 0)
    cdef Py_ssize_t index, position, row, size = 0
    if cells.width:
        extent.nulls = count
        for index in range(rows.run_count):
            extent.nulls -= count_values(cells, rows, &rows.runs[index])
        return extent
    for index in range(rows.run_count):
        for position in range(rows.runs[index].start, rows.runs[index].stop):
            row = row_at(rows, position)
            if is_present(cells, row):
                cell_text(cells, row, &size)
                extent.size += size
            else:
                extent.nulls += 1
    return extent


cdef inline Extent measure_label(const Cells* cells, const Rows* rows, Py_ssize_t count) noexcept nogil:
    cdef Extent extent = Extent(count * 4, 0)
    cdef Py_ssize_t index, size = 0
    cdef Run run
    for index in range(rows.run_count):
        run = rows.runs[index]
        if is_present(cells, run.device):
            cell_text(cells, run.device, &size)
            extent.size += size * (run.stop - run.start)
        else:
            extent.nulls += run.stop - run.start
    return extent


cdef inline void mark_null(uint8_t* bitmap, size_t slot, bint null) noexcept nogil:
    bitmap[slot >> 3] |= null << (slot & 7)


cdef inline uint8_t* put_cell(uint8_t* out, const uint8_t* cell, size_t width, bint present) noexcept nogil:
    """A null takes its slot as zeros. No branch depends on it, since nulls fall at random."""
    cdef uint64_t wide = 0
    cdef uint32_t narrow = 0
    if width == 8:
        memcpy(&wide, cell, 8)
        return put_int64(out, wide & -<uint64_t>present)
    if width == 4:
        memcpy(&narrow, cell, 4)
        return put_int32(out, narrow & -<uint32_t>present)
    return put_byte(out, (cell[0] != 0) & present)


cdef inline uint8_t* put_dense(uint8_t* out, Cells cells, Rows rows, Run run) noexcept nogil:
    cdef Py_ssize_t position, count = run.stop - run.start
    if rows.order == NULL and cells.stride == cells.width and cells.width > 1:
        if cells.width == 8:
            copy_big_endian64(out, cells.values + run.start * 8, count)
        else:
            copy_big_endian32(out, cells.values + run.start * 4, count)
        return out + count * cells.width
    for position in range(run.start, run.stop):
        look_ahead(&cells, &rows, position, run.stop)
        out = put_cell(out, cells.values + row_at(&rows, position) * cells.stride, cells.width, True)
    return out


cdef inline uint8_t* put_sparse(
    uint8_t* out, Cells cells, Rows rows, uint8_t* bitmap, size_t width
) noexcept nogil:
    """``width`` may be a constant, so that the loop is compiled for it."""
    cdef Py_ssize_t index, position, row
    cdef size_t slot = 0
    cdef unsigned int nulls = 0
    cdef bint present
    cdef Run run
    for index in range(rows.run_count):
        run = rows.runs[index]
        for position in range(run.start, run.stop):
            row = row_at(&rows, position)
            present = is_present(&cells, row)
            look_ahead(&cells, &rows, position, run.stop)
            out = put_cell(out, cells.values + row * cells.stride, width, present)
            nulls, slot = nulls >> 1 | (not present) << 7, slot + 1
            if not slot & 7:
                bitmap[(slot >> 3) - 1] = nulls
    bitmap[slot >> 3] = nulls >> (8 - (slot & 7))
    return out


cdef inline uint8_t* put_field_cells(uint8_t* out, Cells cells, Rows rows, uint8_t* bitmap) noexcept nogil:
    """``bitmap`` is zeroed, or NULL where these rows have no null."""
    cdef Py_ssize_t index, position, row, size = 0, slot = 0
    cdef const uint8_t* data
    cdef bint present
    cdef Run run
    if bitmap != NULL and cells.width == 8:
        return put_sparse(out, cells, rows, bitmap, 8)
    if bitmap != NULL and cells.width:
        return put_sparse(out, cells, rows, bitmap, cells.width)
    for index in range(rows.run_count):
        run = rows.runs[index]
        if cells.width:
            out = put_dense(out, cells, rows, run)
            continue
        for position in range(run.start, run.stop):
            row = row_at(&rows, position)
            present = is_present(&cells, row)
            if present:
                data = cell_text(&cells, row, &size)
                out = put_sized(out, data, size)
            else:
                out = put_int32(out, 0)
            if bitmap != NULL:
                mark_null(bitmap, slot, not present)
            slot += 1
    return out


cdef inline uint8_t* put_label_cells(uint8_t* out, Cells cells, Rows rows, uint8_t* bitmap) noexcept nogil:
    """A tag or attribute has a cell for each device, which every row of the device repeats."""
    cdef Py_ssize_t index, size = 0, slot = 0, count, at, filled, step
    cdef const uint8_t* data
    for index in range(rows.run_count):
        count = rows.runs[index].stop - rows.runs[index].start
        if is_present(&cells, rows.runs[index].device):
            data = cell_text(&cells, rows.runs[index].device, &size)
            put_sized(out, data, size)
            filled, size = size + 4, (size + 4) * count
            while filled < size:
                step = min(filled, size - filled)
                put_raw(out + filled, out, step)
                filled += step
        else:
            size = 4 * count
            memset(out, 0, size)
            for at in range(slot, slot + count):
                mark_null(bitmap, at, True)
        out, slot = out + size, slot + count
    return out
