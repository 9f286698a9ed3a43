# What a page or a series says about its values. Queries trust it, so it is exact.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from iotpool._core.common.buffer cimport put_byte, put_int32, put_int64, put_sized
from iotpool._core.columns.scalar cimport BOOLEAN, DOUBLE, FLOAT, STRING, is_real, is_text, type_width
from iotpool._core.tsfile.output cimport MAX_UVAR, put_uvar
from iotpool._core.tsfile.encodings cimport Values


cdef enum:
    TIME = 6  # the type of a time chunk


cdef struct Cell:
    uint64_t word  # as in `Values`
    Py_ssize_t size


cdef struct Statistics:
    Py_ssize_t count
    int64_t first_time, last_time
    Cell least, greatest, first, last
    double total
    int64_t whole_total  # stands in for `total` in BOOLEAN, INT32 and DATE


cdef inline double as_real(int type, uint64_t word) noexcept nogil:
    cdef double real = 0
    cdef float single = 0
    if type == DOUBLE:
        memcpy(&real, &word, 8)
        return real
    memcpy(&single, &word, 4)
    return single


cdef inline bint is_less(int type, Cell a, Cell b) noexcept nogil:
    cdef int order
    if is_real(type):
        return as_real(type, a.word) < as_real(type, b.word)
    if type != STRING:
        return <int64_t>a.word < <int64_t>b.word
    if a.word == b.word or a.size == 0 or b.size == 0:
        return a.size < b.size
    order = <int>(<const uint8_t*>a.word)[0] - (<const uint8_t*>b.word)[0]
    order = order or memcmp(<const void*>a.word, <const void*>b.word, min(a.size, b.size))
    return order < 0 or (order == 0 and a.size < b.size)


cdef inline uint64_t as_word(int type, double real) noexcept nogil:
    cdef uint64_t word = 0
    cdef float single = <float>real
    if type == DOUBLE:
        memcpy(&word, &real, 8)
    else:
        memcpy(&word, &single, 4)
    return word


cdef inline void survey_reals(Statistics* found, const Values* values, int type) noexcept nogil:
    """``type`` is a constant at each call, so that the loop is compiled for it."""
    cdef double real, total = 0, least = as_real(type, found.first.word), greatest = least
    cdef Py_ssize_t index
    for index in range(values.count):
        real = as_real(type, values.words[index])
        least = real if real < least else least
        greatest = real if real > greatest else greatest
        total += real
    found.least, found.greatest = Cell(as_word(type, least), 0), Cell(as_word(type, greatest), 0)
    found.total = total


cdef inline void survey_integers(Statistics* found, const Values* values) noexcept nogil:
    cdef int64_t number, least = found.first.word, greatest = least
    cdef double total = 0
    cdef uint64_t whole_total = 0
    cdef Py_ssize_t index
    for index in range(values.count):
        number = values.words[index]
        least, greatest = min(least, number), max(greatest, number)
        total += number
        whole_total += number
    found.least, found.greatest = Cell(least, 0), Cell(greatest, 0)
    found.total, found.whole_total = total, whole_total


cdef inline void survey_strings(Statistics* found, const Values* values) noexcept nogil:
    cdef Cell cell, least = found.first, greatest = least
    cdef Py_ssize_t index
    for index in range(values.count):
        cell = Cell(values.words[index], values.sizes[index])
        if is_less(STRING, cell, least):
            least = cell
        if is_less(STRING, greatest, cell):
            greatest = cell
    found.least, found.greatest = least, greatest


cdef inline void describe(Statistics* found, const Values* values) noexcept nogil:
    """Everything but the times, for at least one value."""
    cdef Py_ssize_t last = values.count - 1
    cdef bint sized = is_text(values.type)
    found.count = values.count
    found.first = Cell(values.words[0], values.sizes[0] if sized else 0)
    found.last = Cell(values.words[last], values.sizes[last] if sized else 0)
    if values.type == DOUBLE:
        survey_reals(found, values, DOUBLE)
    elif values.type == FLOAT:
        survey_reals(found, values, FLOAT)
    elif values.type == STRING:
        survey_strings(found, values)
    elif type_width(values.type):
        survey_integers(found, values)


cdef inline void extend(Statistics* series, const Statistics* page, int type) noexcept nogil:
    """Adds the next page, which is not empty."""
    if series.count == 0:
        series[0] = page[0]
        return
    series.count += page.count
    series.last_time, series.last = page.last_time, page.last
    series.total += page.total
    series.whole_total = <uint64_t>series.whole_total + <uint64_t>page.whole_total
    if is_less(type, page.least, series.least):
        series.least = page.least
    if is_less(type, series.greatest, page.greatest):
        series.greatest = page.greatest


cdef inline size_t statistics_bound(const Statistics* found) noexcept nogil:
    return MAX_UVAR + 7 * 8 + found.first.size + found.last.size + found.least.size + found.greatest.size


cdef inline uint8_t* put_cell(uint8_t* out, int type, Cell cell) noexcept nogil:
    if is_text(type):
        return put_sized(out, <const void*>cell.word, cell.size)
    if type == BOOLEAN:
        return put_byte(out, cell.word)
    return put_int64(out, cell.word) if type_width(type) == 8 else put_int32(out, <uint32_t>cell.word)


cdef inline uint8_t* put_statistics(uint8_t* out, const Statistics* found, int type) noexcept nogil:
    cdef uint64_t total = found.whole_total
    cdef Py_ssize_t width = type_width(type)
    out = put_int64(put_int64(put_uvar(out, found.count), found.first_time), found.last_time)
    if width > 1:
        out = put_cell(put_cell(out, type, found.least), type, found.greatest)
    if width or is_text(type):
        out = put_cell(put_cell(out, type, found.first), type, found.last)
    if type == STRING:
        out = put_cell(put_cell(out, type, found.least), type, found.greatest)
    if width == 8 or type == FLOAT:
        memcpy(&total, &found.total, 8)
    return put_int64(out, total) if width else out
