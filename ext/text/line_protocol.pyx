"""Parses InfluxDB's line protocol: ``measurement,tag=a field=1.5,count=2i,note="text" 1714550400``.

`Scanner` checks one line at a time, and finds its parts. `read_columns` gathers them in columns for a
file, and `read_points` makes Python objects of them for a message. Every byte is read through
`Scanner.byte`, which answers END outside the text.

InfluxDB's manual allows no line break in a string, but its exports hold them. So a string may go on over
several lines if the whole point is then valid. If it is not, only the first of those lines is at fault.
"""

cimport cython
from libc.stdint cimport INT64_MAX, UINT64_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memchr, memcmp

from iotpool._core.common.buffer cimport put_text
from iotpool._core.common.memory cimport resize

import re
from math import isinf

cpdef enum Verdict:
    POINT
    BLANK
    COMMENT
    BAD_MEASUREMENT
    BAD_TAG
    REPEATED_TAG
    NO_FIELDS
    BAD_FIELD
    BAD_VALUE
    OUT_OF_RANGE
    OPEN_STRING
    BAD_TIME
    NO_TIME

cpdef enum FieldType:
    FLOAT
    INTEGER
    HUGE     # An unsigned integer beyond INT64.
    BOOLEAN
    STRING

cdef enum:
    END = -1
    GUESSES = 3                 # A line may leave out a field or two.
    MAX_STRING_BYTES = 2 << 20  # InfluxDB's own limit is lower.
    SHORT_FLOAT = 200           # So many digits, times ten to a power of two digits, fit a double.

cdef struct Field:
    Py_ssize_t key, key_end, value, value_end
    FieldType type

cdef struct Record:
    int32_t verdict, start, end, line

MEASUREMENT_ESCAPE = re.compile(rb"\\([\\, ])")
KEY_ESCAPE = re.compile(rb"\\([\\,= ])")
STRING_ESCAPE = re.compile(rb'\\([\\"])')
cdef frozenset BOOLEANS = frozenset(b"t T true True TRUE f F false False FALSE".split())


cdef inline bint ends_line(int byte) noexcept:
    return byte == END or byte == b"\n" or byte == b"\r"


cdef inline bint is_space(int byte) noexcept:
    return byte == b" " or byte == b"\t"


cdef bytes unescaped(bytes text, escape):
    return escape.sub(rb"\1", text) if memchr(<const char*>text, b"\\", len(text)) else text


