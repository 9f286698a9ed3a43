"""A log of checked rows in one block of memory, in the order given. Rows wait in it until they are sent."""

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t

from iotpool._core.columns.time_converter cimport TimeConverter
from iotpool._core.columns.column cimport address
from iotpool._core.columns.scalar cimport BOOLEAN, DATE, INT32, STRING, TIMESTAMP, WHOLE_NUMBER, type_width

from datetime import UTC, date, datetime, timedelta

import numpy as np

from iotpool.errors import DataError

cdef dict UNITS = {3: "ms", 6: "us", 9: "ns"}
cdef object EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


cpdef object device_of(tuple origin):
    """A key that is equal for all origins of one device. A null tag is the same as one left out."""
    tags = [pair for pair in origin[1] if pair[1] is not None]
    return (origin[0], frozenset(tags)) if tags else origin[0]


cdef Py_ssize_t weigh(tuple entry) except -1:
    """Roughly the bytes that an origin or a layout takes."""
    return ENTRY_BYTES + weigh_texts(entry)


cdef Py_ssize_t weigh_texts(tuple items) except -1:
    cdef Py_ssize_t size = 0
    for item in items:
        if isinstance(item, str):
            size += TEXT_BYTES + len(item)
        elif type(item) is tuple:
            size += weigh_texts(item)
    return size


