"""`Vector`: a decoded column of a query result, convertible to Python objects or Arrow's buffers."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.datetime cimport date_new, datetime_new, import_datetime
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcmp

from iotpool._core.common.buffer cimport buffer_start, new_buffer
from iotpool._core.common.calendar cimport days_since_epoch
from iotpool._core.common.memory cimport resize
from iotpool._core.columns.scalar cimport BLOB, BOOLEAN, DATE, DOUBLE, FLOAT, INT32, TIMESTAMP, type_width

from datetime import UTC

import_datetime()

cdef enum:
    DAYS_IN_400_YEARS = 146097
    DAYS_BEFORE_1970 = 719468  # counted from 0000-03-01, which puts leap days at the end of a year

cdef int64_t FIRST_SECOND = -62135596800, LAST_SECOND = 253402300799  # the range of datetime


cdef bytes pack_bits(const uint8_t* flags, Py_ssize_t count):
    cdef bytes packed = new_buffer((count + 7) // 8)
    cdef uint8_t* out = buffer_start(packed)
    cdef Py_ssize_t start, bit
    cdef uint8_t byte
    for start in range(0, count, 8):
        byte = 0
        for bit in range(min(8, count - start)):
            byte |= flags[start + bit] << bit
        out[start >> 3] = byte
    return packed


cdef object date_of(int32_t digits):
    try:
        return date_new(digits // 10000, digits // 100 % 100, digits % 100)
    except ValueError as error:
        raise ValueError(f"the server holds {digits} as a DATE, which is no date") from error


cdef int32_t days_of(int32_t digits) except? -1:
    cdef int year = digits // 10000, month = digits // 100 % 100, day = digits % 100
    if not (1 <= year <= 9999 and 1 <= month <= 12 and 1 <= day <= 28):
        date_of(digits)
    return days_since_epoch(year, month, day)


cdef object datetime_of(int64_t seconds, int microseconds, object zone):
    """Gives the fields of UTC, labelled with `zone`, as `tzinfo.fromutc` wants them."""
    cdef int64_t shifted = seconds + <int64_t>DAYS_BEFORE_1970 * 86400
    cdef int second = shifted % 86400, days = shifted // 86400
    cdef int day = days % DAYS_IN_400_YEARS
    cdef int year = (day - day // 1460 + day // 36524 - day // 146096) // 365
    day -= 365 * year + year // 4 - year // 100
    cdef int month = (5 * day + 2) // 153
    day -= (153 * month + 2) // 5 - 1
    year += days // DAYS_IN_400_YEARS * 400 + (month >= 10)
    return datetime_new(
        year, (month + 2) % 12 + 1, day, second // 3600, second // 60 % 60, second % 60, microseconds, zone
    )


cdef class Vector:
    """Values in the host's byte order, with a byte a row that says whether it is present.

    Text and blobs lie end to end in `text`, and `values` holds their `rows + 1` offsets.
    """

    def __cinit__(self, int kind):
        self.kind = kind
        self.width = type_width(kind) or 4
        self._present, self._values, self._text = bytearray(1), bytearray(8), bytearray(1)
        self.present, self.values, self.text = self._present, self._values, self._text

    cdef int reserve(self, Py_ssize_t rows) except -1:
        cdef Py_ssize_t capacity = max(self.rows + rows, 2 * self.capacity)
        if self.rows + rows > self.capacity:
            self.present = resize(self._present, capacity)
            self.values = resize(self._values, (capacity + 1) * self.width)
            self.capacity = capacity
        return 0

    cdef int reserve_text(self, Py_ssize_t size) except -1:
        if self.text_size + size > len(self._text):
            self.text = resize(self._text, max(self.text_size + size, 2 * len(self._text)))
        return 0

    def arrow_buffers(self):
        """The buffers of the Arrow array of this column's type. Dates become days since 1970."""
        cdef Py_ssize_t row
        cdef bytes days
        cdef int32_t* out
        validity = pack_bits(self.present, self.rows) if self.null_count else None
        if self.kind == BOOLEAN:
            return [validity, pack_bits(self.values, self.rows)]
        if not type_width(self.kind):
            offsets = memoryview(self._values)[: 4 * (self.rows + 1)]
            return [validity, offsets, memoryview(self._text)[: self.text_size]]
        if self.kind != DATE:
            return [validity, memoryview(self._values)[: self.width * self.rows]]
        days = new_buffer(4 * self.rows)
        out = <int32_t*>buffer_start(days)
        for row in range(self.rows):
            out[row] = days_of((<int32_t*>self.values)[row]) if self.present[row] else 0
        return [validity, days]

    def to_list(self):
        """Python values, with None for null. Timestamps stay integers."""
        if not type_width(self.kind):
            return self._objects()
        cdef list cells = [None] * self.rows
        cdef Py_ssize_t row
        for row in range(self.rows):
            if not self.present[row]:
                continue
            if self.kind == DOUBLE:
                cells[row] = (<double*>self.values)[row]
            elif self.kind == FLOAT:
                cells[row] = (<float*>self.values)[row]
            elif self.kind == INT32:
                cells[row] = (<int32_t*>self.values)[row]
            elif self.kind == BOOLEAN:
                cells[row] = self.values[row] != 0
            elif self.kind == DATE:
                cells[row] = date_of((<int32_t*>self.values)[row])
            else:
                cells[row] = (<int64_t*>self.values)[row]
        return cells

    cdef list _objects(self):
        cdef list cells = [None] * self.rows
        cdef const int32_t* offsets = self.offsets()
        cdef const char* start
        cdef const char* last_start = NULL
        cdef Py_ssize_t row, size, last_size = -1
        value = None
        for row in range(self.rows):
            if not self.present[row]:
                continue
            start, size = <char*>self.text + offsets[row], offsets[row + 1] - offsets[row]
            # Tags come in long runs, which can share one object.
            if size != last_size or memcmp(start, last_start, size) != 0:
                if self.kind == BLOB:
                    value = PyBytes_FromStringAndSize(start, size)
                else:
                    value = PyUnicode_DecodeUTF8(start, size, NULL)
                last_start, last_size = start, size
            cells[row] = value
        return cells

    def to_datetimes(self, int64_t ticks_per_second, zone, with_nanoseconds):
        """Timestamps as datetimes in `zone`.

        One that has digits below a microsecond becomes `with_nanoseconds(moment, nanoseconds)`.
        """
        if self.kind != TIMESTAMP or not 0 < ticks_per_second <= 1_000_000_000:
            raise TypeError("only timestamps of a known precision are datetimes")
        cdef list cells = [None] * self.rows
        cdef Py_ssize_t row
        cdef int64_t tick, seconds, nanoseconds
        cdef object to_local = None if zone is UTC else zone.fromutc
        for row in range(self.rows):
            if not self.present[row]:
                continue
            tick = (<int64_t*>self.values)[row]
            seconds = tick // ticks_per_second
            nanoseconds = tick % ticks_per_second * (1_000_000_000 // ticks_per_second)
            if nanoseconds < 0:
                seconds -= 1
                nanoseconds += 1_000_000_000
            if not FIRST_SECOND <= seconds <= LAST_SECOND:
                raise OverflowError(f"the time {tick} is outside the years 1 to 9999")
            moment = datetime_of(seconds, nanoseconds // 1000, zone)
            if to_local is not None:
                moment = to_local(moment)
            cells[row] = with_nanoseconds(moment, nanoseconds % 1000) if nanoseconds % 1000 else moment
        return cells
