# cython: boundscheck=False
"""Tells how each cell of a text column is spelled, and what number it stands for.

A cast alone cannot do this: it reads 007 as 7 and 1.234 as a fraction, and rounds 9007199254740993.
The result does not depend on the decimal mark, which only the whole file can settle.
"""

from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy

from iotpool._core.common.bits cimport leading_zeros

import numpy as np

cpdef enum Kind:
    EMPTY
    MISSING         # NA, null
    WORD
    BOOLEAN         # The value is 0 or 1.
    # Values of these kinds are int64.
    INTEGER
    BIG             # Beyond 2**53, where doubles have gaps.
    CODE            # 007
    COMMA_GROUPS    # 1,234,567
    POINT_GROUPS    # 1.234.567
    # Values of these kinds are the bits of a double.
    HUGE            # An integer beyond 64 bits.
    UNMARKED        # 1e5, inf
    POINT           # 1.5
    COMMA           # 1,5
    GROUPED_POINT   # 1,234.5
    GROUPED_COMMA   # 1.234,5
    POINT_OR_GROUP  # 1.234, whose value is the fraction.
    COMMA_OR_GROUP  # 1,234, likewise.

cdef enum:
    KINDS = 17
    MAX_DIGITS = 19     # So many always fit 64 bits.
    MAX_POWER = 22      # The largest power of ten that a double holds exactly.
    OTHER_GROUP = 1     # Stands for a space or an apostrophe between thousands.
    NO_MARK = -1
    TWO_MARKS = -2

cdef uint64_t EXACT = 1ULL << 53
cdef double[MAX_POWER + 1] POWERS = [float(10 ** <object>power) for power in range(MAX_POWER + 1)]

ctypedef union Value:
    int64_t whole
    double real

cdef struct Numeral:
    uint64_t mantissa   # Valid if there are at most MAX_DIGITS digits.
    int digits          # Without leading zeros.
    int decimals
    int exponent
    bint negative

# Words are compared as integers: up to eight bytes, in lower case.
MISSING_WORDS = (
    "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "(null)", "none", "nil", "missing",
    "\\n", "-", "--", "---", "?", ".",
    "#nv", "#n/d", "#n/b",  # Excel's #N/A in other languages.
)
cdef enum:
    MAX_WORDS = 32
cdef uint64_t[MAX_WORDS] missing_words
cdef int missing_count = len(MISSING_WORDS)


cdef uint64_t packed(const uint8_t* at, const uint8_t* end) noexcept nogil:
    cdef uint64_t word = 1 if end - at < 8 else 0
    if end - at > 8:
        return 0
    while at < end:
        word = word << 8 | (at[0] | 0x20 if b"A" <= at[0] <= b"Z" else at[0])
        at += 1
    return word


cdef uint64_t packed_word(str word):
    cdef bytes text = word.encode()
    return packed(<const uint8_t*>text, <const uint8_t*>text + len(text))


for index, word in enumerate(MISSING_WORDS):
    missing_words[index] = packed_word(word)
cdef uint64_t TRUE = packed_word("true"), FALSE = packed_word("false"), NAN = packed_word("nan")
cdef uint64_t INF = packed_word("inf"), INFINITE = packed_word("infinity")


cdef Kind read_word(
    const uint8_t* start, const uint8_t* unsigned_start, const uint8_t* end, bint negative, Value* value
) noexcept nogil:
    cdef uint64_t word = packed(unsigned_start, end)
    cdef int i
    if word == INF or word == INFINITE:
        value.real = -INFINITY if negative else INFINITY
        return UNMARKED
    if word == NAN:
        return MISSING
    word = packed(start, end)
    if word == TRUE or word == FALSE:
        value.whole = word == TRUE
        return BOOLEAN
    for i in range(missing_count):
        if word == missing_words[i]:
            return MISSING
    return WORD


cdef inline bint is_digit(const uint8_t* at, const uint8_t* end) noexcept nogil:
    return at < end and <uint8_t>(at[0] - 48) < 10