cdef class RowLog:
    """Rows that refer by number to their ``origins`` and ``layouts``. One thread uses it at a time.

    An origin is (canonical path or table, tags, attributes), the last two as (name, text) pairs. A layout
    is (field names, the type declared for each or -1, aligned). ``size`` is the memory that it all takes.
    """

    def __cinit__(self):
        self.origins, self.layouts = [], []

    def __dealloc__(self):
        PyMem_Free(self.data)

    def __len__(self):
        return self.rows

    cdef Head* extend_by(self, Py_ssize_t size) except NULL:
        """Room for one more row. Runs no Python code."""
        cdef void* grown
        if self.used + size > self.capacity:
            grown = PyMem_Realloc(self.data, 2 * self.used + size)
            if grown == NULL:
                raise MemoryError
            self.data, self.capacity = <uint8_t*>grown, 2 * self.used + size
        self.used += size
        self.size += size
        self.rows += 1
        return <Head*>(self.data + self.used - size)

    cdef uint32_t number_of(self, tuple entry, list entries) except? 0:
        if self.numbers is None:
            self.numbers = {}
        number = self.numbers.get(entry)
        if number is None:
            number = self.numbers[entry] = len(entries)
            entries.append(entry)
            self.size += weigh(entry)
        return number

    def deal(self, list logs not None):
        """Copies each row to one of ``logs``. Within a process, a device always goes to the same one."""
        cdef Head* head = <Head*>self.data
        cdef Copier copier
        cdef list copiers = [Copier(self, log) for log in logs]
        cdef size_t count = len(copiers)
        if not count:
            raise ValueError("need a log to deal to")
        cdef list chosen = [copiers[<size_t>hash(device_of(origin)) % count] for origin in self.origins]
        for _ in range(self.rows):
            copier = chosen[head.origin]
            copier.copy(head)
            head = next_head(head)

    def extend(self, RowLog source not None, wanted=None):
        """Copies the rows of another log: all, or those for which the booleans in ``wanted`` are true."""
        cdef Head* head = <Head*>source.data
        cdef Copier copier = Copier(source, self)
        cdef const uint8_t* flags = NULL
        cdef Py_ssize_t row
        if wanted is not None:
            wanted = np.ascontiguousarray(wanted, np.bool_).reshape(source.rows)
            flags = <const uint8_t*>address(wanted)
        for row in range(source.rows):
            if flags == NULL or flags[row]:
                copier.copy(head)
            head = next_head(head)

    def select(self, wanted):
        cdef RowLog log = RowLog()
        log.extend(self, wanted)
        return log

    def heads(self):
        """The time of each row, and the number of its origin."""
        times, origins = np.empty(self.rows, np.int64), np.empty(self.rows, np.int32)
        times_out, origins_out = <int64_t*>address(times), <int32_t*>address(origins)
        cdef Head* head = <Head*>self.data
        cdef Py_ssize_t row
        for row in range(self.rows):
            times_out[row], origins_out[row] = head.time, head.origin
            head = next_head(head)
        return times, origins

    def read(self, Py_ssize_t limit):
        """The first rows as (origin, time, fields). A time is in ticks if they were in the server's."""
        cdef Head* head = <Head*>self.data
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        cdef list rows = []
        for _ in range(min(limit, self.rows)):
            at, fields = <uint8_t*>(head + 1), {}
            for name in self.layouts[head.layout][0]:
                at = get_cell(at, &cell)
                fields[name] = as_object(&cell, head.digits & ~AS_GIVEN)
            rows.append((self.origins[head.origin], head.time, fields))
            head = next_head(head)
        return rows

    def retime(self, precision):
        """Puts rows that were taken for another precision, or for none, into this one.

        Returns the error of each row whose time this server cannot hold. Those stay as they are.
        """
        cdef TimeConverter converter = TimeConverter(precision)
        cdef uint8_t digits = digits_of(converter.per_second)
        cdef Head* head = <Head*>self.data
        cdef Py_ssize_t row
        cdef dict errors = {}
        for row in range(self.rows):
            if head.digits != digits:
                try:
                    retime_row(head, converter)
                except DataError as error:
                    error.column, errors[row] = "time", error
            head = next_head(head)
        return errors

    def dump(self):
        return (<char*>self.data)[:self.used] if self.used else b""

    @staticmethod
    def load(list origins not None, list layouts not None, bytes data not None):
        """The log whose `dump` this is. Raises ValueError rather than trust any part of it."""
        cdef RowLog log = RowLog()
        cdef uint8_t* at = <uint8_t*><char*>data
        cdef uint8_t* end = at + len(data)
        cdef Head* head
        if not (all(map(is_origin, origins)) and all(map(is_layout, layouts))):
            raise ValueError("the names are malformed")
        log.origins, log.layouts = origins, layouts
        log.size = sum([weigh(entry) for entry in origins + layouts])
        while at < end:
            head = <Head*>at
            if (
                end - at < <Py_ssize_t>sizeof(Head)
                or not <Py_ssize_t>sizeof(Head) <= head.size <= end - at
                or head.origin >= len(origins)
                or head.layout >= len(layouts)
                or head.digits & ~AS_GIVEN not in UNITS
                or not has_cells(head, len(layouts[head.layout][0]))
            ):
                raise ValueError("a row is malformed")
            memcpy(log.extend_by(head.size), head, head.size)
            at += head.size
        return log


cdef class Copier:
    """Copies rows between two logs, which number their origins and layouts differently."""

    cdef RowLog source, target
    cdef object memory
    cdef int32_t* origins
    cdef int32_t* layouts

    def __cinit__(self, RowLog source not None, RowLog target not None):
        if source is target:
            raise ValueError("a log cannot be copied into itself")
        self.source, self.target = source, target
        self.memory = bytearray(b"\xff") * (4 * (len(source.origins) + len(source.layouts)))
        self.origins = <int32_t*><char*>self.memory
        self.layouts = self.origins + len(source.origins)

    cdef Head* start(self, const Head* head, Py_ssize_t size) except NULL:
        cdef RowLog source = self.source, target = self.target
        if self.origins[head.origin] < 0:
            self.origins[head.origin] = target.number_of(source.origins[head.origin], target.origins)
        if self.layouts[head.layout] < 0:
            self.layouts[head.layout] = target.number_of(source.layouts[head.layout], target.layouts)
        cdef Head* copy = target.extend_by(size)
        copy[0] = Head(size, self.origins[head.origin], self.layouts[head.layout], head.digits, head.time)
        return copy

    cdef int copy(self, const Head* head) except -1:
        memcpy(self.start(head, head.size) + 1, head + 1, head.size - sizeof(Head))
        return 0