@cython.final
cdef class Scanner:
    """A position in a text, and the parts of the line that was scanned last."""

    cdef bytes text
    cdef const uint8_t* bytes_
    cdef Py_ssize_t size, at, line_count
    cdef Record record
    cdef Py_ssize_t series, series_end, field_count
    cdef bytearray field_memory
    cdef Field* fields
    cdef bint has_time, ran_out
    cdef int64_t time

    def __cinit__(self, bytes text not None):
        if len(text) >= 2**31:
            raise ValueError("the text is larger than 2 GiB")
        self.text, self.bytes_, self.size = text, text, len(text)
        self.field_memory = bytearray()

    cdef inline int byte(self, Py_ssize_t at) noexcept:
        return <int>self.bytes_[at] if <size_t>at < <size_t>self.size else <int>END

    cdef inline Py_ssize_t after_spaces(self, Py_ssize_t at) noexcept:
        while is_space(self.byte(at)):
            at += 1
        return at

    cdef inline Py_ssize_t after_digits(self, Py_ssize_t at) noexcept:
        while b"0" <= self.byte(at) <= b"9":
            at += 1
        return at

    cdef inline Py_ssize_t after_name(self, Py_ssize_t at, bint is_key) noexcept:
        cdef int byte
        while True:
            byte = self.byte(at)
            if byte == b"\\":
                at += self.byte(at + 1) >= b" "
            elif byte <= b"=":
                if byte == b"," or byte == b" " or byte == 0 or ends_line(byte) or (is_key and byte == b"="):
                    return at
            at += 1

    cdef int scan_line(self) except -1:
        """Moves past one line, or the lines of one point, and sets `record`."""
        cdef Py_ssize_t start = self.at, at
        cdef Verdict verdict = self.scan_point()
        if verdict != POINT:
            self.at = start
            while not ends_line(self.byte(self.at)):
                self.at += 1
        self.record = Record(verdict, start, self.at, self.line_count)
        self.line_count += 1
        if verdict == POINT:
            self.count_breaks_in_strings()
        at = self.at
        self.at = min(at + 1 + (self.byte(at) == b"\r" and self.byte(at + 1) == b"\n"), self.size)
        return 0

    cdef void count_breaks_in_strings(self) noexcept:
        cdef Py_ssize_t index, at
        for index in range(self.field_count):
            if self.fields[index].type == STRING:
                for at in range(self.fields[index].value, self.fields[index].value_end):
                    self.line_count += self.byte(at) == b"\n" or (
                        self.byte(at) == b"\r" and self.byte(at + 1) != b"\n"
                    )

    cdef Verdict scan_point(self) except *:
        self.ran_out = False
        while is_space(self.byte(self.at)) or self.byte(self.at) == 0:  # A power cut leaves NULs.
            self.at += 1
        if ends_line(self.byte(self.at)):
            return BLANK
        if self.byte(self.at) == b"#":
            return COMMENT
        cdef Verdict verdict = self.scan_series()
        if verdict == POINT:
            verdict = self.scan_fields()
        return self.scan_time() if verdict == POINT else verdict

    cdef Verdict scan_series(self) noexcept:
        cdef Py_ssize_t start = self.at, at = self.after_name(start, False)
        self.series = start
        if at == start:
            return BAD_MEASUREMENT
        while self.byte(at) == b",":
            start, at = at + 1, self.after_name(at + 1, True)
            if at == start or self.byte(at) != b"=":
                return BAD_TAG
            start, at = at + 1, self.after_name(at + 1, True)
            if at == start or self.byte(at) == b"=":
                return BAD_TAG
        self.series_end, self.at = at, self.after_spaces(at)
        return NO_FIELDS if self.at == at or ends_line(self.byte(self.at)) else POINT

    cdef Verdict scan_fields(self) except *:
        cdef Field* field
        cdef Verdict verdict
        self.field_count = 0
        while True:
            if (self.field_count + 1) * <Py_ssize_t>sizeof(Field) > len(self.field_memory):
                self.fields = <Field*>resize(self.field_memory, (2 * self.field_count + 16) * sizeof(Field))
            field = &self.fields[self.field_count]
            self.field_count += 1
            field.key, field.key_end = self.at, self.after_name(self.at, True)
            if field.key_end == field.key or self.byte(field.key_end) != b"=":
                return BAD_FIELD
            field.value = field.key_end + 1
            if self.byte(field.value) == b'"':
                verdict = self.scan_string(field)
            elif self.byte(field.value) > b"9":
                verdict = self.scan_boolean(field)
            else:
                verdict = self.scan_number(field)
            if verdict != POINT:
                return verdict
            if self.byte(self.at) != b",":
                return POINT if is_space(self.byte(self.at)) or ends_line(self.byte(self.at)) else BAD_VALUE
            self.at += 1

    cdef Verdict scan_string(self, Field* field) noexcept:
        cdef Py_ssize_t at = field.value + 1
        field.value, field.type = at, STRING
        while self.byte(at) != b'"':
            if self.byte(at) == END or at - field.value > MAX_STRING_BYTES:
                self.ran_out = self.byte(at) == END
                return OPEN_STRING
            at += 1 + (self.byte(at) == b"\\")
        field.value_end, self.at = at, at + 1
        return POINT

    cdef Verdict scan_boolean(self, Field* field) except *:
        self.at = field.value
        while self.byte(self.at) > b"9":
            self.at += 1
        field.value_end, field.type = self.at, BOOLEAN
        return POINT if self.text[field.value:field.value_end] in BOOLEANS else BAD_VALUE

    cdef Verdict scan_number(self, Field* field) except *:
        cdef bint negative = self.byte(field.value) == b"-"
        cdef Py_ssize_t start = field.value + negative, at = self.after_digits(start), digits = at - start
        cdef Py_ssize_t exponent = 0
        cdef uint64_t size = 0
        cdef bint unsigned_ = self.byte(at) == b"u"
        if digits and (self.byte(at) == b"i" or (unsigned_ and not negative)):
            field.value_end, self.at = at, at + 1
            if not self.read_digits(start, at, &size):
                return OUT_OF_RANGE
            field.type = INTEGER if size <= <uint64_t>INT64_MAX + negative else HUGE
            return POINT if field.type == INTEGER or unsigned_ else OUT_OF_RANGE
        if self.byte(at) == b".":
            start, at = at + 1, self.after_digits(at + 1)
            digits += at - start
        if not digits:
            return BAD_VALUE
        if self.byte(at) == b"e" or self.byte(at) == b"E":
            start = at + 1 + (self.byte(at + 1) == b"-" or self.byte(at + 1) == b"+")
            at = self.after_digits(start)
            exponent = at - start
            if not exponent:
                return BAD_VALUE
        field.value_end, field.type, self.at = at, FLOAT, at
        if (exponent > 2 or digits > SHORT_FLOAT) and isinf(float(self.text[field.value:at])):
            return OUT_OF_RANGE
        return POINT

    cdef bint read_digits(self, Py_ssize_t at, Py_ssize_t end, uint64_t* number) noexcept:
        """False if they do not fit 64 bits."""
        cdef uint64_t total = 0, digit
        if end - at > 20:
            return False
        while at < end:
            digit = self.byte(at) - 48
            if total >= UINT64_MAX // 10 and total > (UINT64_MAX - digit) // 10:
                return False
            total = total * 10 + digit
            at += 1
        number[0] = total
        return True

    cdef Verdict scan_time(self) noexcept:
        cdef uint64_t size = 0
        self.at = self.after_spaces(self.at)
        self.has_time = not ends_line(self.byte(self.at))
        if not self.has_time:
            return POINT
        cdef bint negative = self.byte(self.at) == b"-"
        cdef Py_ssize_t start = self.at + negative, end = self.after_digits(start)
        if end == start or not self.read_digits(start, end, &size) or size > <uint64_t>INT64_MAX:
            return BAD_TIME
        self.time, self.at = -<int64_t>size if negative else <int64_t>size, self.after_spaces(end)
        return POINT if ends_line(self.byte(self.at)) else BAD_TIME

    cdef str key(self, Py_ssize_t start, Py_ssize_t end):
        return unescaped(self.text[start:end], KEY_ESCAPE).decode()

    cdef tuple split_series(self):
        """The point's measurement, and its tags in the order of their keys; None for those if one repeats."""
        cdef Py_ssize_t at = self.after_name(self.series, False), equals, end
        measurement = unescaped(self.text[self.series:at], MEASUREMENT_ESCAPE).decode()
        pairs = []
        while at < self.series_end:
            equals = self.after_name(at + 1, True)
            end = self.after_name(equals + 1, True)
            pairs.append((self.key(at + 1, equals), self.key(equals + 1, end)))
            at = end
        tags = dict(sorted(pairs))
        return measurement, tags if len(tags) == len(pairs) else None

    cdef bint is_true(self, Field* field) noexcept:
        return self.byte(field.value) == b"t" or self.byte(field.value) == b"T"

    cdef bytes string(self, Field* field):
        return unescaped(self.text[field.value:field.value_end], STRING_ESCAPE)

    cdef object value(self, Field* field):
        if field.type == STRING:
            return self.string(field).decode()
        if field.type == BOOLEAN:
            return self.is_true(field)
        text = self.text[field.value:field.value_end]
        return float(text) if field.type == FLOAT else int(text)


