# One typed value, and the only place that decides which casts leave a value unchanged.

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.math cimport isinf
from libc.stdint cimport INT32_MAX, INT32_MIN, int64_t, uint8_t

cdef enum:
    WHOLE_NUMBER = -2  # an INT64 that was given as a bare int; only in a RowLog and among declared types
    UNTYPED = -1  # a null, or a column of nothing else
    BOOLEAN = 0
    INT32 = 1
    INT64 = 2
    FLOAT = 3
    DOUBLE = 4
    TEXT = 5
    TIMESTAMP = 8
    DATE = 9
    BLOB = 10
    STRING = 11


cdef struct Scalar:
    int type
    int64_t integer  # also BOOLEAN (0 or 1), TIMESTAMP (ticks) and DATE (yyyymmdd)
    double real
    const uint8_t* data  # text and BLOB, owned by somebody else
    Py_ssize_t size


cdef inline bint is_integer(int type) noexcept nogil:
    return type == INT32 or type == INT64


cdef inline bint is_real(int type) noexcept nogil:
    return type == FLOAT or type == DOUBLE


cdef inline bint is_text(int type) noexcept nogil:
    return type == TEXT or type == STRING


cdef inline Py_ssize_t type_width(int type) noexcept nogil:
    """Bytes in one value, or 0 where that varies."""
    if type == INT64 or type == DOUBLE or type == TIMESTAMP:
        return 8
    if type == INT32 or type == FLOAT or type == DATE:
        return 4
    return type == BOOLEAN


cdef inline bint is_whole(double real) noexcept nogil:
    """Whether an INT64 has exactly this value."""
    return -9223372036854775808.0 <= real < 9223372036854775808.0 and <double><int64_t>real == real


cdef inline bint fits_double(int64_t integer) noexcept nogil:
    return is_whole(<double>integer) and <int64_t><double>integer == integer


cdef inline bint is_utf8(const uint8_t* data, Py_ssize_t size) noexcept with gil:
    try:
        PyUnicode_DecodeUTF8(<const char*>data, size, NULL)
    except UnicodeDecodeError:
        return False
    return True


cdef inline bint cast_scalar(Scalar* value, int type) noexcept nogil:
    """Give a non-null value another type. If that would change it, leave it and return false."""
    cdef int64_t integer
    cdef double real
    if value.type == type or (is_text(value.type) and is_text(type)):
        pass
    elif is_integer(value.type) and type == TIMESTAMP:
        pass
    elif value.type == BLOB and is_text(type):
        if not is_utf8(value.data, value.size):
            return False
    elif not (is_integer(value.type) or is_real(value.type)):
        return False
    elif is_integer(type):
        if is_real(value.type) and not is_whole(value.real):
            return False
        integer = <int64_t>value.real if is_real(value.type) else value.integer
        if type == INT32 and not INT32_MIN <= integer <= INT32_MAX:
            return False
        value.integer = integer
    elif type == DOUBLE:
        if is_integer(value.type):
            if not fits_double(value.integer):
                return False
            value.real = <double>value.integer
    elif type == FLOAT:
        # Whoever declared FLOAT asked for rounding, but not for overflow.
        real = value.real if is_real(value.type) else <double>value.integer
        if isinf(<float>real) and not isinf(real):
            return False
        value.real = <float>real
    else:
        return False
    value.type = type
    return True


cdef inline int common_type(int first, int second) noexcept nogil:
    """The type of a new series that gets values of both types; ``first`` if there is none."""
    if first == UNTYPED:
        return second
    if first == second:
        return first
    if is_integer(first) and is_integer(second):
        return INT64
    if (is_integer(first) or is_real(first)) and (is_integer(second) or is_real(second)):
        return DOUBLE
    return first