cdef bint is_name(name) except -1:
    return isinstance(name, str) and PyUnicode_AsUTF8AndSize(name, NULL) != NULL


cdef bint is_tuple(items, Py_ssize_t length) noexcept:
    return type(items) is tuple and len(<tuple>items) == length


cdef bint is_type(int type) noexcept:
    return type == UNTYPED or type == WHOLE_NUMBER or type_width(type) or is_sized(type)


def is_origin(origin):
    if not (is_tuple(origin, 3) and is_name(origin[0]) and type(origin[1]) is type(origin[2]) is tuple):
        return False
    for pair in origin[1] + origin[2]:
        if not (is_tuple(pair, 2) and is_name(pair[0]) and (pair[1] is None or is_name(pair[1]))):
            return False
    return True


def is_layout(layout):
    if not (is_tuple(layout, 3) and type(layout[0]) is tuple and is_tuple(layout[1], len(layout[0]))):
        return False
    for name, declared in zip(layout[0], layout[1]):
        if not (is_name(name) and type(declared) is int and abs(declared) <= STRING and is_type(declared)):
            return False
    return type(layout[2]) is bool and len(set(layout[0])) == len(layout[0])


cdef bint fits_its_type(const Scalar* cell) noexcept:
    if cell.type == DATE:
        return 10000101 <= cell.integer <= 99991231
    if cell.type == BOOLEAN:
        return 0 <= cell.integer <= 1
    return cell.type != INT32 or INT32_MIN <= cell.integer <= INT32_MAX


cdef bint has_cells(Head* head, Py_ssize_t count) noexcept:
    cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
    at, end = <uint8_t*>(head + 1), <uint8_t*>next_head(head)
    for _ in range(count):
        if at >= end:
            return False
        cell = Scalar(<int8_t>at[0], 0, 0, NULL, 0)
        if not is_type(cell.type) or cell_size(&cell) > end - at:
            return False
        at = get_cell(at, &cell)
        if not fits_its_type(&cell):
            return False
    return at == end


cdef int retime_row(Head* head, TimeConverter converter) except -1:
    cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
    cdef int digits = head.digits & ~AS_GIVEN
    cdef int64_t time
    cdef uint8_t* after
    if head.digits & AS_GIVEN:
        time = converter.from_integer(head.time)
    else:
        time = converter.in_range(in_ticks(head.time, digits, converter))
    for keep in (False, True):  # the first round only finds errors
        at = <uint8_t*>(head + 1)
        while at < <uint8_t*>next_head(head):
            after = get_cell(at, &cell)
            if cell.type == TIMESTAMP:
                cell.integer = in_ticks(cell.integer, digits, converter)
                if keep:
                    put_cell(at, &cell)
            at = after
    head.time, head.digits = time, digits_of(converter.per_second)
    return 0


cdef int64_t in_ticks(count, digits, TimeConverter converter) except? -1:
    seconds, fraction = divmod(count, 10**digits)
    return converter.from_parts(seconds, fraction * 10 ** (9 - digits))


cdef object as_object(const Scalar* cell, digits):
    if cell.type == UNTYPED:
        return None
    if is_sized(cell.type):
        data = <bytes>cell.data[:cell.size]
        return data.decode() if cell.type == STRING else data
    if is_real(cell.type):
        return cell.real
    number = <object>cell.integer
    if cell.type == DATE:
        return date(number // 10000, number // 100 % 100, number % 100)
    if cell.type != TIMESTAMP:
        return number != 0 if cell.type == BOOLEAN else number
    microseconds, rest = divmod(number * 10 ** (9 - digits), 1000)
    if rest or not -6 * 10**16 < microseconds < 25 * 10**16:  # more than a datetime holds
        return np.datetime64(number, UNITS[digits])
    return EPOCH + timedelta(microseconds=microseconds)
