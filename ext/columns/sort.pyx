"""Finds each row's device, and puts rows in order of device and time, stably and in linear time."""

from libc.stdint cimport UINT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset

from iotpool._core.columns.column cimport SHORT, Cells, Column, address, cell_text, is_present

import numpy as np

from iotpool.errors import DataError

cdef enum:
    DIGIT_BITS = 11
    FEW = 64

cdef uint64_t GOLDEN = 0x9E3779B97F4A7C15


cdef struct Entry:
    uint64_t key
    uint32_t row


cdef inline const uint8_t* cell_bytes(const Cells* cells, Py_ssize_t row, Py_ssize_t* size) noexcept nogil:
    if not is_present(cells, row):
        size[0] = -1
        return NULL
    if cells.width:
        size[0] = cells.width
        return cells.values + row * cells.stride
    return cell_text(cells, row, size)


cdef inline uint64_t hash_row(const Cells* columns, Py_ssize_t count, Py_ssize_t row) noexcept nogil:
    cdef uint64_t hashed = 0, word = 0
    cdef Py_ssize_t column, size = 0, at
    cdef const uint8_t* data
    for column in range(count):
        data = cell_bytes(&columns[column], row, &size)
        hashed += size
        while size >= 8:
            memcpy(&word, data, 8)
            hashed = (hashed ^ word) * GOLDEN
            hashed ^= hashed >> 32
            data, size = data + 8, size - 8
        word = 0
        for at in range(size):
            word = word << 8 | data[at]
        hashed = (hashed ^ word) * GOLDEN
        hashed ^= hashed >> 32
    return hashed