cdef inline const uint8_t* read_digits(const uint8_t* at, const uint8_t* end, Numeral* n) noexcept nogil:
    cdef uint64_t mantissa = n.mantissa
    if n.digits == 0:
        while at < end and at[0] == b"0":
            at += 1
    cdef const uint8_t* start = at
    while is_digit(at, end):
        mantissa = mantissa * 10 + (at[0] - 48)
        at += 1
    n.mantissa = mantissa
    n.digits += at - start
    return at


cdef inline int blank_length(const uint8_t* at, const uint8_t* end) noexcept nogil:
    """The bytes of the space, no-break space or narrow no-break space that starts here, or 0."""
    if at[0] == b" " or at[0] == b"\t":
        return 1
    if at[0] < 0xC2:
        return 0
    if end - at >= 2 and memcmp(at, b"\xc2\xa0", 2) == 0:
        return 2
    return 3 if end - at >= 3 and memcmp(at, b"\xe2\x80\xaf", 3) == 0 else 0


cdef inline int group_length(const uint8_t* at, const uint8_t* end) noexcept nogil:
    """The bytes of a thousands mark that starts here and has exactly three digits after it, or 0."""
    if end - at < 4:
        return 0
    cdef int length = 1 if at[0] == b"." or at[0] == b"," or at[0] == b"'" else blank_length(at, end)
    at += length
    if is_digit(at + 2, end) and not is_digit(at + 3, end) and is_digit(at, end) and is_digit(at + 1, end):
        return length
    return 0


cdef Kind read_cell(const uint8_t* at, const uint8_t* end, Numeral* n, Value* value) noexcept nogil:
    """Sets ``value`` unless the kind is a double's, which is left as ``n``."""
    while at < end and blank_length(at, end):
        at += blank_length(at, end)
    while end > at and (end - 1)[0] == b" ":
        end -= 1
    if end - at > 2 and memcmp(end - 2, b"\xc2\xa0", 2) == 0:
        end -= 2
    if at == end:
        return EMPTY
    cdef const uint8_t* start = at
    if at[0] == b"-" or at[0] == b"+":
        n.negative = at[0] == b"-"
        at += 1
    elif at[0] == 0xE2 and end - at > 3 and memcmp(at, b"\xe2\x88\x92", 3) == 0:  # The typographic minus.
        n.negative = True
        at += 3
    cdef const uint8_t* whole = at
    if not (is_digit(at, end) or (is_digit(at + 1, end) and (at[0] == b"." or at[0] == b","))):
        n.digits = -1
        return read_word(start, whole, end, n.negative, value)

    at = read_digits(at, end, n)
    cdef uint8_t group = 0, mark = 0, found
    cdef int groups = 0, length
    if 1 <= at - whole <= 3 and whole[0] != b"0":
        while (length := group_length(at, end)):
            found = at[0] if at[0] == b"." or at[0] == b"," else <uint8_t>OTHER_GROUP
            if groups and found != group:
                break
            group = found
            groups += 1
            at = read_digits(at + length, end, n)
    cdef Numeral integer = n[0]
    cdef const uint8_t* fraction
    if at < end and (at[0] == b"." or at[0] == b",") and at[0] != group:
        mark = at[0]
        fraction = at + 1
        at = read_digits(fraction, end, n)
        n.decimals = at - fraction
    elif groups == 1 and group != OTHER_GROUP:
        mark = group
        n.decimals = 3
    cdef bint scientific = at < end and at[0] | 0x20 == b"e"
    if scientific:
        at = read_exponent(at + 1, end, n)
    if at != end or (scientific and groups and mark != group):
        return WORD

    if mark and mark == group and not scientific:
        return POINT_OR_GROUP if mark == b"." else COMMA_OR_GROUP
    cdef bint fits = integer.digits <= MAX_DIGITS and integer.mantissa <= <uint64_t>INT64_MAX + n.negative
    # 9007199254740993.0 is an integer too, and a double would change it.
    if not scientific and (not mark or (fits and integer.mantissa > EXACT and is_zeros(end, n.decimals))):
        if not fits:
            return HUGE
        value.whole = <int64_t>(0 - integer.mantissa if n.negative else integer.mantissa)
        if group == b",":
            return COMMA_GROUPS
        if group == b".":
            return POINT_GROUPS if groups == 2 else WORD  # 192.168.100.200 is an address.
        if start[0] == b"0" and end - start > 1:
            return CODE
        return BIG if integer.mantissa > EXACT else INTEGER
    if not mark:
        return UNMARKED
    if group > OTHER_GROUP and group != mark:
        return GROUPED_POINT if mark == b"." else GROUPED_COMMA
    return POINT if mark == b"." else COMMA


