# cython: boundscheck=False
"""Rewrites delimited text as strict RFC 4180, so that pyarrow can read it.

pyarrow knows no line numbers, no spaces before a quote and no IoTDB escapes, and one unclosed quote
makes it swallow the lines that follow. Text with none of these goes to it directly (`is_plain`).
Words of eight bytes are read as little-endian, as in `parse_number`.
"""

from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy

from iotpool._core.common.bits cimport leading_zeros

import numpy as np

cpdef enum Verdict:
    GOOD
    BLANK
    TOO_FEW
    TOO_MANY
    MISQUOTED
    TORN

cdef enum:
    RECORD_FIELDS = 5  # verdict, start, end, line, cells
    # A power cut leaves a run of NULs where the end of a file was not yet written. Fewer could be text.
    MIN_NULS = 4
    SHORT_CELL = 32

cdef uint64_t ONES = 0x0101010101010101ULL

cdef struct Scanner:
    const uint8_t* at
    const uint8_t* end
    uint8_t* out
    uint8_t separator
    bint quoted     # The last cell was in double quotes.
    bint filled     # The last cell held something.
    bint unclosed   # The last cell ran into the end of the text.


cdef inline bint is_break(uint8_t byte) noexcept nogil:
    return byte == b"\n" or byte == b"\r"


cdef inline bint is_padding(uint8_t byte, uint8_t separator) noexcept nogil:
    return (byte == b" " or byte == b"\t") and byte != separator


cdef inline bint ends_cell(Scanner* s, const uint8_t* at) noexcept nogil:
    return at == s.end or at[0] == s.separator or is_break(at[0])


cdef inline uint64_t bytes_equal(uint64_t word, uint8_t byte) noexcept nogil:
    """The high bit of the first byte of a word that equals this one, and perhaps of later ones."""
    word ^= ONES * byte
    return (word - ONES) & ~word & (ONES << 7)


cdef inline const uint8_t* bare_cell_end(Scanner* s, const uint8_t* at) noexcept nogil:
    """Looks at eight bytes at a time, since no branch predicts how long a number is."""
    cdef uint64_t word = 0, found
    while s.end - at >= 8:
        memcpy(&word, at, 8)
        found = bytes_equal(word, s.separator) | bytes_equal(word, b"\n") | bytes_equal(word, b"\r")
        if found:
            return at + ((63 - leading_zeros(found & -found)) >> 3)
        at += 8
    while not ends_cell(s, at):
        at += 1
    return at


cdef inline const uint8_t* skip_padding(Scanner* s, const uint8_t* at) noexcept nogil:
    while at < s.end and is_padding(at[0], s.separator):
        at += 1
    return at


cdef inline const uint8_t* skip_spaces(Scanner* s, const uint8_t* at) noexcept nogil:
    while at < s.end and (at[0] == b" " or at[0] == b"\t"):
        at += 1
    return at


cdef inline const uint8_t* skip_break(const uint8_t* at, const uint8_t* end) noexcept nogil:
    if at + 1 < end and at[0] == b"\r" and at[1] == b"\n":
        return at + 2
    return at + 1 if at < end else at


cdef inline const uint8_t* skip_escape(const uint8_t* at, const uint8_t* end) noexcept nogil:
    """Passes a backslash and the byte or line end after it."""
    return skip_break(at + 1, end)


cdef inline void put(Scanner* s, uint8_t byte) noexcept nogil:
    s.out[0] = byte
    s.out += 1


cdef inline void copy(Scanner* s, const uint8_t* start, const uint8_t* stop) noexcept nogil:
    if stop - start <= SHORT_CELL <= s.end - start:
        memcpy(s.out, start, SHORT_CELL)  # A fixed size needs no call. The surplus is overwritten.
    else:
        memcpy(s.out, start, stop - start)
    s.out += stop - start


cdef bint unwrap_formula(Scanner* s, const uint8_t* start, int quotes) noexcept nogil:
    """Copies ``="007"`` as ``"007"``. Exporters write that so that Excel keeps the zeros.

    ``quotes`` is 2 if the formula is itself in quotes, and so has its own doubled.
    """
    cdef const uint8_t* first = start + 2 * quotes
    cdef const uint8_t* stop = first
    cdef int closing = 2 * quotes - 1
    if s.end - first <= closing or memcmp(start, <const char*>b'"=""' + 2 - quotes, 2 * quotes) != 0:
        return False
    while stop < s.end - closing and stop[0] != b'"' and not is_break(stop[0]):
        stop += 1
    if not b"0" <= first[0] <= b"9" or memcmp(stop, b'"""', closing) != 0 or not ends_cell(s, stop + closing):
        return False
    copy(s, first - 1, stop + 1)
    s.at, s.quoted, s.filled = stop + closing, True, True
    return True


cdef const uint8_t* torn_end(Scanner* s) noexcept nogil:
    """Where a run of NULs cuts off the line that starts here, or NULL. NULs that pad a cell do not."""
    cdef const uint8_t* at = s.at
    cdef const uint8_t* run
    while at < s.end and not is_break(at[0]):
        run = at
        while at < s.end and at[0] == 0:
            at += 1
        if at - run >= MIN_NULS and (at == s.end or not ends_cell(s, at)):
            return run
        at += at == run
    return NULL