cdef inline bint same_bytes(const uint8_t* one, const uint8_t* other, Py_ssize_t size) noexcept nogil:
    """Tags are short, and a comparison of a fixed size needs no call."""
    if size > 16:
        return not memcmp(one, other, size)
    if size >= 8:
        return not memcmp(one, other, 8) and not memcmp(one + size - 8, other + size - 8, 8)
    if size >= 4:
        return not memcmp(one, other, 4) and not memcmp(one + size - 4, other + size - 4, 4)
    return one[0] == other[0] and one[size // 2] == other[size // 2] and one[size - 1] == other[size - 1]


cdef inline bint same_row(const Cells* columns, Py_ssize_t count, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    cdef Py_ssize_t column, size = 0, other_size = 0
    cdef const uint8_t* data
    cdef const uint8_t* other
    for column in range(count):
        data = cell_bytes(&columns[column], a, &size)
        other = cell_bytes(&columns[column], b, &other_size)
        if size != other_size or (size > 0 and not same_bytes(data, other, size)):
            return False
    return True


cdef Py_ssize_t number_rows(
    const Cells* columns, Py_ssize_t count, Py_ssize_t rows, int32_t* numbers, uint32_t* first_rows
) noexcept nogil:
    """Returns how many rows are distinct, or -1 without memory. A slot holds a number plus one."""
    cdef Py_ssize_t row, distinct = 0, number, step = 0
    cdef size_t mask = 0, slot
    cdef uint32_t* slots = NULL
    for row in range(rows):
        # Devices mostly come in turns, or each with all its rows: try the step that led to the last row.
        if row > 1:
            step = numbers[row - 1] - numbers[row - 2]
            number = numbers[row - 1] + step
            if 0 <= step <= 1 and number < distinct and same_row(columns, count, first_rows[number], row):
                numbers[row] = number
                continue
        if <size_t>distinct * 4 >= mask:
            free(slots)
            mask = mask * 4 + 3 if mask else 255
            slots = <uint32_t*>calloc(mask + 1, sizeof(uint32_t))
            if slots == NULL:
                return -1
            for number in range(distinct):
                slot = hash_row(columns, count, first_rows[number]) & mask
                while slots[slot]:
                    slot = (slot + 1) & mask
                slots[slot] = number + 1
        slot = hash_row(columns, count, row) & mask
        while slots[slot] and not same_row(columns, count, first_rows[slots[slot] - 1], row):
            slot = (slot + 1) & mask
        if not slots[slot]:
            first_rows[distinct] = row
            distinct += 1
            slots[slot] = distinct
        numbers[row] = slots[slot] - 1
    free(slots)
    return distinct


def distinct_rows(columns):
    """Number the distinct rows of equally long columns as they appear.

    Returns each row's number, and for each number its first row.
    """
    cdef tuple held = tuple(columns)
    cdef Py_ssize_t count = len(held), rows = checked_length(held[0]), index, distinct
    cdef Column column
    numbers, first_rows = np.empty(rows, np.int32), np.empty(rows, np.uint32)
    views = np.empty(count * sizeof(Cells), np.uint8)
    cells = <Cells*>address(views)
    for index, column in enumerate(held):
        if column.length != rows:
            raise ValueError("the columns differ in length")
        cells[index] = column.cells
    numbers_out, first_out = <int32_t*>address(numbers), <uint32_t*>address(first_rows)
    with nogil:
        distinct = number_rows(cells, count, rows, numbers_out, first_out)
    if distinct < 0:
        raise MemoryError
    return numbers, first_rows[:distinct].copy()


cdef Py_ssize_t checked_length(rows) except -1:
    if len(rows) > UINT32_MAX // 2:
        raise DataError(f"{len(rows):,} rows are too many for one call; write them in parts")
    return len(rows)


cdef void insertion_sort(Entry* entries, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t done, at
    cdef Entry entry
    for done in range(1, count):
        entry, at = entries[done], done
        while at and entries[at - 1].key > entry.key:
            entries[at] = entries[at - 1]
            at -= 1
        entries[at] = entry


cdef Entry* radix_sort(Entry* entries, Entry* spare, Py_ssize_t count, uint64_t used_bits) noexcept nogil:
    """Returns whichever of the two arrays holds the result."""
    cdef uint32_t starts[1 << DIGIT_BITS]
    cdef uint32_t total, size
    cdef int shift = 0, bits = DIGIT_BITS if count > 4096 else 7
    cdef Py_ssize_t at, digit, mask = (1 << bits) - 1
    while shift < 64 and used_bits >> shift:
        if not (used_bits >> shift) & 1:
            shift += 1
            continue
        memset(starts, 0, (mask + 1) * sizeof(uint32_t))
        for at in range(count):
            starts[(entries[at].key >> shift) & mask] += 1
        total = 0
        for digit in range(mask + 1):
            size, starts[digit] = starts[digit], total
            total += size
        for at in range(count):
            digit = (entries[at].key >> shift) & mask
            spare[starts[digit]] = entries[at]
            starts[digit] += 1
        entries, spare = spare, entries
        shift += bits
    return entries


cdef bint sort_run(const int64_t* times, uint32_t* rows, Py_ssize_t count) noexcept nogil:
    """Sort one device's row numbers by time. Returns false without memory."""
    cdef Entry* memory = <Entry*>malloc(2 * count * sizeof(Entry))
    cdef Entry* entries = memory
    cdef int64_t earliest = times[rows[0]]
    cdef uint64_t used_bits = 0
    cdef Py_ssize_t at
    if memory == NULL:
        return False
    for at in range(count):
        entries[at] = Entry(<uint64_t>times[rows[at]], rows[at])
        earliest = min(earliest, times[rows[at]])
    for at in range(count):
        entries[at].key -= <uint64_t>earliest
        used_bits |= entries[at].key
    if count <= FEW:
        insertion_sort(entries, count)
    else:
        entries = radix_sort(entries, entries + count, count, used_bits)
    for at in range(count):
        rows[at] = entries[at].row
    free(memory)
    return True


cdef struct Tally:
    int64_t rows, latest, next_position
    bint unsorted


cdef struct Survey:
    bint in_order, repeats, invalid


cdef Survey survey(
    const int64_t* times, const int32_t* devices, Py_ssize_t rows, Tally* tallies, Py_ssize_t count
) noexcept nogil:
    """Count each device's rows, and see whether they are in order already."""
    cdef Survey found = Survey(True, False, False)
    cdef Py_ssize_t row, device = 0, previous = 0
    cdef Tally* tally
    for row in range(rows):
        if devices != NULL:
            previous, device = device, devices[row]
            if not 0 <= device < count:
                return Survey(False, False, True)
            found.in_order &= device >= previous
        tally = &tallies[device]
        if times[row] <= tally.latest and tally.rows:
            if times[row] == tally.latest:
                found.repeats = True
            else:
                tally.unsorted, found.in_order = True, False
        tally.latest = times[row]
        tally.rows += 1
    return found


cdef int arrange(
    const int64_t* times, const int32_t* devices, Py_ssize_t rows, Tally* tallies, Py_ssize_t count,
    uint32_t* order,
) noexcept nogil:
    """Fill ``order``. Returns whether sorting brought equal times together, or -1 without memory."""
    cdef Py_ssize_t row, device, at
    cdef Tally* tally
    cdef uint32_t* run
    cdef bint repeats = False
    for row in range(rows):
        tally = &tallies[0 if devices == NULL else devices[row]]
        order[tally.next_position] = row
        tally.next_position += 1
    for device in range(count):
        tally = &tallies[device]
        if tally.unsorted:
            run = order + tally.next_position - tally.rows
            if not sort_run(times, run, tally.rows):
                return -1
            for at in range(1, tally.rows):
                repeats |= times[run[at]] == times[run[at - 1]]
    return repeats


def group(times, devices=None, Py_ssize_t count=1):
    """Order rows by device number (int32; None for one device), then by time (int64).

    Returns the row numbers in that order, or None if they are in it already; a (device, start, stop)
    run of positions for each device that has rows; and whether some device repeats a time.
    """
    cdef Py_ssize_t rows = checked_length(times), device, position = 0, filled = 0
    cdef const int32_t* numbers = NULL
    cdef Survey found
    cdef int outcome = 0
    if times.dtype != np.int64 or devices is not None and (devices.dtype != np.int32 or len(devices) != rows):
        raise ValueError("need an int64 time and an int32 device number for each row")
    if devices is not None:
        numbers = <const int32_t*>address(devices)
    ticks = <const int64_t*>address(times)
    memory, runs, order = np.zeros(count * sizeof(Tally) + 1, np.uint8), np.empty((count, 3), np.int64), None
    tallies, out = <Tally*>address(memory), <int64_t*>address(runs)
    if rows and not count:
        raise ValueError("rows need a device")
    if rows < SHORT:
        found = survey(ticks, numbers, rows, tallies, count)
    else:
        with nogil:
            found = survey(ticks, numbers, rows, tallies, count)
    if found.invalid:
        raise ValueError("a device number is out of range")
    for device in range(count):
        if tallies[device].rows:
            tallies[device].next_position = position
            out[0], out[1], out[2] = device, position, position + tallies[device].rows
            out, filled, position = out + 3, filled + 1, position + tallies[device].rows
    if not found.in_order:
        order = np.empty(rows, np.uint32)
        positions = <uint32_t*>address(order)
        if rows < SHORT:
            outcome = arrange(ticks, numbers, rows, tallies, count, positions)
        else:
            with nogil:
                outcome = arrange(ticks, numbers, rows, tallies, count, positions)
        if outcome < 0:
            raise MemoryError
    return order, runs[:filled], bool(found.repeats or outcome)