cdef inline uint64_t eight_digits(uint64_t digits) noexcept nogil:
    """The number whose digits are these bytes, the lowest byte first."""
    digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FFULL
    digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFFULL
    return (digits * 10000 + (digits >> 32)) & 0xFFFFFFFFULL


cdef inline int read_eight(const uint8_t* end, int count, uint64_t* number) noexcept nogil:
    """Reads the 1 to 8 bytes before ``end`` at once, and touches all 8.

    Returns how many follow the one that is no digit; NO_MARK if there is none, and TWO_MARKS for more.
    """
    cdef uint64_t digits = 0, others, mark
    memcpy(&digits, end - 8, 8)
    digits = (digits ^ 0x3030303030303030ULL) & (~0ULL << (64 - 8 * count))
    others = ((digits & 0x7F7F7F7F7F7F7F7FULL) + 0x7676767676767676ULL | digits) & 0x8080808080808080ULL
    if others & (others - 1):
        return TWO_MARKS
    if others:
        mark = others >> 7
        digits = (digits & (mark - 1)) << 8 | digits & -(mark << 8)
    number[0] = eight_digits(digits)
    return leading_zeros(others) >> 3 if others else NO_MARK


cdef inline Kind read_plain(const uint8_t* at, const uint8_t* end, Value* value) noexcept nogil:
    """The kind and value of nearly every number, quickly: a sign, up to 15 digits, a mark. Else WORD.

    The 16 bytes before ``end`` must be readable.
    """
    cdef uint64_t mantissa = 0, high = 0
    cdef int decimals, high_decimals
    if at == end:
        return WORD
    cdef uint64_t negative = at[0] == b"-"
    at += negative
    if not is_digit(at, end) or end - at > 15:
        return WORD
    decimals = read_eight(end, min(end - at, 8), &mantissa)
    if end - at > 8:
        high_decimals = read_eight(end - 8, end - at - 8, &high)
        mantissa += high * (100_000_000 if decimals == NO_MARK else 10_000_000)
        if high_decimals != NO_MARK:
            decimals = 8 + high_decimals if decimals == NO_MARK and high_decimals >= 0 else TWO_MARKS
    if decimals == NO_MARK:
        value.whole = (mantissa ^ -negative) + negative
        return WORD if at[0] == b"0" and end - at > 1 else INTEGER
    if decimals == TWO_MARKS:
        return WORD
    cdef const uint8_t* mark = end - decimals - 1
    if mark[0] != b"." and mark[0] != b",":
        return WORD
    # No branches: neither a reading's sign nor whether it ends in a zero can be predicted.
    value.real = <int64_t>mantissa / POWERS[decimals]
    value.whole |= negative << 63
    cdef bint may_group = (decimals == 3) & (mark - at <= 3) & (at[0] != b"0")
    return <Kind>(<int>POINT + (mark[0] == b",") + may_group * (<int>POINT_OR_GROUP - <int>POINT))


cdef bint is_zeros(const uint8_t* end, int count) noexcept nogil:
    while count and end[-count] == b"0":
        count -= 1
    return count == 0


