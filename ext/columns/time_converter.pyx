"""Turns every kind of time into the server's ticks, one at a time or a column at once."""

from cpython.datetime cimport (
    PyDate_Check,
    PyDateTime_Check,
    PyDateTime_CheckExact,
    PyDelta_Check,
    date_day,
    date_month,
    date_year,
    datetime_hour,
    datetime_microsecond,
    datetime_minute,
    datetime_second,
    import_datetime,
    timedelta_days,
    timedelta_microseconds,
    timedelta_seconds,
)
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.math cimport fabs, floor, nearbyint
from libc.stdint cimport INT64_MAX, INT64_MIN
from libc.string cimport memcpy

from iotpool._core.common.calendar cimport days_since_epoch
from iotpool._core.columns.column cimport Cells, Column, address, is_present, load_cell, new_values
from iotpool._core.columns.scalar cimport (
    BLOB, BOOLEAN, DATE, INT64, TIMESTAMP, UNTYPED, Scalar, is_real, is_text
)

import re
import time as host
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np

from iotpool.errors import DataError

import_datetime()


cdef extern from * nogil:
    bint product_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* product)
    bint sum_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t* total)


PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
cdef dict UNIT_NAMES = {count: unit for unit, count in PER_SECOND.items()}
cdef dict UNIT_WORDS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
cdef object EPOCH = datetime(1970, 1, 1)
# `fromisoformat` alone would also read a bare number as a date, and 2025-01-01+02:00 as two o'clock.
ISO_TIME = re.compile(
    r"(?P<local>(?:\d{4}-\d\d-\d\d|\d{8}(?=T))"
    r"(?:[T ]\d\d:?\d\d(?::?\d\d(?:[.,](?P<fraction>\d+))?)?)?)"
    r"(?:(?<!-\d\d) ?(?P<offset>Z|[+-]\d\d(?::?\d\d)?))?",
    re.ASCII,
)
cdef object SECOND = timedelta(seconds=1)
cdef int64_t DAY = 86400, MEGA = 1_000_000, GIGA = 1_000_000_000
cdef int64_t START_OF_2000 = 946_684_800, END_OF_2100 = 4_133_980_800
# The server's records and loads refuse times further from 1970 than this many seconds.
cdef int64_t SERVER_RANGE = 10_000_000_000


def parse_zone(zone_id):
    """The ``tzinfo`` for a region such as ``Europe/Berlin`` or an offset such as ``+08:00``."""
    if zone_id is None or zone_id in ("UTC", "GMT", "Z"):
        return UTC
    offset = re.fullmatch(r"(?:UTC|GMT)?([+-])(\d\d?)(?::?([0-5]\d))?", zone_id)
    try:
        if offset:
            minutes = int(offset[2]) * 60 + int(offset[3] or 0)
            return timezone(timedelta(minutes=-minutes if offset[1] == "-" else minutes))
        return ZoneInfo(zone_id)
    except (KeyError, OSError, ValueError) as error:
        raise DataError(f"unknown time zone {zone_id!r}; name it like 'Europe/Berlin' or '+08:00'") from error


cdef inline int64_t floor_divide(int64_t number, int64_t divisor) noexcept nogil:
    return number // divisor - (number % divisor < 0)


cdef object not_a_time(value, row=None):
    return DataError(
        f"{value!r:.60} is not a time; give an integer, a datetime, or ISO 8601 text such as"
        " '2025-03-01T12:00:00Z'",
        row=row,
    )


cdef tuple parse_iso(text):
    """A datetime, and the nanoseconds that it cannot hold."""
    match = ISO_TIME.fullmatch(text)
    if match is None:
        raise not_a_time(text)
    try:
        moment = datetime.fromisoformat(match["local"] + (match["offset"] or ""))
    except ValueError as error:
        raise not_a_time(text) from error
    return moment, int((match["fraction"] or "")[6:9].ljust(3, "0"))


cdef int out_of_range() except -1 with gil:
    raise DataError("the time is outside the range that the server can hold; check its unit")