cdef inline bint standard_cell(Scanner* s) noexcept nogil:
    """Copies one RFC 4180 cell without its padding. False if its quoting is broken."""
    cdef const uint8_t* start = skip_padding(s, s.at)
    cdef const uint8_t* stop = start
    s.quoted = start < s.end and start[0] == b'"'
    if start + 1 < s.end and start[s.quoted] == b"=" and unwrap_formula(s, start, 1 + s.quoted):
        return True
    if s.quoted:
        while True:
            stop = <const uint8_t*>memchr(stop + 1, b'"', s.end - stop - 1)
            if stop == NULL:
                s.unclosed = True
                return False
            stop += 1
            if stop == s.end or stop[0] != b'"':
                break
        s.at = skip_padding(s, stop)
        s.filled = stop - start > 2
    else:
        s.at = stop = bare_cell_end(s, start)
        while stop > start and is_padding((stop - 1)[0], s.separator):
            stop -= 1
        s.filled = stop > start
    copy(s, start, stop)
    return ends_cell(s, s.at)


cdef inline uint8_t unescaped(uint8_t byte, uint8_t separator) noexcept nogil:
    """What a backslash and this byte stand for, or 0 if both stay."""
    if byte == separator or byte == b"\\" or byte == b"`" or is_break(byte):
        return byte
    if byte == b"n":
        return b"\n"
    if byte == b"r":
        return b"\r"
    if byte == b"t":
        return b"\t"
    if byte == b"b":
        return b"\b"
    if byte == b"f":
        return b"\f"
    return 0


cdef inline bint iotdb_cell(Scanner* s) noexcept nogil:
    """Translates one cell as IoTDB's tools write it. False if its quoting is broken."""
    cdef const uint8_t* start = skip_padding(s, s.at)
    cdef bint backquoted = start < s.end and start[0] == b"`"
    cdef bint special = backquoted
    start += backquoted
    cdef const uint8_t* stop = start
    while stop < s.end:
        if stop[0] == b"\\" and stop + 1 < s.end:
            special = True
            stop = skip_escape(stop, s.end)
            continue
        if backquoted and stop[0] == b"`":
            if stop + 1 == s.end or stop[1] != b"`":
                break
            stop += 1
        elif not backquoted and ends_cell(s, stop):
            break
        stop += 1
    s.unclosed = stop == s.end and (backquoted or (stop > start and is_break((stop - 1)[0])))
    if s.unclosed:
        return False
    s.at = skip_padding(s, stop + backquoted)
    while not backquoted and stop > start and is_padding((stop - 1)[0], s.separator):
        stop -= 1
    s.quoted = stop - start >= 2 and start[0] == b'"' and (stop - 1)[0] == b'"'
    if not (s.quoted or backquoted) and stop > start and start[0] == b'"':
        return False
    start += s.quoted
    stop -= s.quoted
    s.filled = stop > start
    if s.quoted or special:
        put_translated(s, start, stop, backquoted)
    else:
        copy(s, start, stop)
    return ends_cell(s, s.at)


cdef void put_translated(Scanner* s, const uint8_t* at, const uint8_t* stop, bint backquoted) noexcept nogil:
    cdef uint8_t byte
    put(s, b'"')
    while at < stop:
        byte = at[0]
        if at + 1 < stop and byte == b"\\" and unescaped(at[1], s.separator):
            at += 1
            byte = unescaped(at[0], s.separator)
        elif backquoted and byte == b"`":
            at += 1
        elif byte == b'"':
            put(s, byte)
        put(s, byte)
        at += 1
    put(s, b'"')


cdef Py_ssize_t count_breaks(const uint8_t* at, const uint8_t* end) noexcept nogil:
    cdef Py_ssize_t count = 0
    cdef uint8_t byte
    cdef const uint8_t* found
    for byte in b"\n\r":
        found = <const uint8_t*>memchr(at, byte, end - at)
        while found != NULL:
            found += 1
            count += byte == b"\n" or found == end or found[0] != b"\n"
            found = <const uint8_t*>memchr(found, byte, end - found)
    return count


def count_lines(const uint8_t[::1] text):
    """The line ends in the text: LF, CRLF or CR."""
    cdef Py_ssize_t count
    with nogil:
        count = count_breaks(&text[0], &text[0] + text.shape[0])
    return count


def is_plain(const uint8_t[::1] text, uint8_t separator, bint iotdb):
    """Whether no cell of the text is quoted, escaped or padded."""
    cdef const uint8_t* start = &text[0]
    cdef const uint8_t* at
    cdef Py_ssize_t size = text.shape[0]
    cdef uint8_t padding
    if separator == b" " or memchr(start, b'"', size) or memchr(start, 0, size):
        return False
    if iotdb and (memchr(start, b"\\", size) or memchr(start, b"`", size)):
        return False
    for padding in b" \t":
        at = <const uint8_t*>memchr(start, padding, size)
        while at != NULL and padding != separator:
            if at == start or (at - 1)[0] == separator or is_break((at - 1)[0]):
                return False
            if at + 1 == start + size or at[1] == separator or is_break(at[1]):
                return False
            at = <const uint8_t*>memchr(at + 1, padding, start + size - at - 1)
    return True