cdef const uint8_t* read_exponent(const uint8_t* at, const uint8_t* end, Numeral* n) noexcept nogil:
    """Returns where it ends, or NULL."""
    cdef bint negative = at < end and at[0] == b"-"
    cdef Numeral exponent = Numeral(0, 0, 0, 0, False)
    at += negative or (at < end and at[0] == b"+")
    if not is_digit(at, end):
        return NULL
    at = read_digits(at, end, &exponent)
    n.exponent = -<int>exponent.mantissa if negative else <int>exponent.mantissa
    return at if exponent.digits <= 3 else NULL


cdef uint8_t* put_numeral(uint8_t* out, const uint8_t* at, const uint8_t* end, Numeral* n) noexcept nogil:
    """Writes the cell as digits and an exponent, such as -12345e-0003."""
    cdef int power = n.exponent - n.decimals, i
    out[0] = b"-"
    out += n.negative
    while at < end and at[0] | 0x20 != b"e":
        out[0] = at[0]
        out += is_digit(at, end)
        at += 1
    out[0] = b"e"
    out[1] = b"-" if power < 0 else b"+"
    power = -power if power < 0 else power
    for i in range(4):
        out[5 - i] = 48 + power % 10
        power //= 10
    return out + 6


cdef Kind read_any(const uint8_t* at, const uint8_t* end, Value* value, uint8_t** long_text) noexcept nogil:
    """A double that needs a closer look gets no value, and is added to ``long_text``."""
    cdef Numeral n = Numeral(0, 0, 0, 0, False)
    value.whole = 0
    cdef Kind kind = read_cell(at, end, &n, value)
    cdef int power = n.exponent - n.decimals
    if kind < HUGE or n.digits < 0:
        return kind
    if n.digits <= MAX_DIGITS and n.mantissa <= EXACT and -MAX_POWER <= power <= MAX_POWER:
        # Both operands are exact, so the one rounding gives the nearest double.
        value.real = <int64_t>n.mantissa
        value.real = value.real / POWERS[-power] if power < 0 else value.real * POWERS[power]
        value.real = -value.real if n.negative else value.real
    elif n.digits and not -323 <= n.digits + power <= 309 or not -9999 <= power <= 9999:
        return WORD
    else:
        long_text[0] = put_numeral(long_text[0], at, end, &n)
    return kind


def scan(const int32_t[::1] offsets, const uint8_t[::1] text):
    """Reads the cells of an Arrow string array, given its offsets and bytes.

    Returns (kinds, values, count of each kind, long numbers). A double that one multiplication cannot give
    exactly has no value yet: the long numbers are (rows, offsets, bytes), spelled for pyarrow's cast.
    """
    cdef Py_ssize_t count = offsets.shape[0] - 1, row, long_count = 0
    kinds = np.empty(count, np.uint8)
    values = np.empty(count, np.int64)
    totals = np.zeros(KINDS, np.int64)
    long_index = np.empty((2, count + 1), np.int32)
    long_text = np.empty(offsets[count] - offsets[0] + 8 * count + 1, np.uint8)
    cdef uint8_t[::1] kind_of = kinds, long_bytes = long_text
    cdef int64_t[::1] value_of = values, total_of = totals
    cdef int32_t[:, ::1] long_at = long_index
    cdef uint8_t* out = &long_bytes[0]
    cdef const uint8_t* first = &text[0]
    cdef const uint8_t* at
    cdef const uint8_t* end
    cdef uint8_t* before
    cdef Value value, other
    cdef Kind kind
    value.whole = 0
    long_at[1, 0] = 0
    with nogil:
        for row in range(count):
            at, end = first + offsets[row], first + offsets[row + 1]
            kind = read_plain(at, end, &value) if end - first >= 16 else WORD
            if kind == WORD:
                before = out
                kind = read_any(at, end, &other, &out)
                value = other
                if out != before:
                    long_at[0, long_count] = row
                    long_count += 1
                    long_at[1, long_count] = out - &long_bytes[0]
            kind_of[row] = kind
            value_of[row] = value.whole
            total_of[<int>kind] += 1
    return kinds, values, totals, (long_index[0, :long_count], long_index[1, :long_count + 1], long_text)