@cython.final
cdef class Output:
    """Bytes that grow at their end, without a call into Python for each addition."""

    cdef bytearray block
    cdef uint8_t* start
    cdef Py_ssize_t size, capacity

    def __cinit__(self):
        self.block, self.capacity = bytearray(), -1

    cdef inline int append(self, const void* data, Py_ssize_t size) except -1:
        if self.size + size > self.capacity:
            self.start = resize(self.block, 2 * (self.size + size))
            self.capacity = 2 * (self.size + size)
        put_text(self.start + self.size, data, size)
        self.size += size
        return 0

    def view(self):
        return memoryview(self.block)[:self.size]


@cython.final
cdef class Column:
    """The values that one field has in one type, as the buffers of an Arrow string array."""

    cdef readonly str name
    cdef readonly FieldType type
    cdef readonly Output rows, offsets, text
    cdef bytes key
    cdef int32_t last_row, last_start
    cdef Py_ssize_t next  # The number of the column that is likely to follow it.

    cdef int add(self, int32_t row, const uint8_t* value, Py_ssize_t size) except -1:
        if row == self.last_row:  # Of a field that is twice on a line, the later value counts.
            self.rows.size -= 4
            self.offsets.size -= 4
            self.text.size = self.last_start
        self.last_row, self.last_start = row, self.text.size
        self.rows.append(&row, 4)
        self.text.append(value, size)
        cdef int32_t end = self.text.size
        return self.offsets.append(&end, 4)