cdef inline void put_record(
    int32_t* out, Verdict verdict, int start, int end, int line, int cells
) noexcept nogil:
    out[0], out[1], out[2], out[3], out[4] = verdict, start, end, line, cells


def normalize(
    const uint8_t[::1] text,
    uint8_t separator,
    *,
    bint iotdb,
    int width,
    int max_width,
    Py_ssize_t patience,
    uint8_t optional=0,
):
    """Returns (strict text, records, quoted cells in each column, bytes used, lines used, blank lines).

    The strict text has the first ``width`` cells of each good record: one with ``width`` to ``max_width``
    cells, of which the surplus are empty and the last ``optional`` may be left out. With a ``width`` of 0,
    any count is good. A space as the separator stands for any run of spaces and tabs. ``records`` has a row
    of (verdict, start, end, line, cells) for each record that is not blank; lines count from 0.

    The text must end at a line's end. A record whose quote is still open there is left unused if it began
    less than ``patience`` bytes before. Of a bad record only the first line is given up, with any that a
    backslash joins to it.
    """
    cdef Py_ssize_t size = text.shape[0], line = 0, count = 0, blanks = 0, column
    cdef const uint8_t* first = &text[0]
    cdef bint has_nuls = size > 0 and memchr(first, 0, size) != NULL
    cdef Py_ssize_t most = count_breaks(first, first + size) + 1 + has_nuls * (size // (MIN_NULS + 1))
    records = np.empty((most, RECORD_FIELDS), np.int32)
    # A cell grows by at most its own quotes, doubled, and a pair around it.
    strict = np.empty(3 * size + SHORT_CELL + 8 + optional * len(records), np.uint8)
    quoted = np.zeros((2, width + 1), np.int32)
    cdef uint8_t[::1] strict_view = strict
    cdef int32_t[:, ::1] record = records
    cdef int32_t[:, ::1] quotes = quoted  # The totals, then the quoted columns of the current record.
    cdef Scanner s = Scanner(first, first + size, &strict_view[0], separator, False, False, False)
    cdef const uint8_t* start
    cdef const uint8_t* torn
    cdef uint8_t* record_out
    cdef uint8_t* kept_out
    cdef int cells, last_filled, quote_count
    cdef bint escaping
    cdef Verdict verdict
    with nogil:
        while s.at < s.end:
            while has_nuls and s.at < s.end and s.at[0] == 0:
                s.at += 1
            start = s.at
            torn = torn_end(&s) if has_nuls else NULL
            if torn != NULL:
                put_record(&record[count, 0], TORN, start - first, torn - first, line, 0)
                count += 1
                s.at = torn
                continue
            record_out = kept_out = s.out
            cells = last_filled = quote_count = 0
            verdict = GOOD
            s.unclosed, escaping = False, iotdb
            if separator == b" ":
                s.at = skip_spaces(&s, s.at)
            while True:
                if not (iotdb_cell(&s) if iotdb else standard_cell(&s)):
                    verdict = MISQUOTED
                    break
                escaping |= s.quoted
                if s.quoted and s.filled and cells < width:
                    quotes[1, quote_count] = cells
                    quote_count += 1
                cells += 1
                if s.filled:
                    last_filled = cells
                if cells <= width or width == 0:
                    kept_out = s.out
                if separator == b" ":
                    s.at = skip_spaces(&s, s.at)
                if s.at == s.end or is_break(s.at[0]) or (last_filled > width > 0):
                    break
                s.at += separator != b" "
                put(&s, separator)
            if s.unclosed and s.end - start < patience:
                s.at = start
                s.out = record_out
                break
            if verdict == GOOD and last_filled == 0:
                verdict = BLANK
            elif verdict == GOOD and width and (last_filled > width or cells > max_width):
                verdict = TOO_MANY
            elif verdict == GOOD and cells + optional < width:
                verdict = TOO_FEW
            if verdict == GOOD:
                s.out = kept_out
                for _ in range(cells, width):
                    put(&s, separator)
                put(&s, b"\n")
                for column in range(quote_count):
                    quotes[0, quotes[1, column]] += 1
            else:
                s.out = record_out
                s.at = start
                while s.at < s.end and not is_break(s.at[0]):
                    s.at = skip_escape(s.at, s.end) if iotdb and s.at[0] == b"\\" else s.at + 1
            if verdict == BLANK:
                blanks += 1
            else:
                put_record(&record[count, 0], verdict, start - first, s.at - first, line, cells)
                count += 1
            s.at = skip_break(s.at, s.end)
            line += count_breaks(start, s.at) if escaping else 1
    return strict[:s.out - &strict_view[0]], records[:count], quoted[0, :width], s.at - first, line, blanks
