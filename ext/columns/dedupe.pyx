"""Picks cells out of columns, and compares those that claim one series and time."""

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcmp, memcpy

from iotpool._core.columns.batch cimport Batch, Run, row_at
from iotpool._core.columns.column cimport (
    Cells,
    Column,
    address,
    cell_text,
    clear_bit,
    is_present,
    load_cell,
    new_values,
)
from iotpool._core.columns.scalar cimport UNTYPED, Scalar, cast_scalar, common_type, is_real, type_width

import numpy as np


cdef const int32_t* checked(object numbers, Py_ssize_t lowest, Py_ssize_t stop) except? NULL:
    cdef const int32_t* items = <const int32_t*>address(numbers)
    cdef Py_ssize_t at
    cdef bint outside = numbers.dtype != np.int32
    for at in range(0 if outside else len(numbers)):
        outside |= (items[at] < lowest) | (items[at] >= stop)
    if outside:
        raise ValueError("need int32 numbers that are in range")
    return items


cdef bint same_value(const Cells* one, Py_ssize_t row, const Cells* other, Py_ssize_t at) noexcept nogil:
    cdef Scalar a = Scalar(UNTYPED, 0, 0, NULL, 0), b = a
    cdef int type = common_type(one.type, other.type)
    load_cell(one, row, &a)
    load_cell(other, at, &b)
    if not (cast_scalar(&a, type) and cast_scalar(&b, type)):
        return False
    if is_real(type):
        return a.real == b.real
    if type_width(type):
        return a.integer == b.integer
    return a.size == b.size and memcmp(a.data, b.data, a.size) == 0