@cython.final
cdef class Group:
    """The points that have one measurement and the same tag keys. Each is a row."""

    cdef readonly str measurement
    cdef readonly tuple tag_keys
    #: The tag values of each series.
    cdef readonly list series
    #: For each row, as int32: the number of its series, and of its record. As int64: its time.
    cdef readonly Output series_of_rows, records, times
    cdef readonly list columns
    cdef dict column_numbers
    cdef Py_ssize_t first_column

    def __cinit__(self, str measurement, tuple tag_keys):
        self.measurement, self.tag_keys = measurement, tag_keys
        self.series, self.columns, self.column_numbers = [], [], {}
        self.series_of_rows, self.records, self.times = Output(), Output(), Output()

    cdef int add(self, Scanner scanner, int32_t series, int32_t record) except -1:
        cdef int32_t row = self.records.size // 4
        cdef Py_ssize_t index
        cdef Py_ssize_t* guess = &self.first_column
        cdef Field* field
        cdef Column column
        cdef bytes text
        self.series_of_rows.append(&series, 4)
        self.records.append(&record, 4)
        self.times.append(&scanner.time, 8)
        for index in range(scanner.field_count):
            field = &scanner.fields[index]
            column = self.column_for(scanner, field, guess)
            guess = &column.next
            if field.type == STRING:
                text = scanner.string(field)
                column.add(row, text, len(text))
            elif field.type == BOOLEAN:
                text = b"true" if scanner.is_true(field) else b"false"
                column.add(row, text, len(text))
            else:
                column.add(row, scanner.bytes_ + field.value, field.value_end - field.value)
        return 0

    cdef Column column_for(self, Scanner scanner, Field* field, Py_ssize_t* guess):
        cdef Column column
        cdef Py_ssize_t size = field.key_end - field.key, number = guess[0]
        for _ in range(GUESSES if self.columns else 0):
            column = self.columns[number]
            if column.type == field.type and len(column.key) == size:
                if memcmp(<const char*>column.key, scanner.bytes_ + field.key, size) == 0:
                    return column
            number = column.next
        name = scanner.key(field.key, field.key_end)
        guess[0] = self.column_numbers.setdefault((name, <int>field.type), len(self.columns))
        if guess[0] == len(self.columns):
            column = Column.__new__(Column)
            column.name, column.type, column.key = name, field.type, scanner.text[field.key:field.key_end]
            column.rows, column.offsets, column.text = Output(), Output(), Output()
            column.offsets.append(&column.last_start, 4)
            column.last_row = -1
            self.columns.append(column)
        return self.columns[guess[0]]


def read_columns(bytes text, bint is_last):
    """Reads whole lines of UTF-8. Unless ``is_last``, it stops before a string that more text may close.

    Returns the groups; a record of four int32 for each line or point (verdict, start, end, and the number
    of lines before it); and how many bytes and lines were read.
    """
    cdef Scanner scanner = Scanner(text)
    cdef Output records = Output()
    cdef dict groups = {}, known_series = {}
    cdef Group group
    while scanner.at < scanner.size:
        scanner.scan_line()
        if scanner.ran_out and not is_last:
            return list(groups.values()), records.view(), scanner.record.start, scanner.record.line
        if scanner.record.verdict == POINT and not scanner.has_time:
            scanner.record.verdict = NO_TIME
        if scanner.record.verdict == POINT:
            spelling = text[scanner.series:scanner.series_end]
            known = known_series.get(spelling)
            if known is None:
                known = known_series[spelling] = new_series(scanner, groups)
            group, series = known
            if group is None:
                scanner.record.verdict = REPEATED_TAG
            else:
                group.add(scanner, series, records.size // sizeof(Record))
        records.append(&scanner.record, sizeof(Record))
    return list(groups.values()), records.view(), scanner.size, scanner.line_count


cdef tuple new_series(Scanner scanner, dict groups):
    measurement, tags = scanner.split_series()
    if tags is None:
        return None, 0
    key = measurement, tuple(tags)
    if key not in groups:
        groups[key] = Group(*key)
    cdef Group group = groups[key]
    group.series.append(tuple(tags.values()))
    return group, len(group.series) - 1


def read_points(bytes text):
    """Reads lines of UTF-8.

    Returns the points, each as (line, measurement, tags, fields, time or None), and the faults, each as
    (line, verdict). Blank lines and comments are in neither.
    """
    cdef Scanner scanner = Scanner(text)
    cdef Py_ssize_t index
    cdef Field* field
    points, faults = [], []
    while scanner.at < scanner.size:
        scanner.scan_line()
        if scanner.record.verdict == BLANK or scanner.record.verdict == COMMENT:
            continue
        line = text[scanner.record.start:scanner.record.end]
        if scanner.record.verdict != POINT:
            faults.append((line, Verdict(scanner.record.verdict)))
            continue
        measurement, tags = scanner.split_series()
        if tags is None:
            faults.append((line, Verdict.REPEATED_TAG))
            continue
        fields = {}
        for index in range(scanner.field_count):
            field = &scanner.fields[index]
            fields[scanner.key(field.key, field.key_end)] = scanner.value(field)
        points.append((line, measurement, tags, fields, scanner.time if scanner.has_time else None))
    return points, faults
