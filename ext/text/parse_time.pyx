# cython: boundscheck=False
"""Reads times as people and programs write them. A cell matches whole or not at all.

pyarrow's strptime knows no fractions, turns 31 February into March, and cannot say whether a date would
also fit another order of day and month.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport strlen

from iotpool._core.common.calendar cimport days_since_epoch

from enum import IntEnum

import numpy as np

cpdef enum Form:
    BLANK
    UNREADABLE
    CLOCK       # A time of day with no date.
    INTEGER     # The number is in `seconds`, whatever its unit.
    FRACTION    # Likewise, with its fraction in `nanos`.
    DATE
    LOCAL
    ZONED

cdef enum:
    DAY_FIRST = 1
    MONTH_FIRST = 2
    YEAR_FIRST = 4
    SAME_IN_ALL = 8  # Without it, 01/02/03 would pass for a date that needs no order.
    ANY_ORDER = DAY_FIRST | MONTH_FIRST | YEAR_FIRST | SAME_IN_ALL


class Order(IntEnum):
    DAY = DAY_FIRST
    MONTH = MONTH_FIRST
    YEAR = YEAR_FIRST
    ANY = ANY_ORDER


cdef struct Reader:
    const uint8_t* at
    const uint8_t* end
    int digits      # Of the last number.
    int orders      # Those in which the date exists.
    int64_t seconds
    int32_t nanos

cdef const char* MONTHS = (
    b"january february march april may june july august september october november december "
)
cdef const char* WEEKDAYS = b"monday tuesday wednesday thursday friday saturday sunday "
cdef int64_t NO_DATE = -(1LL << 62)


cdef inline uint8_t peek(Reader* r) noexcept nogil:
    return r.at[0] if r.at < r.end else 0


cdef inline bint at_digit(Reader* r) noexcept nogil:
    return b"0" <= peek(r) <= b"9"


cdef inline bint accept(Reader* r, uint8_t byte) noexcept nogil:
    cdef bint found = peek(r) == byte
    r.at += found
    return found


cdef inline bint skip_spaces(Reader* r) noexcept nogil:
    cdef const uint8_t* start = r.at
    while accept(r, b" ") or accept(r, b"\t"):
        pass
    return r.at > start


cdef bint accept_word(Reader* r, const char* word) noexcept nogil:
    cdef Py_ssize_t length = strlen(word), i
    if r.end - r.at < length:
        return False
    for i in range(length):
        if (r.at[i] | 0x20 if b"A" <= r.at[i] <= b"Z" else r.at[i]) != <uint8_t>word[i]:
            return False
    r.at += length
    return True


cdef inline int64_t number(Reader* r, int max_digits) noexcept nogil:
    cdef unsigned long long value = 0
    r.digits = 0
    while r.digits < max_digits and at_digit(r):
        value = value * 10 + (r.at[0] - 48)
        r.at += 1
        r.digits += 1
    return <int64_t>value


cdef int name_number(Reader* r, const char* names) noexcept nogil:
    """Takes one of the names, or three or more of its first letters. Returns its place from 1, or 0."""
    cdef int length = 0, place = 1, i
    while r.at + length < r.end and b"a" <= r.at[length] | 0x20 <= b"z":
        length += 1
    while length >= 3 and names[0]:
        i = 0
        while i < length and r.at[i] | 0x20 == <uint8_t>names[i]:
            i += 1
        if i == length:
            r.at += length
            return place
        while names[i] != b" ":
            i += 1
        names += i + 1
        place += 1
    return 0


cdef inline int64_t days_of(int64_t year, int year_digits, int64_t month, int64_t day) noexcept nogil:
    """Days since 1970, or NO_DATE."""
    if year_digits == 2:
        year += 2000 if year < 69 else 1900
    elif year_digits != 4 or year == 0:
        return NO_DATE
    cdef bint leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if not 1 <= month <= 12 or not 1 <= day <= (28 + leap if month == 2 else 30 + (month + month // 8) % 2):
        return NO_DATE
    return days_since_epoch(year, month, day)


cdef int64_t read_date(Reader* r, int order) noexcept nogil:
    cdef int64_t first, second, third
    cdef int first_digits, month = name_number(r, MONTHS)
    cdef uint8_t mark
    if month:  # Jan 31, 2024
        skip_spaces(r) or accept(r, b"-") or accept(r, b"/")
        second = number(r, 2)
        accept(r, b",") or accept(r, b"-") or accept(r, b"/")
        skip_spaces(r)
        third = number(r, 5)
        return days_of(third, r.digits, month, second)
    first = number(r, 8)
    first_digits = r.digits
    if first_digits == 8:
        return days_of(first // 10000, 4, first // 100 % 100, first % 100)
    mark = peek(r)
    if not (mark == b"-" or mark == b"/" or mark == b"." or mark == b" "):
        return NO_DATE
    r.at += 1
    skip_spaces(r)
    month = name_number(r, MONTHS)
    second = month if month else number(r, 2)
    if not (accept(r, mark) | skip_spaces(r)):
        return NO_DATE
    third = number(r, 5)
    if first_digits == 4:
        return days_of(first, 4, second, third) if r.digits <= 2 else NO_DATE
    if first_digits > 2:
        return NO_DATE
    if month:
        return days_of(third, r.digits, month, first)

    cdef int64_t[3] days = [
        days_of(third, r.digits, second, first),
        days_of(third, r.digits, first, second),
        days_of(first, first_digits, second, third) if r.digits <= 2 else NO_DATE,
    ]
    if days[0] == days[1] and (days[2] == NO_DATE or days[2] == days[0]):
        return days[0]
    r.orders = (days[0] != NO_DATE) | (days[1] != NO_DATE) << 1 | (days[2] != NO_DATE) << 2
    if r.orders & order:
        return days[order >> 1]
    return 0 if r.orders else NO_DATE


cdef inline bint read_fraction(Reader* r) noexcept nogil:
    r.nanos = <int32_t>number(r, 9)
    for _ in range(r.digits, 9):
        r.nanos *= 10
    while at_digit(r):
        r.at += 1
    return r.digits > 0


cdef bint read_clock(Reader* r) noexcept nogil:
    """Adds a time of day to the seconds."""
    cdef int64_t hour = number(r, 2), minute = 0, second = 0
    cdef uint8_t mark = peek(r)
    cdef bint marked = mark == b":" or mark == b"."
    if r.digits == 0:
        return False
    r.at += marked
    minute = number(r, 2)
    if r.digits == 0 or (r.digits == 1 and mark != b":"):
        return False
    if accept(r, mark) if marked else at_digit(r):
        second = number(r, 2)
        if r.digits == 0 or (r.digits == 1 and mark != b":"):
            return False
        if accept(r, b".") or accept(r, b","):
            if not read_fraction(r):
                return False
        elif accept(r, b":") and not (read_fraction(r) and r.digits == 3):
            return False
    elif mark == b".":  # 10.30 may be ten and a half hours.
        return False
    skip_spaces(r)
    accept_word(r, b"\xe2\x80\xaf")  # The narrow space that Java and browsers put before AM.
    cdef bint afternoon = accept_word(r, b"pm") or accept_word(r, b"p.m.")
    if afternoon or accept_word(r, b"am") or accept_word(r, b"a.m."):
        if not 1 <= hour <= 12:
            return False
        hour = hour % 12 + 12 * afternoon
    r.seconds += hour * 3600 + minute * 60 + second
    return minute < 60 and second < 60 and (hour < 24 or (hour == 24 and minute + second + r.nanos == 0))


cdef void skip_zone_name(Reader* r) noexcept nogil:
    """Java, JavaScript and Go put one after the offset: [Europe/Rome], (Central European Time), CET."""
    cdef const uint8_t* at = r.at + (peek(r) == b" ")
    cdef uint8_t last = (r.end - 1)[0]
    if r.end - at < 3:
        return
    if (at[0] == b"[" and last == b"]") or (at[0] == b"(" and last == b")"):
        at = r.end
    while at < r.end and b"A" <= at[0] <= b"Z":
        at += 1
    if at == r.end:
        r.at = at


cdef Form read_zone(Reader* r) noexcept nogil:
    skip_spaces(r)
    if r.at == r.end:
        return LOCAL
    if accept_word(r, b"z"):
        return ZONED
    if (accept_word(r, b"utc") or accept_word(r, b"gmt")) and r.at == r.end:
        return ZONED
    cdef bint west = accept(r, b"-")
    if not (west or accept(r, b"+")):
        return UNREADABLE
    cdef int64_t hours = number(r, 2), minutes = 0
    if r.digits and (accept(r, b":") or at_digit(r)):
        minutes = number(r, 2)
        if r.digits != 2:
            return UNREADABLE
    r.seconds += (hours * 3600 + minutes * 60) * (1 if west else -1)
    skip_zone_name(r)
    return ZONED if r.digits and hours <= 18 and minutes < 60 else UNREADABLE


cdef Form read_number(Reader* r) noexcept nogil:
    cdef bint negative = accept(r, b"-")
    r.seconds = number(r, 19)
    if r.digits == 0 or r.seconds < 0 or ((accept(r, b".") or accept(r, b",")) and not read_fraction(r)):
        return UNREADABLE
    if negative:
        r.seconds = -r.seconds - (r.nanos > 0)
        r.nanos = (1000000000 - r.nanos) % 1000000000
    return FRACTION if r.nanos else INTEGER


cdef Form read_time(Reader* r, int order) noexcept nogil:
    skip_spaces(r)
    while r.end > r.at and ((r.end - 1)[0] == b" " or (r.end - 1)[0] == b"\t"):
        r.end -= 1
    if r.at == r.end:
        return BLANK
    cdef Reader start = r[0]
    cdef Form form = read_number(r)
    if form != UNREADABLE and r.at == r.end:
        return form
    r[0] = start
    if name_number(r, WEEKDAYS):
        accept(r, b",")
        skip_spaces(r)
    cdef int64_t days = read_date(r, order)
    if days == NO_DATE:
        r[0] = start
        return CLOCK if read_clock(r) and read_zone(r) != UNREADABLE and r.at == r.end else UNREADABLE
    r.seconds = days * 86400
    if r.at == r.end:
        return DATE
    if not ((accept_word(r, b"t") or accept(r, b",") or accept(r, b"_")) | skip_spaces(r) and read_clock(r)):
        return UNREADABLE
    form = read_zone(r)
    return form if r.at == r.end else UNREADABLE


def scan(const int32_t[::1] offsets, const uint8_t[::1] text, int order):
    """Reads the cells of an Arrow string array. Returns (forms, orders, seconds, nanos).

    ``orders`` has a bit for each `Order` in which the date exists. The time is that in ``order``, and
    means nothing where that bit is not set. `Order.ANY` is for a time that does not depend on the order.
    Seconds count from 1970, in UTC if the form is ZONED.
    """
    if order not in (DAY_FIRST, MONTH_FIRST, YEAR_FIRST):
        raise ValueError(f"{order} is not a single order")
    cdef Py_ssize_t count = offsets.shape[0] - 1, row
    result = tuple(np.empty(count, dtype) for dtype in (np.uint8, np.uint8, np.int64, np.int32))
    cdef uint8_t[::1] forms = result[0], orders = result[1]
    cdef int64_t[::1] seconds = result[2]
    cdef int32_t[::1] nanos = result[3]
    cdef const uint8_t* first = &text[0]
    cdef Reader r
    cdef Form form
    with nogil:
        for row in range(count):
            r = Reader(first + offsets[row], first + offsets[row + 1], 0, ANY_ORDER, 0, 0)
            form = read_time(&r, order)
            forms[row] = form
            orders[row] = r.orders if form >= DATE else <int>ANY_ORDER
            seconds[row] = r.seconds
            nanos[row] = r.nanos
    return result