def take(Column column not None, rows):
    """A new column of the cells in ``rows`` (int32), with a null for each -1."""
    cdef const int32_t* picks = checked(rows, -1, column.length)
    cdef Cells cells = column.cells
    cdef Py_ssize_t count = len(rows), at, size = 0, total = 0
    cdef const uint8_t* text
    cdef int64_t* ends = NULL
    if column.null_count == column.length:
        return Column.nulls(count, cells.type)
    validity, offsets = np.full(count // 8 + 1, 0xFF, np.uint8), None
    if cells.width:
        values = new_values(cells.type, count)
    else:
        for at in range(count):
            if picks[at] >= 0 and is_present(&cells, picks[at]):
                cell_text(&cells, picks[at], &size)
                total += size
        values, offsets = np.empty(total, np.uint8), np.zeros(count + 1, np.int64)
        ends = <int64_t*>address(offsets)
    out, bitmap = <uint8_t*>address(values), <uint8_t*>address(validity)
    with nogil:
        for at in range(count):
            size = 0
            if picks[at] < 0 or not is_present(&cells, picks[at]):
                clear_bit(bitmap, at)
            elif cells.width == 8:
                memcpy(out + at * 8, cells.values + picks[at] * cells.stride, 8)
            elif cells.width:
                memcpy(out + at * cells.width, cells.values + picks[at] * cells.stride, cells.width)
            else:
                text = cell_text(&cells, picks[at], &size)
                memcpy(out + ends[at], text, size)
            if ends != NULL:
                ends[at + 1] = ends[at] + size
    return Column(cells.type, values, validity, 0, offsets)


def scatter(target, positions, numbers):
    """``target[positions] = numbers`` for int32 arrays. True if a position held its number already."""
    cdef const int32_t* places = checked(positions, 0, len(target))
    cdef Py_ssize_t at
    cdef bint found = False
    if len(positions) != len(numbers) or not target.dtype == numbers.dtype == np.int32:
        raise ValueError("need an int32 number for each position")
    out, given = <int32_t*>address(target), <const int32_t*>address(numbers)
    for at in range(len(numbers)):
        found |= out[places[at]] == given[at]
        out[places[at]] = given[at]
    return found


def number_moments(Batch batch not None):
    """Number the distinct pairs of device and time in the batch's order.

    Returns the number of each row (-1 outside the runs), and for each number a row and its device.
    """
    cdef Py_ssize_t index, position, row, count = 0
    cdef Run run
    numbers = np.full(len(batch.times), -1, np.int32)
    rows, devices = np.empty(batch.rows, np.int32), np.empty(batch.rows, np.int32)
    number_of, row_of = <int32_t*>address(numbers), <int32_t*>address(rows)
    device_of = <int32_t*>address(devices)
    with nogil:
        for index in range(batch.view.run_count):
            run = batch.view.runs[index]
            for position in range(run.start, run.stop):
                row = row_at(&batch.view, position)
                if position == run.start or batch.view.times[row] != batch.view.times[row_of[count - 1]]:
                    row_of[count], device_of[count] = row, run.device
                    count += 1
                number_of[row] = count - 1
    return numbers, rows[:count], devices[:count]


def pick_cells(Column column not None, slots, Py_ssize_t count, bint last_wins):
    """Put the cell of each row, in order, into its one of ``count`` slots.

    Returns the row that holds each slot, or -1; and the rows that found another value in theirs.
    """
    cdef const int32_t* slot_of = checked(slots, 0, count)
    cdef Py_ssize_t given = len(slots), row, clashes = 0
    cdef Cells cells = column.cells
    cdef int32_t* holder
    if given != column.length:
        raise ValueError("need a slot for each row")
    holders, clashing = np.full(count, -1, np.int32), np.empty(given, np.int32)
    held, out = <int32_t*>address(holders), <int32_t*>address(clashing)
    with nogil:
        for row in range(given):
            holder = held + slot_of[row]
            if not is_present(&cells, row):
                continue
            if holder[0] >= 0 and not same_value(&cells, holder[0], &cells, row):
                out[clashes] = row
                clashes += 1
            if holder[0] < 0 or last_wins:
                holder[0] = row
    return holders, clashing[:clashes].copy()


def compare(Column one not None, rows, Column other not None, other_rows):
    """For each pair of rows: 0 if a cell is null, 1 if the two are equal, and 2 if they differ."""
    cdef const int32_t* here = checked(rows, 0, one.length)
    cdef const int32_t* there = checked(other_rows, 0, other.length)
    cdef Py_ssize_t at
    if len(rows) != len(other_rows):
        raise ValueError("need as many rows of one column as of the other")
    verdicts = np.zeros(len(rows), np.uint8)
    out = <uint8_t*>address(verdicts)
    for at in range(len(rows)):
        if is_present(&one.cells, here[at]) and is_present(&other.cells, there[at]):
            out[at] = 2 - same_value(&one.cells, here[at], &other.cells, there[at])
    return verdicts


def shared_times(times, bounds, other_times, other_bounds):
    """The positions at which two int64 arrays have equal times, within each pair of ascending stretches.

    The bounds have a row with a start and a stop for each stretch. Only the first array may repeat a time.
    """
    cdef Py_ssize_t count = 0, length = len(times), at, stop, other_at, other_stop
    cdef int64_t time, other_time
    if not times.dtype == other_times.dtype == np.int64:
        raise ValueError("need int64 times")
    ours, theirs = <const int64_t*>address(times), <const int64_t*>address(other_times)
    positions, other_positions = np.empty(length, np.int32), np.empty(length, np.int32)
    out, other_out = <int32_t*>address(positions), <int32_t*>address(other_positions)
    for (at, stop), (other_at, other_stop) in zip(bounds.tolist(), other_bounds.tolist(), strict=True):
        if at < 0 or stop > length or other_at < 0 or other_stop > len(other_times):
            raise IndexError("a stretch is out of range")
        while at < stop and other_at < other_stop and count < length:
            time, other_time = ours[at], theirs[other_at]
            if time == other_time:
                out[count], other_out[count] = at, other_at
                count += 1
            at += time <= other_time
            other_at += other_time < time
    return positions[:count], other_positions[:count]


def constructor_of(Column column not None):
    """A function and its arguments, which can be pickled, that make an equal column."""
    if column.null_count == column.length:
        return Column.nulls, (column.length, column.cells.type)
    cdef Column copy = take(column, np.arange(column.length, dtype=np.int32))
    return Column, (copy.cells.type, copy.values, copy.validity, 0, copy.offsets)
