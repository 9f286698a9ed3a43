# The Gregorian calendar, for the years from 1 on.

from libc.stdint cimport int64_t


cdef inline int64_t days_since_epoch(int64_t year, int64_t month, int64_t day) noexcept nogil:
    # Count from March, so that the leap day comes last.
    if month < 3:
        year, month = year - 1, month + 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month - 457) // 5 + day - 719469