# These are functions of their own, since a function with a `with gil` block takes the GIL on every call.
cdef int wrong_unit(int64_t number, int64_t per_second, object precision) except -1 with gil:
    unit = UNIT_NAMES[per_second]
    raise DataError(
        f"the time {number} looks like {UNIT_WORDS[unit]}, but the server counts {UNIT_WORDS[precision]};"
        f" give time_unit='{unit}', or time_unit='{precision}' if it is meant as it stands"
    )


cdef int unitless_float(double number) except -1 with gil:
    raise DataError(
        f"the time {number!r} is a float, whose unit cannot be known; give it, such as time_unit='s'"
    )


cdef bint copy_within(int64_t* out, Cells cells, Py_ssize_t count, int64_t low, int64_t high) noexcept nogil:
    """Copies 64-bit integers, and says whether all lie between the bounds."""
    cdef Py_ssize_t row
    cdef int64_t number = 0
    cdef bint within = True
    for row in range(count):
        memcpy(&number, cells.values + row * cells.stride, 8)
        out[row] = number
        within &= (low <= number) & (number <= high)
    return within


cdef inline int64_t rescale(int64_t count, int64_t per_second, int64_t wanted) except? -1 nogil:
    if per_second == wanted:
        return count
    if per_second == GIGA:
        # A time that has passed through a float is off by up to 0.2 us, and must not fall a whole tick.
        count, per_second = floor_divide(count, 1000) + ((count % 1000 + 1000) % 1000 >= 500), MEGA
    if per_second > wanted:
        return floor_divide(count, per_second // wanted)
    if product_overflows(count, wanted // per_second, &count):
        out_of_range()
    return count


def epoch_counts(moments):
    """NumPy datetimes as integers since 1970, and their unit: one of ``PER_SECOND``."""
    unit, step = np.datetime_data(moments.dtype)
    if step != 1 or unit not in PER_SECOND:
        unit = unit if unit in PER_SECOND else "ns" if unit in ("ps", "fs", "as") else "s"
        moments = moments.astype(f"M8[{unit}]")
    return moments.view(np.int64), unit


cdef class TimeConverter:
    """The time rules of one pool: the server's ``precision``, and the user's zone and unit."""

    def __init__(self, precision, zone_id=None, time_unit=None):
        if time_unit is not None and time_unit not in PER_SECOND:
            raise DataError(f"time_unit must be 's', 'ms', 'us' or 'ns', not {time_unit!r}")
        self.precision, self.zone_id, self.time_unit = precision, zone_id, time_unit
        self.zone = parse_zone(zone_id)
        self.per_second = PER_SECOND[precision]
        self.unit_per_second = PER_SECOND[time_unit or precision]
        self.guarded = time_unit is None
        self.farthest = INT64_MAX if precision == "ns" else SERVER_RANGE * self.per_second - 1
        self.day_offsets = {}

    def with_unit(self, time_unit):
        return self if time_unit is None else TimeConverter(self.precision, self.zone_id, time_unit)

    def lenient(self, dict rejects not None):
        """A converter whose column methods note each bad row's reason in ``rejects``, and give it time 0."""
        cdef TimeConverter converter = TimeConverter(self.precision, self.zone_id, self.time_unit)
        converter.day_offsets, converter.rejects = self.day_offsets, rejects
        return converter

    cpdef int64_t tick(self, object time) except? -1:
        """The time of a row, from a number or from anything that `instant` takes."""
        cdef int overflow = 0
        cdef int64_t number
        if type(time) is not int:
            if PyDate_Check(time) or isinstance(time, (np.datetime64, str)):
                return self.in_range(self.instant(time))
            if isinstance(time, (float, np.floating)):
                return self.from_real(time)
            if isinstance(time, (bool, np.timedelta64)) or not isinstance(time, (int, np.integer)):
                raise not_a_time(time)
        number = PyLong_AsLongLongAndOverflow(time, &overflow)
        if overflow:
            out_of_range()
        return self.from_integer(number)

    cpdef int64_t instant(self, object moment) except? -1:
        """The ticks of a ``datetime``, ``date``, pandas timestamp, ``numpy.datetime64`` or ISO 8601 text."""
        cdef int64_t seconds, per_second, count, nanoseconds = 0
        offset = None
        if isinstance(moment, str):
            moment, nanoseconds = parse_iso(moment)
        if not PyDateTime_CheckExact(moment) and moment != moment:
            raise DataError("the time is missing")
        if PyDate_Check(moment):
            if date_year(moment) != moment.year:  # pandas reaches further than datetime
                out_of_range()
            seconds = DAY * days_since_epoch(date_year(moment), date_month(moment), date_day(moment))
            if PyDateTime_Check(moment):
                seconds += datetime_hour(moment) * 3600 + datetime_minute(moment) * 60
                seconds += datetime_second(moment)
                nanoseconds += datetime_microsecond(moment) * 1000
                if not PyDateTime_CheckExact(moment):
                    nanoseconds += getattr(moment, "nanosecond", 0)
                offset = moment.utcoffset()
        else:
            number, unit = epoch_counts(moment)
            count, per_second = number, PER_SECOND[unit]
            seconds = floor_divide(count, per_second)
            nanoseconds = (count % per_second + per_second) % per_second * (GIGA // per_second)
        if offset is None:
            return self.from_parts(seconds - self.offset_at(seconds), nanoseconds)
        if not PyDelta_Check(offset):
            raise DataError(f"the time's offset from UTC must be a timedelta, not {type(offset).__name__}")
        seconds -= DAY * timedelta_days(offset) + timedelta_seconds(offset)
        nanoseconds -= 1000 * timedelta_microseconds(offset)
        if nanoseconds < 0:
            seconds, nanoseconds = seconds - 1, nanoseconds + GIGA
        return self.from_parts(seconds, nanoseconds)

    def instants(self, Column counts not None, unit, bint naive):
        """A TIMESTAMP column from integers that count ``unit`` since 1970, in UTC or, if naive, locally."""
        cdef int64_t per_second = PER_SECOND[unit], count = 0, seconds, offset = 0, day = INT64_MIN
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        cdef Py_ssize_t row = 0
        cdef bint varies = naive and isinstance(self.zone, ZoneInfo)
        if naive and not varies and counts.null_count < counts.length:
            offset = self.offset_at(0)
        if per_second == self.per_second and not offset and not varies:
            return counts.retyped(TIMESTAMP)
        cdef Column ticks = counts.retyped(TIMESTAMP)
        ticks.values = new_values(TIMESTAMP, counts.length)
        cdef int64_t* out = <int64_t*>address(ticks.values)
        ticks.cells.values, ticks.cells.stride = <const unsigned char*>out, 8
        while row < counts.length:
            try:
                while row < counts.length:
                    if is_present(&counts.cells, row):
                        load_cell(&counts.cells, row, &cell)
                        seconds = floor_divide(cell.integer, per_second) if varies else 0
                        if varies and floor_divide(seconds, DAY) != day:
                            offset, day = self.offset_at(seconds), floor_divide(seconds, DAY)
                            if self.day_offset(day) is None:
                                day = INT64_MIN
                        if sum_overflows(cell.integer, -offset * per_second, &count):
                            out_of_range()
                        out[row] = rescale(count, per_second, self.per_second)
                    row += 1
            except DataError as error:
                self.reject(row, error)
                row += 1
        return ticks

    def row_times(self, Column times not None):
        """The times of rows as a packed array of ticks, from a TIMESTAMP column, numbers or ISO 8601 text."""
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        cdef Py_ssize_t row = 0
        cdef int type = times.cells.type
        if times.null_count < times.length and type in (BOOLEAN, DATE, BLOB):
            row = times.present().argmax()
            raise not_a_time(times.value(row), row)
        # Always a copy: rows sorted by times that the caller then changed would corrupt the server.
        ticks = np.empty(times.length, np.int64)
        cdef int64_t* out = <int64_t*>address(ticks)
        cdef int64_t low = -self.farthest, high = self.farthest
        if type == INT64 and self.guarded:
            low, high = START_OF_2000 * self.per_second, END_OF_2100 * self.per_second - 1
        are_ticks = type == TIMESTAMP or (type == INT64 and self.unit_per_second == self.per_second)
        if are_ticks and not times.null_count and copy_within(out, times.cells, times.length, low, high):
            return ticks
        while row < times.length:
            try:
                while row < times.length:
                    if not is_present(&times.cells, row):
                        raise DataError("the time is missing")
                    load_cell(&times.cells, row, &cell)
                    if type == TIMESTAMP:
                        out[row] = self.in_range(cell.integer)
                    elif is_text(type):
                        out[row] = self.tick(times.value(row))
                    elif is_real(type):
                        out[row] = self.from_real(cell.real)
                    else:
                        out[row] = self.from_integer(cell.integer)
                    row += 1
            except DataError as error:
                self.reject(row, error)
                out[row] = 0
                row += 1
        return ticks

    cdef reject(self, Py_ssize_t row, error):
        if self.rejects is None:
            error.row = row
            raise error
        self.rejects.setdefault(row, error.args[0])

    cdef int64_t from_integer(self, int64_t number) except? -1 nogil:
        cdef int64_t per_second = 1
        if not self.guarded:
            return self.in_range(rescale(number, self.unit_per_second, self.per_second))
        if START_OF_2000 * self.per_second <= number < END_OF_2100 * self.per_second:
            return number
        while per_second <= GIGA and number >= START_OF_2000 * per_second:
            if number < END_OF_2100 * per_second:
                wrong_unit(number, per_second, self.precision)
            per_second *= 1000
        return self.in_range(number)

    cdef int64_t from_real(self, double number) except? -1 nogil:
        cdef double whole = floor(number), scale = 1, digits = 0
        cdef int64_t ticks = 0, nanoseconds, finest = self.per_second // self.unit_per_second
        if self.guarded:
            unitless_float(number)
        if not fabs(number) < 9e18:
            out_of_range()
        # 0.123 is held as 0.12299...: take the shortest decimal that gives this float, then cut.
        while scale <= finest:
            digits = nearbyint((number - whole) * scale)
            if (whole * scale + digits) / scale == number or whole + digits / scale == number:
                ticks = <int64_t>digits * (finest // <int64_t>scale)
                break
            scale *= 10
        else:
            nanoseconds = <int64_t>((number - whole) * (GIGA // self.unit_per_second))
            ticks = rescale(nanoseconds, GIGA, self.per_second) if finest else 0
        if sum_overflows(rescale(<int64_t>whole, self.unit_per_second, self.per_second), ticks, &ticks):
            out_of_range()
        return self.in_range(ticks)

    cdef int64_t in_range(self, int64_t ticks) except? -1 nogil:
        if not -self.farthest <= ticks <= self.farthest:
            out_of_range()
        return ticks

    cdef int64_t from_parts(self, int64_t seconds, int64_t nanoseconds) except? -1 nogil:
        cdef int64_t ticks = 0, fraction = rescale(nanoseconds, GIGA, self.per_second)
        if sum_overflows(rescale(seconds, 1, self.per_second), fraction, &ticks):
            out_of_range()
        return ticks

    cdef object day_offset(self, int64_t day):
        """The zone's offset throughout a local day, or None if it changes that day."""
        if day not in self.day_offsets:
            start = <object>day * DAY
            offsets = offsets_at(self.zone, start) | offsets_at(self.zone, start + DAY - 1)
            self.day_offsets[day] = offsets.pop() if len(offsets) == 1 else None
        return self.day_offsets[day]

    cdef int64_t offset_at(self, int64_t local_seconds) except? -1:
        if self.zone_id is None:
            if host.timezone or host.altzone:
                raise DataError(
                    "the time has no zone, and this host is not on UTC; give the zone, such as zone_id='UTC'"
                )
            return 0
        offset = self.day_offset(floor_divide(local_seconds, DAY))
        if offset is not None:
            return offset
        offsets = offsets_at(self.zone, local_seconds)
        if len(offsets) > 1:
            raise DataError(
                f"{EPOCH + local_seconds * SECOND} is skipped or repeated in {self.zone_id};"
                " give the time with its offset, or use a fixed zone such as '+01:00'"
            )
        return offsets.pop()


cdef set offsets_at(zone, local_seconds):
    """A local time's offsets from UTC in seconds: two if the zone skips or repeats it."""
    try:
        moment = EPOCH + local_seconds * SECOND
    except OverflowError:
        out_of_range()
    return {zone.utcoffset(moment) // SECOND, zone.utcoffset(moment.replace(fold=1)) // SECOND}
